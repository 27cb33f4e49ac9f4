"""The `recover` command, which rebuilds Redis from storage."""

import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from fleet.client import connection
from fleet.client.direct.backend import as_direct
from fleet.system import server_login, terminal


def recover(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be done.")] = False,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="The fleet that owns the storage is gone for good; replace it.")
    ] = False,
) -> None:
    """After the loss of Redis, list finished jobs again and resume unfinished ones, from storage."""
    from fleet.admin import recovering

    outcomes: Iterable[recovering.Outcome]
    if login := server_login.current():
        from fleet.client import server_backend

        found = server_backend.operate(login, "recover", dry_run=dry_run, take_over=take_over)
        outcomes = [recovering.Outcome(**each) for each in found]
    else:
        outcomes = recovering.recover(as_direct(connection.current()), dry_run=dry_run, take_over=take_over)
    failed = False
    for outcome in outcomes:
        print(terminal.plain(outcome.text), file=sys.stderr if outcome.failed else sys.stdout)
        failed |= outcome.failed
    raise typer.Exit(failed)
