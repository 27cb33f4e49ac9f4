"""The order of a loader's samples in each epoch, and each rank's share of that order.

The order depends only on seeds and the epoch, and ranks take samples from it in turn. One count therefore says what all
ranks have had, and any number of ranks can continue from that count.
"""

import random
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, replace
from itertools import chain, count, cycle, islice
from typing import Any, Literal

import numpy
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from fleet.train.torch import parallel_models, rng
from fleet.train.torch.gathers import Expectation
from fleet.train.torch.loop_monitor import LoopMonitor
from fleet.train.torch.samplers import has_batch_sampler, independent_copy

_DRAWN_AT_ONCE = 256
FIRST_ITEMS = 16

# A loader's own seed often differs between ranks, whose shares would then overlap.
shared_seed = 0


@dataclass
class Position:
    """How far the loop has got.

    The fields are stored. Before an epoch begins, only `epoch` and `own` have a meaning.
    """

    epoch: int
    noise: int | None = None  # Seeds the workers. It is drawn when a pass begins.
    taken: int = 0  # Samples taken by all ranks; or this rank's batches, if the loader cannot skip by index.
    own: Any = None  # The `state_dict` of a dataset or loader that has one.
    spent: bool = False  # The dataset has run out, though the loop does not know yet.
    streams: Any = None  # The random streams when the pass began, for reading it again.
    padded: bool | None = None  # Whether the shares are made equal by repeating samples, once that is known.
    in_lockstep: bool = False  # Ranks that have their own data are counting batches together.
    reread: int = 0  # Batches to read and discard after loading `own`, which was taken that much earlier.
    repeats: int = 0  # Batches that this rank was given again, after its own had run out.


@dataclass
class UnevenBatch:
    """A last batch for which some ranks have no samples."""

    position: Position
    offset: int
    filler: bool
    """This rank has no samples for the batch, so its batch is made of repeated samples."""


class EpochSampler:
    """Replaces a DataLoader's sampler.

    Iterating it gives this rank's indices for the current epoch, a batch at a time.
    """

    def __init__(
        self, loader: DataLoader[Any], rank: int, shares: int, remainder: Literal["auto", "pad", "keep"]
    ) -> None:
        self.batched = has_batch_sampler(loader)
        source: Any = loader.batch_sampler if self.batched else loader.sampler
        self.source = source
        self._batch_size, self._drop_last = None if self.batched else loader.batch_size, loader.drop_last
        self.rank, self.shares = rank, shares
        self.forwards_epoch = shares > 1
        self._remainder: str = remainder
        self.distributed = getattr(type(source), "__iter__", None) is DistributedSampler.__iter__
        if self.distributed:
            self.rank, self.shares = source.rank, source.num_replicas
            self._remainder = "drop" if remainder != "keep" and source.drop_last else remainder
        self.shuffle = source.shuffle if self.distributed else type(source) is RandomSampler
        whole = type(source) is RandomSampler and not source.replacement and len(source) == len(source.data_source)
        self.plain = whole or self.distributed or type(source) is SequentialSampler
        layers = (source, getattr(source, "sampler", None))  # A batch sampler usually wraps a sampler.
        self._epoch_receiver: Any = next((each for each in layers if hasattr(type(each), "set_epoch")), None)
        self._generators = [g for each in layers if isinstance(g := getattr(each, "generator", None), torch.Generator)]
        self.seeds = [shared_seed] * 3
        self._sampler_epoch: int | None = self._read_sampler_epoch()
        self.epoch = self._sampler_epoch or 0  # The epoch that the next iteration will run.
        self.position = Position(self.epoch)
        self.resuming = False
        self.named_epoch: int | None = None
        """What the script last gave `set_epoch`. Its passes since then have had that epoch and the following ones."""
        self.saved_name: int | None = None
        """The same, in the state that is being resumed from."""
        self.first_items: list[Any] = []
        """The first few items that the user's sampler gave in the latest pass."""
        self.start = 0  # Where in the order the current pass began.
        self.for_workers = False
        self.offers_filler = True
        """The runner can tell a filler, which is a batch of repeated samples, from other batches, and withhold it."""
        self.loop: LoopMonitor | None = None
        """What the loop has done in the current pass."""
        self.gathers: Expectation | None = None
        """Whether the loop is expected to `all_gather` each batch."""
        self.pending_detection: Callable[[], bool] | None = None
        """Says whether the user's sampler already gives each rank its share. Calling it waits for other ranks."""
        self.uneven_batch: UnevenBatch | None = None
        self._recut_end: tuple[Position, int] | None = None  # Where the last batch but one ends, if it was cut short.
        self._unpadded = self._sat_out = False  # In the latest pass.

    def __getstate__(self) -> dict[str, Any]:
        self.resolve_sharding()
        return {**vars(self), "loop": None, "gathers": None}

    def has_stepped(self) -> bool:
        """Whether an optimizer has stepped in the current pass."""
        return self.loop is not None and self.loop.has_stepped()

    def resolve_sharding(self) -> None:
        """Finish detecting whether the sampler is sharded.

        Deferred to first use, so that preparing waits for no rank.
        """
        if self.pending_detection is not None:
            if self.pending_detection():
                self.rank, self.shares = 0, 1
            self.pending_detection = None

    def draw_seeds(self) -> None:
        """Seed a sampler that Fleet does not divide. Ranks that were seeded alike draw the same seeds."""
        if not self.plain:
            self.seeds = [draw_seed(*self._generators[:1]), int(numpy.random.randint(2**31)), random.getrandbits(31)]
        elif self.shuffle and not self.distributed:
            self.seeds = [draw_seed(*self._generators[:1])] * 3

    def set_epoch(self, epoch: int) -> None:
        self.named_epoch = int(epoch)
        if not (self.resuming and self.position.noise is not None and epoch == self.saved_name):
            self._move_to(epoch)

    @property
    def epoch_was_set(self) -> bool:
        return self.named_epoch is not None

    def _move_to(self, epoch: int) -> None:
        self.epoch = int(epoch)
        if self.epoch != self.position.epoch:
            self.position, self.resuming = Position(self.epoch), False
        if self.forwards_epoch:
            self._forward_epoch(self.epoch)

    def begin(self, epoch: int | None = None) -> Position:
        """The position that a new pass starts from. It is in `epoch`, unless a state or `set_epoch` has chosen one."""
        self._follow_set_epoch()
        self._move_to(self.epoch if epoch is None or self.resuming or self.epoch_was_set else epoch)
        if not self.resuming:
            self.position = Position(self.epoch)
        self.epoch, self.resuming = self.epoch + 1, False
        self._unpadded = self._sat_out = False
        return self.position

    def capture(self) -> dict[str, Any]:
        self._follow_set_epoch()
        seeds = [self.source.seed] * 3 if self.distributed else list(self.seeds)
        return {"seeds": seeds, "sampler_epoch": self._sampler_epoch, "named_epoch": self.named_epoch}

    def restore(self, position: Position, seeds: list[int] | None, sampler_epoch: int | None) -> None:
        self.position, self.epoch, self.resuming = position, position.epoch, True
        self.seeds = list(seeds or self.seeds)
        if self.distributed and seeds:
            self.source.seed = seeds[0]
        if self._sampler_epoch is not None:
            self._forward_epoch(position.epoch if sampler_epoch is None else sampler_epoch)

    @property
    def step(self) -> int:
        """How far along the order one batch on every rank goes."""
        return self.batch_size * self.shares

    def after(self, position: Position) -> int:
        """How far along the order the ranks are after their next batch."""
        if self._recut_end and self._recut_end[0] is position and position.taken < self._recut_end[1]:
            return min(position.taken + self.step, self._recut_end[1])
        return position.taken + self.step

    @property
    def batch_size(self) -> int:
        return self._batch_size or 1

    def samples(self, start: int = 0) -> int:
        """This rank's number of samples from `start` on. It includes padding until an epoch has ended without any."""
        return self._samples(start, "keep" if self._unpadded else self._remainder)

    def batches(self, start: int = 0) -> int:
        full, extra = divmod(self._samples(start, "keep" if self._sat_out else self._remainder), self._batch_size or 1)
        return full + (extra > 0 and not self._drop_last)

    def may_be_uneven(self) -> bool:
        if self._remainder != "auto":
            return False
        return not isinstance(self.source, Sized) or (self._length() - self.start) % self.shares > 0

    def may_need_filler(self) -> bool:
        """For a pass that may be uneven: whether recutting its last batches may still leave a rank without one."""
        recuts = self._can_recut() and not (self.gathers and self.gathers())
        return not (recuts and isinstance(self.source, Sized) and self._length() - self.start > self.shares)

    def is_short(self) -> bool:
        return isinstance(self.source, Sized) and self.batches(self.start) <= 2

    def was_recut(self, position: Position) -> bool:
        """Whether the last two batches of the pass at `position` are cut otherwise than a DistributedSampler's."""
        return self._recut_end is not None and self._recut_end[0] is position

    def sat_out(self, sat_out: bool) -> None:
        """Note whether this rank's filler was withheld."""
        self._sat_out = sat_out
        if self.uneven_batch and self.uneven_batch.filler and not sat_out:
            self._unpadded = False

    def share(self, start: int = 0) -> Iterator[Any]:
        """This rank's samples, for code that iterates the sampler itself. That code may train, so they are padded."""
        self.resolve_sharding()
        order = self._global_order(self.position.epoch)
        return islice(order, start, None) if self.shares == 1 else self._round_robin(order, start)

    def preview(self, epoch: int = 0) -> Iterator[Any]:
        """An epoch of a copy of the user's sampler, since one may count how often it is iterated."""
        return self._clone()._from_user_sampler(epoch)

    def again(self, position: Position) -> Iterator[Any]:
        """The batches of the epoch at `position`, from its start. This sampler and the user's are left unchanged."""
        clone = self._clone()
        clone.position, clone.start, clone.for_workers = replace(position), 0, False
        return iter(clone)

    def _clone(self) -> "EpochSampler":
        clone = object.__new__(EpochSampler)
        vars(clone).update(vars(self), source=independent_copy(self.source))
        return clone

    def __len__(self) -> int:
        return self.batches()

    def __iter__(self) -> Iterator[Any]:
        size, start = self._batch_size, self.start
        batches: Iterator[tuple[int, Any]]
        if self.shares > 1 and self._remainder == "auto":
            batches = self._rounds(self.position, start)
        else:
            wanted = self.share(start)
            plain = wanted if size is None else BatchSampler(wanted, size, self._drop_last)
            batches = zip(count(start, self.step), plain)
        if not self.for_workers:
            return (batch for _, batch in batches)
        seed = (self.position.noise or 0) + self.rank
        return (SeededIndices(batch, seed + offset) for offset, batch in batches)

    def _length(self) -> int:
        return len(self.source.dataset if self.distributed else self.source)

    def _samples(self, start: int, remainder: str) -> int:
        self.resolve_sharding()
        each, extra = divmod(max(self._length() - start, 0), self.shares)
        return each + {"auto": extra > 0, "pad": extra > 0, "keep": extra > self.rank, "drop": False}[remainder]

    def _round_robin(self, order: Iterator[Any], start: int) -> Iterator[Any]:
        head = list(islice(order, self.shares))
        rest = islice(chain(head, order), start, None)
        while len(turn := list(islice(rest, self.shares))) == self.shares:
            yield turn[self.rank]
        if turn and self._remainder != "drop":
            yield from islice(chain(turn, cycle(head) if self._remainder != "keep" else ()), self.rank, self.rank + 1)

    def _rounds(self, position: Position, offset: int) -> Iterator[tuple[int, Any]]:
        """This rank's batches, each with the offset at which its round begins. A round is one batch for each rank."""
        order, step, shares = self._global_order(position.epoch), self.step, self.shares
        head = list(islice(order, shares))
        rest = islice(chain(head, order), offset, None)
        ahead = list(islice(rest, step + shares))
        while len(ahead) == step + shares:
            yield offset, self._batch(ahead[self.rank : step : shares])
            offset, ahead = offset + step, [*ahead[step:], *islice(rest, step)]
        yield from self._last_rounds(position, offset, ahead, list(islice(cycle(head), -len(ahead) % shares)))

    def _last_rounds(self, position: Position, offset: int, left: list[Any], padding: list[Any]) -> Iterator[Any]:
        """Without padding, the last round but one is cut short, so that every rank has a batch in the last round."""
        step, shares, least = self.step, self.shares, self._batch_size or 1 if self._drop_last else 1
        if padding and position.padded is None:
            position.padded = self.has_stepped() or self._looks_like_training()
        if position.padded:
            left, padding = left + padding, []
        self._unpadded = bool(padding)
        recuts = bool(padding) and len(left) > step and self._can_recut()
        if recuts and self.gathers:  # Such a loop may count on a DistributedSampler's batches when it trims.
            recuts = not self.gathers.agree(f"{offset}/{len(left)}")
        while left:
            size = step - shares if recuts and len(left) > step else step
            if size < step:
                self._recut_end = position, offset + size
            own, filled = left[self.rank : size : shares], (left + padding)[self.rank : size : shares]
            if len(filled) < least:
                return
            if len(left[shares - 1 : size : shares]) < least:
                self.uneven_batch = UnevenBatch(position, offset, filler=len(own) < least)
            if len(own) < least and not (self.offers_filler or parallel_models.set_up_to_train()):
                self.sat_out(True)
                return
            yield offset, self._batch(own if len(own) >= least else filled)
            offset, left = offset + size, left[size:]

    def _can_recut(self) -> bool:
        return self.batch_size > 1 and not self._drop_last

    def _looks_like_training(self) -> bool:
        """For a pass that reaches its end before any step. Batches of one sample can wait to be judged by the loop."""
        can_wait = self.batch_size == 1 and self.offers_filler
        evaluates = self.loop is not None and self.loop.has_shown_evaluation()
        return self.shuffle and not (can_wait or evaluates) and parallel_models.set_up_to_train()

    def _batch(self, indices: list[Any]) -> Any:
        return indices[0] if self._batch_size is None else indices

    def _global_order(self, epoch: int) -> Iterator[Any]:
        """For torch's own samplers, it is the same order as a DistributedSampler's."""
        if not self.plain:
            return self._from_user_sampler(epoch)
        if not self.shuffle:
            return iter(range(self._length()))
        seed = self.source.seed + self.source.epoch if self.distributed else self.seeds[0] + epoch
        return iter(torch.randperm(self._length(), generator=torch.Generator().manual_seed(seed)).tolist())

    def _from_user_sampler(self, epoch: int) -> Iterator[Any]:
        """The items of a user's sampler, drawn with separate random states and in pieces, since it may be endless."""
        streams = rng.SeparateStreams([seed + epoch for seed in self.seeds], self._generators)
        with streams:
            drawing = iter(self.source)
            piece = list(islice(drawing, _DRAWN_AT_ONCE))
        self.first_items = piece[:FIRST_ITEMS]
        yield from piece
        while len(piece) == _DRAWN_AT_ONCE:
            with streams:
                piece = list(islice(drawing, _DRAWN_AT_ONCE))
            yield from piece

    def _read_sampler_epoch(self) -> int | None:
        epoch = getattr(self._epoch_receiver, "epoch", None)
        return int(epoch) if isinstance(epoch, int | numpy.integer) else None

    def _follow_set_epoch(self) -> None:
        """Follow a `set_epoch` that was called on the user's sampler itself."""
        if (epoch := self._read_sampler_epoch()) is not None and epoch != self._sampler_epoch:
            if self.position.noise is not None:
                self.position, self.resuming = Position(epoch), False
            self._sampler_epoch = epoch
            self.set_epoch(epoch)

    def _forward_epoch(self, epoch: int) -> None:
        if self._epoch_receiver is not None:
            self._epoch_receiver.set_epoch(epoch)
            self._sampler_epoch = self._read_sampler_epoch()


class RankSampler(DistributedSampler[Any]):
    """The `sampler` attribute of a loader that Fleet has divided among the ranks."""

    def __init__(self, order: EpochSampler, dataset: Any) -> None:
        super().__init__(range(0), order.shares, order.rank, order.shuffle, shared_seed)  # type: ignore[arg-type]
        self._order, self.dataset = order, dataset
        if hasattr(order.source, "__len__") and order.pending_detection is None:
            self.num_samples = order.samples()
            self.total_size = self.num_samples * order.shares

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._order.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return self._order.share()

    def __len__(self) -> int:
        return self._order.samples()


def draw_seed(generator: torch.Generator | None = None) -> int:
    """A seed with room to add to. It uses up as much of the stream as the one that a DataLoader draws."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)) // 2


class SeededIndices:
    """Indices that seed the worker which unpickles them, so that a batch does not depend on earlier batches.

    Wrapping the dataset instead would hide it from `get_worker_info().dataset`.
    """

    def __init__(self, indices: Any, seed: int) -> None:
        self._arguments = indices, seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, self._arguments


def _seed_worker(indices: Any, seed: int) -> Any:
    rng.seed_host(seed)
    return indices
