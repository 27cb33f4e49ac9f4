"""Batches as torch tensors."""

from collections.abc import Mapping
from typing import Any

import numpy
import torch

from fleet.model.errors import DataError


def convert(batch: dict[str, numpy.ndarray], dtypes: Any) -> dict[str, torch.Tensor]:
    if isinstance(dtypes, Mapping) and not dtypes.keys() <= batch.keys():
        raise DataError(f"dtypes names {sorted(dtypes.keys() - batch.keys())}, but the columns are {list(batch)}")
    tensors = {}
    for name, array in batch.items():
        try:
            tensor = torch.from_numpy(array)
        except TypeError:
            tensor = _from_objects(name, array)
        dtype = dtypes.get(name) if isinstance(dtypes, Mapping) else dtypes
        tensors[name] = tensor if dtype is None else tensor.to(dtype)
    return tensors


def _from_objects(name: str, array: numpy.ndarray) -> Any:
    """Rows such as a torch dataset's (image, label) pairs are collated as a DataLoader would."""
    values = array.tolist()
    if any(value is None for value in values):
        problem = "missing values"
    elif array.dtype.kind in "mM" or isinstance(values[0], str | bytes):
        problem = "dates or times" if array.dtype.kind in "mM" else "text"
    else:
        try:
            collated = torch.utils.data.default_collate(values)
            return torch.as_tensor(numpy.array(values)) if isinstance(values[0], list) else collated
        except (TypeError, RuntimeError, ValueError, KeyError) as error:
            problem = f"values that do not stack ({error!r})"
            problem += ", which read_images' size and mode would mend" * (name == "image")
    raise DataError(
        f"column {name!r} has {problem}, so it cannot be a tensor; leave it out with select_columns, change it with "
        "map_batches, or pass a collate_fn"
    )
