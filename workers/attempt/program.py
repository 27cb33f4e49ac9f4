"""Works out how to start a job's program: by a fork of the warm server if that is safe, or else in a new process."""

import json
import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fleet.model import layers, limits, tunnels
from fleet.system import interpreter
from workers.attempt.context import AttemptContext
from workers.environments.runtimes import Runtime
from workers.errors import SetupError
from workers.node.fork_servers import ForkServer, entry_point

# Only the node knows this folder, and a shell around the script would cost it its warm start.
_CHECKPOINT_DIR = re.compile(r"\$FLEET_CHECKPOINT_DIR\b|\$\{FLEET_CHECKPOINT_DIR\}")
_SET_AFTER_FORK = ("OMP_NUM_THREADS",)


@dataclass(frozen=True)
class Program:
    command: list[str]
    """The command that starts the program in a new process."""
    python: dict[str, Any] | None = None
    """What `workers.child.rank` is to run, if a fork could run it."""
    bare: list[str] | None = None
    """The command that starts it without importing Fleet, and so without stack dumps or structured errors."""
    is_outside: bool = False
    """It runs with the node's own files, although the job has an image or mounts."""


def resolve(
    ctx: AttemptContext, runtime: Runtime, folder: Path, environment: dict[str, str], blob: Path, resuming: list[str]
) -> Program:
    """`resuming` holds further arguments for the command."""
    spec, python, view = ctx.spec, runtime.python, runtime.view
    if spec.sweep:
        if spec.sweep.python:
            _check_version(ctx, runtime, spec.sweep.python)
        path = [os.path.normpath(folder / entry) for entry in spec.sweep.import_path]
        policy = {"kind": "sweep", "target": str(blob), "argv": ["fleet"], "path": path, "queued": not spec.sweep.blob}
        return Program(entry_point(python, "rank", json.dumps(policy)), policy if runtime.forks else None)
    if spec.function:
        _check_version(ctx, runtime, spec.function.python)
        request = {
            "kind": "function",
            "target": str(blob),
            "argv": ["fleet"],
            "path": [os.path.normpath(folder / entry) for entry in spec.function.import_path],
            "gated": spec.function.gated,
        }
        if ctx.is_driver:
            return Program(entry_point(python, "driver", json.dumps(request)))
        return Program(entry_point(python, "rank", json.dumps(request)), request if runtime.forks else None)
    assert spec.command
    head, *arguments = *(expand(word, environment) for word in spec.command), *resuming
    if runtime.lack and spec.has_own_packages and arguments[:2] == tunnels.RESERVATION:
        # This only holds the resources for `fleet shell`, whose own process still enters the job's environment.
        return Program([sys.executable, "-I", *arguments], is_outside=True)
    if runtime.lack and spec.has_own_packages and (line := layers.within([head, *arguments])):
        if line.trial or (spec.image and "fleet.launch.torch_distributed" not in arguments[:3]):
            what = "a Trial" if line.trial else "this launch layer"
            raise SetupError(f"{what} needs fleet-train, which the job's Python cannot run, since {runtime.lack}")
        if "fleet.launch.torch_distributed" in arguments[:3]:  # The ranks have torchrun's variables already.
            head, *arguments = line.command
    if head in ("python", "python3"):
        head = python
    found = view.which(folder / head if "/" in head else head, environment.get("PATH"))
    if found is None:
        raise SetupError(
            f"cannot run {head}: there is no such executable {view.where(ctx.node.name)}",
            local=not (spec.image or _is_sent(ctx, folder / head if "/" in head else None)),
        )
    if layers.within(command := [head, *arguments]) and (position := layers.script_position(command)):
        _require(ctx, folder / command[position])
    parsed = interpreter.parse(arguments, folder) if view.is_same_python(found, python) else None
    if parsed and runtime.lack and parsed["kind"] == "module" and parsed["target"].startswith("fleet.launch."):
        # The launch layer runs in the worker's interpreter, without the job's files, and starts the job's.
        return Program(entry_point(sys.executable, "rank", json.dumps({**parsed, "path": [], "job_python": python})))
    if parsed is None or not runtime.forks:
        return Program(command)
    if parsed["kind"] == "script":
        if view.on_node(parsed["target"]).is_dir():
            return Program(command)
        _require(ctx, Path(parsed["target"]))
        parsed["path"] = [os.path.dirname(view.real(parsed["target"]))]
    encoded = json.dumps(parsed)
    fits = not runtime.lack and len(encoded) < 100 * limits.KIB  # Linux limits one argument to 128 KiB.
    return Program(entry_point(head, "rank", encoded) if fits else command, parsed, command)


def with_python_path(program: Program, environment: dict[str, str], folder: Path) -> Program:
    """Resolve relative entries of PYTHONPATH against the job's folder, which the fork server could not know."""
    assert program.python
    given = environment.get("PYTHONPATH")
    entries = given.split(os.pathsep) if given else []
    if all(map(os.path.isabs, entries)):
        return program
    path = [*program.python["path"], *(os.path.normpath(folder / entry) for entry in entries)]
    return replace(program, python={**program.python, "path": path})


def for_helper(ctx: AttemptContext, python: str, head: Program, folder: Path) -> Program:
    """A helper imports what rank 0 does, and waits for functions from it."""
    entries = ctx.spec.function.import_path if ctx.spec.function else head.python["path"] if head.python else ["."]
    request = {"kind": "helper", "argv": ["fleet"], "path": [os.path.normpath(folder / entry) for entry in entries]}
    return Program(entry_point(python, "rank", json.dumps(request)), request)


def expand(text: str, environment: dict[str, str]) -> str:
    return _CHECKPOINT_DIR.sub(lambda _: environment["FLEET_CHECKPOINT_DIR"], text)


def must_be_fresh(ctx: AttemptContext, program: Program, environment: dict[str, str], runtime: Runtime) -> str | None:
    """Return why a fork would behave differently, as far as is known without asking the warm server."""
    assert program.python
    if environment.get("FLEET_FORK") == "0":
        return "FLEET_FORK=0 is set"
    if ctx.spec.function and ctx.spec.function.fresh:
        return "a callback runs code on the ranks before anything is imported"
    servers = runtime.environment if runtime.own_server else os.environ
    for name in interpreter.changed_startup_variables(servers, environment):
        if name not in _SET_AFTER_FORK:
            return f"{name} differs from the worker's, and is read when Python or torch starts"
    if program.python["kind"] == "script":
        return interpreter.why_needs_fresh_start(
            {**program.python, "target": ctx.view.on_node(program.python["target"])}
        )
    return interpreter.why_needs_fresh_start(program.python)


def shadowed(ctx: AttemptContext, program: Program, warm: ForkServer) -> str | None:
    """Return why a fork would ignore one of the user's files, if it would."""
    assert program.python
    assert warm.modules
    entry = interpreter.shadowed((str(ctx.view.on_node(path)) for path in program.python["path"]), warm.modules)
    return f"{entry} has the name of a module that the warm server has imported" if entry else None


def _is_sent(ctx: AttemptContext, path: Path | None) -> bool:
    """Whether the path is among the job's own files, which are the same on every node."""
    return path is not None and Path(os.path.normpath(path)).is_relative_to(ctx.node.folder)


def _require(ctx: AttemptContext, script: Path) -> None:
    if not ctx.view.on_node(script).exists():
        is_sent = _is_sent(ctx, script)
        advice = (
            "check its path in the job's code" if is_sent and ctx.spec.code else "send the code, or set working_dir"
        )
        raise SetupError(f"the script {script} does not exist; {advice}", local=not is_sent)


def _check_version(ctx: AttemptContext, runtime: Runtime, wanted: str) -> None:
    if runtime.version not in (None, wanted):
        raise SetupError(
            f"the training function was pickled by Python {wanted}, and {ctx.node.name} runs Python "
            f"{runtime.version}; use the same minor version on both, or submit a script",
            local=True,
        )
