"""Finds what no job refers to: uncommitted checkpoints, abandoned uploads, unused blobs and the like."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

from fleet.admin.gc.catalog import JobCatalog
from fleet.admin.gc.removal import Item, Plan
from fleet.model import layout
from fleet.model.errors import FleetError, MissingObjectError, StorageError
from fleet.store.checkpoints import deletion_notices, manifests, uploaded
from fleet.store.documents import Document
from fleet.store.jobs import job_files
from fleet.store.jobs.history import FINISHED, is_sweep
from fleet.store.models import removing
from fleet.store.objects.listing import Leftover
from fleet.store.objects.storage import Storage, open_storage
from fleet.store.objects.transfers import in_parallel


def plan(catalog: JobCatalog, before: float) -> Plan:
    """Plan the removal of the leftovers that were last written before this time."""
    storage = catalog.storage
    records = [record for record in catalog.folders.values() if record]
    finished = [record for record in records if record["state"] in FINISHED and not catalog.why_foreign(record)]
    busy = {layout.segment(record["id"]) for record in catalog.unfinished()}
    items = [item for found in in_parallel(lambda record: _uncommitted(record, before), finished) for item in found]
    items += _leftovers(storage, storage.probes(), before)
    items += _unfinished_uploads(storage, busy, before)
    for home, theirs in _own_storages(storage, finished).items():
        items += _in_own_storage(open_storage(home), theirs, before)
    for key, size in deletion_notices.abandoned(storage, before).items():
        items.append(
            Item("notice", None, layout.join(storage.url, key), size, [], [functools.partial(storage.delete, key)])
        )
    for left in removing.abandoned(storage, before):
        items.append(Item("model", None, layout.join(storage.url, left.key), left.size, left.places, [left.delete]))
    users = _BlobUsers(catalog)
    if catalog.unreadable:
        reason = f"no blob or folder is removed while a job cannot be read: {catalog.unreadable[0]}"
        items.append(Item("blob", None, layout.join(storage.url, "blobs"), outcome="failed", reason=reason))
    else:
        items += _folders_without_records(
            catalog, before, busy | {layout.segment(each["id"]) for each in filter(is_sweep, records)}
        )
        items += users.unused(before)
        items += _unused_uploads(storage, records, before)
    return Plan(catalog, items, finished, users.latest)


class _BlobUsers:
    def __init__(self, catalog: JobCatalog) -> None:
        self._catalog, self._storage = catalog, catalog.storage
        self._seen: set[str] = set()
        self._opened: set[str] = set()
        self._users: dict[str, str] = {}
        self._old: set[str] = set()

    def unused(self, before: float) -> list[Item]:
        storage = self._storage
        stored = {layout.blob(name): stat for name, stat in storage.describe_folder("blobs").items()}
        self._old = {
            key
            for key, stat in stored.items()
            if stat.modified < before and deletion_notices.blobs_within(key.encode()) == {key}
        }
        self._add(self._catalog.folders)
        delete = storage.delete
        return [
            Item("blob", None, layout.join(storage.url, key), stored[key].size, [key], [functools.partial(delete, key)])
            for key in sorted(self._old - self._users.keys())
        ]

    def latest(self) -> dict[str, str]:
        """A job that uses each blob, counting those that have been submitted since the last look."""
        if self._old - self._users.keys():
            self._add(self._catalog.read(set(self._storage.children("jobs")) - self._seen))
            if self._catalog.unreadable:
                raise FleetError(self._catalog.unreadable[0])
        return self._users

    def _add(self, folders: dict[str, Document | None]) -> None:
        pickles: dict[str, str] = {}
        for name, record in folders.items():
            if record:
                self._seen.add(name)
                named, pickled = deletion_notices.blobs(record)
                self._users |= dict.fromkeys(named, str(record["id"]))
                pickles |= dict.fromkeys(pickled - self._opened, str(record["id"]))
        for key, job_id in pickles.items():  # One at a time, since each can be large.
            if self._old - self._users.keys():
                with contextlib.suppress(MissingObjectError):
                    self._users |= dict.fromkeys(deletion_notices.blobs_within(self._storage.get(key)), job_id)
                    self._opened.add(key)


def _unused_uploads(storage: Storage, records: list[Document], before: float) -> Iterator[Item]:
    """An uploaded checkpoint stays while any job names it, so that the job can be run again."""
    named = deletion_notices.LocationOwners(deletion_notices.needed_by(records))
    for upload, stats in uploaded.stored(storage):
        places = [deletion_notices.location(upload.slot), deletion_notices.checkpoint_location(upload.id)]
        if all(stat.modified < before for stat in stats) and not any(map(named.owner, places)):
            steps: list[Callable[[], None]] = [functools.partial(manifests.discard, upload.root, upload.id)]
            yield Item("checkpoint", None, upload.path, sum(stat.size for stat in stats), places, steps)


def _uncommitted(record: Document, before: float) -> list[Item]:
    """A job's uncommitted checkpoints, except the last that was refused, since the job's log points to it."""
    try:
        saves = job_files.checkpoints(record["root"], [record["id"]], committed=False) if record["attempts"] else []
    except StorageError as error:
        return [Item("uncommitted", record["id"], record["root"], outcome="skipped", reason=str(error))]
    return [
        Item("uncommitted", record["id"], saved.url, saved.size, [saved.location], [saved.delete])
        for saved in saves
        if saved.id != record["refused"] and all(stat.modified < before for stat in saved.files.values())
    ]


def _unfinished_uploads(storage: Storage, busy: set[str], before: float) -> list[Item]:
    """Listing uploads needs a permission of its own, whose lack should not stop the rest of the clean-up."""
    try:
        found = [*storage.uploads("blobs"), *storage.uploads(layout.UPLOADS)]
        found += [each for each in storage.uploads("jobs") if not _within(each.key, busy)]
    except StorageError as error:
        return [Item("upload", None, storage.url, outcome="failed", reason=str(error))]
    return list(_leftovers(storage, found, before))


def _own_storages(storage: Storage, finished: list[Document]) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for record in finished:
        if record["home"] != storage.url:
            found.setdefault(record["home"], set()).add(layout.segment(record["id"]))
    return found


def _in_own_storage(home: Storage, theirs: set[str], before: float) -> list[Item]:
    """Look only in the folders of finished jobs. Any other upload in a `storage_path` may be the user's."""
    try:
        found = [each for each in home.uploads("jobs") if each.key.split("/")[1] in theirs]
        found += [s for s in home.uploads("checkpoints") if layout.maker(s.key.split("/")[1]) in theirs]
        return list(_leftovers(home, [*found, *home.probes()], before))
    except StorageError as error:
        return [Item("upload", None, home.url, outcome="skipped", reason=str(error))]


def _folders_without_records(catalog: JobCatalog, before: float, spared: set[str]) -> Iterator[Item]:
    """Folders of jobs that were never accepted, or were removed as the coordinator wrote there."""
    storage = catalog.storage
    for name in (name for name, record in catalog.folders.items() if record is None):
        files = {} if _within(folder := f"jobs/{name}", spared) else storage.describe_folder(folder)
        if files and all(stat.modified < before and job_files.is_history(key) for key, stat in files.items()):
            size = sum(stat.size for stat in files.values())
            steps: list[Callable[[], None]] = [functools.partial(storage.delete_folder, folder)]
            places = [deletion_notices.location(storage.url, folder)]
            yield Item("folder", None, layout.join(storage.url, folder), size, places, steps)


def _within(key: str, jobs: set[str]) -> bool:
    """Whether a key under jobs/ is one of these jobs', or their trials'."""
    name = key.split("/")[1]
    return name in jobs or any(name[:at] in jobs for at, letter in enumerate(name) if letter == "-")


def _leftovers(storage: Storage, found: Iterable[Leftover], before: float) -> Iterator[Item]:
    for each in found:
        if each.modified < before:
            # An upload under a job's checkpoints is skipped while that job needs them.
            places = [deletion_notices.location(storage.url, each.key)]
            yield Item(each.kind, None, layout.join(storage.url, each.key), each.size, places, [each.delete])
