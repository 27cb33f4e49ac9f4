"""The catalog: an entry for every finished job, in a fixed number of objects, so that a search need not read records.

Whoever finishes or removes a job leaves a mark, which the leader later merges into the shards. Until then, readers
apply the marks themselves. The catalog holds nothing that the jobs' folders do not, so losing it only costs time.
"""

import contextlib
import functools
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable

from fleet.model import layout, limits
from fleet.model.errors import MissingObjectError, StorageError
from fleet.store import documents
from fleet.store.documents import Document
from fleet.store.jobs import entries, names, reserved_time
from fleet.store.jobs.history import FINAL_RECORD, History, is_sweep, is_trial
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import in_parallel

SHARDS = 16
THREADS = 32
_TRIAL_ID = re.compile(r"sweep-[0-9a-f]{10}(-r\d+)*-\d+")
_decompressed = functools.lru_cache(SHARDS)(zlib.decompress)
"""This is most of a search's time, and a server reads the same shards again and again."""


def shard_of(folder: str) -> int:
    return zlib.crc32(folder.encode(errors="replace")) % SHARDS


def read_shard(storage: Storage, number: int) -> bytes | None:
    """An encoded entry on each line, newest first. None if the shard has had no job yet, is unbuilt or is damaged."""
    with contextlib.suppress(MissingObjectError, zlib.error):
        return _decompressed(storage.get(layout.catalog_shard(number)))
    return None


class Marks:
    """What has happened since the shards were written. With `most`, only that many marks are read."""

    def __init__(self, storage: Storage, most: int = sys.maxsize) -> None:
        found = storage.keys_after(layout.CATALOG_MARKS, "", most)
        self.keys = {f"{layout.CATALOG_MARKS}/{name}" for name in found}
        self.ended = {names.folder(name) for name in found if name.startswith("ended.")}
        """The folders of the jobs that have ended."""
        self.has_removals = len(self.ended) < len(found)

    def is_removed(self, job_id: str) -> bool:
        return self.has_removals and layout.removed_mark(job_id) in self.keys


def mark_removed(storage: Storage, job_id: str) -> None:
    with contextlib.suppress(StorageError):  # Storage may be full. The next audit then finds that the job has gone.
        if storage.exists(layout.catalog_shard(shard_of(layout.segment(job_id)))):
            storage.put(layout.removed_mark(job_id), b"")


def job_folders(storage: Storage) -> list[str]:
    """Every job's folder, except those that are plainly trials'."""
    return [folder for folder in storage.children("jobs") if not _TRIAL_ID.fullmatch(folder)]


def last_values(history: History, record: Document) -> dict[str, float]:
    """A sweep has none: its results are its trials'."""
    if is_sweep(record) or not record["attempts"]:
        return {}
    summary = history.summary(record["id"], "results")
    return entries.last_values(summary["last"], summary["curves"].view())


def update(storage: Storage, *, audit: bool) -> None:
    """Merge the marked jobs, and build any shard that is missing.

    An `audit` also compares the shards with the jobs' folders. That finds what the first release has finished or
    removed, since it leaves no marks, and what a deposed leader has overwritten.
    """
    if _merge(storage, audit):
        _merge(storage, audit=True)  # A job that was removed while its shard was being built has left no mark.


def _merge(storage: Storage, audit: bool) -> bool:
    """Returns whether it has built a shard."""
    marks = Marks(storage)
    changed, present, built = _by_shard(marks.ended), None, False
    for number in range(SHARDS):
        data = read_shard(storage, number)
        if data is not None and not (audit or marks.has_removals or changed[number]):
            continue
        stored = {layout.segment(each["job"]["id"]): each for each in map(entries.decode, (data or b"").splitlines())}
        stale = changed[number]
        if audit or data is None:
            present = _by_shard(job_folders(storage)) if present is None else present
            stale = stale | (present[number] ^ stored.keys())
        kept = [
            each for folder, each in stored.items() if folder not in stale and not marks.is_removed(each["job"]["id"])
        ]
        fresh = list(filter(None, in_parallel(lambda folder: _finished_entry(storage, folder), stale, THREADS)))
        if fresh or len(kept) < len(stored):
            ordered = sorted([*kept, *fresh], key=lambda each: -each["job"]["submitted_at"])
            storage.put(layout.catalog_shard(number), zlib.compress(b"\n".join(map(entries.encode, ordered))))
            built = built or data is None
    in_parallel(storage.delete, marks.keys, THREADS)
    return built


def _by_shard(folders: Iterable[str]) -> defaultdict[int, set[str]]:
    found = defaultdict(set)
    for folder in folders:
        found[shard_of(folder)].add(folder)
    return found


def _finished_entry(storage: Storage, folder: str) -> Document | None:
    """None for a trial, and for a job that is unfinished, removed or damaged."""
    try:
        record = documents.parse(storage.get(f"jobs/{folder}/{FINAL_RECORD}"), folder)
        if is_trial(record) or layout.segment(record["id"]) != folder:
            return None
        entry = entries.entry(record)
    except (MissingObjectError, documents.DamagedError, KeyError):
        return None
    # Readers work out for themselves what an entry lacks, so one damaged feed stops nothing here.
    with contextlib.suppress(MissingObjectError, documents.DamagedError, ValueError, KeyError):
        history = History(None, lambda: storage)
        if (reserved := reserved_time.if_settled(history, record)) is not None:
            entry["reserved"] = reserved
        values = last_values(history, record)
        short = [name for name in values if len(name) <= limits.ID_LENGTH][: limits.CATALOG_METRICS]
        entry |= {"metrics": {name: values[name] for name in short}, "all_metrics": len(short) == len(values)}
    return entry
