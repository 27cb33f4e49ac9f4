"""A private copy of the source that a job on the local fleet may import, as it is when the job is submitted.

Such a job runs in its submitter's folder, perhaps days later. workers/child/startup/submitted_source.py reads the copy.
"""

import contextlib
import itertools
import marshal
import os
import re
import stat
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from fleet.model import limits
from fleet.model.spec import JobSpec
from fleet.system import files, processes

_MOST_ENTRIES = 20_000
"""After this many entries outside packages, only packages are searched, since the rest is most likely data."""
_FIRST_ENTRIES = 2_000
"""A folder with no source among this many entries holds data."""
_LARGEST_FILE = 4 * limits.MIB
_NOT_SOURCE = {"__pycache__", "node_modules", "site-packages", "dist-packages"}
_SETTINGS = (".yaml", ".yml", ".toml", ".gin", ".ini", ".cfg", ".jsonnet")
_CONFIG_NAME = re.compile(r"conf(igs?|s)?|cfgs?|(hyper|h)?params|settings")
_CLOCK_TICK_NS = 2 * 10**9
"""A file that changed this recently could change again without its times showing it."""


def write(target: Path, spec: JobSpec, import_path: Iterable[str], skip: Path) -> None:
    """`import_path` is where the submitter imports its own modules from. `skip` is a folder of Fleet's own."""
    folder = spec.working_dir
    named = [os.path.join(folder, word) for word in _words(spec.command or [])] if folder else []
    named = [path for path in named if os.path.isfile(path)]
    named += _named_in_scripts(named, folder or "")
    roots = [folder] if folder else []
    roots += [os.path.dirname(os.path.realpath(path)) for path in named if path.endswith(".py")]
    search_path = spec.env.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep)
    roots += filter(os.path.isabs, (os.path.join(folder or "", entry) for entry in search_path))
    roots += [entry for entry in import_path if os.path.isabs(entry) and entry != processes.INSTALL_ROOT]
    own = {os.path.realpath(path) for path in (str(skip), f"{processes.INSTALL_ROOT}/fleet", "/")}

    kinds = dict(_search(roots, own))
    if spec.function or spec.sweep:
        kinds |= dict.fromkeys(_imported(), "source")
    for path in named:
        if path.endswith(_SETTINGS) or (path.endswith(".json") and "conf" in os.path.basename(path)):
            kinds[_real(path)] = "config"
        elif path.endswith(".py"):
            kinds[_real(path)] = "source"
        elif _is_script(path):
            kinds[_real(path)] = "other"
    _store(target, kinds)


def start_write_log(folder: Path, earlier: Iterable[Path]) -> None:
    """See `startup/own_writes.py`. Hard links keep the logs of the `earlier` jobs, which end before this one."""
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / "log").touch()
    for other in earlier:
        try:
            for name in os.listdir(other):
                if name.startswith("log"):
                    with contextlib.suppress(FileExistsError):
                        os.link(other / name, folder / (f"log-{other.name}" if name == "log" else name))
        except FileNotFoundError:  # That job came through the queue and keeps no log of what it writes.
            with contextlib.suppress(FileExistsError):
                os.symlink(str(time.time_ns()), folder / "unwatched-earlier-")


def _words(command: list[str]) -> set[str]:
    """Whatever in the command could be a file's name, as in `--config=a.yaml` or `sh -c 'python a.py'`."""
    return {*command, *(part for word in command for part in re.split(r"""[\s=;,'"]+""", word))}


def _named_in_scripts(paths: list[str], folder: str) -> list[str]:
    """The files of settings that these shell scripts name."""
    words: set[str] = set()
    for path in paths:
        if path.endswith(".sh"):
            with contextlib.suppress(OSError), open(path, "rb") as script:
                words |= _words([os.fsdecode(script.read(_LARGEST_FILE))])
    named = (os.path.join(folder, word) for word in words if word.endswith(_SETTINGS))
    return list(filter(os.path.isfile, named))


def _search(roots: list[str], seen: set[str]) -> Iterator[tuple[str, str]]:
    """Yields each source or config file with its kind, those nearest to a root first."""
    waiting, entries_left = deque((root, 0, False) for root in roots), _MOST_ENTRIES
    while waiting:
        folder, depth, is_config = waiting.popleft()
        folder = os.path.realpath(folder)
        is_package = os.path.exists(f"{folder}/__init__.py")
        if folder in seen or (depth and not is_package and entries_left <= 0):
            continue
        seen.add(folder)
        entries = _list(folder, whole=is_package or not depth)
        entries_left -= 0 if is_package else len(entries)
        if any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries) and depth:
            continue
        if len(entries) == _FIRST_ENTRIES and depth and not is_package:
            continue
        for entry in entries:
            stem, suffix = os.path.splitext(entry.name)
            names_config = depth <= 1 and _CONFIG_NAME.fullmatch(stem) is not None
            if suffix == ".py":
                yield entry.path, "source"
            elif suffix == ".sh":
                yield entry.path, "other"
            elif (is_config and suffix in (*_SETTINGS, ".json")) or (
                names_config and not depth and suffix in _SETTINGS
            ):
                yield entry.path, "config"
            elif not suffix and not stem.startswith(".") and stem not in _NOT_SOURCE and os.path.isdir(entry):
                waiting.append((entry.path, depth + 1, is_config or names_config))


def _list(folder: str, *, whole: bool) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            entries = list(itertools.islice(listing, _FIRST_ENTRIES))
            if whole or any(entry.name.endswith(".py") for entry in entries):
                entries += listing
            return entries
    except OSError:
        return []


def _imported() -> Iterator[str]:
    """The submitter's own modules, wherever an editable install or an import hook has found them."""
    installed = (f"{os.path.dirname(os.__file__)}/", f"{processes.INSTALL_ROOT}/fleet/")
    for module in list(sys.modules.values()):
        path = vars(module).get("__file__") if type(module) is type(sys) else None
        is_source = isinstance(path, str) and path.endswith(".py")
        if path and is_source and "-packages/" not in path and not path.startswith(installed):
            yield _real(path)


def _real(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def _is_script(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return path.endswith(".sh") or file.read(2) == b"#!"
    return False


def _store(target: Path, kinds: dict[str, str]) -> None:
    """Write the index's length, the index and the files, in a form that any Python can read without an import."""
    index, contents, offset = {}, [], 0
    for path, kind in kinds.items():
        with contextlib.suppress(OSError):
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode) and status.st_size <= min(_LARGEST_FILE, limits.CODE_BYTES - offset):
                with open(path, "rb", buffering=0) as file:
                    contents.append(data := file.read())
                settled = time.time_ns() - status.st_ctime_ns > _CLOCK_TICK_NS
                index[path] = kind, offset, len(data), status.st_ctime_ns if settled else 0
                offset += len(data)
    header = marshal.dumps(index, 4)
    with files.replacing(target, mode=0o600) as temporary, temporary.open("wb") as stored:
        stored.writelines([len(header).to_bytes(8), header, *contents])
