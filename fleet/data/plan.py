"""A dataset as ranks get it: counted blocks, an order, and transforms that keep each row in its place."""

import functools
import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy

from fleet.data import derived, memory
from fleet.data.blocks import Block
from fleet.data.steps import Step
from fleet.model import limits
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import in_parallel

_GROUP_BLOCKS = 32
"""A shuffle mixes the rows of at least this many blocks, unless they are larger than `_GROUP_BYTES` together."""
_GROUP_BYTES = 4096 * limits.MIB


@dataclass(frozen=True)
class Plan:
    blocks: tuple[Block, ...]
    seed: int
    """The seed of every random choice, in the order and in transforms."""
    seed_given: bool = False
    names: tuple[str, ...] | None = None
    """The columns to read."""
    transforms: tuple[Step, ...] = ()
    """Transforms run after the shuffle, which gives the same rows, so that each rank transforms only its own."""
    shuffled: bool = False
    window_bytes: int = 0
    """The memory for shuffling rows. With 0, only the blocks are shuffled."""
    expansion: int = 1
    """How many times larger the rows are in memory than their blocks say. It is measured for a shuffle."""
    repartitioned: bool = False
    """The user has chosen the size of its blocks."""

    @functools.cached_property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)

    @functools.cached_property
    def size(self) -> int:
        return sum(block.size for block in self.blocks) * self.expansion

    @property
    def grouping(self) -> int | None:
        """What the order depends on, besides the seed and the fingerprint, once a shuffle outgrows its window."""
        return self.size if 0 < self.window_bytes < self.size else None

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for two plans that have the same rows and the same kind of shuffle."""
        shape = [self.shuffled, self.window_bytes, *(block.identity for block in self.blocks)]
        return hashlib.sha256(repr(shape).encode()).hexdigest()[:32]

    def every_block(self) -> Iterator[Block]:
        return (inner for block in self.blocks for inner in derived.within(block))

    def stored(self, storage: Storage) -> "Plan":
        """The same plan, with the blocks that are in this process's memory moved to storage."""
        held = list({block: None for block in self.every_block() if isinstance(block, memory.Held)})
        moved = dict(zip(map(id, held), in_parallel(lambda block: block.store(storage), held), strict=True))
        blocks = (derived.with_origins(block, lambda origin: moved.get(id(origin), origin)) for block in self.blocks)
        return replace(self, blocks=tuple(blocks))


class EpochOrder:
    """One epoch's order, the same for any number of ranks. A row's position is its index in this order.

    Under `random_shuffle`, blocks are divided into groups, and the rows of each group are shuffled together.
    """

    def __init__(self, plan: Plan, seed: int, epoch: int) -> None:
        self._key = seed, epoch
        rng, count = numpy.random.default_rng([seed, epoch, 0]), len(plan.blocks)
        self.groups = _make_groups(plan, rng) if plan.window_bytes else []
        if self.groups:
            self.blocks = [number for group in self.groups for number in group]
        else:
            self.blocks = rng.permutation(count).tolist() if plan.shuffled else list(range(count))
        self.starts = numpy.cumsum([0, *(plan.blocks[number].rows for number in self.blocks)])
        self._group_starts = self.starts[numpy.cumsum([0, *map(len, self.groups)])].tolist()
        self.buckets = [_buckets(plan, group) for group in self.groups]
        """How many parts each group is shuffled in. A group of one part fits in memory."""

    def span(self, group: int) -> tuple[int, int]:
        """The group's first position, and the one after its last."""
        return self._group_starts[group], self._group_starts[group + 1]

    def random(self, group: int, bucket: int | None = None) -> numpy.random.Generator:
        return numpy.random.default_rng([*self._key, 1 + group, *(() if bucket is None else [1 + bucket])])


def _make_groups(plan: Plan, rng: numpy.random.Generator) -> list[list[int]]:
    """Each group gets one block from every stretch of the data, so that sorted data is mixed in all of them."""
    count = len(plan.blocks)
    for_disk = math.ceil(plan.size / max(_GROUP_BYTES, 16 * plan.window_bytes))
    for_memory = math.ceil(plan.size / plan.window_bytes)
    wanted = max(1, min(count, for_memory, max(count // _GROUP_BLOCKS, for_disk)))
    stretches = numpy.arange(-(-count // wanted) * wanted).reshape(-1, wanted)
    return [group[group < count].tolist() for group in rng.permuted(stretches, axis=1).T if count]


def _buckets(plan: Plan, group: list[int]) -> int:
    blocks = [plan.blocks[number] for number in group]
    windows = sum(block.size for block in blocks) * plan.expansion / plan.window_bytes
    return 1 if windows <= 1.25 else min(math.ceil(4 * windows), sum(block.rows for block in blocks))
