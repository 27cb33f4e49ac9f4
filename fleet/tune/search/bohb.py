"""Search by BOHB's model (Falkner et al., 2018), from the package hpbandster."""

import copy
import random
import warnings
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

from fleet.model.errors import SpecError
from fleet.model.metrics import flatten, score
from fleet.tune.checks import check_count
from fleet.tune.search import flat_space
from fleet.tune.search.flat_space import Values
from fleet.tune.search.history_searcher import HistorySearcher
from fleet.tune.search.sample import Categorical
from fleet.tune.search.seeds import seeded_globals
from fleet.tune.search.tree import put

__all__ = ["TuneBOHB"]


class TuneBOHB(HistorySearcher):
    """Searches the sweep's `param_space`, or else `space`, which may be a ConfigSpace `ConfigurationSpace`.

    It models the results at the highest `training_iteration` that enough trials have reached, so it learns from trials
    that `HyperBandForBOHB` has paused or stopped. `bohb_config` holds further arguments for hpbandster's model.
    """

    _NEEDS: ClassVar = {"ConfigSpace": "ConfigSpace", "hpbandster": "hpbandster"}

    def __init__(
        self,
        space: Any = None,
        bohb_config: Mapping[str, Any] | None = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        seed: int | None = None,
        max_concurrent: int = 0,
    ) -> None:
        self._is_native, self._options = False, dict(bohb_config or {})
        super().__init__(space, metric, mode, points_to_evaluate, seed)
        self._max_concurrent = check_count("max_concurrent", max_concurrent, least=0)
        self._paused: set[str] = set()
        self._by_budget: dict[float, dict[str, tuple[Values, float]]] = {}
        """For each iteration, the values and the loss of each trial that has reached it."""
        self._modelled = 0.0
        """The highest iteration that has enough results. Those of lower ones are no longer kept."""

    def _set_space(self, space: Any) -> None:
        self._is_native = type(space).__module__.startswith("ConfigSpace")
        if self._is_native:
            self._space = space
        else:
            super()._set_space(space)
        try:
            self._enough = 2 * self._new_model().min_points_in_model  # As many good results as bad ones.
        except (RuntimeError, TypeError) as error:
            raise SpecError(f"hpbandster refuses this space or bohb_config: {error}") from None

    def _check_domain(self, label: str, domain: flat_space.Searchable) -> None:
        self._require_flat_and_bounded(label, domain)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        budget, loss = score(result, "training_iteration") or 1.0, self._loss(result)
        if trial_id in self._running and loss is not None and budget >= self._modelled:
            (results := self._by_budget.setdefault(budget, {}))[trial_id] = self._running[trial_id], loss
            if len(results) >= self._enough and budget > self._modelled:
                self._modelled = budget
                self._by_budget = {each: kept for each, kept in self._by_budget.items() if each >= budget}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if result and not error:
            self.on_trial_result(trial_id, result)
        self._running.pop(trial_id, None)
        self._paused.discard(trial_id)

    def on_pause(self, trial_id: str) -> None:
        self._paused.add(trial_id)

    def on_unpause(self, trial_id: str) -> None:
        self._paused.discard(trial_id)

    def _propose(self, rng: random.Random) -> Values | None:
        if self._max_concurrent and len(self._running.keys() - self._paused) >= self._max_concurrent:
            return None
        # Only points that were evaluated elsewhere are in `_finished`.
        known = [*self._finished, *self._by_budget.get(self._modelled, {}).values()]
        with seeded_globals(rng), warnings.catch_warnings(action="ignore"):
            model = self._new_model()
            model.configspace.seed(rng.getrandbits(32))
            for number, (values, loss) in enumerate(known, 1):
                arguments = {"budget": 1, "config": self._for_library(values)}
                job = SimpleNamespace(id=number, exception=None, result={"loss": loss}, kwargs=arguments)
                model.new_result(job, update_model=number == len(known))
            drawn = {
                str(label): getattr(each, "item", lambda v=each: v)() for label, each in model.get_config(1)[0].items()
            }
        if self._is_native:
            return drawn
        return {
            label: drawn[label] if isinstance(domain, Categorical) else flat_space.value_at(domain, drawn[label])
            for label, domain in self._domains().items()
            if label in drawn
        }

    def _new_model(self) -> Any:
        import ConfigSpace
        from hpbandster.optimizers.config_generators.bohb import BOHB

        if self._is_native:
            space = copy.deepcopy(self._space)
        else:
            space = ConfigSpace.ConfigurationSpace()
            for label, domain in self._domains().items():
                if isinstance(domain, Categorical):
                    space.add(ConfigSpace.CategoricalHyperparameter(label, list(range(len(domain)))))
                else:
                    space.add(ConfigSpace.UniformFloatHyperparameter(label, 0.0, 1.0))
        with warnings.catch_warnings(action="ignore"):
            return BOHB(space, **self._options)

    def _for_library(self, values: Values) -> Values:
        if self._is_native:
            return values
        return {
            label: values[label] if isinstance(domain, Categorical) else flat_space.share_of(domain, values[label])
            for label, domain in self._domains().items()
        }

    def _config(self, values: Values, rng: random.Random) -> tuple[dict[str, Any], Values]:
        if not self._is_native:
            return super()._config(values, rng)
        from ConfigSpace.util import deactivate_inactive_hyperparameters

        defaults = {label: parameter.default_value for label, parameter in self._space.items()}
        active = deactivate_inactive_hyperparameters(defaults | values, self._space)
        used = {label: (defaults | values)[label] for label in map(str, active)}
        return put({}, {tuple(label.split("/")): value for label, value in used.items()}), used

    def _values(self, point: Mapping[str, Any]) -> Values:
        if not self._is_native:
            return super()._values(point)
        values = {label: value for label, value in flatten(point).items() if label in self._space}
        for label, value in values.items():
            if not self._space[label].legal_value(value):
                raise SpecError(f"a point sets {label!r} to {value!r}, which is not in {self._space[label]}")
        return values
