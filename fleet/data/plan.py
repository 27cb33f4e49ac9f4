"""A dataset as ranks get it: counted blocks, an order, and transforms that keep each row in its place."""

import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy

from fleet.data import derived, memory
from fleet.data.blocks import Block
from fleet.data.steps import Step
from fleet.store.storage import Storage
from fleet.store.transfers import in_parallel


@dataclass(frozen=True)
class Plan:
    blocks: tuple[Block, ...]
    seed: int
    """Behind every random choice: of order, and in transforms."""
    seed_given: bool = False
    names: tuple[str, ...] | None = None
    """The columns to read."""
    transforms: tuple[Step, ...] = ()
    """They run after the shuffle, which comes to the same rows, so that each rank transforms only its own."""
    shuffled: bool = False
    window_bytes: int = 0
    """Rows are shuffled among blocks of this much in all. With 0, only the blocks are."""

    @functools.cached_property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for two plans in which, given the same seed, each position holds the same row."""
        shape = [self.shuffled, self.window_bytes, *(block.identity for block in self.blocks)]
        return hashlib.sha256(repr(shape).encode()).hexdigest()[:32]

    def every_block(self) -> Iterator[Block]:
        return (inner for block in self.blocks for inner in derived.within(block))

    def stored(self, storage: Storage) -> "Plan":
        """With whatever is in this process's memory moved to storage."""
        held = list({block: None for block in self.every_block() if isinstance(block, memory.Held)})
        moved = dict(zip(map(id, held), in_parallel(lambda block: block.store(storage), held), strict=True))
        blocks = (derived.with_origins(block, lambda origin: moved.get(id(origin), origin)) for block in self.blocks)
        return replace(self, blocks=tuple(blocks))


class Order:
    """One epoch's order, the same for any number of ranks. A row's position is its place in it."""

    def __init__(self, plan: Plan, seed: int, epoch: int) -> None:
        self._key = seed, epoch
        count = len(plan.blocks)
        self.blocks: list[int] = self._random(0).permutation(count).tolist() if plan.shuffled else list(range(count))
        self.starts = numpy.cumsum([0, *(plan.blocks[number].rows for number in self.blocks)])
        self.windows = [0]
        """Where in `blocks` each window starts, and where the last one ends."""
        filled = 0
        for place, number in enumerate(self.blocks if plan.window_bytes else ()):
            filled += plan.blocks[number].size
            if filled >= plan.window_bytes and place - self.windows[-1] >= 1:
                self.windows.append(place + 1)
                filled = 0
        if self.windows[-1] < count:
            self.windows.append(count)

    def within(self, window: int, rows: int) -> numpy.ndarray:
        return self._random(1 + window).permutation(rows)

    def _random(self, stream: int) -> numpy.random.Generator:
        return numpy.random.default_rng([*self._key, stream])
