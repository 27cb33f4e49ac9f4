"""Finding, checking and deleting checkpoints in storage. A checkpoint is committed if it has a manifest."""

import contextlib
import functools
import math
import os
import re
import socket
from collections.abc import Collection, Iterable

from fleet.model import layout
from fleet.model.errors import DamagedCheckpointError, MissingObjectError, StorageError
from fleet.store import documents
from fleet.store.checkpoints import late_scores
from fleet.store.documents import Document
from fleet.store.objects.listing import Stat
from fleet.store.objects.storage import Storage, open_storage
from fleet.store.objects.transfers import in_parallel

_IN_A_SLOT = re.compile(rf"(?P<root>.*)/checkpoints/(?P<id>{layout.CHECKPOINT_ID.pattern})(/.*)?")


def require_mounted(anchor: str | None, who: str = "the coordinator") -> None:
    """Raise unless the job's `submitted.json` is visible, since an empty mount point looks like empty storage."""
    if anchor and "://" not in anchor and not os.path.exists(anchor):
        raise StorageError(
            f"{who} on {socket.gethostname()} cannot see {anchor}; mount the job's storage there",
            transient=True,
        )


def find_damage(root: Storage, manifest: Document, committed_at: float = math.inf) -> str | None:
    """Describe the first file that is missing, has the wrong size, or has been changed since `committed_at`.

    Reading every file would cost as much as a restore, so only files that were written after that time are hashed.
    """
    slot = layout.slot(manifest["id"])
    stored = root.describe_folder(slot)
    for file in (file for file in manifest["files"] if file["path"] != layout.METADATA_FILE):
        if file["key"] not in stored:
            return f"{file['path']} is missing"
        if (found := stored[file["key"]]).size != file["size"]:
            return f"{file['path']} has {found.size} bytes instead of {file['size']}"
        if found.modified > committed_at and _sha256(root.url, f"{slot}/{file['key']}", found) != file["sha256"]:
            return f"{file['path']} does not match its hash"
    return None


@functools.lru_cache(maxsize=1 << 14)
def _sha256(root: str, key: str, version: Stat) -> str:
    """The best checkpoint is checked before every deletion, and each version of a file need be read only once."""
    return open_storage(root).sha256(key)


def why_not_intact(root: Storage, checkpoint_id: str) -> str | None:
    try:
        return find_damage(root, read(root, checkpoint_id), root.stat(layout.manifest(checkpoint_id)).modified)
    except (MissingObjectError, documents.DamagedError):
        return "its manifest is missing or damaged"


def why_altered(root: Storage, checkpoint_id: str) -> str | None:
    """As `why_not_intact`, but None if there is no manifest: the checkpoint is then uncommitted or half deleted."""
    return why_not_intact(root, checkpoint_id) if root.exists(layout.manifest(checkpoint_id)) else None


def discard(root: Storage, checkpoint_id: str) -> None:
    """The manifest goes first, so that a half-deleted checkpoint is never found."""
    root.delete(layout.manifest(checkpoint_id))
    root.delete_folder(layout.slot(checkpoint_id))


def discard_uncommitted(root: Storage, job_id: str, attempts: Collection[int], keep: Collection[str]) -> None:
    """Delete these attempts' checkpoints that have no manifest, except for those in `keep`."""
    mine = {(layout.segment(job_id), str(attempt)) for attempt in attempts}
    for name in root.children("checkpoints"):
        match = layout.CHECKPOINT_ID.fullmatch(name)
        if match and match.groups() in mine and name not in keep and not root.exists(layout.manifest(name)):
            root.delete_folder(layout.slot(name))


def read(root: Storage, checkpoint_id: str) -> Document:
    key = layout.manifest(checkpoint_id)
    manifest = documents.parse(root.get(key), f"the manifest {layout.join(root.url, key)}")
    manifest["path"] = layout.join(root.url, layout.slot(checkpoint_id), manifest["folder"])
    manifest["metrics"] = late_scores.metrics_of(root, manifest)
    return manifest


def ids(root: Storage) -> list[str]:
    return [name.removesuffix(".json") for name in root.children("manifests") if name.endswith(".json")]


def read_all(root: Storage, checkpoint_ids: Iterable[str] | None = None) -> list[Document]:
    """These manifests or else all, oldest first. One that is damaged, or is deleted while we read, is left out."""

    def attempt(checkpoint_id: str) -> Document | None:
        with contextlib.suppress(MissingObjectError, documents.DamagedError):
            return read(root, checkpoint_id)
        return None

    found = filter(None, in_parallel(attempt, ids(root) if checkpoint_ids is None else checkpoint_ids))
    return sorted(found, key=lambda manifest: (manifest["number"], manifest["time"]))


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


def require_committed(path: str) -> None:
    """Raise if `path`, which is about to be read as a plain folder, is in a checkpoint that has lost its manifest."""
    if not (match := _IN_A_SLOT.fullmatch(path)) or match["root"].endswith(":/"):
        return
    root, key = open_storage(match["root"] or "/"), layout.manifest(match["id"])
    if not root.exists(key) and _is_root_of(root, match["id"]):
        raise DamagedCheckpointError(
            f"checkpoint {path} has no manifest ({layout.join(root.url, key)}), so its files may be incomplete: it is "
            "still being stored, was never committed, or is partly deleted. Take a path from `fleet checkpoints`, "
            "or copy the files to another folder to use them unchecked"
        )


def _is_root_of(root: Storage, checkpoint_id: str) -> bool:
    """Whether Fleet stored the checkpoint here. The path alone proves nothing: a user may download to one like it."""
    job = f"jobs/{layout.maker(checkpoint_id)}"
    return root.url.endswith(f"/{job}") or bool(root.children(job)) or any(map(layout.maker, ids(root)))


def exists(path: str) -> bool:
    """Whether there are files at `path`, or a checkpoint that was committed without any."""
    if open_storage(path).children(""):
        return True
    located = locate(path)
    return located is not None and not located[1]["files"]
