"""What `fleet recover` does: it rebuilds Redis from storage."""

from collections.abc import Iterator
from dataclasses import dataclass

from fleet.admin import takeover
from fleet.client.direct.backend import DirectBackend
from fleet.model.errors import FleetError
from fleet.store import policies
from fleet.store.jobs import recovery
from fleet.store.objects.storage import open_storage


@dataclass(frozen=True)
class Outcome:
    text: str
    failed: bool = False


def recover(backend: DirectBackend, *, dry_run: bool, take_over: bool) -> Iterator[Outcome]:
    finished = 0
    if backend.local:
        backend.local.take_over = take_over and not dry_run
    with backend.using(start=not (take_over and dry_run)) as redis:
        storage = open_storage(backend.local.next_storage) if redis is None and backend.local else backend.storage()
        if redis is not None:
            takeover.secure(backend, redis, storage, take_over=take_over, dry_run=dry_run)
        if not dry_run:
            policies.restore(redis, storage)
        for record in recovery.missing(redis, storage):
            try:
                if not dry_run:
                    recovery.restore(redis, storage, record)
            except (FleetError, ValueError) as error:
                yield Outcome(f"could not recover {record['id']}: {error}", failed=True)
                continue
            if record["finished_at"] is None:
                yield Outcome(f"{'would take up' if dry_run else 'took up'} {record['id']} ({record['state']})")
            else:
                finished += 1
    yield Outcome(f"finished jobs {'to list' if dry_run else 'listed'} again, from {storage.url}: {finished}")
