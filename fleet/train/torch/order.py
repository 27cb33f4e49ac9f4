"""The order of a loader's samples in each epoch, and a rank's share of it.

The order depends on seeds and the epoch alone, and ranks take turns along it. So one count says what all of them have
had, and any number of ranks can go on from there.
"""

import copy
import random
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, replace
from itertools import chain, count, cycle, islice
from typing import Any, Literal

import numpy
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
)

from fleet.train.torch import activity, rng
from fleet.train.torch.activity import Activity

_CPU = torch.device("cpu")
_DRAWN_AT_ONCE = 256
OPENING = 16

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
    padded: bool | None = None  # Whether the shares are made equal by repeating samples, once that is known.
    in_lockstep: bool = False  # Ranks that have their own data are counting batches together.
    repeats: int = 0  # Batches that this rank was given again, after its own had run out.


@dataclass
class Ragged:
    """A last batch for which some ranks have no samples."""

    place: Place
    position: int
    filler: bool
    """This rank is one of them, and its batch is made of repeated samples."""


class Order:
    """Iterating gives what a DataLoader asks its dataset for in the current pass, a batch at a time."""

    def __init__(self, loader: DataLoader[Any], rank: int, shares: int, tail: Literal["auto", "pad", "keep"]) -> None:
        self.batched = has_own_batches(loader)
        source: Any = loader.batch_sampler if self.batched else loader.sampler
        self.source = source
        self._batch_size, self._drop_last = None if self.batched else loader.batch_size, loader.drop_last
        self.rank, self.shares = rank, shares
        self.tells_epoch = shares > 1
        self._tail: str = tail
        self.distributed = getattr(type(source), "__iter__", None) is DistributedSampler.__iter__
        if self.distributed:
            self.rank, self.shares = source.rank, source.num_replicas
            self._tail = "drop" if tail != "keep" and source.drop_last else tail
        self.shuffle = source.shuffle if self.distributed else type(source) is RandomSampler
        whole = type(source) is RandomSampler and not source.replacement and len(source) == len(source.data_source)
        self.plain = whole or self.distributed or type(source) is SequentialSampler
        layers = (source, getattr(source, "sampler", None))  # A batch sampler usually wraps a sampler.
        self._listener: Any = next((each for each in layers if hasattr(type(each), "set_epoch")), None)
        self._generators = [g for each in layers if isinstance(g := getattr(each, "generator", None), torch.Generator)]
        self.seeds = [shared_seed] * 3
        self._heard: int | None = self._samplers_epoch()
        self.epoch = self._heard or 0  # The next pass's.
        self.place = Place(self.epoch)
        self.resuming = False
        self.epoch_was_set = False
        """The script chooses epochs with `set_epoch`."""
        self.opening: list[Any] = []
        """The first few items that the user's sampler gave in the latest pass."""
        self.start = 0  # Where in the order the current pass began.
        self.for_workers = False
        self.offers_filler = True
        """The pass can tell a filler from the other batches, and withhold it."""
        self.loop: Activity | None = None
        """What the loop has done in the current pass."""
        self.gathers: Callable[[], bool] = bool
        """Whether the loop is expected to `all_gather` each batch."""
        self.has_own_share: Callable[[], bool] | None = None
        """Says whether the user's sampler gives each rank its share already. It waits for other ranks."""
        self.ragged: Ragged | None = None
        self._early_end: tuple[Place, int] | None = None  # Of a batch that has left some of its samples to the last.
        self._unpadded = self._sat_out = False  # In the latest pass.

    def __getstate__(self) -> dict[str, Any]:
        self.settle()
        return {**vars(self), "loop": None, "gathers": bool}

    def has_stepped(self) -> bool:
        """Whether an optimizer has stepped in the current pass."""
        return self.loop is not None and self.loop.has_stepped()

    def settle(self) -> None:
        """Put off until the loader is used, so that preparing it waits for nobody."""
        if self.has_own_share is not None:
            if self.has_own_share():
                self.rank, self.shares = 0, 1
            self.has_own_share = None

    def draw_seeds(self) -> None:
        """For a sampler that is not shared out. One from each stream, so that ranks seeded alike draw alike."""
        if not self.plain:
            self.seeds = [draw(*self._generators[:1]), int(numpy.random.randint(2**31)), random.getrandbits(31)]
        elif self.shuffle and not self.distributed:
            self.seeds = [draw(*self._generators[:1])] * 3

    def set_epoch(self, epoch: int) -> None:
        self.epoch_was_set = True
        self._move_to(epoch)

    def _move_to(self, epoch: int) -> None:
        self.epoch = int(epoch)
        if self.epoch != self.place.epoch:
            self.place, self.resuming = Place(self.epoch), False
        if self.tells_epoch:
            self._tell(self.epoch)

    def begin(self) -> Place:
        """The place that a new pass starts from."""
        self._listen()
        self._move_to(self.epoch)
        if not self.resuming:
            self.place = Place(self.epoch)
        self.epoch, self.resuming = self.epoch + 1, False
        self._unpadded = self._sat_out = False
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
        return self.batch_size * self.shares

    def after(self, place: Place) -> int:
        """How far along the order the ranks are after their next batch."""
        if self._early_end and self._early_end[0] is place and place.taken < self._early_end[1]:
            return min(place.taken + self.step, self._early_end[1])
        return place.taken + self.step

    @property
    def batch_size(self) -> int:
        return self._batch_size or 1

    def samples(self, start: int = 0) -> int:
        """How many fall to this rank from `start` on. Before a pass has shown otherwise, that includes padding."""
        return self._samples(start, "keep" if self._unpadded else self._tail)

    def batches(self, start: int = 0) -> int:
        full, extra = divmod(self._samples(start, "keep" if self._sat_out else self._tail), self._batch_size or 1)
        return full + (extra > 0 and not self._drop_last)

    def may_be_uneven(self) -> bool:
        if self._tail != "auto":
            return False
        return not isinstance(self.source, Sized) or (self._length() - self.start) % self.shares > 0

    def may_need_filler(self) -> bool:
        """For a pass that may be uneven: whether recutting its last batches may still leave a rank without one."""
        return not (self._can_lend() and isinstance(self.source, Sized) and self._length() - self.start > self.shares)

    def is_short(self) -> bool:
        return isinstance(self.source, Sized) and self.batches(self.start) <= 2

    def was_recut(self, place: Place) -> bool:
        """Whether the last two batches of the pass at `place` are cut otherwise than a DistributedSampler's."""
        return self._early_end is not None and self._early_end[0] is place

    def sat_out(self, sat_out: bool) -> None:
        """Note whether this rank's filler was withheld."""
        self._sat_out = sat_out
        if self.ragged and self.ragged.filler and not sat_out:
            self._unpadded = False

    def share(self, start: int = 0) -> Iterator[Any]:
        """This rank's samples, for whoever iterates the sampler itself. That may be to train, so they are padded."""
        self.settle()
        order = self._whole(self.place.epoch)
        return islice(order, start, None) if self.shares == 1 else self._turns(order, start)

    def preview(self, epoch: int = 0) -> Iterator[Any]:
        """An epoch of a copy of the user's sampler, since one may count how often it is iterated."""
        return self._twin()._drawn(epoch)

    def again(self, place: Place) -> Iterator[Any]:
        """The batches of that pass from its start, leaving this order and the user's sampler as they are."""
        twin = self._twin()
        twin.place, twin.start, twin.for_workers = replace(place), 0, False
        return iter(twin)

    def _twin(self) -> "Order":
        twin = object.__new__(Order)
        vars(twin).update(vars(self), source=detached(self.source))
        return twin

    def __len__(self) -> int:
        return self.batches()

    def __iter__(self) -> Iterator[Any]:
        size, start = self._batch_size, self.start
        batches: Iterator[tuple[int, Any]]
        if self.shares > 1 and self._tail == "auto":
            batches = self._rounds(self.place, start)
        else:
            wanted = self.share(start)
            plain = wanted if size is None else BatchSampler(wanted, size, self._drop_last)
            batches = zip(count(start, self.step), plain)
        if not self.for_workers:
            return (batch for _, batch in batches)
        seed = (self.place.noise or 0) + self.rank
        return (Seeded(batch, seed + position) for position, batch in batches)

    def _length(self) -> int:
        return len(self.source.dataset if self.distributed else self.source)

    def _samples(self, start: int, tail: str) -> int:
        self.settle()
        each, extra = divmod(max(self._length() - start, 0), self.shares)
        return each + {"auto": extra > 0, "pad": extra > 0, "keep": extra > self.rank, "drop": False}[tail]

    def _whole(self, epoch: int) -> Iterator[Any]:
        return self._shuffled(epoch) if self.plain else self._drawn(epoch)

    def _turns(self, order: Iterator[Any], start: int) -> Iterator[Any]:
        head = list(islice(order, self.shares))
        rest = islice(chain(head, order), start, None)
        while len(turn := list(islice(rest, self.shares))) == self.shares:
            yield turn[self.rank]
        if turn and self._tail != "drop":
            yield from islice(chain(turn, cycle(head) if self._tail != "keep" else ()), self.rank, self.rank + 1)

    def _rounds(self, place: Place, position: int) -> Iterator[tuple[int, Any]]:
        """This rank's batches, each with the position at which its round begins. A round is a batch for each rank."""
        order, step, shares = self._whole(place.epoch), self.step, self.shares
        head = list(islice(order, shares))
        rest = islice(chain(head, order), position, None)
        ahead = list(islice(rest, step + shares))
        while len(ahead) == step + shares:
            yield position, self._batch(ahead[self.rank : step : shares])
            position, ahead = position + step, [*ahead[step:], *islice(rest, step)]
        yield from self._last_rounds(place, position, ahead, list(islice(cycle(head), -len(ahead) % shares)))

    def _last_rounds(self, place: Place, position: int, left: list[Any], padding: list[Any]) -> Iterator[Any]:
        """Without padding, the last round but one lends samples to the last, so that every rank still has a batch."""
        step, shares, least = self.step, self.shares, self._batch_size or 1 if self._drop_last else 1
        if padding and place.padded is None:
            place.padded = self.has_stepped() or self._looks_like_training()
        if place.padded:
            left, padding = left + padding, []
        self._unpadded = bool(padding)
        while left:
            size = step - shares if padding and len(left) > step and self._can_lend() else step
            if size < step:
                self._early_end = place, position + size
            own, filled = left[self.rank : size : shares], (left + padding)[self.rank : size : shares]
            if len(filled) < least:
                return
            if len(left[shares - 1 : size : shares]) < least:
                self.ragged = Ragged(place, position, filler=len(own) < least)
            if len(own) < least and not (self.offers_filler or activity.set_up_to_train()):
                self.sat_out(True)
                return
            yield position, self._batch(own if len(own) >= least else filled)
            position, left = position + size, left[size:]

    def _can_lend(self) -> bool:
        return self.batch_size > 1 and not self._drop_last and not self.gathers()

    def _looks_like_training(self) -> bool:
        """For a pass that reaches its end before any step. Batches of one sample can wait to be judged by the loop."""
        can_wait = self.batch_size == 1 and self.offers_filler
        evaluates = self.loop is not None and self.loop.has_shown_evaluation()
        return self.shuffle and not (can_wait or evaluates) and activity.set_up_to_train()

    def _batch(self, indices: list[Any]) -> Any:
        return indices[0] if self._batch_size is None else indices

    def _shuffled(self, epoch: int) -> Iterator[int]:
        """The very order that a DistributedSampler deals out."""
        seed = self.source.seed + self.source.epoch if self.distributed else self.seeds[0] + epoch
        if not self.shuffle:
            return iter(range(self._length()))
        return iter(torch.randperm(self._length(), generator=torch.Generator().manual_seed(seed)).tolist())

    def _drawn(self, epoch: int) -> Iterator[Any]:
        """What a user's sampler gives on random streams of its own. In pieces, since it may have no end."""
        drawing, streams, first = None, None, True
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
            if first:
                self.opening, first = piece[:OPENING], False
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
        if hasattr(order.source, "__len__") and order.has_own_share is None:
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


def detached(thing: Any) -> Any:
    """A copy of a sampler or dataset with its own counters, lists and random generators, and the same data."""
    twin = copy.copy(thing)
    for name, part in getattr(twin, "__dict__", {}).items():
        if isinstance(part, random.Random | numpy.random.Generator | numpy.random.RandomState):
            vars(twin)[name] = copy.deepcopy(part)
        elif isinstance(part, list):
            vars(twin)[name] = part.copy()
        elif isinstance(part, Sampler | IterableDataset):
            vars(twin)[name] = detached(part)
    return twin


def divides_itself(sampler: Any) -> bool:
    """Whether a sampler, or one that it wraps, says that it gives one rank's share, as DistributedSampler does."""
    if sampler is None or isinstance(sampler, DistributedSampler):
        return sampler is not None
    ranks = (getattr(sampler, name, None) for name in ("num_replicas", "world_size", "num_processes", "num_shards"))
    own = (getattr(sampler, name, None) for name in ("rank", "global_rank", "process_index", "shard_id"))
    if any(isinstance(each, int) and each > 1 for each in ranks) and any(isinstance(each, int) for each in own):
        return True
    return any(divides_itself(getattr(sampler, name, None)) for name in ("sampler", "batch_sampler"))


def unwrap_distributed_sampler(loader: DataLoader[Any]) -> None:
    """Restate `batch_sampler=BatchSampler(DistributedSampler(...))` as the sampler and batch size that it comes to."""
    batches: Any = loader.batch_sampler
    inner: Any = getattr(batches, "sampler", None)
    if has_own_batches(loader) and type(batches) is BatchSampler and type(inner) is DistributedSampler:
        vars(loader).update(sampler=inner, batch_size=batches.batch_size, drop_last=batches.drop_last)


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
