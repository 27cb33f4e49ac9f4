"""Batches for a rank that has run out of its own data while other ranks are still training.

They come from copies of the loader and its data. A dataset or sampler may count its passes to shuffle by, and one more
pass on this rank alone would put it out of step with the others'.
"""

import copy
from collections.abc import Iterator
from itertools import repeat
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from fleet.system import torch_internals
from fleet.train.torch.epoch_end import END
from fleet.train.torch.iterable_sharding import IterableSharder
from fleet.train.torch.samplers import independent_copy
from fleet.train.torch.sampling import EpochSampler, Position


def repeat_own_batches(
    loader: DataLoader[Any],
    kind: type,
    order: EpochSampler,
    sharder: IterableSharder | None,
    position: Position,
    last: Any,
) -> Iterator[Any]:
    """An endless iterator. `kind` is the loader's original class, and `last` is the last batch that the loader gave."""
    # Shares of a divided stream differ by a batch or so, which is not worth reading it again for.
    read_again = last is END or not (sharder and sharder.divided)
    unwanted = position.repeats - 1  # The repeated batches that were used before a restart.
    while read_again:
        read_again = False
        for batch in _clone(loader, kind, order, sharder, position):
            read_again, last, unwanted = True, batch, unwanted - 1
            if unwanted < 0:
                yield batch
    if last is END:
        raise ValueError("the loader has no batch for this rank, and the other ranks are still training")
    yield from repeat(last)


def _clone(
    loader: DataLoader[Any], kind: type, order: EpochSampler, sharder: IterableSharder | None, position: Position
) -> Any:
    clone: Any = object.__new__(kind)
    generator = torch.Generator().manual_seed(position.noise or 0)
    torch_internals.copy_loader(loader, clone, persistent_workers=False, generator=generator)
    if not isinstance(loader.dataset, IterableDataset):
        vars(clone)["sampler" if loader.batch_sampler is None else "batch_sampler"] = order.again(position)
        return clone
    try:
        stateful = hasattr(loader.dataset, "state_dict")
        vars(clone)["dataset"] = copy.deepcopy(loader.dataset) if stateful else independent_copy(loader.dataset)
    except TypeError:  # The dataset holds an open file, and reading it again would move its saved position.
        return ()
    if sharder:
        vars(clone)["dataset"] = sharder.dataset_for(clone, position.epoch)
    return clone
