"""Search by Optuna's samplers: TPE, unless another is given."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fleet.model.errors import SpecError
from fleet.model.metrics import rankable
from fleet.system import versions
from fleet.tune.search.searcher import Searcher, Suggestion
from fleet.tune.search.seeds import seed_from
from fleet.tune.search.space import check, check_points, dimensions
from fleet.tune.search.text import short
from fleet.tune.search.tree import name, put

__all__ = ["OptunaSearch"]


class OptunaSearch(Searcher):
    """Searches the sweep's `param_space`, or else `space`.

    `space` is a dict of domains or of Optuna's distributions, or a function that calls `trial.suggest_*` and may return
    a dict of further values. Lists for `metric` and `mode` optimise several objectives at once. `points_to_evaluate`
    are tried first, unless `evaluated_rewards` says how they did.
    """

    def __init__(
        self,
        space: Mapping[str, Any] | Callable[[Any], Mapping[str, Any] | None] | None = None,
        metric: str | list[str] | None = None,
        mode: str | list[str] | None = None,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        sampler: Any = None,
        study_name: str | None = None,
        storage: Any = None,
        seed: int | None = None,
        evaluated_rewards: Sequence[Any] | None = None,
    ) -> None:
        # Imported here, so that a program that only offers this searcher runs without the extra.
        try:
            import optuna
        except ImportError as error:
            raise ImportError("OptunaSearch needs Optuna: pip install optuna", name="optuna") from error
        versions.require("optuna", optuna.__version__)
        super().__init__(metric, mode)
        if storage is not None:
            raise SpecError(
                "OptunaSearch(storage=...) is not supported: the study is saved with the sweep. Continue a sweep with "
                "Tuner.restore, or start from earlier results with points_to_evaluate and evaluated_rewards"
            )
        if sampler is None:
            sampler = optuna.samplers.TPESampler(seed=seed_from(seed) % 2**32)
        elif not isinstance(sampler, optuna.samplers.BaseSampler):
            raise SpecError(f"sampler must be an instance of one of optuna.samplers, not {short(sampler, exact=True)}")
        elif seed is not None:
            raise SpecError("seed cannot reach a sampler that is already made; give the seed to the sampler instead")
        _fix_seeds(sampler, optuna.samplers.BaseSampler)
        self._sampler = sampler
        self._study_name = study_name or "optuna"
        self._points = check_points(points_to_evaluate)
        self._rewards = [] if evaluated_rewards is None else list(evaluated_rewards)
        if self._rewards and len(self._rewards) != len(self._points):
            raise SpecError(
                f"there are {len(self._rewards)} evaluated_rewards for {len(self._points)} points_to_evaluate; "
                "give one for each"
            )
        self._has_own_space = bool(space)
        self._space: Any = space if callable(space) else _checked(space) if space else None
        self._study: Any = None
        self._trials: dict[str, Any] = {}
        self._exhausted = False

    @property
    def study(self) -> Any:
        """Optuna's study, made once the space, the metric and the mode are known."""
        if self._study is None:
            self._start()
        return self._study

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        Searcher.__init__(self, self.metric or metric, self.mode or mode)
        if not self._has_own_space:
            self._space = _checked(config)
        elif twice := dimensions(config):
            raise SpecError(
                f"OptunaSearch has a space of its own, but param_space also searches {name(next(iter(twice)))!r}; "
                "put all that varies in one of them"
            )
        if self._study is None:
            self._start()
        return True

    def suggest(self, trial_id: str) -> Suggestion:
        from fleet.tune.search import optuna_space

        if self._exhausted:
            return self.FINISHED
        trial = self._trials[trial_id] = self.study.ask()
        if callable(self._space):
            further = self._space(trial)
            if further is not None and not isinstance(further, Mapping):
                raise SpecError(f"OptunaSearch's space function must return a dict or None, not {short(further, True)}")
            return _nested({**trial.params, **(further or {})})
        config: dict[str, Any] = optuna_space.suggest(trial, self._space)
        return _nested(config) if self._has_own_space else config

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        from optuna.trial import TrialState

        trial = self._trials.pop(trial_id, None)
        if trial is None:
            return
        values = None if error else _values([(result or {}).get(metric) for metric in _listed(self.metric)])
        try:
            self.study.tell(trial, values, state=TrialState.COMPLETE if values else TrialState.FAIL)
        except RuntimeError as stop:
            # A sampler that has tried everything stops the study, which Optuna allows only in its own loop.
            if "Study.stop" not in str(stop):
                raise
            self._exhausted = True

    def add_evaluated_point(
        self, parameters: dict[str, Any], value: Any, error: bool = False, pruned: bool = False
    ) -> None:
        self._add(self.study, parameters, value, error, pruned)

    def _start(self) -> None:
        import optuna

        from fleet.tune.search import optuna_space

        if not self.metric or not self.mode:
            raise SpecError("OptunaSearch needs a metric and a mode; give them to it, or to TuneConfig")
        if self._space is None:
            raise SpecError("OptunaSearch has no space yet; give it one, or give it to a Tuner with a param_space")
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            study = optuna.create_study(
                sampler=self._sampler,
                study_name=self._study_name,
                directions=["minimize" if mode == "min" else "maximize" for mode in _listed(self.mode)],
            )
        finally:
            optuna.logging.set_verbosity(verbosity)
        for index, point in enumerate(self._points):
            if self._rewards:
                self._add(study, point, self._rewards[index])
            else:
                study.enqueue_trial(optuna_space.parameters(self._space, point))
        self._study = study

    def _add(self, study: Any, point: dict[str, Any], reward: Any, error: bool = False, pruned: bool = False) -> None:
        from optuna.trial import TrialState, create_trial

        from fleet.tune.search import optuna_space

        if callable(self._space):
            raise SpecError("OptunaSearch cannot learn from evaluated points when its space is a function; use a dict")
        params, distributions = optuna_space.parameters(self._space, point), optuna_space.distributions(self._space)
        if missing := [key for key in distributions if key not in params]:
            raise SpecError(f"an evaluated point must give every parameter, and one lacks {', '.join(missing)}")
        if len(_listed(reward)) != len(study.directions):
            raise SpecError(f"the reward {reward!r} does not match metric={self.metric!r}; give a value for each")
        values = None if error or pruned else _values(_listed(reward))
        state = TrialState.COMPLETE if values else TrialState.PRUNED if pruned and not error else TrialState.FAIL
        study.add_trial(create_trial(state=state, values=values, params=params, distributions=distributions))


def _checked(space: Any) -> dict[str, Any]:
    from fleet.tune.search import optuna_space

    if not isinstance(space, Mapping):
        raise SpecError(f"OptunaSearch's space must be a dict or a function of a trial, not {short(space, exact=True)}")
    check(space)
    if not optuna_space.distributions(dict(space)):
        raise SpecError("OptunaSearch has nothing to search; put domains such as tune.uniform in param_space")
    return dict(space)


def _fix_seeds(sampler: Any, kind: type) -> None:
    """An unseeded sampler seeds itself at its first draw, which would differ for each copy of one snapshot."""
    for part in vars(sampler).values():
        if isinstance(part, kind):
            _fix_seeds(part, kind)
        else:
            getattr(part, "rng", None)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) or getattr(value, "ndim", None) else [value]


def _values(reported: list[Any]) -> list[float] | None:
    values = [value for each in reported if (value := rankable(each)) is not None]
    return values if len(values) == len(reported) else None


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Optuna's names are flat, so "a/b" in a space of its own stands for a nested parameter."""
    return dict(put({}, {tuple(key.split("/")) if isinstance(key, str) else (key,): flat[key] for key in flat}))
