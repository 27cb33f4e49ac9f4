"""The `recover` command, which rebuilds Redis from storage."""

import sys
from typing import Annotated

import typer

from fleet.client import connection
from fleet.client.direct.backend import as_direct
from fleet.model.errors import FleetError
from fleet.store import policies
from fleet.store.objects.storage import open_storage
from fleet.system import terminal


def recover(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be done.")] = False,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="The fleet that owns the storage is gone for good; replace it.")
    ] = False,
) -> None:
    """After the loss of Redis, list finished jobs again and resume unfinished ones, from storage."""
    from fleet.admin import takeover
    from fleet.store.jobs import recovery

    current, finished, failed = as_direct(connection.current()), 0, False
    if current.local:
        current.local.take_over = take_over and not dry_run
    with current.using(start=not (take_over and dry_run)) as redis:
        storage = open_storage(current.local.next_storage) if redis is None and current.local else current.storage()
        if redis is not None:
            takeover.secure(current, redis, storage, take_over=take_over, dry_run=dry_run)
        if not dry_run:
            policies.restore(redis, storage)
        for record in recovery.missing(redis, storage):
            try:
                if not dry_run:
                    recovery.restore(redis, storage, record)
            except (FleetError, ValueError) as error:
                print(terminal.plain(f"could not recover {record['id']}: {error}"), file=sys.stderr)
                failed = True
                continue
            if record["finished_at"] is None:
                print(terminal.plain(f"{'would take up' if dry_run else 'took up'} {record['id']} ({record['state']})"))
            else:
                finished += 1
    print(f"finished jobs {'to list' if dry_run else 'listed'} again, from {storage.url}: {finished}")
    raise typer.Exit(failed)
