"""Restores plain values inside the objects that hold them, since a program may go on using an object that it named."""

import collections
import inspect
import random
from collections.abc import Mapping
from typing import Any

import numpy
import torch

STREAMS = ".streams"
"""The name under which a `Recoverable` keeps the random generators among its values."""
STREAM_TYPES = (random.Random, numpy.random.RandomState, numpy.random.Generator)


class Values:
    """Either the random generators among a dict's values, or all the others."""

    def __init__(self, values: dict[str, Any], *, streams: bool) -> None:
        self._values, self._named, self._wants_streams = values, dict(values), streams
        self._streams = {name for name, each in values.items() if isinstance(each, STREAM_TYPES)}

    def state_dict(self) -> dict[str, Any]:
        return {name: each for name, each in self._values.items() if self._wants_streams == (name in self._streams)}

    def load_state_dict(self, loaded: dict[str, Any]) -> None:
        for name in self.state_dict().keys() - loaded.keys():
            del self._values[name]
        restore(self._values, loaded, self._named)


def restore(values: dict[str, Any], loaded: Mapping[str, Any], originals: Mapping[str, Any]) -> None:
    """Only the `originals` change in place. Whatever has taken the place of one may have other uses."""
    for name, value in loaded.items():
        present = values.get(name)
        values[name] = _in_place(present, value) if present is originals.get(name) else value


def is_state(attribute: object) -> bool:
    """Code is not, and nor are the models and optimizers that an object refers to. A metric's module is."""
    if isinstance(attribute, torch.nn.Module):
        return not any(each.requires_grad for each in attribute.parameters())
    return not (inspect.isroutine(attribute) or isinstance(attribute, type | torch.optim.Optimizer))


def _in_place(present: Any, value: Any) -> Any:
    if present is value or type(present) is not type(value):
        return value
    match present:
        case list() | bytearray():
            present[:] = value
        case collections.deque():
            present.clear()
            present.extend(value)
        case dict() | set():
            present.clear()
            present.update(value)
        case torch.Tensor() | numpy.ndarray():
            if (present.shape, present.dtype) != (value.shape, value.dtype):
                return value
            (present.detach() if isinstance(present, torch.Tensor) else present)[...] = value
        case random.Random():
            present.setstate(value.getstate())
        case numpy.random.RandomState():
            present.set_state(value.get_state())
        case numpy.random.Generator():
            present.bit_generator.state = value.bit_generator.state
        case torch.nn.Module():
            for layer, saved in zip(present.modules(), value.modules(), strict=True):
                _take_attributes(layer, saved, but="_modules")
        case _ if _is_mutable(present):
            _take_attributes(present, value)
        case _:
            return value
    return present


def _is_mutable(obj: object) -> bool:
    return hasattr(obj, "__dict__") and is_state(obj) and type(obj).__hash__ in (None, object.__hash__)


def _take_attributes(present: object, saved: object, but: str = "") -> None:
    for name in vars(present).keys() - vars(saved).keys():
        if is_state(vars(present)[name]):
            del vars(present)[name]
    vars(present).update({name: each for name, each in vars(saved).items() if name != but and is_state(each)})
