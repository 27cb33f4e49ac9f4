"""A trial's progress: the counters that are added to each report, and rank 0's wait for the sweep's decision."""

import json
import os
import threading
import time
from collections.abc import Mapping
from typing import Any

from fleet.model.metrics import as_number, flatten, has_reached
from fleet.train.link import Link

INTERIM = "interim"
"""True in a result that comes between validations, and so need not hold the sweep's metric."""

METRIC_VARIABLE = "FLEET_TRIAL_METRIC"


class Halt(SystemExit):
    """Raised by `report` when the sweep stops or pauses the trial, so that `finally` blocks run."""

    def __init__(self, *, final: bool) -> None:
        super().__init__(0)
        self.final = final


class TrialProgress:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.trial: dict[str, Any] = link.greeting["trial"]
        self.iteration = int(as_number(self.trial["reached"].get("training_iteration")) or 0)
        self.time_total_s: float = as_number(self.trial["reached"].get("time_total_s")) or 0.0
        self.last: dict[str, Any] = {}
        self.leaving = False
        """The next report is the trial's last, so it need not wait for the sweep's decision."""
        self.save_wanted = False
        """The scheduler has asked for a checkpoint of the last result."""
        self.gate: Mapping[str, float] | None = self.trial["gate"]
        self._since = time.monotonic()
        self._waiting = self._asking = False
        self._halt: Halt | None = None
        self.terminated = False
        self.report_lock = threading.RLock()
        """Held by the thread that is reporting a result."""
        self._metric = os.environ.get(METRIC_VARIABLE)
        self._owner_has_reported = False

    def looks_like_result(self, values: object) -> bool:
        """Whether a report from another thread or process is the trial's progress, rather than a monitor's reading."""
        if self._metric is None:
            return not self._owner_has_reported
        return isinstance(values, Mapping) and self._metric in flatten(values)

    def terminate(self, *_: object) -> None:
        """Handle SIGTERM in a loop that can save between steps. Stops waiting for the driver, which may be gone."""
        self.terminated = True
        if self._asking:
            raise Halt(final=False)

    def with_counters(self, values: object, *, by_owner: bool) -> object:
        """The values as they are to be reported. Counters that the user gives are left as they are."""
        self._owner_has_reported |= by_owner
        if self._halt:  # The training function caught the exception and carried on.
            raise self._halt
        if not isinstance(values, Mapping):
            return values
        spent = time.monotonic() - self._since
        counters = {
            "training_iteration": self.iteration + 1,
            "time_this_iter_s": spent,
            "time_total_s": self.time_total_s + spent,
            "timestamp": time.time(),
        }
        self.last = {**values, **{name: value for name, value in counters.items() if name not in values}}
        return self.last

    def announce(self, text: str) -> None:
        """Call just before a report is sent. `text` is its JSON."""
        self.iteration += 1
        self.time_total_s += time.monotonic() - self._since
        self._waiting = self._link.greeting["world_rank"] == 0 and not self.leaving and self._is_gated(text)
        if self._waiting:
            self._link.tell("hold")

    def await_verdict(self) -> None:
        """Call just after a report is sent. The wait does not count towards the trial's time."""
        try:
            self._asking = self._waiting
            verdict = self._link.ask("verdict") if self._waiting and not self.terminated else {}
        finally:
            self._asking = False
        self._since = time.monotonic()
        self.gate, self.save_wanted = verdict.get("gate", self.gate), verdict.get("save", False)
        if "halt" in verdict:
            self._halt = Halt(final=verdict["halt"] == "stop")
            raise self._halt

    def _is_gated(self, text: str) -> bool:
        if self.gate is None:
            return True
        reported = json.loads(text)
        return reported.get("done") is True or has_reached(reported, self.gate)
