"""The base class of the searchers that ask a library for each config.

Their state is only plain values and losses. The library's objects are built from those for each suggestion, with a seed
that follows from the number of suggestions. So a snapshot is small, and a replay repeats itself.
"""

import importlib.util
import random
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from fleet.model.errors import SpecError
from fleet.model.metrics import score
from fleet.tune.search import flat_space
from fleet.tune.search.flat_space import Values
from fleet.tune.search.searcher import Searcher, Suggestion
from fleet.tune.search.seeds import seed_from
from fleet.tune.search.space import check, check_points, dimensions
from fleet.tune.search.tree import name


class HistorySearcher(Searcher):
    _NEEDS: ClassVar[dict[str, str]]
    """The modules that it imports, and the packages that hold them."""

    def __init__(
        self, space: Any, metric: str | None, mode: str | None, points: Sequence[Mapping[str, Any]] | None, seed: Any
    ) -> None:
        if missing := [module for module in self._NEEDS if importlib.util.find_spec(module) is None]:
            packages = " ".join(self._NEEDS[module] for module in missing)
            raise ImportError(f"{self._name} needs more packages: pip install {packages}", name=missing[0])
        if not isinstance(metric, str | None):
            raise SpecError(f"{self._name} optimises one metric, not {metric!r}; for several, use OptunaSearch")
        super().__init__(metric, mode)
        self._seed, self._asked = seed_from(seed), 0
        self._points = check_points(points)
        self._running: dict[str, Values] = {}
        self._finished: list[tuple[Values, float]] = []
        """Each with its loss, of which lower is better in either mode."""
        self._has_own_space = space is not None and len(space) > 0
        self._space: Any = None
        if self._has_own_space:
            self._set_space(space)

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _propose(self, rng: random.Random) -> Values | str | None:
        """Ask the library. Values that it leaves out are drawn at random."""
        raise NotImplementedError

    def _check_domain(self, label: str, domain: flat_space.Searchable) -> None:
        """Raise if the library cannot search it."""

    def _set_space(self, space: Any) -> None:
        check(space)
        self._space = dict(space)
        if len(domains := self._domains()) < len(dimensions(space)):
            raise SpecError(f"two parameters have the same name to {self._name}, such as 'a/b' and a nested 'b'")
        if not domains:
            raise SpecError(f"{self._name} has nothing to search; put domains such as tune.uniform in param_space")
        for label, domain in domains.items():
            self._check_domain(label, domain)

    def _domains(self) -> dict[str, flat_space.Searchable]:
        return {name(path): domain for path, domain in flat_space.parameters(self._name, self._space)}

    def _config(self, values: Values, rng: random.Random) -> tuple[dict[str, Any], Values]:
        return flat_space.fill(self._space, values, rng)

    def _values(self, point: Mapping[str, Any]) -> Values:
        return flat_space.values_of(self._space, point)

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        super().set_search_properties(metric, mode, config)
        if not (self.metric and self.mode):
            raise SpecError(f"{self._name} needs a metric and a mode; give them to it, or to TuneConfig")
        if not self._has_own_space:
            self._set_space(config)
        elif twice := dimensions(config):
            raise SpecError(
                f"{self._name} has a space of its own, but param_space also searches {name(next(iter(twice)))!r}; "
                "put all that varies in one of them"
            )
        for point in self._points:
            self._values(point)
        return True

    def suggest(self, trial_id: str) -> Suggestion:
        if self._space is None:
            raise SpecError(f"{self._name} has no space yet; give it one, or give it to a Tuner with a param_space")
        rng = random.Random(f"{self._seed}:{self._asked}")
        proposed = self._propose(rng)
        if self._asked < len(self._points):
            proposed = {**(proposed if isinstance(proposed, dict) else {}), **self._values(self._points[self._asked])}
        if not isinstance(proposed, dict):
            return proposed
        self._asked += 1
        config, self._running[trial_id] = self._config(proposed, rng)
        return config

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        values = self._running.pop(trial_id, None)
        if values is not None and not error and (loss := self._loss(result or {})) is not None:
            self._finished.append((values, loss))

    def add_evaluated_point(
        self, parameters: dict[str, Any], value: float, error: bool = False, pruned: bool = False
    ) -> None:
        if not (error or pruned) and (loss := self._loss({self.metric: value})) is not None:
            known = {key: each for key, each in parameters.items() if not self._has_own_space or key in self._space}
            self._finished.append((self._complete(self._values(known)), loss))

    def _complete(self, values: Values) -> Values:
        if missing := self._config(values, random.Random(0))[1].keys() - values.keys():
            raise SpecError(f"an evaluated point must give every parameter, and one lacks {', '.join(sorted(missing))}")
        return values

    def _loss(self, result: Mapping[str, Any]) -> float | None:
        merit = score(result, self.metric, self.mode)
        return None if merit is None else -merit

    def _require_flat_and_bounded(self, label: str, domain: flat_space.Searchable) -> None:
        if flat_space.is_conditional(domain):
            raise SpecError(
                f"{self._name} cannot search the domains inside {label!r}; use OptunaSearch or HyperOptSearch"
            )
        if getattr(domain, "sd", None) is not None:
            raise SpecError(f"{self._name} cannot search {label!r}, which is {domain!r}; use uniform, which has bounds")
