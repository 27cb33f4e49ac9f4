"""Reading a checkpoint's files from storage, whole or by range. Each byte is read once, and checked as it arrives."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from typing import Protocol

from fleet.model import layout, rank_files
from fleet.model.errors import DamagedCheckpointError, MissingObjectError
from fleet.store.checkpoints import block_hashes, folder_details, manifests, plain_folders
from fleet.store.checkpoints.block_hashes import BLOCK_BYTES
from fleet.store.documents import Document
from fleet.store.objects import transfers
from fleet.store.objects.folder import Folder
from fleet.store.objects.storage import open_storage
from fleet.store.objects.transfers import in_parallel
from fleet.system import files

_READS = 2
"""A bad read may be the network's fault, and calling a checkpoint damaged loses its training, so read it again."""
_BLOCKS_IN_A_REQUEST = 64

Cached = Callable[[str, Path], bool]
"""Takes a SHA-256 and a path, and may put that file there without a download."""
InPlace = Callable[[str], str | None]
"""Takes a key, and says where a rank can read that file without a copy, if anywhere."""
Span = tuple[int, int]
"""An offset and a length."""


class Source(Protocol):
    """What a restore needs of `Storage`."""

    def get(self, key: str) -> bytes: ...

    def get_file(self, key: str, target: Path) -> None: ...

    def read_span(self, key: str, span: range, size: int, write: Callable[[bytes, int], object]) -> bool: ...


@dataclass
class _File:
    name: str
    size: int
    sha256: str
    key: str
    lock: threading.Lock = field(default_factory=threading.Lock)
    is_whole: bool = False
    hashes: bytes | None = None
    """Empty if storage has none for it."""
    copied: set[int] = field(default_factory=set)
    """The blocks that its partial copy has."""
    checked: set[int] = field(default_factory=set)
    """The blocks that have been checked in place."""


class Restore:
    """Brings a committed checkpoint into `target`, bit by bit. Any thread may call it.

    A file appears in `target` only when it is whole. Parts of files are kept beside it, in sparse files.
    """

    def __init__(
        self, path: str, root: Source, manifest: Document, target: Path, cached: Cached | None, in_place: InPlace
    ) -> None:
        self._path, self._root, self._target, self._cached, self._in_place = path, root, target, cached, in_place
        self._slot, self._folder = layout.slot(manifest["id"]), manifest["folder"]
        self._files = {
            each["path"]: _File(each["path"], each["size"], each["sha256"], f"{self._slot}/{each['key']}")
            for each in manifest["files"]
        }
        self.sizes = {name: file.size for name, file in self._files.items()}
        self.metrics = dict(manifest["metrics"])

    def is_in_place(self, name: str) -> bool:
        return self._in_place(self._files[name].key) is not None

    def names_for(self, ranks: Collection[int] | None) -> list[str]:
        """Every file but other ranks' own."""
        return [name for name in self._files if ranks is None or rank_files.owner(name) in (None, *ranks)]

    def missing_bytes(self, names: Iterable[str]) -> int:
        wanted = (self._files[name] for name in names if not self._files[name].is_whole)
        return sum(max(0, file.size - BLOCK_BYTES * len(file.copied)) for file in wanted)

    def fetch(self, names: Collection[str]) -> None:
        """Put these files in the target folder."""
        transfers.expect("reading", self.missing_bytes(names))
        in_parallel(self._fetch, [self._files[name] for name in names])

    def fetch_metadata(self) -> None:
        """A user may change this one file after the commit, so the manifest does not vouch for it."""
        with contextlib.suppress(MissingObjectError):
            name = layout.METADATA_FILE
            self._root.get_file(f"{self._slot}/{self._folder}/{name}", self._target / name)

    def fetch_spans(self, wanted: dict[str, list[Span]]) -> dict[str, str]:
        """Return, for each name, a file in which those spans can be read. What is in place is not copied."""
        paths = in_parallel(lambda name: self._fetch_spans(self._files[name], wanted[name]), wanted)
        return dict(zip(wanted, paths, strict=True))

    def _fetch(self, file: _File) -> None:
        local = files.inside(self._target, file.name)
        with file.lock:
            if not (file.is_whole or self._take_from_cache(file, local) or self._assemble(file, local)):
                self._download(file, local)
            file.is_whole = True

    def _assemble(self, file: _File, local: Path) -> bool:
        """Read the file by its blocks, if it has their hashes."""
        blocks = range(block_hashes.count(file.size))
        if file.copied:
            if is_read := self._read_blocks(file, blocks, self._partial(file), file.copied):
                files.link_or_copy(self._partial(file), local)  # A rank may be about to open the other name.
            return is_read
        if not self._hashes(file):
            return False
        with contextlib.suppress(block_hashes.MismatchError), files.naming_errors(local):
            with files.replacing(local) as temporary:
                if not self._read_blocks(file, blocks, temporary, set()):
                    raise block_hashes.MismatchError
            return True
        return False

    def _fetch_spans(self, file: _File, spans: list[Span]) -> str:
        blocks = {n for start, size in spans for n in range(start // BLOCK_BYTES, block_hashes.count(start + size))}
        place = self._in_place(file.key)
        copy, done = (None, file.checked) if place else (self._partial(file), file.copied)
        with file.lock:
            if not file.is_whole and self._hashes(file):
                transfers.expect("reading", BLOCK_BYTES * len(blocks - done))
                if self._read_blocks(file, blocks, copy, done):
                    return place or str(copy)
        self._fetch(file)
        return str(files.inside(self._target, file.name))

    def _take_from_cache(self, file: _File, local: Path) -> bool:
        if not (self._cached and self._cached(file.sha256, local)):
            return False
        if files.sha256(local, transfers.record_progress) != file.sha256:
            local.unlink()
            return False
        transfers.record_bytes(file.size)
        return True

    def _hashes(self, file: _File) -> bytes:
        if file.hashes is None and file.size >= block_hashes.SMALLEST_FILE_BYTES:
            with contextlib.suppress(MissingObjectError):
                file.hashes = self._root.get(block_hashes.key(self._slot, file.sha256))
        file.hashes = file.hashes or b""
        return file.hashes

    def _read_blocks(self, file: _File, blocks: Iterable[int], path: Path | None, done: set[int]) -> bool:
        """Check the blocks that are not `done`, and copy them to any `path`. Return False if one is wrong."""
        if not (hashes := self._hashes(file)):
            return False
        with contextlib.ExitStack() as stack:
            copy = stack.enter_context(_open_for_blocks(path)) if path else None

            def read(run: range) -> None:
                checker = block_hashes.Checker(hashes, file.size)

                def take(data: bytes, offset: int) -> None:
                    checker.add(data, offset)
                    if copy:
                        files.write_at(copy, data, offset)

                span = range(run.start * BLOCK_BYTES, min(run.stop * BLOCK_BYTES, file.size))
                if copy:
                    files.reserve(copy, span)
                if not self._root.read_span(file.key, span, file.size, take):
                    raise block_hashes.MismatchError
                done.update(run)

            try:
                in_parallel(read, _runs(sorted(set(blocks) - done)), threads=10)
            except (block_hashes.MismatchError, MissingObjectError):
                file.hashes = b""
                return False
        return True

    def _partial(self, file: _File) -> Path:
        return files.inside(self._target.with_name(f"{self._target.name}.parts"), file.name)

    def _download(self, file: _File, local: Path) -> None:
        for reads_left in reversed(range(_READS)):
            try:
                self._root.get_file(file.key, local)
                if file.name != layout.METADATA_FILE:
                    _verify(self._path, file.name, file.size, file.sha256, local)
                return
            except MissingObjectError:
                raise DamagedCheckpointError(f"checkpoint {self._path} is damaged: {file.name} is missing") from None
            except DamagedCheckpointError:
                local.unlink()  # Otherwise the folder would look complete.
                if not reads_left:
                    raise


def begin(path: str, target: Path, *, committed: bool = False, cached: Cached | None = None) -> Restore | None:
    """Prepare to read the checkpoint at `path`. A plain folder of files has no manifest, and is copied at once."""
    target.mkdir(parents=True, exist_ok=True)
    if located := manifests.locate(path):
        root = located[0]
        return Restore(
            path, *located, target, cached, lambda key: f"{root.url}/{key}" if isinstance(root, Folder) else None
        )
    storage = open_storage(path)
    names, details = ([], None) if committed else plain_folders.describe(storage)
    if not names and (committed or not Path(path).is_dir()):
        raise DamagedCheckpointError(f"there is no checkpoint at {path}; it may have been deleted")
    manifests.require_committed(path)
    in_parallel(lambda name: storage.get_file(name, files.inside(target, name)), names)
    if details and names:
        (target / folder_details.FILE).write_bytes(details.encode())
    return None


def fetch(path: str, target: Path, *, committed: bool = False, ranks: Collection[int] | None = None) -> None:
    """Copy the checkpoint at `path` into `target`. With `ranks`, other ranks' own files are left out."""
    if restore := begin(path, target, committed=committed):
        restore.fetch(restore.names_for(ranks))
        restore.fetch_metadata()


def verify_in_place(path: str) -> None:
    """Check a committed checkpoint in a folder without copying it."""
    if located := manifests.locate(path):
        checked = [file for file in located[1]["files"] if file["path"] != layout.METADATA_FILE]
        in_parallel(lambda f: _verify(path, f["path"], f["size"], f["sha256"], Path(path, f["path"])), checked)
    elif Path(path).is_dir():
        manifests.require_committed(path)
    else:
        raise DamagedCheckpointError(f"there is no checkpoint at {path}; it may have been deleted")


def _verify(path: str, name: str, size: int, sha256: str, local: Path) -> None:
    if not local.is_file():
        problem = "is missing"
    elif (found := local.stat().st_size) != size:
        problem = f"has {found} bytes instead of {size}"
    elif files.sha256(local, transfers.record_progress) != sha256:
        problem = "does not match its hash"
    else:
        return
    raise DamagedCheckpointError(f"checkpoint {path} is damaged: {name} {problem}")


def _open_for_blocks(path: Path) -> FileIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileIO(os.open(path, os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW, 0o666), "w")


def _runs(blocks: list[int]) -> Iterator[range]:
    """Group sorted blocks into the runs of neighbours that one request each reads."""
    for _, group in itertools.groupby(enumerate(blocks), lambda pair: pair[1] - pair[0]):
        run = [block for _, block in group]
        for start in range(run[0], run[-1] + 1, _BLOCKS_IN_A_REQUEST):
            yield range(start, min(start + _BLOCKS_IN_A_REQUEST, run[-1] + 1))
