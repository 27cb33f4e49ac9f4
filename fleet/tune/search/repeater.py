"""Running each config several times, for objectives that are noisy."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from fleet.model.metrics import rankable
from fleet.tune.checks import check_count
from fleet.tune.search.searcher import Searcher, Suggestion
from fleet.tune.search.space import replaced
from fleet.tune.search.wrapper import Wrapper

TRIAL_INDEX = "__trial_index__"
"""The config's key for which repeat a trial is, from 0."""


@dataclass
class _Group:
    """The repeats of one config. The inner searcher knows them as one trial, by the id of the first."""

    trial_id: str
    config: dict[str, Any]
    size: int
    started: int = 0
    unfinished: set[str] = field(default_factory=set)
    paused: set[str] = field(default_factory=set)
    told_paused: bool = False
    scores: list[dict[str, float]] = field(default_factory=list)


class Repeater(Wrapper):
    """Suggests each config `repeat` times, and tells the inner searcher their mean once all have ended.

    `num_samples` counts repeats: 11 samples at `repeat=5` are groups of 5, 5 and 1. Repeats that failed or cannot be
    ranked are left out of the mean. The inner searcher gets no intermediate results.
    """

    def __init__(self, searcher: Searcher, repeat: int = 1, set_index: bool = True) -> None:
        super().__init__(searcher)
        self.repeat = check_count("repeat", repeat)
        self._set_index = set_index
        self._total: int | None = None
        self._suggested = 0
        self._filling: _Group | None = None
        self._groups: dict[str, _Group] = {}

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        if "num_samples" not in spec:
            return super().set_search_properties(metric, mode, config, **spec)
        num_samples = spec.pop("num_samples")
        taken = super().set_search_properties(metric, mode, config, num_samples=self._configs(num_samples), **spec)
        self._total = self.total_trials(num_samples)
        return taken

    def total_trials(self, num_samples: int) -> int | None:
        asked = self._configs(num_samples)
        configs = self.searcher.total_trials(asked)
        if configs is None:
            return None
        # Only the last group is cut short, so every point of an inner grid is still tried.
        return configs * self.repeat - (asked * self.repeat - num_samples if 0 < asked <= configs else 0)

    def suggest(self, trial_id: str) -> Suggestion:
        group = self._filling
        if group is None:
            config = self.searcher.suggest(trial_id)
            if not isinstance(config, dict):
                return config
            left = (self._total or 0) - self._suggested
            group = _Group(trial_id, replaced(config, {}), left if 0 < left < self.repeat else self.repeat)
        suggestion = replaced(group.config, {(TRIAL_INDEX,): group.started} if self._set_index else {})
        self._suggested += 1
        group.started += 1
        group.unfinished.add(trial_id)
        self._groups[trial_id] = group
        self._filling = group if group.started < group.size else None
        self._pass_on_pause(group)
        return suggestion

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        group = self._groups.pop(trial_id, None)
        if group is None:
            return
        group.unfinished.remove(trial_id)
        group.paused.discard(trial_id)
        if not error and (scores := self._scores(result or {})) is not None:
            group.scores.append(scores)
        if group.unfinished or group.started < group.size:
            self._pass_on_pause(group)
        elif group.scores:
            self.searcher.on_trial_complete(group.trial_id, result=_means(group.scores), error=False)
        else:
            self.searcher.on_trial_complete(group.trial_id, result=None, error=True)

    def on_pause(self, trial_id: str) -> None:
        if group := self._groups.get(trial_id):
            group.paused.add(trial_id)
            self._pass_on_pause(group)

    def on_unpause(self, trial_id: str) -> None:
        if group := self._groups.get(trial_id):
            group.paused.discard(trial_id)
            self._pass_on_pause(group)

    def _configs(self, num_samples: int) -> int:
        return num_samples if num_samples < 0 else -(-num_samples // self.repeat)

    def _scores(self, result: dict[str, Any]) -> dict[str, float] | None:
        """The metrics of one repeat, or None if one cannot be ranked. With no metric named, every number."""
        names = [self.metric] if isinstance(self.metric, str) else self.metric or []
        scores = {name: value for name in names or result if (value := rankable(result.get(name))) is not None}
        return scores if all(name in scores for name in names) else None

    def _pass_on_pause(self, group: _Group) -> None:
        paused = bool(group.paused) and group.paused == group.unfinished
        if paused != group.told_paused:
            group.told_paused = paused
            (self.searcher.on_pause if paused else self.searcher.on_unpause)(group.trial_id)


def _means(scores: list[dict[str, float]]) -> dict[str, float]:

    names = dict.fromkeys(name for each in scores for name in each)
    return {name: statistics.mean(each[name] for each in scores if name in each) for name in names}
