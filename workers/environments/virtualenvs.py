"""Builds a virtual environment for a job's requirements, once per machine, on top of an interpreter's packages."""

import contextlib
import errno
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fleet.model.version import VERSION
from fleet.system import files
from workers.attempt import failures
from workers.attempt.context import AttemptContext
from workers.errors import NodeError, SetupError
from workers.node import run_as
from workers.node.secrets import for_pip

_READY = "ready"
_ASK_AGAIN_S = 60.0
_UNREACHABLE = re.compile(r"NewConnectionError|NameResolutionError|ProxyError|SSLError|TimeoutError")
_PROBE = """
import importlib.util, json, site, sys
has = lambda name: importlib.util.find_spec(name) is not None
version = __import__("fleet").__dict__.get("__version__") if has("fleet") and has("torch") else None
print(json.dumps(["%d.%d" % sys.version_info[:2], version, has("pip"), site.getsitepackages()]))
"""


@dataclass(frozen=True)
class InterpreterInfo:
    version: str
    has_fleet: bool
    has_pip: bool
    packages: list[str]


_known: dict[str, tuple[float, InterpreterInfo]] = {}


def inspect(python: str, environment: Mapping[str, str]) -> InterpreterInfo:
    """Probe an interpreter. This blocks, so the answer is cached for restarts and trials."""
    asked_at, info = _known.get(python, (0.0, None))
    if info is None or (not info.has_fleet and time.monotonic() - asked_at > _ASK_AGAIN_S):
        said = _run([python, "-c", _PROBE], environment, f"{python} does not work")
        try:
            version, fleet_version, has_pip, packages = json.loads(said.splitlines()[-1])
        except (ValueError, IndexError):
            raise SetupError(f"{python} is not a Python interpreter", local=True) from None
        info = InterpreterInfo(version, fleet_version == VERSION, has_pip, packages)
        _known[python] = time.monotonic(), info
    return info


def build(ctx: AttemptContext, base: str, environment: Mapping[str, str]) -> str:
    """Return the interpreter of an environment that has the job's requirements. This blocks."""
    info = inspect(base, environment)
    name = hashlib.sha256(json.dumps([base, info.version, ctx.spec.pip]).encode()).hexdigest()[:16]
    folder = ctx.node.settings.home / "environments" / name
    if not (folder / _READY).exists():
        _install(ctx, folder, base, info, {**for_pip(), **environment})
    return str(folder / "bin/python")


def _install(ctx: AttemptContext, folder: Path, base: str, info: InterpreterInfo, variables: dict[str, str]) -> None:
    files.make_private_folder(folder.parent)
    with files.locked(folder.with_suffix(".lock")):
        if (folder / _READY).exists():
            return
        ctx.note(f"installing the job's requirements on {ctx.node.name}, in {folder}")
        shutil.rmtree(folder, ignore_errors=True)  # A killed build may have left files.
        options = ["--without-pip"] if info.has_pip else []
        _run([base, "-m", "venv", *options, str(folder)], variables, "venv failed")
        # --system-site-packages would skip over a base that is itself a virtual environment.
        beneath = "".join(f"import site; site.addsitedir({path!r})\n" for path in info.packages if os.path.isdir(path))
        next(folder.glob("lib/python*/site-packages")).joinpath("fleet-base.pth").write_text(beneath)
        (folder / "requirements.txt").write_text("".join(f"{line}\n" for line in ctx.spec.pip))
        pip = [str(folder / "bin/python"), "-m", "pip", "install", "--no-input", "--disable-pip-version-check"]
        try:
            _run([*pip, "-r", str(folder / "requirements.txt")], variables, "its requirements cannot be installed")
        except (SetupError, NodeError):
            shutil.rmtree(folder, ignore_errors=True)
            raise
        _wrap_base_commands(Path(base).parent, folder / "bin")
        (folder / _READY).touch()


def _wrap_base_commands(base: Path, own: Path) -> None:
    """Wrap the base environment's commands, such as torchrun, which would otherwise run without the job's packages."""
    for command in base.iterdir():
        with contextlib.suppress(OSError), command.open("rb") as file:
            opening, wrapper = file.read(512), own / command.name
            if opening.startswith(b"#!") and os.fsencode(base / "python") in opening and not wrapper.exists():
                words = shlex.join([str(own / "python"), str(command)])
                wrapper.write_text(f'#!/bin/sh\nexec {words} "$@"\n')
                wrapper.chmod(0o755)


def _run(command: list[str], environment: Mapping[str, str], problem: str) -> str:
    try:
        # Run in /, so that no file in the worker's folder is imported as a module.
        done = subprocess.run(
            command,
            env=environment,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            **run_as.as_user(),
        )
    except OSError as error:
        if failures.is_node_trouble(error):
            raise NodeError(f"{problem}: {error.strerror}") from None
        raise SetupError(f"{problem}: {error.strerror}", local=True) from None
    if done.returncode:
        last = (done.stderr.strip() or done.stdout.strip()).splitlines()[-20:]
        message = "\n".join([f"{problem}: {last[-1] if last else done.returncode}", *last[:-1]])
        if os.strerror(errno.ENOSPC) in message:
            raise NodeError(message)
        # If pip reached the index and still failed, it would fail on any node.
        raise SetupError(message, local="pip" not in command or bool(_UNREACHABLE.search(done.stderr)))
    return str(done.stdout)
