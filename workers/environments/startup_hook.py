"""Sources a job's `startup_hook` on the node, and passes on what it exports and what it installs with pip."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

from fleet.model.spec import RANK_VARIABLES
from fleet.system import files
from workers.environments import virtualenvs
from workers.environments.commands import Runner
from workers.environments.containers import parse_variables
from workers.errors import SetupError
from workers.node.secrets import for_pip

_SOURCE = """exec 9>&1 1>&2; trap 'command -p env -0 >&9' EXIT; set -e; . {} 9>&-; command -p env -0 >&9"""
"""The trap is for a hook that exits, and the last command is for one that sets a trap of its own."""
_OF_THE_SHELL = ("_", "SHLVL", "PWD", "OLDPWD")


async def run(runner: Runner, source: Path, python: str | None) -> tuple[str | None, dict[str, str]]:
    """Return the job's interpreter and variables, as the hook leaves them.

    The hook's pip installs into a layer that belongs to the attempt, so it cannot change what other jobs run with.
    """
    ctx, view, name = runner.ctx, runner.view, runner.ctx.spec.startup_hook or ""
    if not (source / name).is_file():
        raise SetupError(f"startup_hook: the job's working folder has no {name}")
    script = await ctx.node.in_thread(lambda: _for_the_shell(source / name, ctx.folder / "hook.sh"))
    layer, variables = ctx.folder / "hook", dict(runner.variables)
    if python:
        await virtualenvs.create(runner, python, layer, needs_pip=b"pip" in script.read_bytes())
        for alias in ("pip", "pip3"):
            virtualenvs.write_wrapper(layer / "bin" / alias, [str(layer / "bin/python"), "-m", "pip"])
        variables["PATH"] = os.pathsep.join([str(layer / "bin"), variables.get("PATH", os.defpath)])
    packages = set(layer.glob("lib/python*/site-packages/*"))
    given = {**for_pip(), **variables, **({"VIRTUAL_ENV": str(layer)} if python else {})}
    shell = view.which("bash", given.get("PATH")) or "/bin/sh"
    hook = replace(runner, variables=given, folder=source)

    def echo(text: str) -> None:
        ctx.note("\n".join(f"{name}: {line}" for line in ctx.redactor.fields(text).splitlines()))

    command = [shell, "-c", _SOURCE.format(shlex.quote(str(script))), str(source / name)]
    done = await hook.run(command, echo=echo if ctx.node_rank == 0 else None)
    if done.code:
        raise hook.failure(done, f"{name} failed on {ctx.node.name}", local=ctx.number > 1)
    if not (after := parse_variables(done.output)):
        raise SetupError(
            f"{name} ended its shell, so its variables cannot be read; remove its exec, or the exit after its trap"
        )
    changed = {key for key in (*after, *given) if after.get(key) != given.get(key) and key.isidentifier()}
    for key in changed - {*_OF_THE_SHELL, *RANK_VARIABLES}:
        variables.pop(key, None)
        variables |= {key: after[key]} if key in after else {}
    if python and set(layer.glob("lib/python*/site-packages/*")) == packages:
        path = [folder for folder in variables.get("PATH", "").split(os.pathsep) if folder != str(layer / "bin")]
        variables["PATH"] = os.pathsep.join(path)
        if view.which("python", after.get("PATH")) == str(layer / "bin/python"):
            return python, variables
    elif python:
        await ctx.node.in_thread(lambda: virtualenvs.wrap_base_commands(view, python, layer))
    return view.which("python", variables.get("PATH")) or python, variables


def _for_the_shell(script: Path, copy: Path) -> Path:
    """A shell would take a byte-order mark for a command, and a carriage return for the end of a variable's value."""
    data = script.read_bytes()
    plain = files.decode(data, "surrogateescape").replace("\r\n", "\n").encode(errors="surrogateescape")
    if plain == data:
        return script
    copy.write_bytes(plain)
    return copy
