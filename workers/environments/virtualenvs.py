"""Builds a virtual environment for a job's requirements, once per machine, on top of an interpreter's packages."""

import contextlib
import json
import os
import shlex
import time
from dataclasses import dataclass, replace
from pathlib import Path

from fleet.model.version import VERSION
from workers.environments import build_folders
from workers.environments.commands import Runner
from workers.environments.views import View
from workers.errors import SetupError
from workers.node.secrets import for_pip

_ASK_AGAIN_S = 60.0
_PROBE = """
import importlib.util, json, site, sys
has = lambda name: importlib.util.find_spec(name) is not None
try:
    version = __import__("fleet").__dict__.get("__version__") if has("fleet") and has("torch") else None
except Exception:
    version = None
print(json.dumps(["%d.%d" % sys.version_info[:2], version, has("pip"), site.getsitepackages()]))
"""


@dataclass(frozen=True)
class InterpreterInfo:
    version: str
    has_fleet: bool
    has_pip: bool
    packages: list[str]


_known: dict[tuple[str, str], tuple[float, InterpreterInfo]] = {}


async def inspect(runner: Runner, python: str) -> InterpreterInfo:
    """Probe an interpreter. The answer is cached for restarts and trials."""
    asked_at, info = _known.get(key := (runner.view.digest, python), (0.0, None))
    may_change = not runner.ctx.spec.has_own_packages and time.monotonic() - asked_at > _ASK_AGAIN_S
    if info is None or (may_change and not info.has_fleet):
        said = await runner.check([python, "-c", _PROBE], f"{python} does not work")
        try:
            version, fleet_version, has_pip, packages = json.loads(said.text.splitlines()[-1])
        except (ValueError, IndexError):
            raise SetupError(f"{python} is not a Python interpreter", local=True) from None
        info = InterpreterInfo(version, fleet_version == VERSION, has_pip, packages)
        _known[key] = time.monotonic(), info
    return info


async def build(runner: Runner, base: str) -> str:
    """Return the interpreter of an environment that has the job's requirements."""
    ctx, info = runner.ctx, await inspect(runner, base)
    folder = build_folders.named(ctx, [base, info.version, ctx.spec.pip, *filter(None, [runner.view.digest])])
    runner = replace(runner, variables={**for_pip(), **runner.variables})

    async def install() -> None:
        ctx.note(f"installing the job's requirements on {ctx.node.name}, in {folder}")
        await create(runner, base, folder, needs_pip=True)
        (folder / "requirements.txt").write_text("".join(f"{line}\n" for line in ctx.spec.pip))
        pip = [str(folder / "bin/python"), "-m", "pip", "install", "--no-input", "--disable-pip-version-check"]
        # If pip reaches the index and still fails, it would fail on any node.
        command, doing = [*pip, "-r", str(folder / "requirements.txt")], "installing the job's requirements"
        await runner.check(command, "its requirements cannot be installed", doing=doing, local=False)
        await ctx.node.in_thread(lambda: wrap_base_commands(runner.view, base, folder))

    await build_folders.build_once(ctx, folder, install)
    return str(folder / "bin/python")


async def create(runner: Runner, base: str, folder: Path, *, needs_pip: bool) -> None:
    """Make an empty environment that also has the packages of `base`."""
    info = await inspect(runner, base)
    options = ["--without-pip"] if info.has_pip or not needs_pip else []
    # Python cannot find its library from an environment that was made through a link such as /usr/bin/python.
    maker = runner.view.real(base) if runner.view.container else base
    await runner.check([maker, "-m", "venv", *options, str(folder)], "venv failed")
    # --system-site-packages would skip over a base that is itself a virtual environment.
    present = [path for path in info.packages if runner.view.on_node(path).is_dir()]
    beneath = "".join(f"import site; site.addsitedir({path!r})\n" for path in present)
    (site_packages(folder) / "fleet-base.pth").write_text(beneath)


def site_packages(folder: Path) -> Path:
    return next(folder.glob("lib/python*/site-packages"))


def wrap_base_commands(view: View, python: str, folder: Path) -> None:
    """Wrap the base environment's commands, such as torchrun, which would otherwise run without the job's packages."""
    base, own = Path(python).parent, folder / "bin"
    for name in os.listdir(view.on_node(base)):
        with contextlib.suppress(OSError), view.on_node(base / name).open("rb") as file:
            opening = file.read(512)
            if opening.startswith(b"#!") and os.fsencode(base / "python") in opening:
                write_wrapper(own / name, [str(own / "python"), str(base / name)])


def write_wrapper(path: Path, command: list[str]) -> None:
    if not os.path.lexists(path):
        path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        path.chmod(0o755)
