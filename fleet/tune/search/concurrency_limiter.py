"""A cap on how many of a searcher's trials are under way."""

from typing import Any

from fleet.tune.checks import check_count
from fleet.tune.search.searcher import Searcher, Suggestion
from fleet.tune.search.wrapper import Wrapper


class ConcurrencyLimiter(Wrapper):
    """Suggests nothing while `max_concurrent` trials are under way. A paused trial gives up its place.

    With `batch`, a finished trial keeps its place until the whole batch is done, and only then does the inner searcher
    get their results.
    """

    def __init__(self, searcher: Searcher, max_concurrent: int, batch: bool = False) -> None:
        super().__init__(searcher)
        self.max_concurrent = check_count("max_concurrent", max_concurrent)
        self.batch = batch
        self.live_trials: set[str] = set()
        self._paused: set[str] = set()
        self._held: dict[str, tuple[dict[str, Any] | None, bool]] = {}

    def total_trials(self, num_samples: int) -> int | None:
        return self.searcher.total_trials(num_samples)

    def suggest(self, trial_id: str) -> Suggestion:
        if len(self.live_trials) + len(self._held) >= self.max_concurrent:
            return None
        suggestion = self.searcher.suggest(trial_id)
        if suggestion is not None and not isinstance(suggestion, str):
            self.live_trials.add(trial_id)
        return suggestion

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self.searcher.on_trial_result(trial_id, result)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        in_batch = self.batch and trial_id in self.live_trials
        self.live_trials.discard(trial_id)
        self._paused.discard(trial_id)
        if in_batch:
            self._held[trial_id] = result, error
            self._end_batch_if_done()
        else:
            self.searcher.on_trial_complete(trial_id, result=result, error=error)

    def on_pause(self, trial_id: str) -> None:
        if trial_id in self.live_trials:
            self.live_trials.remove(trial_id)
            self._paused.add(trial_id)
        self.searcher.on_pause(trial_id)
        self._end_batch_if_done()

    def on_unpause(self, trial_id: str) -> None:
        if trial_id in self._paused:
            self._paused.remove(trial_id)
            self.live_trials.add(trial_id)
        self.searcher.on_unpause(trial_id)

    def _end_batch_if_done(self) -> None:
        # A batch need not be full: the inner searcher may be waiting for these very results.
        while self._held and not self.live_trials:
            trial_id = next(iter(self._held))
            result, error = self._held.pop(trial_id)
            self.searcher.on_trial_complete(trial_id, result=result, error=error)
