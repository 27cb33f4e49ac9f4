"""Stopping `fleet gc` and `fleet rm` from deleting what a job that is being submitted needs, even on another fleet.

A deleter first stores a notice of what it may delete, and then looks for jobs that need it. A submitter first stores
the job, and then looks for notices. So at least one of the two sees the other.
"""

import contextlib
import json
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator

from fleet.model import layout, references
from fleet.store import documents, leases
from fleet.store.documents import Document
from fleet.store.objects.storage import Storage

FOLDER = "notices"
LEASE_S = leases.LEASE_S
"""A notice that has not been renewed for this long was left by a command that died."""

_EVER = "ever"
"""This marker is never deleted. It tells a submitter that a whole deletion may have run since its first checks."""

_BLOB = re.compile(layout.blob("[0-9a-f]{64}").encode())


class LocationOwners:
    """Maps keys and URLs to the jobs that need them. Each location includes everything under it."""

    def __init__(self, owned: Iterable[tuple[str, str]]) -> None:
        self._exact = dict(owned)
        self._above = {parent: owner for place, owner in self._exact.items() for parent in _with_parents(place)}

    def owner(self, place: str) -> str | None:
        """The owner of any location that contains `place`, or that is inside it."""
        return self._above.get(place) or next(filter(None, map(self._exact.get, _with_parents(place))), None)


def location(url: str, *parts: str) -> str:
    """A canonical URL or path, which is the same through whichever links the folder was reached."""
    return layout.join(url if "://" in url else os.path.realpath(url), *parts)


def checkpoint_location(checkpoint_id: str) -> str:
    """A location that stands for the checkpoint, whichever path a job names it by."""
    return f"checkpoint:{checkpoint_id}"


def needed_locations(record: Document) -> list[str]:
    """The locations of the checkpoints and other jobs that a job needs until it has finished."""
    spec = record["spec"] or {}
    others = [*record.get("awaiting", ()), *(spec.get("sweep") or {}).get("earlier", ())]
    others += [entry.rpartition(":")[0] for entry in spec.get("input", ())]
    if record.get("choosing_start"):
        others.append(layout.split_start(spec["start_from"])[0])
    found = [location(record["root"], "checkpoints"), *map(layout.job, others)]
    found += map(checkpoint_location, {*record.get("needs", ()), *references.in_texts([json.dumps(spec)])})
    return found + ([location(layout.split_start(spec["start_from"])[0])] if spec.get("start_from") else [])


def needed_by(records: Iterable[Document]) -> list[tuple[str, str]]:
    """Each location that these jobs need, with the job's id."""
    return [(place, record["id"]) for record in records for place in needed_locations(record)]


def blobs(record: Document) -> tuple[set[str], set[str]]:
    """The keys of all the blobs that a job's spec names, and of those among them that are pickles."""
    spec = record["spec"] or {}
    function, sweep = spec.get("function") or {}, spec.get("sweep") or {}
    pickles = {
        layout.blob(each) for each in (function.get("blob"), function.get("callbacks"), sweep.get("blob")) if each
    }
    return pickles | {layout.blob(spec[key]) for key in ("code", "previous") if spec.get(key)}, pickles


def blobs_within(pickled: bytes) -> set[str]:
    """The keys of the in-memory datasets that a pickle refers to. They are found without unpickling it."""
    return {key.decode() for key in _BLOB.findall(pickled)}


@contextlib.contextmanager
def announce(storage: Storage, places: Collection[str]) -> Iterator[Callable[[], None]]:
    """Store a notice and keep renewing it. Yields a check to call before each deletion, which raises if it lapsed."""
    key, data = f"{FOLDER}/{os.urandom(8).hex()}.json", json.dumps({"version": 1, "places": list(places)}).encode()
    storage.put(f"{FOLDER}/{_EVER}", b"")
    with leases.renewed(storage, key, data, LEASE_S) as check:
        yield check


def wait_for_deletions(storage: Storage, job_id: str, wanted: Callable[[], Iterable[str]]) -> bool:
    """Wait until no notice covers what a newly stored job needs. Returns whether a deletion may have run."""
    if not (found := storage.describe_folder(FOLDER)):
        return False
    if found.keys() != {_EVER}:
        mine = LocationOwners((each, job_id) for each in wanted())
        # Our clock may differ from the storage's, so take the storage's time from the job's new files.
        stored = storage.describe_folder(layout.job(job_id)).values()
        skew = max((stat.modified for stat in stored), default=time.time()) - time.time()
        waiting = {name for name in found.keys() - {_EVER} if any(map(mine.owner, _places(storage, name)))}
        while waiting := {
            name for name in waiting & found.keys() if time.time() + skew - found[name].modified < LEASE_S
        }:
            time.sleep(0.2)
            found = storage.describe_folder(FOLDER)
    return True


def abandoned(storage: Storage, before: float) -> dict[str, int]:
    """The keys and sizes of notices that were last renewed before this time, and have lapsed."""
    before = min(before, time.time() - 10 * LEASE_S)
    found = storage.describe_folder(FOLDER).items()
    return {f"{FOLDER}/{name}": stat.size for name, stat in found if name != _EVER and stat.modified < before}


def _places(storage: Storage, name: str) -> list[str]:
    notice = documents.read_if_intact(storage, f"{FOLDER}/{name}")
    return list(notice["places"]) if notice else []


def _with_parents(place: str) -> Iterator[str]:
    while place:
        yield place
        place = place.rpartition("/")[0]
