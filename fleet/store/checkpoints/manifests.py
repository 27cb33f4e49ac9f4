"""Committing, finding and deleting checkpoints in storage. Writing a checkpoint's manifest commits it."""

import contextlib
import functools
import json
import math
import os
import socket
from collections.abc import Collection, Iterable
from dataclasses import replace

from fleet.model import codec, layout, rank_files
from fleet.model.checkpoints import Contents, Manifest, Part
from fleet.model.errors import DamagedCheckpointError, MissingObjectError, StorageError
from fleet.store import documents
from fleet.store.checkpoints import part_lists
from fleet.store.documents import Document
from fleet.store.objects import transfers
from fleet.store.objects.folder import Folder
from fleet.store.objects.listing import Stat
from fleet.store.objects.storage import Storage, open_storage
from fleet.store.objects.transfers import in_parallel


def require_mounted(anchor: str | None) -> None:
    """Raise unless the job's `submitted.json` is visible, since an empty mount point looks like empty storage."""
    if anchor and "://" not in anchor and not os.path.exists(anchor):
        raise StorageError(
            f"the coordinator on {socket.gethostname()} cannot see {anchor}; mount the job's storage there",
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


def publish(root: Storage, manifest: Manifest, parts: tuple[Part, ...] = ()) -> Contents:
    """Gather every rank's files into one folder that any tool can read, and commit it by writing the manifest.

    If `parts` are given, the manifest's files are theirs, and nothing is written unless they have every shard.
    """
    slot, record, contents = layout.slot(manifest.id), layout.manifest(manifest.id), Contents()
    try:
        if parts:
            merged, contents = rank_files.union(part_lists.with_files(root, manifest.id, parts))
            if contents.absent:
                return contents
            manifest = replace(manifest, files=merged)
        document = json.loads(codec.encode(manifest))
        _gather(root, document)
        problem = find_damage(root, document)
    except MissingObjectError as error:
        if root.exists(record):  # Another leader has done all this, and removed the parts.
            paths = (file["path"] for file in read(root, manifest.id)["files"])
            return Contents(has_rank_files=rank_files.any_owned(paths))
        problem = str(error)
    if problem:
        # A network file system can take a minute to show one host what another has written. But a Redis that has lost
        # its last writes also asks again for commits that retention has since replaced, and those files are gone.
        attempt = f"{layout.segment(manifest.job_id)}.{manifest.attempt}."
        replaced = any(name.startswith(attempt) and name > manifest.id for name in ids(root))
        raise StorageError(
            f"the coordinator does not see what the nodes stored in {layout.join(root.url, slot)}: {problem}; "
            "check that every host has this storage mounted",
            transient=isinstance(root, Folder) and not replaced,
        )
    if isinstance(root, Folder) and not manifest.files:
        root.make_folder(f"{slot}/{manifest.folder}")
    root.put(record, json.dumps(document).encode())
    if parts or manifest.ranks != [0]:
        with contextlib.suppress(StorageError):  # Parts that stay behind are deleted with the checkpoint.
            # These are `layout.PARTS`, and the first release's `.rankN`.
            left = [name for name in root.children(slot) if name.startswith(".rank")]
            in_parallel(lambda name: root.delete_folder(f"{slot}/{name}"), left)
    return contents


def _gather(root: Storage, manifest: Document) -> None:
    """Copy each file that is not at its final key there, and correct the manifest.

    Links give a file several names. In a folder they become hard links, and in a bucket they share a key.
    """
    slot, final_keys, copies = layout.slot(manifest["id"]), dict[str, str](), dict[str, str]()
    for file in manifest["files"]:
        source, key = file["key"], f"{manifest['folder']}/{file['path']}"
        first = final_keys.setdefault(source, key)
        file["key"] = key if isinstance(root, Folder) else first
        if file["key"] != source:
            copies[file["key"]] = source
    if taken := copies.keys() & final_keys.keys():  # The names were compared without a part that came later.
        raise StorageError(f"{min(taken)} in {layout.join(root.url, slot)} already holds another rank's file")
    in_parallel(lambda key: root.copy(f"{slot}/{copies[key]}", f"{slot}/{key}"), copies, transfers.SMALL_REQUESTS)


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
    manifest["metrics"] = json.loads(manifest["metrics"])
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


def exists(path: str) -> bool:
    """Whether there are files at `path`, or a checkpoint that was committed without any."""
    if open_storage(path).children(""):
        return True
    located = locate(path)
    return located is not None and not located[1]["files"]
