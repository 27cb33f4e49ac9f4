"""Search by a Gaussian process, from the package bayesian-optimization."""

import collections
import random
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from fleet.model.errors import SpecError
from fleet.tune.checks import check_count
from fleet.tune.search import flat_space
from fleet.tune.search.flat_space import Values
from fleet.tune.search.history_searcher import HistorySearcher
from fleet.tune.search.sample import Categorical, uniform
from fleet.tune.search.tree import find, put

__all__ = ["BayesOptSearch"]

_UTILITY = {"kind": "ucb", "kappa": 2.576, "xi": 0.0}
_HUGE = 1e100
"""Larger losses would overflow the model's variance."""


class BayesOptSearch(HistorySearcher):
    """Searches the numbers in the sweep's `param_space`, or else in `space`, where a pair stands for two bounds.

    The first `random_search_steps` are random. `utility_kwargs` sets `kind` ("ucb", "ei" or "poi"), `kappa` and `xi`.
    With `skip_duplicate`, a random config takes the place of one that was tried, to `repeat_float_precision` digits.
    The search ends once the model has repeated one config more than `patience` times. `analysis` gives earlier results.
    """

    _NEEDS: ClassVar = {"bayes_opt": "bayesian-optimization"}

    def __init__(
        self,
        space: Mapping[str, Any] | None = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        utility_kwargs: Mapping[str, Any] | None = None,
        random_state: Any = 42,
        random_search_steps: int = 10,
        verbose: int = 0,
        patience: int = 5,
        skip_duplicate: bool = True,
        analysis: Any = None,
        repeat_float_precision: int = 5,
    ) -> None:
        if isinstance(space, Mapping):
            space = put(dict(space), {path: uniform(*pair) for path, pair in find(dict(space), _is_pair)})
        super().__init__(space, metric, mode, points_to_evaluate, random_state)
        self._utility: dict[str, Any] = {**_UTILITY, **(utility_kwargs or {})}
        if self._utility.keys() != _UTILITY.keys() or self._utility["kind"] not in ("ucb", "ei", "poi"):
            raise SpecError(f"utility_kwargs takes kind ('ucb', 'ei' or 'poi'), kappa and xi (got {utility_kwargs!r})")
        self._random_steps = check_count("random_search_steps", random_search_steps, least=0)
        self._patience, self._skips, self._verbose = check_count("patience", patience), skip_duplicate, verbose
        self._digits = check_count("repeat_float_precision", repeat_float_precision, least=0)
        self._repeats: collections.Counter[tuple[float, ...]] = collections.Counter()
        self._earlier = [(trial.config, trial.last_result) for trial in analysis.trials] if analysis else []

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        super().set_search_properties(metric, mode, config)
        earlier, self._earlier = self._earlier, []
        for point, result in earlier:
            if (loss := self._loss(result)) is not None:
                known = {key: value for key, value in point.items() if key in self._space}
                self._finished.append((self._complete(self._values(known)), loss))
        return True

    def _check_domain(self, label: str, domain: flat_space.Searchable) -> None:
        if isinstance(domain, Categorical):
            raise SpecError(
                f"BayesOptSearch cannot search {label!r}, which is a choice; use OptunaSearch or HyperOptSearch"
            )
        self._require_flat_and_bounded(label, domain)

    def _propose(self, rng: random.Random) -> Values | str | None:
        if self._asked < len(self._points) or len(self._finished) + len(self._running) < self._random_steps:
            return {}
        if not self._finished:
            return None if self._running else {}
        values = self._ask_model(rng)
        tried = [*(each for each, _ in self._finished), *self._running.values()]
        if (key := self._key(values)) not in map(self._key, tried):
            return values
        if self._repeats[key] >= self._patience:
            return self.FINISHED
        self._repeats[key] += 1
        return {} if self._skips else values

    def _ask_model(self, rng: random.Random) -> Values:
        from bayes_opt import BayesianOptimization, acquisition

        domains: dict[str, Any] = self._domains()
        kind, kappa, xi = (self._utility[key] for key in _UTILITY)
        improvement = acquisition.ExpectedImprovement if kind == "ei" else acquisition.ProbabilityOfImprovement
        optimizer = BayesianOptimization(
            None,
            dict.fromkeys(domains, (0.0, 1.0)),
            acquisition.UpperConfidenceBound(kappa) if kind == "ucb" else improvement(xi),
            random_state=rng.getrandbits(32),
            verbose=self._verbose,
            allow_duplicate_points=True,
        )
        usual = [loss for _, loss in self._finished if abs(loss) < _HUGE] or [0.0]
        best, worst = min(usual), max(usual)
        # A running trial counts as the worst so far, or the model would suggest its config again.
        known = [*self._finished, *((values, worst) for values in self._running.values())]
        for values, loss in {self._key(values): (values, loss) for values, loss in reversed(known)}.values():
            shares = {label: flat_space.share_of(domain, values[label]) for label, domain in domains.items()}
            optimizer.register(shares, -min(worst, max(best, loss)))
        with warnings.catch_warnings(action="ignore"):
            shares = optimizer.suggest()
        return {label: flat_space.value_at(domain, shares[label]) for label, domain in domains.items()}

    def _key(self, values: Values) -> tuple[float, ...]:
        """Digits are counted within each domain, since a learning rate may have none but zeros among its first five."""
        domains: dict[str, Any] = self._domains()
        return tuple(
            round(flat_space.share_of(domain, values[label]), self._digits) for label, domain in domains.items()
        )


def _is_pair(node: Any) -> bool:
    return isinstance(node, tuple | list) and len(node) == 2 and all(isinstance(each, int | float) for each in node)
