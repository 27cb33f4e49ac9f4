"""Lends Fleet's library to an image or a locked environment that lacks it, so that neither has to install Fleet.

The loan is a folder on PYTHONPATH. It has only packages that the environment lacks, so it replaces none.
"""

import functools
import hashlib
import importlib.metadata
import json
import os
import shutil
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from fleet.model.version import VERSION
from fleet.system import files, processes, versions
from workers.environments.commands import Runner
from workers.errors import SetupError

_FOR_RANKS = ("cloudpickle", "psutil", "threadpoolctl", "xxhash")
"""All that `fleet.train` and Trials import, besides torch and numpy."""
_NEVER = ("torch", "numpy")
_OLDEST_FORKED = {"python": (3, 10), "torch": (2, 2)}
_PROBE = """
import importlib.util, json, sys
def found(read):
    try:
        return read()
    except Exception:
        return None
missing = [name for name in sys.argv[1:] if importlib.util.find_spec(name) is None]
torch = found(lambda: importlib.import_module("importlib.metadata").version("torch"))
fleet = found(lambda: importlib.import_module("fleet").__version__)
print(json.dumps(["%d.%d" % sys.version_info[:2], torch, fleet, missing]))
"""

_copying = threading.Lock()


@dataclass(frozen=True)
class Loan:
    folder: Path
    python_version: str
    lack: str
    """Why Fleet's own code cannot run ranks in this environment, or an empty string."""
    forks: bool


_known: dict[tuple[str, str, bool], Loan] = {}


async def lend(runner: Runner, python: str) -> Loan:
    ctx = runner.ctx
    key = runner.view.digest, python, ctx.spec.function is not None
    if key in _known and _known[key].folder.exists():
        return _known[key]
    # A pickled function may use any part of Fleet, such as datasets.
    offered = await ctx.node.in_thread(lambda: _modules(tuple(versions.REQUIRED) if key[2] else _FOR_RANKS))
    said = await runner.check([python, "-c", _PROBE, "fleet", "numpy", *offered], f"{python} does not work")
    try:
        version, torch, installed, missing = json.loads(said.text.splitlines()[-1])
    except (ValueError, IndexError):
        raise SetupError(f"{python} is not a Python interpreter", local=True) from None
    is_ours = version == "{}.{}".format(*sys.version_info)
    lent = [name for name in missing if name in offered and (is_ours or offered[name][1])]
    lacks = (
        (not versions.supports("python", version), f"it is Python {version}"),
        ("fleet" not in missing and installed != VERSION, "it has another version of fleet-train"),
        (not (torch and versions.supports("torch", torch)), f"it has {f'torch {torch}' if torch else 'no torch'}"),
        *((name in missing and name not in lent, f"it lacks {name}") for name in ("numpy", *_FOR_RANKS)),
    )
    paths = [offered[name][0] for name in lent]
    with_fleet = "fleet" in missing and versions.supports("python", version)
    folder = await ctx.node.in_thread(lambda: _copy(ctx.node.folder / "library", paths, with_fleet))
    forks = all(
        versions.release(has or "0") >= _OLDEST_FORKED[name] for name, has in (("python", version), ("torch", torch))
    )
    _known[key] = Loan(folder, version, next((text for holds, text in lacks if holds), ""), forks)
    return _known[key]


@functools.cache
def _modules(wanted: tuple[str, ...]) -> dict[str, tuple[Path, bool]]:
    """The top-level modules of these distributions and their own requirements, and whether any Python can use each."""
    found, ahead = {}, [name for name in wanted if name not in _NEVER]
    for name in ahead:
        distribution = importlib.metadata.distribution(name)
        paths = [path for path in distribution.files or () if path.suffix in (".py", ".so") and ".." not in path.parts]
        is_portable = not any(".cpython-" in path.name and path.suffix == ".so" for path in paths)
        for top in {path.parts[0] for path in paths}:
            found[top.partition(".")[0]] = Path(str(distribution.locate_file(top))), is_portable
        for needed in map(Requirement, distribution.requires or ()):
            if needed.name not in (*ahead, *_NEVER) and (not needed.marker or needed.marker.evaluate({"extra": ""})):
                ahead.append(needed.name)
    return found


def _copy(parent: Path, paths: list[Path], with_fleet: bool) -> Path:
    """Links would not do: the worker's site-packages is not in a container, and the image may have its own there."""
    folder = parent / hashlib.sha256(repr((sorted(paths), with_fleet)).encode()).hexdigest()[:16]
    with _copying:
        if not folder.exists():
            shutil.rmtree(new := parent / "new", ignore_errors=True)
            new.mkdir(parents=True)
            for path in paths:
                if path.is_dir():
                    shutil.copytree(path, new / path.name, copy_function=files.link_or_copy)
                else:
                    files.link_or_copy(path, new / path.name)
            if with_fleet:
                (new / "fleet").symlink_to(os.path.join(processes.INSTALL_ROOT, "fleet"))
            new.rename(folder)
    return folder
