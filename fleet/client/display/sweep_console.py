"""Showing a sweep as it runs: its log, and a table of trials that is live on a terminal and repeated elsewhere."""

import contextlib
import sys
import time
from typing import Any

from fleet.client import connection
from fleet.client.display import console
from fleet.client.display.trial_table import Columns
from fleet.client.follow import follow
from fleet.client.job import Job
from fleet.client.trials import TrialTable
from fleet.system import terminal

_REDRAW_S = 0.25


def watch(job: Job, columns: Columns | None = None, print_every_s: float = 30) -> None:
    """Show the sweep until it ends."""
    columns = columns or Columns()
    table = TrialTable.read(job._backend, job._record(), own=False)
    view = (_LiveSweep if console.on_terminal() else _PlainSweep)(connection.defaults().show_logs, None)
    every_s, shown, shown_at = _REDRAW_S if console.on_terminal() else print_every_s, [""], time.monotonic()
    with contextlib.closing(view):
        for update in follow(job._backend, job.id, ["log", "results"]):
            table.add(update.rows.get("results", []))
            view.update(update)
            if time.monotonic() - shown_at >= every_s:
                before, shown, shown_at = shown, _lines(table, columns), time.monotonic()
                if shown != before:
                    view.show_table(shown)
    if table.trials:
        _PlainSweep(False, None).show_table(_lines(table, columns))


def _lines(table: TrialTable, columns: Columns) -> list[str]:
    rows = columns.rows(table)
    more = len(table.trials) - len(rows) + 1
    lines = [f"trials: {table.headline()}", *terminal.aligned(rows)]
    return [*lines, f"and {more} more"] if more > 0 else lines


class _PlainSweep(console.PlainView):
    def show_table(self, lines: list[str]) -> None:
        print("\n".join(["", *lines, ""]), file=sys.stderr, flush=True)


class _LiveSweep(console.LiveView):
    _table = ""

    def show_table(self, lines: list[str]) -> None:
        self._table = "\n".join(lines)

    def _render(self) -> Any:
        from rich.text import Text

        return Text(self._table, no_wrap=True, overflow="ellipsis")
