"""Reducing each rank's metrics for each batch to one value, which does not depend on how the records were divided."""

import contextlib
import copy
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from fleet.launch.pytorch.peers import Peers
from fleet.model.metrics import flatten
from fleet.system.torch_internals import tree_leaves


class Reducer(enum.Enum):
    AVG = 1
    """The mean over records: each batch counts for as many as it holds."""
    SUM = 2
    MAX = 3
    MIN = 4


class MetricReducer:
    """For a metric that is no mean or sum, such as an F1 score. Feed it from your batches, in any way that you like."""

    def reset(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define reset()")

    def per_slot_reduce(self) -> Any:
        """What this rank has gathered, as a value that can be pickled."""
        raise NotImplementedError(f"{type(self).__name__} must define per_slot_reduce()")

    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        """The metric or, if the reducer was given no name, a dict of them."""
        raise NotImplementedError(f"{type(self).__name__} must define cross_slot_reduce(per_slot_metrics)")


class Collecting(MetricReducer):
    """Gives a function all the values that any rank has passed to `update`."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function = function
        self.reset()

    def reset(self) -> None:
        self._values: list[Any] = []

    def update(self, value: Any) -> None:
        self._values.append(value.detach().cpu() if isinstance(value, torch.Tensor) else value)

    def per_slot_reduce(self) -> list[Any]:
        return self._values

    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        return self._function([value for values in per_slot_metrics for value in values])


NamedReducers = list[tuple[str | None, MetricReducer]]
BatchMetrics = tuple[Mapping[str, Any], int]
"""A batch's metrics, and how many records it held."""


@contextlib.contextmanager
def updates_discarded(custom: NamedReducers, shared: Iterable[object]) -> Iterator[None]:
    """For a while, each reducer works on a copy of its attributes. The objects in `shared` are not copied."""
    originals = [(reducer, dict(vars(reducer))) for _, reducer in custom]
    memo = {id(each): each for each in (*shared, *(reducer for reducer, _ in originals))}
    for reducer, attributes in originals:
        for name, value in attributes.items():
            # deepcopy refuses a tensor that is part of a graph.
            memo |= {id(t): t.detach().clone() for t in tree_leaves(value) if isinstance(t, torch.Tensor)}
            with contextlib.suppress(TypeError):  # A lock or an open file, which holds no metric.
                vars(reducer)[name] = copy.deepcopy(value, memo)
    try:
        yield
    finally:
        for reducer, attributes in originals:
            vars(reducer).clear()
            vars(reducer).update(attributes)


@dataclass
class _Totals:
    weighted: Any
    records: int
    total: Any
    least: Any
    most: Any

    @classmethod
    def of(cls, name: str, pairs: list[tuple[Any, int]]) -> "_Totals":
        try:
            values = numpy.array([_plain(value) for value, _ in pairs], dtype=numpy.float64)
        except (TypeError, ValueError):
            raise TypeError(
                f"the metric {name!r} should be a number, or an array of one shape for all batches; "
                "for anything else, use context.wrap_reducer"
            ) from None
        weights = numpy.array([records for _, records in pairs])
        return cls(numpy.tensordot(weights, values, 1), int(weights.sum()), values.sum(0), values.min(0), values.max(0))


def reduce(
    peers: Peers,
    batches: Iterable[BatchMetrics],
    how: Reducer | Mapping[str, Reducer],
    custom: NamedReducers,
    whole: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The reduced metrics, the same on every rank. Rank 0's `whole` are metrics of all the data, and stay as given."""
    columns: dict[str, list[tuple[Any, int]]] = {}
    for metrics, records in batches:
        for name, value in flatten(metrics).items() if records else ():
            columns.setdefault(name, []).append((value, records))
    own = {name: _Totals.of(name, pairs) for name, pairs in columns.items()}
    gathered = peers.allgather((own, [reducer.per_slot_reduce() for _, reducer in custom]))
    reduced = {
        name: _combine([totals[name] for totals, _ in gathered if name in totals], _reducer_for(name, how))
        for name in dict.fromkeys(name for totals, _ in gathered for name in totals)
    }
    if whole is not None:
        reduced |= peers.broadcast(whole)
    for position, (label, reducer) in enumerate(custom):
        value = reducer.cross_slot_reduce([parts[position] for _, parts in gathered])
        if label is None and not isinstance(value, Mapping):
            raise TypeError(f"a reducer that has no name must give a dict of metrics, not {type(value).__name__}")
        for name, each in (value if label is None else {label: value}).items():
            if name in reduced:
                raise ValueError(f"two metrics are named {name!r}; give the reducer another name")
            reduced[name] = _plain(each)
    return reduced


def _plain(value: Any) -> Any:
    if value is None:
        raise TypeError("a metric is None")  # numpy would make it NaN.
    return value.tolist() if hasattr(value, "tolist") else value


def _reducer_for(name: str, how: Reducer | Mapping[str, Reducer]) -> Reducer:
    chosen = how.get(name) if isinstance(how, Mapping) else how
    if not isinstance(chosen, Reducer):
        raise TypeError(f"evaluation_reducer() gives no Reducer for the metric {name!r}")
    return chosen


def _combine(ranks: list[_Totals], how: Reducer) -> Any:
    least, most = numpy.min([each.least for each in ranks], 0), numpy.max([each.most for each in ranks], 0)
    if how is Reducer.SUM:
        return numpy.sum([each.total for each in ranks], 0).tolist()
    if how is Reducer.AVG:
        mean = sum(each.weighted for each in ranks) / sum(each.records for each in ranks)
        return numpy.clip(mean, least, most).tolist()  # So that a constant, such as a counter, comes out exactly.
    return (most if how is Reducer.MAX else least).tolist()
