"""The searcher's operations, for an experiment that has a `max_length`: train up to each, and report the metric."""

import enum
import math
from collections.abc import Iterator, Mapping
from typing import Any

from fleet.compat.determined.core.distributed import DistributedContext
from fleet.compat.determined.core.results import VALIDATION, Results
from fleet.compat.determined.core.train import TrainContext
from fleet.model.errors import ExperimentError


class Unit(enum.Enum):
    EPOCHS = "EPOCHS"
    RECORDS = "RECORDS"
    BATCHES = "BATCHES"


class SearcherMode(enum.Enum):
    WorkersAskChief = "WORKERS_ASK_CHIEF"
    ChiefOnly = "CHIEF_ONLY"


class SearcherOperation:
    def __init__(self, searcher: "SearcherContext", length: int) -> None:
        self._searcher, self._completed = searcher, False
        self.length = length
        """How far to train in all, from the start of the trial."""

    def report_progress(self, length: float) -> None:
        self._require_chief("report_progress")
        self._searcher._train.report_progress(min(1.0, max(0.0, length / self._searcher._length()[1])))

    def report_completed(self, searcher_metric: Any) -> None:
        self._require_chief("report_completed")
        if self._completed:
            raise RuntimeError("this operation has been completed already")
        self._completed = True
        if results := self._searcher._results:
            values = {results.metric or "searcher_metric": searcher_metric, self._searcher._length()[0]: self.length}
            results.add(VALIDATION, results.step, values)

    def _require_chief(self, method: str) -> None:
        if self._searcher._peers.rank:
            raise RuntimeError(f"only rank 0 may call an operation's {method}()")


class SearcherContext:
    def __init__(
        self, results: Results | None, peers: DistributedContext, train: TrainContext, config: Mapping[str, Any]
    ) -> None:
        self._results, self._peers, self._train = results, peers, train
        self._max_length = config.get("searcher", {}).get("max_length") if results else {"epochs": 1}

    def operations(
        self, searcher_mode: SearcherMode = SearcherMode.WorkersAskChief, auto_ack: bool = True
    ) -> Iterator[SearcherOperation]:
        """One operation up to each point at which the scheduler decides, for as long as it lets the trial go on."""
        is_shared = SearcherMode(searcher_mode) is SearcherMode.WorkersAskChief
        if self._peers.rank and not is_shared:
            raise RuntimeError(f"with SearcherMode.ChiefOnly, rank {self._peers.rank} must not call operations()")
        length: int | None = 0
        while True:
            length = self._next_length(length or 0)
            if (length := self._peers.broadcast(length) if is_shared else length) is None:
                return
            self._train._in_operation = bool(self._results and self._results.has_scheduler)
            try:
                yield (operation := SearcherOperation(self, length))
            finally:
                self._train._in_operation = False
            if self._peers.rank == 0 and not operation._completed:
                raise RuntimeError("call report_completed() on each operation before asking for the next")

    def get_configured_units(self) -> Unit:
        return Unit(self._length()[0].upper())

    def acknowledge_out_of_ops(self) -> None:
        """There is nothing to do: the sweep knows whether it has paused or stopped the trial."""

    def _length(self) -> tuple[str, int]:
        if not self._max_length:
            raise ExperimentError(
                "the searcher has no operations, since the experiment has no searcher.max_length; set that, or train "
                "to your own length and report searcher.time_metric with each validation"
            )
        ((unit, count),) = self._max_length.items()
        return unit, count

    def _next_length(self, done: int) -> int | None:
        unit, end = self._length()
        rung = math.ceil(self._results.gate().get(unit, end)) if self._results else end
        if done >= end or (self._results and self._results.halted):
            return None
        return min(rung, end) if rung > done else end
