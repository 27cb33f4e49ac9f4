"""Showing a job as it runs: live bars on a terminal, plain lines anywhere else."""

import contextlib
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from fleet.client import connection, views
from fleet.client.follow import Update, follow
from fleet.client.job import Job
from fleet.model.errors import FleetError
from fleet.model.records import JobRecord
from fleet.store.documents import Document
from fleet.system import terminal

_CANCEL_WAIT_S = 15.0
_REASON_AFTER_S = 3.0
_RESULT_EVERY_S = 1.0
_TOTALS = {"epoch": ("epochs", "num_epochs", "max_epochs"), "step": ("steps", "total_steps", "max_steps")}


def say(message: str) -> None:
    print(f"[fleet] {terminal.plain(message)}", file=sys.stderr, flush=True)


def on_terminal() -> bool:
    return sys.stderr.isatty() and sys.stdout.isatty()


def watch(job: Job, *, quiet: bool = False, totals: Mapping[str, Any] | None = None) -> JobRecord:
    """Show the job until it ends, and return its record. Ctrl-C cancels it, says so, and is raised again."""
    with cancelling(job):
        if quiet:
            job.wait()
            return job._record()
        view = LiveView if on_terminal() else PlainView
        with contextlib.closing(view(connection.defaults().show_logs, totals)) as shown:
            for update in follow(job._backend, job.id, ["log", "results"]):
                shown.update(update)
        return update.record


@contextlib.contextmanager
def cancelling(job: Job) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        _cancel(job)
        raise


def _cancel(job: Job) -> None:
    try:
        job.cancel()
        say(f"interrupted: cancelling job {job.id}")
        say(f"job {job.id} {job.wait(_CANCEL_WAIT_S)}")
    except (TimeoutError, KeyboardInterrupt):
        say(f"job {job.id} is being cancelled; `fleet status {job.id}` shows when it has stopped")
    except FleetError as error:
        say(f"job {job.id} could not be cancelled, and may still be running: {error}")


class PlainView:
    def __init__(self, show_logs: bool, totals: Mapping[str, Any] | None) -> None:
        self._show_logs = show_logs
        self._totals = totals if isinstance(totals, Mapping) else {}
        self._reason, self._reason_since, self._reason_shown = "", 0.0, True
        self._result: Document | None = None
        self._result_at = 0.0

    def update(self, update: Update) -> None:
        rows = update.rows.get("log", [])
        # The coordinator's note on how the job ended is shown after the last result.
        final_note = rows[-1]["lines"][0].partition(":")[0] if rows and rows[-1]["stream"] == "fleet" else ""
        closing = rows[-1:] if final_note in ("job succeeded", "job failed", "job cancelled") else []
        self._show_rows(rows[: len(rows) - len(closing)])
        for row in update.rows.get("results", []):
            if row["kind"] == "report" and row["rank"] == 0:
                self._result = row
        self._show_result(final=bool(closing))
        if final_note != "job failed":  # The caller prints the error in full.
            self._show_rows(closing)
        waiting = update.record["state"] in ("queued", "paused")
        self._show_reason(update.trouble or (update.record["reason"] if waiting else ""))

    def close(self) -> None:
        self._show_result(final=True)

    def _show_rows(self, rows: list[Document]) -> None:
        for row in rows:
            # A traceback is left for the end, where only the root cause's is shown.
            if row["stream"] in ("fleet", "warning") or (self._show_logs and row["stream"] != "traceback"):
                self._show_row(row)

    def _show_row(self, row: Document) -> None:
        stream, tag = sys.stdout if row["stream"] == "stdout" else sys.stderr, terminal.tag(row)
        stream.write("".join(f"{tag} {terminal.plain(line)}\n" for line in row["lines"]))
        stream.flush()

    def _show_result(self, *, final: bool) -> None:
        if self._result and (final or time.monotonic() - self._result_at >= _RESULT_EVERY_S):
            say(f"result {self._result['index']}: {terminal.metrics(self._result['metrics'])}")
            self._result, self._result_at = None, time.monotonic()

    def _show_reason(self, reason: str) -> None:
        if reason != self._reason:
            self._reason, self._reason_since, self._reason_shown = reason, time.monotonic(), not reason
        lasting = views.unplaceable(reason) or time.monotonic() - self._reason_since >= _REASON_AFTER_S
        if lasting and not self._reason_shown:
            self._reason_shown = True
            self._show_row({"stream": "fleet", "lines": [reason]})


class LiveView(PlainView):
    def __init__(self, show_logs: bool, totals: Mapping[str, Any] | None) -> None:
        from rich import console, live, progress

        super().__init__(show_logs, totals)
        self._console = console.Console(stderr=True, highlight=False)
        self._progress = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.fields[state]}", markup=False),
            progress.BarColumn(20),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
        )
        self._task = self._progress.add_task("", total=None, state="queued")
        self._first: dict[str, float] = {}
        self._bars: dict[tuple[str, str], str] = {}
        self._live = live.Live(console=self._console, get_renderable=self._render, transient=True)
        self._live.start()

    def update(self, update: Update) -> None:
        for row in update.rows.get("results", []):
            if row["kind"] == "report" and row["rank"] == 0:
                self._advance(row["metrics"])
        super().update(update)
        self._progress.update(self._task, state=update.record["state"])

    def close(self) -> None:
        self._live.stop()
        super().close()

    def _render(self) -> Any:
        from rich.console import Group
        from rich.text import Text

        bars = [Text.from_ansi(bar, no_wrap=True, overflow="ellipsis") for bar in list(self._bars.values())[:8]]
        return Group(*bars, self._progress)

    def _show_row(self, row: Document) -> None:
        from rich.text import Text

        tag = terminal.tag(row)
        style = {"warning": "yellow", "fleet": "cyan"}.get(row["stream"], "dim")
        if row["lines"]:
            self._bars.pop((tag, row["stream"]), None)
            lines = (Text.assemble((tag, style), " ", Text.from_ansi(terminal.coloured(line))) for line in row["lines"])
            self._console.print(Text("\n").join(lines), soft_wrap=True)
        if "partial" in row:
            self._bars[tag, row["stream"]] = f"{tag} {terminal.coloured(row['partial'])}"

    def _show_result(self, *, final: bool) -> None:
        if final:
            super()._show_result(final=True)

    def _advance(self, metrics: Document) -> None:
        """The bar fills if the metrics count epochs or steps, and they or the config say how many there are."""
        self._progress.update(self._task, description=terminal.metrics(metrics, 5))
        known = {**self._totals, **metrics}
        for counter, names in _TOTALS.items():
            done, total = metrics.get(counter), next((known[name] for name in names if name in known), None)
            if isinstance(done, int | float) and isinstance(total, int | float) and 0 <= done <= total:
                from_zero = self._first.setdefault(counter, done) == 0
                self._progress.update(self._task, completed=done + from_zero, total=total)
