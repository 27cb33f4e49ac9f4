"""Matches reported scores to the saves in a script's checkpoint folder.

A script may save before it reports or after, so the latest report can be about other weights. A score belongs to a save
when no optimizer step came between the two. For a script whose steps cannot be seen, the two must come together.
"""

import json
from collections import deque
from dataclasses import dataclass
from typing import Any

from fleet.model import metrics
from fleet.train.score_times import FILE_CLOCK_TICK_NS
from workers.checkpoints import file_kinds
from workers.checkpoints.folders import Entries

_TOGETHER_NS = 100_000_000
_REPORTS_KEPT = 1000
_COUNTERS = ("training_iteration", "time_total_s", "epoch", "step", "global_step")


@dataclass
class _Report:
    at_ns: int
    since_ns: int | None
    """The time of the last optimizer step before the report."""
    metrics: str = ""
    until_ns: int | None = None
    """The time of the first optimizer step after the report."""
    doubt_ns: int = 0
    """A file whose time is less than this before `until_ns` may have been written after that step."""

    def spans(self, saved_ns: int, *, surely: bool = False) -> bool:
        if self.since_ns is None or saved_ns < self.since_ns:
            return False
        return self.until_ns is None or saved_ns <= self.until_ns - (self.doubt_ns if surely else 0)


class Scores:
    def __init__(self, metric: str | None) -> None:
        self.metric = metric
        self._reports: deque[_Report] = deque(maxlen=_REPORTS_KEPT)
        self._announced: _Report | None = None
        self._latest = b"{}"
        self._first_report_ns: int | None = None
        self._first_saves: dict[str, int] = {}
        """When each name pattern was first written in this attempt."""
        self._scored_ns: int | None = None
        """The time of the last save that was stored with its score."""

    def announce(self, at_ns: int, stepped_ns: int | None) -> None:
        """Record the timing of the rank's next report, which may have a score."""
        self._announced = _Report(at_ns, stepped_ns)

    def add_report(self, encoded: bytes) -> None:
        self._latest, report, self._announced = encoded, self._announced, None
        if report and self.metric and metrics.lookup(json.loads(encoded), self.metric) is not None:
            report.metrics = encoded.decode()
            self._reports.append(report)
            self._first_report_ns = self._first_report_ns or report.at_ns

    def add_step(self, at_ns: int, exact: bool) -> None:
        for report in reversed(self._reports):
            if report.until_ns is not None:
                break
            report.until_ns, report.doubt_ns = at_ns, 0 if exact else FILE_CLOCK_TICK_NS

    def observe(self, written: Entries) -> None:
        for name, entry in written.items():
            self._first_saves.setdefault(file_kinds.name_pattern(name), entry.modified_ns)

    def awaits_score(self, written: Entries) -> bool:
        """Whether the save in these files has yet to be stored with a score."""
        name = file_kinds.newest_state(written)
        return bool(self.metric and name and written[name].modified_ns != self._scored_ns)

    def find(self, written: Entries, *, has_steps: bool) -> str | None:
        """Return the metrics that certainly belong to this save, unless it has been stored with them already."""
        if not (self.awaits_score(written) and (name := file_kinds.newest_state(written))):
            return None
        saved_ns = written[name].modified_ns
        if saved_ns % 10**9 == 0:  # The file system keeps only whole seconds.
            return None
        if has_steps:
            found = [report for report in self._reports if report.spans(saved_ns)]
            is_sure = all(report.spans(saved_ns, surely=True) for report in found)
        else:
            found = [report for report in self._reports if abs(report.at_ns - saved_ns) <= _TOGETHER_NS]
            # Otherwise the report beside this save may be the late one of the save before.
            first_saved_ns = self._first_saves.get(file_kinds.name_pattern(name), saved_ns)
            is_sure = abs((self._first_report_ns or 0) - first_saved_ns) <= _TOGETHER_NS
        return found[0].metrics if is_sure and len(found) == 1 else None

    def take(self, written: Entries, *, has_steps: bool) -> str:
        """Return the metrics to store with a snapshot in which this attempt wrote these files.

        Without a score they say only how far training has got. `interim` lets retention rank the snapshot last, so it
        is left out where one of the reports may be about these weights.
        """
        name = file_kinds.newest_state(written)
        if name and (found := self.find(written, has_steps=has_steps)):
            self._scored_ns = written[name].modified_ns
            return found
        latest = json.loads(self._latest)
        values: dict[str, Any] = {key: latest[key] for key in _COUNTERS if key in latest and key != self.metric}
        in_doubt = name and self.awaits_score(written)
        if name and in_doubt and has_steps:
            in_doubt = any(report.spans(written[name].modified_ns) for report in self._reports)
        return json.dumps(values | ({"interim": True} if self.metric and not in_doubt else {}))
