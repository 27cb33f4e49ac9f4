"""Tells the worker between which optimizer steps each score was reported. See `workers.checkpoints.snapshot_scores`."""

import contextlib
import json
import time
from collections.abc import Callable

FILE_CLOCK_TICK_NS = 10_000_000
"""A file's modification time can be this much earlier than the moment at which it was written."""

_WAIT_EVERY_NS = 50 * FILE_CLOCK_TICK_NS


class ScoreTimes:
    def __init__(self, metric: str, tell: Callable[..., None]) -> None:
        self._name, self._tell = json.dumps(metric.rpartition("/")[2])[1:], tell
        self._stepped_ns: int | None = None
        self._waited_ns = 0
        self._awaits_step = False

    def before_report(self, encoded_metrics: str) -> None:
        # A cheap search of the JSON. A name with escapes may be spelt in several ways, so it always counts as found.
        if self._name in encoded_metrics or "\\u" in self._name:
            self._tell("scoring", at_ns=time.time_ns(), stepped_ns=self._stepped_ns)
            self._awaits_step = True

    def after_step(self) -> None:
        now_ns = time.time_ns()
        self._stepped_ns = max(self._stepped_ns or 0, now_ns - FILE_CLOCK_TICK_NS)
        if not self._awaits_step:
            return
        self._awaits_step = False
        # Waiting out one tick makes the times of the files from before this step differ from those after it.
        exact = now_ns - self._waited_ns >= _WAIT_EVERY_NS
        with contextlib.suppress(OSError):
            self._tell("stepped", at_ns=now_ns, exact=exact)
        if exact:
            self._waited_ns, self._stepped_ns = now_ns, now_ns + 1
            time.sleep(FILE_CLOCK_TICK_NS / 1e9)
