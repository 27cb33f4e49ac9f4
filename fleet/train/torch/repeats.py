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

from fleet.train.torch.order import Order, Place, detached
from fleet.train.torch.streams import Division
from fleet.train.torch.tails import END


def own_batches_again(
    loader: DataLoader[Any], kind: type, order: Order, division: Division | None, place: Place, last: Any
) -> Iterator[Any]:
    """Endless. `kind` is the loader's class before it was prepared, and `last` is the batch that it last gave."""
    # Shares of a divided stream differ by a batch or so, which is not worth reading it again for.
    read_again = last is END or not (division and division.divided)
    unwanted = place.repeats - 1  # Those from before a restart.
    while read_again:
        read_again = False
        for batch in _twin(loader, kind, order, division, place):
            read_again, last, unwanted = True, batch, unwanted - 1
            if unwanted < 0:
                yield batch
    if last is END:
        raise ValueError("the loader has no batch for this rank, and the other ranks are still training")
    yield from repeat(last)


def _twin(loader: DataLoader[Any], kind: type, order: Order, division: Division | None, place: Place) -> Any:
    twin: Any = object.__new__(kind)
    generator = torch.Generator().manual_seed(place.noise or 0)
    vars(twin).update(vars(loader), _iterator=None, persistent_workers=False, generator=generator)
    if not isinstance(loader.dataset, IterableDataset):
        vars(twin)["sampler" if loader.batch_sampler is None else "batch_sampler"] = order.again(place)
        return twin
    try:
        stateful = hasattr(loader.dataset, "state_dict")
        vars(twin)["dataset"] = copy.deepcopy(loader.dataset) if stateful else detached(loader.dataset)
    except TypeError:  # It holds an open file or the like, and reading it again would move the place that it saves.
        return ()
    if division:
        vars(twin)["dataset"] = division.dataset_for(twin, place.epoch)
    return twin
