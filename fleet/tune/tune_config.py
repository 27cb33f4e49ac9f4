"""How a sweep searches."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from fleet.model.errors import SpecError
from fleet.train.config import refuse
from fleet.tune.checks import check_count, check_mode
from fleet.tune.experiment import Trial
from fleet.tune.schedulers.trial_scheduler import TrialScheduler
from fleet.tune.search.searcher import Searcher

_PENDING_VARIABLE = "TUNE_MAX_PENDING_TRIALS_PG"


@dataclass
class TuneConfig:
    mode: Literal["min", "max"] | None = None
    metric: str | None = None
    search_alg: Searcher | None = None
    scheduler: TrialScheduler | None = None
    num_samples: int = 1
    """Each is a whole grid, if the space has one. -1 goes on until something else ends the sweep."""
    max_concurrent_trials: int | None = None
    time_budget_s: float | timedelta | None = None
    reuse_actors: bool = False
    """Run a node's successive trials in one process, whose imports, globals and caches carry over."""
    trial_name_creator: Callable[[Trial], str] | None = None
    trial_dirname_creator: None = None
    max_pending_trials: int | None = None
    """How many trials may wait in the fleet's queue. Default: 16, or 1 where results affect what is tried next."""

    def __post_init__(self) -> None:
        check_mode(self.mode)
        if not isinstance(self.metric, str | None):
            raise SpecError(f"metric should be the name of one reported value (got {self.metric!r})")
        self.num_samples = check_count("num_samples", self.num_samples, least=-1)
        if self.max_concurrent_trials:
            self.max_concurrent_trials = check_count("max_concurrent_trials", self.max_concurrent_trials)
        if self.max_pending_trials is None and (given := os.environ.get(_PENDING_VARIABLE, "auto")) != "auto":
            self.max_pending_trials = check_count(_PENDING_VARIABLE, int(given) if given.isdecimal() else given)
        if self.max_pending_trials is not None:
            self.max_pending_trials = check_count("max_pending_trials", self.max_pending_trials)
        if not (isinstance(self._budget_s, int | float) and self._budget_s > 0):
            raise SpecError(f"time_budget_s should be a positive number or a timedelta (got {self.time_budget_s!r})")
        if self.trial_dirname_creator is not None:
            raise refuse("trial_dirname_creator", "a trial's folder has the name of its job")
        for name, kind in (("search_alg", Searcher), ("scheduler", TrialScheduler)):
            if not isinstance(getattr(self, name), kind | None):
                raise TypeError(f"{name} must be an instance of {kind.__name__}, not {getattr(self, name)!r}")

    @property
    def _budget_s(self) -> float:
        budget = self.time_budget_s
        return math.inf if budget is None else budget.total_seconds() if isinstance(budget, timedelta) else budget
