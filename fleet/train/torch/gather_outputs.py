"""The tensors that a script gathers into: enlarging them on a rank that has too few rows, and marking their padding.

They are often views of one tensor, as `unbind` and `chunk` give. The script may read either, so both are kept right.
"""

import weakref

import torch

from fleet.system.torch_internals import base_of
from fleet.train.torch import padded_tensors

_marked: list[weakref.ref[torch.Tensor]] = []


def enlarge(outputs: list[torch.Tensor], tensor: torch.Tensor, ranks: int, shape: list[int]) -> bool:
    """Give outputs that were made for `tensor` new memory for that shape. False if others may read the old memory."""
    base = _common_base(outputs)
    if base is None and any(each is not tensor and each.untyped_storage().nbytes() > each.nbytes for each in outputs):
        return False
    whole = tensor.new_empty(ranks, *shape)

    def joined_like(old: torch.Tensor) -> torch.Tensor:
        return whole if old.shape == (ranks, *tensor.shape) else whole.view(-1, *old.shape[1:])

    if base is not None:
        base.data = joined_like(base)
    if len(outputs) == 1:
        outputs[0].data = joined_like(outputs[0])
    else:
        for output, part in zip(outputs, whole, strict=False):  # Only one rank of a `gather` has outputs.
            output.data = part if base is not None else part.clone()
    return True


def mark(outputs: list[torch.Tensor], shape: torch.Size, real_rows: list[int]) -> None:
    is_real = torch.ones(len(real_rows), *shape, dtype=torch.bool, device="cpu")
    for rank, rows in enumerate(real_rows):
        is_real[rank, rows:] = False
    joined = [] if (base := _common_base(outputs)) is None else [base]
    if len(outputs) == 1:
        joined += outputs
    else:
        for output, mask in zip(outputs, is_real, strict=True):
            _marked.append(weakref.ref(padded_tensors.mark(output, mask.view(output.shape), joined=False)))
    for output in joined:
        _marked.append(weakref.ref(padded_tensors.mark(output, is_real.view(output.shape), joined=True)))


def unmark(outputs: list[torch.Tensor]) -> None:
    """The script gathers into them again."""
    for output in outputs:
        padded_tensors.unmark(output)
        padded_tensors.unmark(base_of(output))


def unmark_all() -> None:
    while _marked:
        padded_tensors.unmark(_marked.pop()())


def _common_base(outputs: list[torch.Tensor]) -> torch.Tensor | None:
    """The tensor that consists of just these outputs, in order."""
    base = base_of(outputs[0]) if outputs else None
    if base is None or not base.is_contiguous() or base.nbytes != sum(each.nbytes for each in outputs):
        return None
    for rank, each in enumerate(outputs):
        if not each.is_contiguous() or each.data_ptr() != base.data_ptr() + rank * each.nbytes:
            return None
    return base
