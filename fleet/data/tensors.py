"""Batches as torch tensors."""

import contextlib
import numbers
from collections.abc import Mapping
from typing import Any

import numpy
import torch

from fleet.model.errors import DataError
from fleet.system.torch_internals import tree_map_only


def convert(batch: dict[str, numpy.ndarray], dtypes: Any) -> dict[str, Any]:
    if isinstance(dtypes, Mapping) and not dtypes.keys() <= batch.keys():
        raise DataError(f"dtypes names {sorted(dtypes.keys() - batch.keys())}, but the columns are {list(batch)}")
    tensors = {}
    for name, array in batch.items():
        dtype = dtypes.get(name) if isinstance(dtypes, Mapping) else dtypes
        try:
            tensor = torch.from_numpy(array)
        except TypeError:
            tensors[name] = _from_times(name, array, dtype) if array.dtype.kind in "mM" else _nested(name, array, dtype)
        else:
            tensors[name] = tensor if dtype is None else tensor.to(dtype)
    return tensors


def _from_times(name: str, array: numpy.ndarray, dtype: torch.dtype | None) -> torch.Tensor:
    """Torch has no type for times, so they are counts of their own unit, and only int64 holds those exactly."""
    if numpy.isnat(array).any():
        raise _refusal(name, "missing values")
    if dtype not in (None, torch.int64):
        raise _refusal(name, f"dates or times, which {dtype} would change")
    return torch.from_numpy(array.view(numpy.int64))


def _nested(name: str, array: numpy.ndarray, dtype: torch.dtype | None) -> Any:
    values = array.tolist()
    if any(value is None for value in values):
        raise _refusal(name, "missing values")
    if all(isinstance(value, str | bytes) for value in values):
        raise _refusal(name, "text")
    collated = None
    if name == "item" and not isinstance(values[0], list):  # A torch dataset's items are collated as a DataLoader's.
        with contextlib.suppress(TypeError, RuntimeError, ValueError, KeyError):
            collated = torch.utils.data.default_collate(values)
    if collated is None:
        collated = _collate(values)
    if collated is values and not any(isinstance(value, list | Mapping | numpy.ndarray) for value in values):
        raise _refusal(name, f"values of type {type(values[0]).__name__}")
    return collated if dtype is None else tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), collated)


def _collate(values: list[Any]) -> Any:
    """Stack the numbers that stack. Rows of differing shapes stay a list, and so does whatever is not a number."""
    first = values[0]
    if all(isinstance(value, Mapping) and value.keys() == first.keys() for value in values):
        return {key: _collate([value[key] for value in values]) for key in first}
    if all(isinstance(value, tuple) and len(value) == len(first) for value in values):
        return [_collate(list(field)) for field in zip(*values, strict=True)]
    if all(isinstance(value, numbers.Real | numpy.bool_) for value in values):
        return values if (tensor := _tensor(values)) is None else tensor
    rows = [_tensor(value) for value in values]
    tensors = [row for row in rows if row is not None]
    if len(tensors) < len(rows):
        return values
    # An empty list says nothing about its type, so it takes that of the other rows.
    dtype = next((tensor.dtype for tensor in tensors if tensor.numel()), tensors[0].dtype)
    tensors = [tensor if tensor.numel() else tensor.to(dtype) for tensor in tensors]
    return torch.stack(tensors) if len({tensor.shape for tensor in tensors}) == 1 else tensors


def _tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value
    try:
        return torch.from_numpy(numpy.array(value))
    except (TypeError, ValueError):
        return None


def _refusal(name: str, problem: str) -> DataError:
    return DataError(
        f"column {name!r} has {problem}, so it cannot be a tensor; leave it out with select_columns, change it with "
        "map_batches, or pass a collate_fn"
    )
