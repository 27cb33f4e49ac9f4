"""Listing and deleting the files that Fleet wrote for a finished job. Files that a user put beside them are kept."""

import contextlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fleet.model import layout
from fleet.store import documents
from fleet.store.checkpoints import deletion_notices, manifests
from fleet.store.documents import Document
from fleet.store.jobs import catalog, names
from fleet.store.jobs.history import FINAL_RECORD, is_trial
from fleet.store.objects.folder import Folder
from fleet.store.objects.listing import Stat
from fleet.store.objects.storage import Storage, open_storage
from fleet.store.objects.transfers import in_parallel
from fleet.store.redis import keys

_MANIFEST_COPY = ".removed.json"
"""A copy of a deleted manifest, kept in the checkpoint's folder to tell Fleet's files from those that a user added."""

_BOOKKEEPING = re.compile(r"\.(ranks|rank\d+|blocks|validation)/")
"""What Fleet keeps in a checkpoint's slot that the manifest does not list."""

_HISTORY = re.compile(r"(?:log|results|profile)(?:\.summary\.json|/\d{12}-\d{12}\.[\w.]+)")
_OTHERS = re.compile(
    r"(?:live|submitted|sweep|space|inputs)\.json|definition\.pkl|snapshot\.pkl|return\.\d+\.pkl"
    r"|outputs/\d{6}\.\d{6}/.+"
    r"|output-details/\d{6}\.\d{6}\.json|traces/attempt\d+\.steps\d+-\d+\.rank\d+\.json",
    re.DOTALL,
)


@dataclass(frozen=True)
class StoredCheckpoint:
    """A checkpoint, committed or not."""

    root: Storage
    id: str
    committed: bool
    manifest: Document | None
    """None if the manifest is missing or damaged. Every file in the checkpoint's folder then counts as Fleet's."""
    files: dict[str, Stat]
    shared: bool
    """Whether the folder also holds files that are not Fleet's."""

    @property
    def url(self) -> str:
        return layout.join(self.root.url, layout.slot(self.id))

    @property
    def location(self) -> str:
        return deletion_notices.location(self.root.url, layout.slot(self.id))

    @property
    def size(self) -> int:
        return sum(stat.size for stat in self.files.values())

    def delete(self) -> None:
        """The manifest goes first, so that a half-deleted checkpoint is never found."""
        if not self.shared:
            manifests.discard(self.root, self.id)
            return
        folder = layout.slot(self.id)
        self.root.put(f"{folder}/{_MANIFEST_COPY}", json.dumps(self.manifest).encode())
        self.root.delete(layout.manifest(self.id))
        _delete(self.root, [f"{folder}/{name}" for name in self.files])


def is_history(name: str) -> bool:
    """Whether a file in a job's folder is part of its log, its results or its profile."""
    return bool(_HISTORY.fullmatch(name))


def checkpoints(url: str, job_ids: list[str], *, committed: bool = True) -> list[StoredCheckpoint]:
    """The checkpoints that these jobs made under `url`, which other jobs may share."""
    root, owners = open_storage(url), set(map(layout.segment, job_ids))
    present, listed = set(root.children("checkpoints")), set(manifests.ids(root))

    def describe(checkpoint_id: str) -> StoredCheckpoint:
        files, manifest = root.describe_folder(layout.slot(checkpoint_id)), None
        if checkpoint_id in listed:
            manifest = documents.read_if_intact(root, layout.manifest(checkpoint_id))
        elif _MANIFEST_COPY in files:
            manifest = documents.read_if_intact(root, f"{layout.slot(checkpoint_id)}/{_MANIFEST_COPY}")
        files.pop(_MANIFEST_COPY, None)
        own = files
        if manifest:
            named = {f"{manifest['folder']}/{layout.METADATA_FILE}", *(file["key"] for file in manifest["files"])}
            own = {name: stat for name, stat in files.items() if name in named or _BOOKKEEPING.match(name)}
        return StoredCheckpoint(root, checkpoint_id, checkpoint_id in listed, manifest, own, len(own) < len(files))

    candidates = present | listed if committed else present - listed
    chosen = sorted(name for name in candidates if layout.maker(name) in owners)
    return [slot for slot in in_parallel(describe, chosen) if slot.committed or slot.files]


def files(storage: Storage, record: Document) -> list[tuple[Storage, dict[str, int]]]:
    """The keys and sizes of a job's files in each storage, except for its checkpoints and its final record."""
    folder, found = layout.job(record["id"]), []
    for each in _homes(storage, record):
        stored = {
            f"{folder}/{name}": stat.size
            for name, stat in each.describe_folder(folder).items()
            if is_history(name) or _OTHERS.fullmatch(name)
            or (each is storage and name != FINAL_RECORD and not name.startswith(("checkpoints/", "manifests/")))
        }  # fmt: skip
        found.append((each, stored))
    return found


def forget(redis: Any, job_id: str) -> None:
    """Remove the job from Redis."""
    feeds = [keys.feed(feed, job_id) for feed in layout.FEEDS]
    pipeline = redis.pipeline().delete(keys.record(job_id), keys.cursors(job_id), *feeds)
    pipeline.zrem(keys.JOBS, job_id).zrem(keys.ARCHIVED, job_id).hdel(keys.UNARCHIVED, job_id)
    pipeline.hdel(keys.UNCOMPACTED, *(f"{feed}/{job_id}" for feed in layout.FEEDS)).execute()


def delete_files(redis: Any, storage: Storage, record: Document) -> None:
    """Delete a job's files. Its checkpoints stay, and so does its final record, by which a retry can find the rest."""
    job_id = record["id"]
    if not storage.exists(final := layout.job(job_id, FINAL_RECORD)):
        storage.put(final, json.dumps(record).encode())
    forget(redis, job_id)
    for each, stored in files(storage, record):
        _delete(each, list(stored))
    for fleet_id in storage.children(layout.UNFINISHED):
        storage.delete(layout.unfinished(fleet_id, job_id))


def delete_record(storage: Storage, record: Document) -> None:
    """Delete the final record and the index entries. This is the last step, after `delete_files`."""
    job_id = record["id"]
    _delete(storage, [layout.listing(job_id, record["submitted_at"]), names.entry(record), layout.ended_mark(job_id)])
    if not is_trial(record):
        catalog.mark_removed(storage, job_id)
    for each in _homes(storage, record):
        _delete(each, [layout.job(job_id, FINAL_RECORD)])


def _homes(storage: Storage, record: Document) -> list[Storage]:
    return [storage] if record["home"] == storage.url else [open_storage(record["home"]), storage]


def _delete(storage: Storage, to_delete: list[str]) -> None:
    in_parallel(storage.delete, to_delete)
    if isinstance(storage, Folder):
        # Remove folders that are now empty, except for shared ones that other jobs may be about to write in.
        for folder in {"/".join(key.split("/")[:2]) for key in to_delete if key.startswith(("jobs/", "checkpoints/"))}:
            for path, _, _ in os.walk(Path(storage.url, folder), topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(path)
