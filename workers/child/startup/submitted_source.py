"""Makes a job that runs in its submitter's folder read its source as it was submitted.

Files keep their real paths, so whatever a program finds or writes beside `__file__` is where it expects. Only the
contents of a file that has since been edited or deleted come from the snapshot (see fleet/local/source_snapshot.py). A
file that the job itself has written is read from the folder (see own_writes.py).
"""

from __future__ import annotations

import builtins
import io
import marshal
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

from . import own_writes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

SOURCE, CONFIG, OTHER = "source", "config", "other"

_open = open
_active: _Submitted | None = None


class Snapshot:
    def __init__(self, file: str) -> None:
        self.file = file
        with _open(file, "rb") as opened:
            size = int.from_bytes(opened.read(8), "big")
            self.index: dict[str, tuple[str, int, int, int]] = marshal.loads(opened.read(size))
        """By its path, each file's kind, offset, size and time of last change."""
        self._start = 8 + size
        self.folders: set[str] = set()
        for path in self.index:
            while (path := os.path.dirname(path)) not in self.folders:
                self.folders.add(path)
        self.names = {path.rpartition("/")[2] for path in (*self.index, *self.folders)}

    def read(self, path: str) -> bytes:
        _, offset, size, _ = self.index[path]
        with _open(self.file, "rb") as opened:
            opened.seek(self._start + offset)
            return opened.read(size)

    def has_changed(self, path: str) -> bool:
        _, _, size, changed_ns = self.index[path]
        try:
            status = os.stat(path)
            if (status.st_size, status.st_ctime_ns) == (size, changed_ns):
                return False
            with _open(path, "rb") as opened:
                return opened.read(size + 1) != self.read(path)
        except OSError:
            return True


def install(file: str) -> None:
    global _active
    try:
        _active = submitted = _Submitted(file)
    except FileNotFoundError:  # The job has ended, and this process was started by something that it left behind.
        return
    get_data, get_code, open_code = SourceFileLoader.get_data, SourceFileLoader.get_code, io.open_code

    def get_submitted_data(loader: SourceFileLoader, path: str) -> bytes:
        data = submitted.replacement(path, SOURCE)
        return get_data(loader, path) if data is None else data

    def get_submitted_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        """Bypass the cached bytecode, which belongs to the file on the disk."""
        data = submitted.replacement(loader.path, SOURCE)
        return get_code(loader, name) if data is None else loader.source_to_code(data, loader.path)

    def open_submitted_code(path: str) -> Any:
        """A child that multiprocessing has spawned reads the main script through this."""
        data = submitted.replacement(path, SOURCE)
        return open_code(path) if data is None else io.BytesIO(data)

    SourceFileLoader.get_data = get_submitted_data  # type: ignore[method-assign,assignment]
    SourceFileLoader.get_code = get_submitted_code  # type: ignore[method-assign,assignment]
    io.open_code = open_submitted_code
    sys.meta_path.insert(sys.meta_path.index(PathFinder), submitted)
    if any(entry[0] == CONFIG for entry in submitted.index.values()):
        builtins.open = io.open = _ConfigOpener(submitted)


def follow_job() -> None:
    if _active:
        _active.writes.belong_to(os.environ.get("FLEET_JOB_ID", ""), os.environ.get("RANK", ""))


def restart_if_script_changed(runner: str) -> None:
    """The interpreter reads its main script where no hook can reach, so it is started again with `runner` for that."""
    if _active and _active.replacement(sys.argv[0], SOURCE) is not None:
        given = getattr(sys, "orig_argv", [sys.executable, *sys.argv])
        os.execv(sys.executable, [sys.executable, *given[1 : -len(sys.argv)], runner, *sys.argv])


def run_script() -> None:
    runner = sys.argv.pop(0)
    path = os.path.abspath(sys.argv[0])
    if sys.path[0] == os.path.dirname(os.path.realpath(runner)):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    loader = SourceFileLoader("__main__", path)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


class _Submitted(Snapshot):
    def __init__(self, file: str) -> None:
        super().__init__(file)
        self.writes = own_writes.watch(self)
        self._told: set[str] = set()

    def replacement(self, given: str, kind: str) -> bytes | None:
        """What to read in place of the file, if anything."""
        path = self._find(given)
        if path is None or self.index[path][0] != kind or not self.has_changed(path):
            return None
        if self.writes.includes(path):
            return None
        if path not in self._told:
            self._told.add(path)
            print(f"fleet: {path} has changed; this job uses it as it was submitted", file=sys.stderr)
        data = self.read(path)
        if kind == SOURCE:
            _show_in_tracebacks(given, data)
        return data

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Finds a module that has been deleted or moved, where Python would have found it."""
        last = name.rpartition(".")[2]
        if last not in self.names and f"{last}.py" not in self.names:
            return None
        entries = [entry for entry in (sys.path if path is None else path) if isinstance(entry, str)]
        for position, entry in enumerate(entries):
            stem = os.path.join(os.path.abspath(entry), last)
            for file in (f"{stem}/__init__.py", f"{stem}.py"):
                if known := self._find(file):
                    earlier = PathFinder.find_spec(name, entries[:position])
                    if os.path.exists(file) or (earlier and earlier.origin) or self.writes.includes(known):
                        return None
                    spec = ModuleSpec(name, SourceFileLoader(name, file), origin=file)
                    spec.has_location = True
                    spec.submodule_search_locations = None if file == f"{stem}.py" else [stem]
                    return spec
            is_gone = not os.path.exists(stem) and os.path.realpath(stem) in self.folders
            if is_gone and not (PathFinder.find_spec(name, entries) or self.writes.includes(os.path.realpath(stem))):
                spec = ModuleSpec(name, None, is_package=True)
                spec.submodule_search_locations = [stem]
                return spec
        return None

    def _find(self, given: str) -> str | None:
        folder, name = os.path.split(given)
        if name not in self.names:
            return None
        path = os.path.join(os.path.realpath(folder), name)
        return path if path in self.index else None


class _ConfigOpener:
    """Replaces `open`. A plain function would become a method in any class that holds it."""

    def __init__(self, submitted: _Submitted) -> None:
        self._submitted = submitted

    def __call__(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if isinstance(file, (str, os.PathLike)) and mode in ("r", "rt", "rb"):
            data = self._submitted.replacement(os.fsdecode(file), CONFIG)
            if data is not None:
                import tempfile

                with tempfile.NamedTemporaryFile() as copy:
                    copy.write(data)
                    copy.flush()
                    options["opener"] = lambda _, flags: os.open(copy.name, flags)
                    return _open(file, mode, *arguments, **options)
        return _open(file, mode, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(_open, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, ("open",)


def _show_in_tracebacks(path: str, data: bytes) -> None:
    """`inspect` reads from the same cache, and TorchScript and Triton compile what it gives them."""
    import linecache
    import traceback
    from importlib.util import decode_source

    linecache.cache[path] = len(data), None, io.StringIO(decode_source(data)).readlines(), path
    if sys.excepthook is sys.__excepthook__:  # Before Python 3.13 it reads the file on the disk.
        sys.excepthook = traceback.print_exception
