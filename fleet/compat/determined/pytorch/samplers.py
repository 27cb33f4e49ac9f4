"""Samplers to build a loader from by hand: shuffle, then repeat, then divide among the ranks, then skip.

Each passes on whatever its source gives, so the two forms of each differ only in their argument's name.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy
from torch.utils.data import Sampler


class _Stage(Sampler[Any]):
    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def __len__(self) -> int:
        """The length of one epoch, however the stage repeats or skips."""
        return len(self.sampler)

    @property
    def batch_size(self) -> int:
        return int(self.sampler.batch_size)


class RepeatSampler(_Stage):
    def __iter__(self) -> Iterator[Any]:
        has_items = True
        while has_items:
            has_items = False
            for item in self.sampler:
                has_items = True
                yield item


class RepeatBatchSampler(RepeatSampler):
    def __init__(self, batch_sampler: Any) -> None:
        super().__init__(batch_sampler)


class DistributedSampler(_Stage):
    """Every `num_workers`-th item, starting at `rank`."""

    def __init__(self, sampler: Any, num_workers: int, rank: int) -> None:
        if not 0 <= rank < num_workers:
            raise ValueError(f"rank must be 0 or more, and less than num_workers (got {rank} and {num_workers})")
        super().__init__(sampler)
        self.num_replicas, self.rank = num_workers, rank

    def __len__(self) -> int:
        return len(range(self.rank, len(self.sampler), self.num_replicas))

    def __iter__(self) -> Iterator[Any]:
        return islice(self.sampler, self.rank, None, self.num_replicas)


class DistributedBatchSampler(DistributedSampler):
    def __init__(self, batch_sampler: Any, num_workers: int, rank: int) -> None:
        super().__init__(batch_sampler, num_workers, rank)


class SkipSampler(_Stage):
    def __init__(self, sampler: Any, skip: int) -> None:
        super().__init__(sampler)
        self.skip = skip

    def __iter__(self) -> Iterator[Any]:
        return islice(self.sampler, self.skip, None)


class SkipBatchSampler(SkipSampler):
    def __init__(self, batch_sampler: Any, skip: int) -> None:
        super().__init__(batch_sampler, skip)


class ReproducibleShuffleSampler(_Stage):
    """Each pass has a new order, which depends only on the seed and on how many passes came before."""

    def __init__(self, sampler: Any, seed: int) -> None:
        super().__init__(sampler)
        self._random = numpy.random.RandomState(seed)

    def __iter__(self) -> Iterator[Any]:
        items = list(self.sampler)
        for position in self._random.permutation(len(items)):
            yield items[position]


class ReproducibleShuffleBatchSampler(ReproducibleShuffleSampler):
    def __init__(self, batch_sampler: Any, seed: int) -> None:
        super().__init__(batch_sampler, seed)
