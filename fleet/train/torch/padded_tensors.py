"""Gathered tensors that know which of their values are padding, and leave those out of what is computed from them.

The padding cannot simply be cut from a gather's outputs, since a script that interleaves them needs equal sizes. So it
stays while they are joined, reshaped or moved, and goes at the first other operation.
"""

import functools
import re
import sys
import warnings
from typing import Any

import torch

from fleet.system import torch_internals
from fleet.system.torch_internals import tree_leaves, tree_map_only

_JOINS = {"cat", "concat", "concatenate", "stack", "vstack", "hstack"}
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "swapaxes", "permute"}
_RESHAPES |= {"t", "T", "chunk", "split", "unbind"}
_COPIES = {"to", "cpu", "cuda", "contiguous", "clone", "detach", "float", "double", "half", "long", "int", "bool"}
_QUERIES = {"shape", "size", "__len__", "numel", "ndim", "dim", "dtype", "device", "is_cuda", "__repr__"}
_IN_PLACE = re.compile(r"[a-z]\w*_|__(set|setitem|iadd|isub|imul|idiv|itruediv)__")

recut_ranks = 0
"""The number of ranks, if the latest pass moved a sample for each of them into its last batch, and otherwise 0."""


class PaddedTensor(torch.Tensor):
    is_real: torch.Tensor
    """Booleans of the same shape."""
    is_joined: bool
    """It holds all ranks' rows. One rank's keep their padding, as the script may yet pair them with the others'."""

    @classmethod
    @torch_internals.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        given = args, kwargs or {}
        with torch_internals.subclasses_ignored():
            padded = [leaf for leaf in tree_leaves(given) if isinstance(leaf, cls)]
            if name in _COPIES and args[0] is padded[0]:
                return mark(_call(func, given, _whole), padded[0].is_real, joined=padded[0].is_joined)
            if name == "__getitem__" and args[0] is padded[0] and _trims_padding(padded[0], args[1]):
                return _real_rows(padded[0])[(slice(None), *_parts_of(args[1])[1:])]
            if name in _JOINS or name in _RESHAPES or (name == "__getitem__" and _counts_padding(args[1])):
                result = _call(func, given, _whole)
                masks = _call(torch.Tensor.reshape if name == "view" else func, given, _mask)
                for tensor, mask in zip(tree_leaves(result), tree_leaves(masks), strict=True):
                    is_part = isinstance(result, tuple) or not (name in _JOINS or padded[0].is_joined)
                    mark(tensor, mask, joined=not is_part)
                return result
            if _IN_PLACE.fullmatch(name) or str(getattr(func, "__module__", "")).startswith("torch.distributed"):
                return func(*args, **given[1])
            if all(map(_has_padding_rows, padded)):
                _say_padding_is_left_out()
                return _call(func, given, _real_rows)
            if name not in _QUERIES:
                warnings.warn(
                    "this gathered tensor includes samples that were repeated to make the ranks' sizes equal; join the "
                    "ranks' tensors with torch.cat first, which leaves them out, or trim the results to len(dataset)",
                    stacklevel=3,
                )
            return _call(func, given, _whole)


def mark(tensor: torch.Tensor, is_real: torch.Tensor, *, joined: bool) -> torch.Tensor:
    """Change the tensor itself, since a gather's outputs are the script's own objects."""
    marked: Any = tensor
    if not is_real.all():
        marked.__class__, marked.is_real, marked.is_joined = PaddedTensor, is_real, joined
    return tensor


def unmark(tensor: torch.Tensor | None) -> None:
    marked: Any = tensor
    if isinstance(tensor, PaddedTensor):
        del marked.is_real, marked.is_joined
        marked.__class__ = torch.Tensor


@functools.cache
def _say_padding_is_left_out() -> None:
    print(
        "fleet: the rows that padded this gather are left out of its result; if the script later removes a number of "
        "rows for them itself, pass uneven='pad' to prepare_data_loader",
        file=sys.stderr,
    )


def _call(func: Any, given: Any, convert: Any) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, convert, given)
    return func(*args, **kwargs)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor) if isinstance(tensor, PaddedTensor) else tensor


def _mask(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.is_real if isinstance(tensor, PaddedTensor) else torch.ones(tensor.shape, device="cpu").bool()


def _real_rows(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, PaddedTensor):
        return tensor
    return _whole(tensor)[tensor.is_real.reshape(len(tensor), -1)[:, 0]]


def _has_padding_rows(tensor: PaddedTensor) -> bool:
    if not (tensor.is_joined and tensor.ndim):
        return False
    rows = tensor.is_real.reshape(len(tensor), -1)
    return bool((rows.all(1) == rows.any(1)).all())


def _parts_of(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _trims_padding(tensor: PaddedTensor, index: Any) -> bool:
    """Whether the index is `[:-padding]`. That means the padding, even where it is not in the last rows."""
    rows = next(iter(_parts_of(index)), None)
    if not isinstance(rows, slice) or rows.start or rows.step or not _has_padding_rows(tensor):
        return False
    real = int(tensor.is_real.reshape(len(tensor), -1)[:, 0].sum())
    if len(tensor) == 2 * recut_ranks and rows.stop == real - recut_ranks:
        raise RuntimeError(
            f"this trims the last gathered batch to {rows.stop} of its {real} samples, but the loader moved samples "
            "into that batch in place of padding; pass uneven='pad' to prepare_data_loader"
        )
    return bool(rows.stop == real - len(tensor))


def _counts_padding(index: Any) -> bool:
    """Whether the script allows for the padding in this index, as in `[:-padding]` or `[rank * size :]`."""
    parts = _parts_of(index)
    rows = parts[0] if parts and all(isinstance(part, slice | int) for part in parts) else None
    return isinstance(rows, slice) and bool(rows.start or rows.step or rows.stop is None or rows.stop < 0)
