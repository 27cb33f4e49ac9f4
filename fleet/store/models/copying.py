"""Copying a committed checkpoint to the models' root, where it is an ordinary checkpoint with another id."""

import contextlib
import json
import os
from collections.abc import Iterator

from fleet.model import layout
from fleet.model.errors import DamagedCheckpointError, MissingObjectError, SpecError, StorageError
from fleet.store.checkpoints import block_hashes, manifests
from fleet.store.documents import Document
from fleet.store.objects import between
from fleet.store.objects.folder import Folder
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import in_parallel


def locate(path: str) -> tuple[Storage, Document]:
    """The root and the manifest of the committed checkpoint whose path is exactly this."""
    located = manifests.locate(path) if "://" in path or path.startswith("/") else None
    if not located or layout.join(located[0].url, layout.slot(located[1]["id"]), located[1]["folder"]) != path:
        raise MissingObjectError(f"there is no committed checkpoint at {path}; `fleet checkpoints` has paths")
    if not located[1]["files"]:
        raise SpecError(f"checkpoint {path} has no files, so it cannot be a model")
    return located


def copy(source: Storage, manifest: Document, target: Storage, copy_id: str) -> None:
    """The manifest is written last, and only if the copy is whole and the source has not changed meanwhile."""
    slot, copy_slot = layout.slot(manifest["id"]), layout.slot(copy_id)
    with _noticing_deletion(source, manifest):
        stored = source.describe_folder(slot)
        _require_sound(manifest, manifests.why_not_intact(source, manifest["id"]))
        wanted = {file["key"] for file in manifest["files"]} | {f"{manifest['folder']}/{layout.METADATA_FILE}"}
        wanted |= {block_hashes.key(slot, file["sha256"]).removeprefix(f"{slot}/") for file in manifest["files"]}
        keys = sorted(wanted & stored.keys())
        _require_sound(manifest, next((f"{key} leads out of it" for key in keys if ".." in key.split("/")), None))
        if isinstance(source, Folder):
            _require_no_links(manifest, layout.join(source.url, slot), [manifest["folder"], *keys])
        in_parallel(lambda key: between.copy(source, f"{slot}/{key}", target, f"{copy_slot}/{key}"), keys)
        _require_sound(manifest, manifests.why_altered(source, manifest["id"]))
    copied = {**manifest, "id": copy_id, "metrics": json.dumps(manifest["metrics"])}
    del copied["path"]
    if problem := manifests.find_damage(target, copied):
        raise StorageError(f"the copy of {manifest['path']} is not whole: {problem}")
    target.put(layout.manifest(copy_id), json.dumps(copied).encode())


@contextlib.contextmanager
def _noticing_deletion(source: Storage, manifest: Document) -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        if error.transient or source.exists(layout.manifest(manifest["id"])):
            raise
        raise MissingObjectError(f"checkpoint {manifest['path']} was deleted while it was being copied") from None


def _require_sound(manifest: Document, problem: str | None) -> None:
    if problem:
        raise DamagedCheckpointError(f"checkpoint {manifest['path']} is damaged: {problem}")


def _require_no_links(manifest: Document, slot: str, keys: list[str]) -> None:
    """Fleet stores none. What one leads to may be deleted, or be a file that only the server is allowed to read."""
    real = os.path.realpath(slot)
    link = next((key for key in keys if os.path.realpath(f"{slot}/{key}") != f"{real}/{key}"), None)
    _require_sound(manifest, link and f"{link} is a link")
