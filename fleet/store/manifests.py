"""Committed checkpoints in storage. A checkpoint is found by its manifest, and checked against it."""

import contextlib
import json
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from fleet.model import layout
from fleet.model.errors import DamagedCheckpointError, MissingObjectError, StorageError
from fleet.store import documents
from fleet.store.documents import Document
from fleet.store.storage import Storage, open_storage
from fleet.system import files

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(action: Callable[[T], R], items: Iterable[T]) -> list[R]:
    items = list(items)
    if len(items) < 2:
        return [action(item) for item in items]
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(action, items))


def publish(root: Storage, data: bytes) -> None:
    """Gather every rank's files into one folder, which any tool can read, and then write the commit record."""
    manifest = json.loads(data)
    slot, record = layout.slot(manifest["id"]), layout.manifest(manifest["id"])

    def gather(file: Document) -> None:
        if file["key"] != (key := f"{manifest['folder']}/{file['path']}"):
            root.copy(f"{slot}/{file['key']}", f"{slot}/{key}")
            file["key"] = key

    try:
        in_parallel(gather, manifest["files"] if len(manifest["ranks"]) > 1 else ())
    except MissingObjectError:
        if root.exists(record):
            return  # Another leader has done all this, and removed the parts.
        raise
    root.put(record, json.dumps(manifest).encode())
    with contextlib.suppress(StorageError):  # They would go with the checkpoint in the end.
        parts = [name for name in root.children(slot) if name.startswith(".rank")] if len(manifest["ranks"]) > 1 else []
        in_parallel(lambda name: root.delete_folder(f"{slot}/{name}"), parts)


def discard(root: Storage, checkpoint_id: str) -> None:
    """The manifest goes first, so that a half-deleted checkpoint is never found."""
    root.delete(layout.manifest(checkpoint_id))
    root.delete_folder(layout.slot(checkpoint_id))


def read(root: Storage, checkpoint_id: str) -> Document:
    key = layout.manifest(checkpoint_id)
    manifest = documents.parse(root.get(key), f"the manifest {layout.join(root.url, key)}")
    manifest["path"] = layout.join(root.url, layout.slot(checkpoint_id), manifest["folder"])
    manifest["metrics"] = json.loads(manifest["metrics"])
    return manifest


def ids(root: Storage) -> list[str]:
    return [name.removesuffix(".json") for name in root.children("manifests") if name.endswith(".json")]


def read_all(root: Storage) -> list[Document]:
    """Oldest first. A manifest that is damaged, or deleted while we read, is no checkpoint."""

    def attempt(checkpoint_id: str) -> Document | None:
        with contextlib.suppress(MissingObjectError, documents.DamagedError):
            return read(root, checkpoint_id)
        return None

    found = filter(None, in_parallel(attempt, ids(root)))
    return sorted(found, key=lambda manifest: (manifest["number"], manifest["time"]))


def score(metrics: Document, name: str | None) -> float | None:
    """The metric that ranks a checkpoint, if it can be ranked."""
    value = metrics.get(name) if name else None
    if not isinstance(value, int | float) or value != value:
        return None
    return float(max(-_LARGEST, min(_LARGEST, value)))


_LARGEST = math.nextafter(math.inf, 0)


def locate(path: str) -> tuple[Storage, Document] | None:
    """The manifest of the committed checkpoint at `path`, or None for a plain folder of files."""
    parts = path.rsplit("/", 3)
    if len(parts) < 4 or parts[1] != "checkpoints" or parts[0].endswith(":/"):
        return None
    root = open_storage(parts[0] or "/")
    try:
        return root, read(root, parts[2])
    except MissingObjectError:
        return None
    except documents.DamagedError as error:
        raise DamagedCheckpointError(str(error)) from None


def fetch(
    path: str, target: Path, *, committed: bool = False, cached: Callable[[str, Path], bool] | None = None
) -> Document:
    """Copy the checkpoint at `path` into `target`, checking every file of a committed one. Returns its metrics.

    `cached(sha256, file)` may supply a file without a download.
    """
    target.mkdir(parents=True, exist_ok=True)
    located = locate(path)
    if located is None:
        storage = open_storage(path)
        names = [] if committed else storage.keys("")
        if not names and (committed or not Path(path).is_dir()):
            raise DamagedCheckpointError(f"there is no checkpoint at {path}; it may have been deleted")
        in_parallel(lambda name: storage.get_file(name, files.inside(target, name)), names)
        return {}
    root, manifest = located
    slot = layout.slot(manifest["id"])

    def fetch_file(file: Document) -> None:
        local = files.inside(target, file["path"])
        if cached and cached(file["sha256"], local) and files.sha256(local) == file["sha256"]:
            return
        try:
            root.get_file(f"{slot}/{file['key']}", local)
        except MissingObjectError:
            raise DamagedCheckpointError(f"checkpoint {path} is damaged: {file['path']} is missing") from None
        if file["path"] != layout.METADATA_FILE:
            try:
                _verify(path, file, local)
            except DamagedCheckpointError:
                local.unlink()  # So that the folder does not pass for whole.
                raise

    in_parallel(fetch_file, manifest["files"])
    with contextlib.suppress(MissingObjectError):
        root.get_file(f"{slot}/{manifest['folder']}/{layout.METADATA_FILE}", target / layout.METADATA_FILE)
    return dict(manifest["metrics"])


def verify_in_place(path: str) -> None:
    """Check a committed checkpoint in a folder without copying it."""
    if located := locate(path):
        checked = [file for file in located[1]["files"] if file["path"] != layout.METADATA_FILE]
        in_parallel(lambda file: _verify(path, file, Path(path, file["path"])), checked)
    elif not Path(path).is_dir():
        raise DamagedCheckpointError(f"there is no checkpoint at {path}; it may have been deleted")


def _verify(path: str, file: Document, local: Path) -> None:
    if not local.is_file():
        problem = "is missing"
    elif (size := local.stat().st_size) != file["size"]:
        problem = f"has {size} bytes instead of {file['size']}"
    elif files.sha256(local) != file["sha256"]:
        problem = "does not match its hash"
    else:
        return
    raise DamagedCheckpointError(f"checkpoint {path} is damaged: {file['path']} {problem}")
