"""Search by Hyperopt's tree-structured Parzen estimator."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from fleet.model.errors import SpecError
from fleet.tune.checks import check_count, check_number
from fleet.tune.search import flat_space
from fleet.tune.search.flat_space import Values
from fleet.tune.search.history_searcher import HistorySearcher
from fleet.tune.search.sample import Categorical, Float
from fleet.tune.search.space import dimensions
from fleet.tune.search.tree import Path, at, find, name, put

__all__ = ["HyperOptSearch"]


class HyperOptSearch(HistorySearcher):
    """Searches the sweep's `param_space`, or else `space`, which may hold Hyperopt's own `hp` expressions.

    The first `n_initial_points` are random. `gamma` sets how many of the best results count as good.
    """

    _NEEDS: ClassVar = {"hyperopt": "hyperopt"}

    def __init__(
        self,
        space: Mapping[str, Any] | None = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        n_initial_points: int = 20,
        random_state_seed: int | None = None,
        gamma: float = 0.25,
    ) -> None:
        self._is_native = False
        super().__init__(space, metric, mode, points_to_evaluate, random_state_seed)
        self._initial = check_count("n_initial_points", n_initial_points, least=0)
        self._gamma = check_number("gamma", gamma)

    def _set_space(self, space: Any) -> None:
        self._is_native = isinstance(space, Mapping) and any(find(dict(space), _is_expression))
        if not self._is_native:
            super()._set_space(space)
            self._expressions(self._space, ())
        elif not self._has_own_space or dimensions(space):
            raise SpecError(
                "give Hyperopt's expressions as HyperOptSearch's space, with no domains of tune's among them"
            )
        else:
            self._space = dict(space)

    def _propose(self, rng: random.Random) -> Values:
        import hyperopt

        domain = hyperopt.Domain(None, self._space if self._is_native else self._expressions(self._space, ()))
        trials = hyperopt.Trials()
        # A running trial has no loss, which Hyperopt takes for the worst. So the next one looks elsewhere.
        known = [*self._finished, *((values, None) for values in self._running.values())]
        for number, (values, loss) in enumerate(known):
            vals = {label: [values[label]] if label in values else [] for label in domain.params}
            misc = {
                "tid": number,
                "cmd": domain.cmd,
                "vals": vals,
                "idxs": {k: [number] * len(v) for k, v in vals.items()},
            }
            result = {"status": "running"} if loss is None else {"status": "ok", "loss": loss}
            trials.insert_trial_docs(trials.new_trial_docs([number], [None], [result], [misc]))
        trials.refresh()
        (made,) = hyperopt.tpe.suggest(
            [len(known)], domain, trials, rng.getrandbits(31), n_startup_jobs=self._initial, gamma=self._gamma,
            verbose=False,
        )  # fmt: skip
        return {label: _python(drawn[0]) for label, drawn in made["misc"]["vals"].items() if drawn}

    def _expressions(self, node: Any, start: Path) -> list[Any]:
        """Hyperopt gets only the labels and their ranges, and never the space's objects, which it would copy."""
        from hyperopt import hp

        made = []
        for path, domain in flat_space.parameters(self._name, node, start):
            label = name(path)
            if isinstance(domain, Categorical):
                options = [self._expressions(each, (*path, index)) for index, each in enumerate(domain.categories)]
                made.append(hp.choice(label, options))
            elif isinstance(domain, Float) and domain.sd is not None:
                made.append(hp.normal(label, domain.mean, domain.sd))
            else:
                made.append((hp.loguniform if domain.log else hp.uniform)(label, *flat_space.bounds(domain)))
        return made

    def _config(self, values: Values, rng: random.Random) -> tuple[dict[str, Any], Values]:
        if not self._is_native:
            return super()._config(values, rng)
        import hyperopt

        paths, expressions = zip(*find(self._space, _is_expression), strict=True)
        used = dict[str, Any]()
        for expression in expressions:
            _activate(expression, values, used, rng)
        return put(self._space, dict(zip(paths, hyperopt.space_eval(expressions, used), strict=True))), used

    def _values(self, point: Mapping[str, Any]) -> Values:
        if not self._is_native:
            return super()._values(point)
        values = Values()
        for path, expression in find(self._space, _is_expression):
            try:
                value = at(point, path)
            except LookupError:
                continue
            if (found := _match(expression, value)) is None:
                raise SpecError(
                    f"a point sets {name(path)!r} to {value!r}, which cannot be traced to its hp expression"
                )
            values |= found
        return values


def _is_expression(node: Any) -> bool:
    return type(node).__module__.startswith("hyperopt.pyll")


def _python(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


def _activate(node: Any, given: Values, used: Values, rng: random.Random) -> None:
    """Copy to `used` the values on the chosen branches. A point may have chosen a branch that has none yet."""
    import numpy
    from hyperopt.pyll import stochastic

    if node.name == "hyperopt_param":
        label = node.pos_args[0].obj
        if label not in used:
            generator = numpy.random.default_rng(rng.getrandbits(32))
            used[label] = given[label] if label in given else _python(stochastic.sample(node.pos_args[1], generator))
    elif node.name == "switch" and node.pos_args[0].name == "hyperopt_param":
        _activate(node.pos_args[0], given, used, rng)
        _activate(node.pos_args[1 + used[node.pos_args[0].pos_args[0].obj]], given, used, rng)
    else:
        for child in node.inputs():
            _activate(child, given, used, rng)


def _match(node: Any, value: Any) -> Values | None:
    """The labels' values with which the expression gives this value. Arithmetic on a parameter is not undone."""
    if node.name == "literal":
        return {} if Categorical([node.obj]).is_valid(value) else None
    if node.name in ("float", "int"):
        return _match(node.pos_args[0], value)
    if node.name == "hyperopt_param":
        return {node.pos_args[0].obj: value} if isinstance(value, int | float) and math.isfinite(value) else None
    if node.name == "switch" and node.pos_args[0].name == "hyperopt_param":
        for index, option in enumerate(node.pos_args[1:]):
            if (inner := _match(option, value)) is not None:
                return {node.pos_args[0].pos_args[0].obj: index, **inner}
        return None
    if node.name == "dict" and isinstance(value, Mapping) and value.keys() == dict(node.named_args).keys():
        parts = [_match(child, value[key]) for key, child in node.named_args]
    elif node.name == "pos_args" and isinstance(value, list | tuple) and len(value) == len(node.pos_args):
        parts = list(map(_match, node.pos_args, value))
    else:
        return None
    return None if None in parts else {label: each for part in parts for label, each in (part or {}).items()}
