"""The order of a loader's samples in each epoch, and a rank's share of it.

The order depends on seeds and the epoch alone, and ranks take turns along it. So one count says what all of them have
had, and any number of ranks can go on from there.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, cycle, islice
from typing import Any

import numpy
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from fleet.train.torch import rng

_CPU = torch.device("cpu")
_DRAWN_AT_ONCE = 256

# Not a loader's own seed: that often differs between ranks, whose shares would then overlap.
shared_seed = 0


@dataclass
class Place:
    """How far the loop has got. Only `epoch` and `own` mean anything before a pass has begun."""

    epoch: int
    noise: int | None = None  # Seeds the workers. It is drawn when a pass begins.
    taken: int = 0  # Along the order, by all ranks; or this rank's batches, where there is no order to skip in.
    own: Any = None  # The state of a dataset or loader that keeps its own.
    spent: bool = False  # The dataset has run out, though the loop does not know yet.
    streams: Any = None  # The random streams when the pass began, for reading it again.


class Order:
    """Iterating gives what a DataLoader asks its dataset for in the current pass, a batch at a time."""

    def __init__(self, loader: DataLoader[Any], rank: int, shares: int, padded: bool) -> None:
        self.batched = has_own_batches(loader)
        source: Any = loader.batch_sampler if self.batched else loader.sampler
        self.source = source
        self._batch_size, self._drop_last = None if self.batched else loader.batch_size, loader.drop_last
        self.rank, self.shares = rank, shares
        self._tells_epoch = shares > 1
        self._tail = "pad" if padded else "keep"
        self.distributed = getattr(type(source), "__iter__", None) is DistributedSampler.__iter__
        if self.distributed:
            self.rank, self.shares = source.rank, source.num_replicas
            self._tail = "drop" if padded and source.drop_last else self._tail
        self.shuffle = source.shuffle if self.distributed else type(source) is RandomSampler
        whole = type(source) is RandomSampler and not source.replacement and len(source) == len(source.data_source)
        self._plain = whole or self.distributed or type(source) is SequentialSampler
        layers = (source, getattr(source, "sampler", None))  # A batch sampler usually wraps a sampler.
        self._listener: Any = next((each for each in layers if hasattr(type(each), "set_epoch")), None)
        self._generators = [g for each in layers if isinstance(g := getattr(each, "generator", None), torch.Generator)]
        self.seeds = [shared_seed] * 3
        self._heard: int | None = self._samplers_epoch()
        self.epoch = self._heard or 0  # The next pass's.
        self.place = Place(self.epoch)
        self.resuming = False
        self.start = 0  # Where in the order the current pass began.
        self.for_workers = False

    def draw_seeds(self) -> None:
        """For a sampler that is not shared out. One from each stream, so that ranks seeded alike draw alike."""
        if not self._plain:
            self.seeds = [draw(*self._generators[:1]), int(numpy.random.randint(2**31)), random.getrandbits(31)]
        elif self.shuffle and not self.distributed:
            self.seeds = [draw(*self._generators[:1])] * 3

    def set_epoch(self, epoch: int) -> None:
        self.epoch = int(epoch)
        if self.epoch != self.place.epoch:
            self.place, self.resuming = Place(self.epoch), False
        if self._tells_epoch:
            self._tell(self.epoch)

    def begin(self) -> Place:
        """The place that a new pass starts from."""
        self._listen()
        self.set_epoch(self.epoch)
        if not self.resuming:
            self.place = Place(self.epoch)
        self.epoch, self.resuming = self.epoch + 1, False
        return self.place

    def capture(self) -> dict[str, Any]:
        self._listen()
        seeds = [self.source.seed] * 3 if self.distributed else list(self.seeds)
        return {"seeds": seeds, "sampler_epoch": self._heard}

    def restore(self, place: Place, seeds: list[int] | None, sampler_epoch: int | None) -> None:
        self.place, self.epoch, self.resuming = place, place.epoch, True
        self.seeds = list(seeds or self.seeds)
        if self.distributed and seeds:
            self.source.seed = seeds[0]
        if self._heard is not None:
            self._tell(place.epoch if sampler_epoch is None else sampler_epoch)

    @property
    def step(self) -> int:
        """How far along the order one batch on every rank goes."""
        return (self._batch_size or 1) * self.shares

    def samples(self, start: int = 0) -> int:
        """How many fall to this rank from `start` on."""
        each, extra = divmod(max(self._length() - start, 0), self.shares)
        return each + {"pad": extra > 0, "keep": extra > self.rank, "drop": False}[self._tail]

    def batches(self, start: int = 0) -> int:
        full, extra = divmod(self.samples(start), self._batch_size or 1)
        return full + (extra > 0 and not self._drop_last)

    def share(self, start: int = 0) -> Iterator[Any]:
        epoch = self.place.epoch
        order = self._shuffled(epoch) if self._plain else self._drawn(epoch)
        return islice(order, start, None) if self.shares == 1 else self._turns(order, start)

    def __len__(self) -> int:
        return self.batches()

    def __iter__(self) -> Iterator[Any]:
        wanted, size = self.share(self.start), self._batch_size
        batches = wanted if size is None else iter(BatchSampler(wanted, size, self._drop_last))
        if not self.for_workers:
            return batches
        return map(Seeded, batches, count((self.place.noise or 0) + self.start + self.rank, self.step))

    def _length(self) -> int:
        return len(self.source.dataset if self.distributed else self.source)

    def _turns(self, order: Iterator[Any], start: int) -> Iterator[Any]:
        head = list(islice(order, self.shares))
        rest = islice(chain(head, order), start, None)
        while len(turn := list(islice(rest, self.shares))) == self.shares:
            yield turn[self.rank]
        if turn and self._tail != "drop":
            yield from islice(chain(turn, cycle(head) if self._tail == "pad" else ()), self.rank, self.rank + 1)

    def _shuffled(self, epoch: int) -> Iterator[int]:
        """The very order that a DistributedSampler deals out."""
        seed = self.source.seed + self.source.epoch if self.distributed else self.seeds[0] + epoch
        if not self.shuffle:
            return iter(range(self._length()))
        return iter(torch.randperm(self._length(), generator=torch.Generator().manual_seed(seed)).tolist())

    def _drawn(self, epoch: int) -> Iterator[Any]:
        """What a user's sampler gives on random streams of its own. In pieces, since it may have no end."""
        drawing, streams = None, None
        while True:
            theirs = self._streams()
            try:
                if drawing is None:
                    for generator in (torch.default_generator, *self._generators):
                        generator.manual_seed(self.seeds[0] + epoch)
                    numpy.random.seed((self.seeds[1] + epoch) % 2**32)
                    random.seed(self.seeds[2] + epoch)
                    drawing = iter(self.source)
                else:
                    self._set_streams(streams)
                piece = list(islice(drawing, _DRAWN_AT_ONCE))
                streams = self._streams()
            finally:
                self._set_streams(theirs)
            yield from piece
            if len(piece) < _DRAWN_AT_ONCE:
                return

    def _streams(self) -> Any:
        return rng.capture(_CPU), [generator.get_state() for generator in self._generators]

    def _set_streams(self, streams: Any) -> None:
        rng.restore(streams[0], _CPU)
        for generator, state in zip(self._generators, streams[1], strict=True):
            generator.set_state(state)

    def _samplers_epoch(self) -> int | None:
        epoch = getattr(self._listener, "epoch", None)
        return int(epoch) if isinstance(epoch, int | numpy.integer) else None

    def _listen(self) -> None:
        """Follow a `set_epoch` that was called on the user's sampler itself."""
        if (epoch := self._samplers_epoch()) is not None and epoch != self._heard:
            if self.place.noise is not None:
                self.place, self.resuming = Place(epoch), False
            self._heard = epoch
            self.set_epoch(epoch)

    def _tell(self, epoch: int) -> None:
        if self._listener is not None:
            self._listener.set_epoch(epoch)
            self._heard = self._samplers_epoch()


class Share(DistributedSampler[Any]):
    """The `sampler` of a loader that has been shared out."""

    def __init__(self, order: Order, dataset: Any) -> None:
        super().__init__(range(0), order.shares, order.rank, order.shuffle, shared_seed)  # type: ignore[arg-type]
        self._order, self.dataset = order, dataset
        if hasattr(order.source, "__len__"):
            self.num_samples = order.samples()
            self.total_size = self.num_samples * order.shares

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._order.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return self._order.share()

    def __len__(self) -> int:
        return self._order.samples()


def has_own_batches(loader: DataLoader[Any]) -> bool:
    made = loader.batch_size is not None and isinstance(loader.batch_sampler, BatchSampler)
    return loader.batch_sampler is not None and not made


def draw(generator: torch.Generator | None = None) -> int:
    """A seed with room to add to. It uses up as much of the stream as the one that a DataLoader draws."""
    return int(torch.empty((), dtype=torch.int64, device=_CPU).random_(generator=generator)) // 2


class Seeded:
    """Indices that seed the worker which unpickles them, so that a batch does not depend on those before it.

    Wrapping the dataset instead would hide it from `get_worker_info().dataset`.
    """

    def __init__(self, indices: Any, seed: int) -> None:
        self._arguments = indices, seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._arguments


def _arrive(indices: Any, seed: int) -> Any:
    rng.seed_host(seed)
    return indices
