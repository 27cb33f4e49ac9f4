"""Deleting models' files: those of a version that is removed, and those that an interrupted command left."""

import functools
import re
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fleet.model import layout, model_names
from fleet.model.errors import FleetError, MissingObjectError
from fleet.store.checkpoints import deletion_notices, manifests
from fleet.store.jobs import unfinished
from fleet.store.jobs.history import History
from fleet.store.models import adding, holds, versions
from fleet.store.objects.storage import Storage

_TOKEN = re.compile(r"[0-9a-f]{24}")


class Abandoned(NamedTuple):
    key: str
    size: int
    places: list[str]
    delete: Callable[[], None]


def remove(history: History, reference: str, request_id: str) -> None:
    """As `gc` does, it posts a notice and then looks for jobs, so it cannot miss one that is being submitted."""
    (name, number), storage, request = model_names.split(reference), history.storage(), versions.digest(request_id)
    earlier = versions.listed(storage, name)
    version = versions.numbered(earlier, number)
    if version is None or (version.removals and request not in version.removals):
        raise MissingObjectError(model_names.missing(reference))
    adding.require_owner(storage, name, earlier)
    places = _places(storage, version.token)
    with deletion_notices.announce(storage, places) as check:
        needed = deletion_notices.needed_by(unfinished.records(history))
        if job_id := next(filter(None, map(deletion_notices.LocationOwners(needed).owner, places)), None):
            raise FleetError(f"job {job_id} needs model {reference}, and has not finished; wait for it, or cancel it")
        if any(map(holds.held(storage), places)):
            raise FleetError(f"another model is being copied from {reference}; try again when that has ended")
        check()
        storage.put(versions.removal_key(name, number, request), b"")
        check()
        manifests.discard(versions.root(storage), versions.checkpoint_id(version.token))


def abandoned(storage: Storage, before: float) -> Iterator[Abandoned]:
    """The copies that no version names or ever can, and the leases of processes that died.

    A copy begins after its hold, and its record is stored before the hold ends. So they are listed in that order.
    """
    root, long_ago = versions.root(storage), min(before, time.time() - holds.ABANDONED_S)
    names = [*root.children("checkpoints"), *manifests.ids(root)]
    tokens = {m[0] for name in names if (m := _TOKEN.search(name)) and name == versions.checkpoint_id(m[0])}
    leased = {
        f"{folder}/{name}": stat.modified
        for folder in (holds.FOLDER, adding.LOCKS)
        for name, stat in storage.describe_folder(folder).items()
        if _TOKEN.match(name.rpartition("/")[2])
    }
    busy = {_token_of(key) for key, modified in leased.items() if modified >= long_ago}
    tokens |= set(map(_token_of, leased))  # A copy may have only an unfinished upload, which is in no listing.
    stored = versions.listed(storage)
    removed = {each.token for each in stored if each.removals}
    for token in sorted(tokens - busy - {each.token for each in stored if not each.removals}):
        copy_id = versions.checkpoint_id(token)
        key, files = layout.manifest(copy_id), root.describe_folder(layout.slot(copy_id)).values()
        if not (files or root.exists(key) or token in map(_token_of, leased)):
            continue  # Some servers go on listing a folder that has been emptied.
        # The record of a whole copy may yet arrive, if its write timed out.
        settled = token in removed or not root.exists(key) or root.stat(key).modified < long_ago
        if settled and all(stat.modified < before for stat in files):
            size = sum(stat.size for stat in files)
            delete = functools.partial(manifests.discard, root, copy_id)
            yield Abandoned(f"{layout.MODELS}/{layout.slot(copy_id)}", size, _places(storage, token), delete)
    for key, modified in leased.items():
        if modified < long_ago:
            yield Abandoned(key, 0, [], functools.partial(storage.delete, key))


def _token_of(lease: str) -> str:
    return lease.rpartition("/")[2].partition(".")[0]


def _places(storage: Storage, token: str) -> list[str]:
    copy_id = versions.checkpoint_id(token)
    slot = deletion_notices.location(storage.url, layout.MODELS, layout.slot(copy_id))
    return [slot, deletion_notices.checkpoint_location(copy_id)]
