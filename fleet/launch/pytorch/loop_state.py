"""What a Trial's loop has in hand between two steps, as one object that a replacement can take over."""

import dataclasses
import functools
import inspect
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fleet.launch.pytorch import reducers
from fleet.launch.pytorch.batches import Batches, StreamedBatches, WeightedBatch
from fleet.launch.pytorch.context import PyTorchTrialContext
from fleet.launch.pytorch.sweep_decisions import SweepDecisions
from fleet.launch.pytorch.trial import Hooks, PyTorchTrial
from fleet.model import limits
from fleet.system import pickles
from fleet.train.torch.recovery import values
from fleet.train.torch.recovery.plan import Unrecoverable
from fleet.train.torch.state import pickle_module


@dataclass(frozen=True)
class Period:
    """The batches up to the next result. Each field is a count of batches."""

    end: float
    validation: float
    checkpoint: float


class LoopState:
    def __init__(
        self,
        context: PyTorchTrialContext,
        hooks: Hooks,
        data: Batches,
        decisions: SweepDecisions | None,
        streams: list[StreamedBatches],
        objects: Mapping[str, Any],
    ) -> None:
        self._context, self._hooks, self._data, self._decisions = context, hooks, data, decisions
        self.period: Period | None = None
        self.outputs: list[reducers.BatchMetrics] = []
        self.best: float | None = None
        self.stopped = self.validates_first = False
        self._batches: Iterator[WeightedBatch] | None = None
        self._pickled: dict[object, _GrowingList] = {}
        self._attributes = {
            id(each): values.Values(vars(each), objects, functools.partial(_is_state, each))
            for _, each in context._reducers["training"]
        }
        self._streams = [(each.loader.dataset, _counters(each.loader.dataset)) for each in streams]

    def next_batch(self) -> WeightedBatch:
        self._batches = self._batches or self._data.endless(self._context._position)
        return next(self._batches)

    def state_dict(self) -> dict[str, Any]:
        context = self._context
        if changed := [dataset for dataset, counters in self._streams if _counters(dataset) != counters]:
            raise Unrecoverable(
                f"{type(changed[0]).__name__} keeps state of its own as it is read; give it a set_epoch"
            )
        return {
            "position": dict(vars(context._position)),
            "period": self.period and dataclasses.astuple(self.period),
            "flags": (self.best, self.stopped, self.validates_first, context._stop_requested),
            "outputs": self._pickle("outputs", self.outputs, _with_numbers),
            "reducers": [self._reducer_state(each) for _, each in context._reducers["training"] if self.period],
            "callbacks": {name: callback.state_dict() for name, callback in self._hooks.callbacks.items()},
            "gate": self._decisions and self._decisions.gate,
            "loader": self._data.loader.state_dict() if isinstance(self._data, StreamedBatches) else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        context = self._context
        vars(context._position).update(state["position"])
        self.period = state["period"] and Period(*state["period"])
        self.best, self.stopped, self.validates_first, context._stop_requested = state["flags"]
        self.outputs = [_with_tensors(each, context.device) for each in _GrowingList.load(state["outputs"])]
        for (_, reducer), attributes in zip(context._reducers["training"], state["reducers"], strict=False):
            if isinstance(reducer, reducers.Collecting):
                reducer._values = _GrowingList.load(attributes)
            else:
                self._attributes[id(reducer)].load_state_dict(attributes)
        for name, callback in self._hooks.callbacks.items():
            callback.load_state_dict(state["callbacks"][name])
        if self._decisions:
            self._decisions.gate = state["gate"]
        self._batches, context._scaled = None, False
        if isinstance(self._data, StreamedBatches):
            self._data.loader.load_state_dict(state["loader"])

    def _reducer_state(self, reducer: reducers.MetricReducer) -> Any:
        if isinstance(reducer, reducers.Collecting):
            return self._pickle(id(reducer), reducer._values, lambda value: value)
        return self._attributes[id(reducer)].state_dict()

    def _pickle(self, name: object, items: list[Any], prepare: Callable[[Any], Any]) -> bytes:
        if name not in self._pickled or self._pickled[name].items is not items:
            self._pickled[name] = _GrowingList(items, prepare)
        return self._pickled[name].dump()


class _GrowingList:
    """Pickles each item of a list once, however often the list is asked for as it grows."""

    def __init__(self, items: list[Any], prepare: Callable[[Any], Any]) -> None:
        self.items, self._prepare, self._count, self._file = items, prepare, 0, io.BytesIO()

    def dump(self) -> bytes:
        for item in self.items[self._count :]:
            if self._file.tell() <= limits.TRIAL_OWN_STATE_BYTES:
                pickle_module().Pickler(self._file).dump(self._prepare(item))
            self._count += 1
        if self._file.tell() > limits.TRIAL_OWN_STATE_BYTES:
            raise pickle.PicklingError("its metrics since the last result are too large to copy at each step")
        return self._file.getvalue()

    @staticmethod
    def load(data: bytes) -> list[Any]:
        file, items = io.BytesIO(data), []
        while file.tell() < len(data):
            items.append(pickles.load(file))
        return items


def _is_state(reducer: reducers.MetricReducer, name: str) -> bool:
    """Code is not, and nor are the Trial's own objects, which it may refer to. A metric's module is."""
    if isinstance(attribute := vars(reducer)[name], torch.nn.Module):
        return not any(each.requires_grad for each in attribute.parameters())
    outside = (PyTorchTrialContext, PyTorchTrial, torch.optim.Optimizer, type, functools.partial)
    return not (inspect.isroutine(attribute) or isinstance(attribute, outside))


def _counters(dataset: object) -> dict[str, Any]:
    """Such as of its passes, by which a stream may shuffle. A replacement's would start afresh, and its peers' not."""
    if hasattr(dataset, "set_epoch") or hasattr(dataset, "state_dict"):
        return {}
    found: dict[str, Any] = {}
    for name, each in getattr(dataset, "__dict__", {}).items():
        if isinstance(each, int):
            found[name] = each
        elif isinstance(each, (*values.STREAM_TYPES, torch.Generator)):
            found[name] = each.get_state().tolist() if isinstance(each, torch.Generator) else pickle.dumps(each)
    return found


def _with_numbers(output: reducers.BatchMetrics) -> Any:
    """A tensor takes a hundred times longer to pickle than its number."""
    scalars, records = output
    return {name: (v.item(), v.dtype) if isinstance(v, torch.Tensor) else v for name, v in scalars.items()}, records


def _with_tensors(output: Any, device: torch.device) -> reducers.BatchMetrics:
    numbers, records = output
    return {
        name: torch.tensor(v[0], dtype=v[1], device=device) if isinstance(v, tuple) else v
        for name, v in numbers.items()
    }, records
