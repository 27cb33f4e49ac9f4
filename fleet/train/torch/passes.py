"""Passes over a prepared loader: counting what the loop is handed, and going on from a saved place."""

import copy
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import fields
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from fleet.model.errors import FormatError
from fleet.train.torch import gathers, rng
from fleet.train.torch.activity import Activity
from fleet.train.torch.order import OPENING, Order, Place, draw
from fleet.train.torch.repeats import own_batches_again
from fleet.train.torch.streams import Division, has_ended, length_of
from fleet.train.torch.tails import END, OwnTail, SharedTail, Tail
from fleet.train.torch.uneven import Agreement

_VERSION = 1
_CPU = torch.device("cpu")


class Passes:
    """`kind` is the loader's class before it was prepared, whose methods do the loading."""

    def __init__(self, loader: DataLoader[Any], kind: Any, order: Order, rank: int, world_size: int) -> None:
        # Weak, so that dropping a loader ends its persistent workers at once.
        self._owner, self._kind, self.order = weakref.ref(loader), kind, order
        self._rank, self._world_size = rank, world_size
        self._stream = isinstance(loader.dataset, IterableDataset)
        self._stateful = _keeps_state(kind)
        # A stateful loader's own samplers know its place, so they stay unless it has to be shared out.
        self.ordered = not self._stream and (not self._stateful or order.shares > 1)
        # A class with its own __iter__ may drop or merge batches, so counting them says nothing about the order.
        self._skips = self.ordered and not self._stateful and kind.__iter__ is DataLoader.__iter__
        order.offers_filler = self._skips
        self.evens_out = False
        """Ranks that run out of their own data in training repeat some, until all have run out."""
        self.division: Division | None = None
        self.finish: Callable[[Any], Any] | None = None
        self.agreement: Agreement | None = None
        self.length: int | None = None  # In batches, where ranks have agreed on one.
        self._fetcher: Any = None
        self._ran_out = self._may_be_spent = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_owner": None, "_fetcher": None}

    def copy_for(self, loader: DataLoader[Any]) -> "Passes":
        twin = copy.copy(self)
        twin._owner = weakref.ref(loader)
        return twin

    def stop_together(self) -> None:
        if self._skips and self.shared:
            return  # The shares have equal numbers of batches.
        self.agreement = Agreement()
        # Batch samplers that pack by size often only estimate their length.
        if self._skips and not self.order.batched and isinstance(self.order.source, Sized):
            self.length = self.agreement.fewest(len(self.order))

    def begin(self) -> "Pass":
        self.order.settle()
        place = self.order.begin()
        loop = self.order.loop = Activity()
        self.order.start = place.taken if self._skips else 0
        if self._skips and self.order.shares > 1 and self.order.may_be_uneven():
            self.order.gathers = gathers.Expectation(loop, self.order.batch_size)
        self.order.for_workers = self._loader.num_workers > 0
        if place.own is not None:
            self._may_be_spent = place.spent or place.noise is None
            self._load_own(place.own)
        if place.noise is None:
            place.noise = draw(self._loader.generator)
            if not (self._skips or self._has_own or self._loader.num_workers):
                place.streams = rng.capture(_CPU)
            batches = self._open_afresh(place) if self._may_be_spent else self._open(place)
        else:
            batches = self._reopen(place)
        place.own, self._ran_out = None, False
        if self.agreement and self.length is not None:
            self.length = self.agreement.fewest(len(self.order))
            batches = islice(batches, self.agreement.fewest(self.order.batches(self.order.start)))
        return Pass(self._loader, self, place, batches, self._tail(place, loop))

    def advance(self, place: Place, batches: Iterator[Any], tail: Tail) -> Any:
        """The next batch of the pass that is at `place`."""
        if not self.order.resuming:
            self.order.place = place  # The loop may have made another pass in the middle of this one.
        try:
            own = END if place.repeats else next(batches, END)
        except Exception:
            self._count_batch(place)  # A loop that carries on gets the batch after it.
            raise
        batch = tail.resolve(self._finished(own))
        if self.agreement and self.length is None and not self.agreement.all_have(batch is not END):
            batch = END
        if batch is not END:
            if own is not END:
                self._count_batch(place)
            return self._finished(batch) if own is END else batch
        self._ran_out = own is END
        if self.order.place is place:
            self.order.place = Place(self.order.epoch)
        raise StopIteration

    def batches_of_stream(self) -> int | None:
        """The length of a loader whose stream Fleet divides."""
        if self.division and self.division.divided:
            return self.division.batches(self._loader, len(self.dataset))
        return None

    def open_dataset(self, open_iterator: Callable[[], Any]) -> Any:
        """Call torch to make its iterator, which takes the dataset from the loader: for a moment, this rank's share."""
        if self.division is None:
            return open_iterator()
        attributes, whole = vars(self._loader), self.dataset
        attributes["dataset"] = self.division.dataset_for(self._loader, self.order.place.epoch)
        try:
            return open_iterator()
        finally:
            attributes["dataset"] = whole

    def state_dict(self, *, own: bool = True) -> dict[str, Any]:
        self.order.settle()
        sampling = self.order.capture()
        place = copy.copy(self.order.place)
        if place.padded is None and place.noise is not None and not self.order.resuming and self.order.has_stepped():
            place.padded = True
        if place.taken and self._overtakes:
            raise ValueError("with in_order=False batches overtake each other, so there is no place to save mid-epoch")
        if own and self._has_own and not self.order.resuming and (place.noise is not None or self._ran_out):
            place.own = self._kind.state_dict(self._loader) if self._stateful else self.dataset.state_dict()
            # Filling a short last batch runs a dataset to its end, where many rewind their state.
            ended = getattr(self._fetcher, "ended", False) or has_ended(getattr(self._fetcher, "dataset", None))
            place.spent = place.noise is not None and not self._stateful and (ended or place.spent)
        place.spent |= place.repeats > 0
        return {
            "version": _VERSION,
            "length": self.dataset_length(),
            "layout": self._layout(),
            "rank": None if self.shared else self._rank,
            **sampling,
            **copy.deepcopy(vars(place)),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "version" not in state and self._stateful:  # Saved from the loader before it was prepared.
            self._kind.load_state_dict(self._loader, state)
            return
        if state.get("version", 0) > _VERSION:
            raise FormatError(
                f"the loader's state has format version {state['version']}, and this Fleet reads version {_VERSION}; "
                "upgrade Fleet"
            )
        if not state.keys() >= {"version", "layout"}:
            raise FormatError("this is not the state_dict() of a loader from prepare_data_loader")
        self.order.settle()
        layout, length = self._layout(), self.dataset_length()
        # Ranks that hold their own data are expected to hold other amounts when there are more or fewer of them.
        if state["length"] != length and state["layout"].get("ranks") == layout.get("ranks"):
            raise ValueError(
                f"the loader's state is for a dataset of {state['length']} samples, and this one has {length}"
            )
        place = Place(**copy.deepcopy({f.name: state[f.name] for f in fields(Place) if f.name in state}))
        if state["layout"] != layout:
            if place.taken:
                warnings.warn(
                    f"the loader's place was saved with {state['layout']} and means nothing with {layout}, "
                    f"so epoch {place.epoch} starts again",
                    stacklevel=3,
                )
            place = Place(place.epoch)
        seeds = state["seeds"] if state["rank"] in (None, self._rank) else None
        self.order.restore(place, seeds, state["sampler_epoch"])

    def has_a_place(self) -> bool:
        """Whether a count of batches says where the loop is. A class with a state of its own restores that itself."""
        return not (self._stateful or self._overtakes)

    def place_by_count(self) -> dict[str, Any]:
        """A state without the dataset's own, so that it serves any rank."""
        return self.state_dict(own=False)

    def load_place(self, state: Mapping[str, Any]) -> None:
        """Go to the place that rank 0 was at."""
        streams = state["streams"] if self._rank == 0 else None
        # Ranks with their own data have had equal numbers of batches, but not equal numbers of repeated ones.
        step = self.order.step if self._skips else 1
        counts = {"taken": state["taken"] + state["repeats"] * step, "repeats": 0, "spent": False}
        self.load_state_dict({**state, **counts, "length": self.dataset_length(), "streams": streams})
        if self._skips and (place := self.order.place).in_lockstep and isinstance(self.order.source, Sized):
            place.repeats = max(place.taken // step - self.order.batches(), 0)
            place.taken -= place.repeats * step

    def has_plain_order(self) -> bool:
        return self._skips and self.order.plain

    def opening(self, first_batch: Any) -> Any:
        """What the latest pass began with, to recognise it by."""
        return (self.dataset_length(), self.order.opening) if self._skips else first_batch

    def read_opening(self) -> Any:
        """What the pass that has been loaded begins with now."""
        place = self.order.place
        if self._skips:
            plain = self.order.plain
            return self.dataset_length(), [] if plain else list(islice(self.order.preview(place.epoch), OPENING))
        before = copy.deepcopy(self.dataset.state_dict()) if self._has_own else None
        self.order.start, self.order.for_workers = 0, self._loader.num_workers > 0
        with rng.seeded(0):
            if place.streams:
                rng.restore(place.streams, _CPU)
            batch = next(self._open(place), None)
        if before is not None:
            self.dataset.load_state_dict(before)
        return self._finished(batch)

    def dataset_length(self) -> int | None:
        return length_of(self.dataset)

    def _layout(self) -> dict[str, Any]:
        """What has to stay the same for a place to keep its meaning."""
        loader = self._loader
        if self._skips and not self.order.batched:
            return {"by": "sample"} if self.shared else {"by": "sample", "ranks": self._world_size}
        divided = {"divided": True} if self.division and self.division.divided else {}
        if self._has_own and not self._stateful:
            return {"by": "dataset", "ranks": self._world_size, **divided}
        workers = {"num_workers": loader.num_workers} if self._stream or self._stateful else {}
        return {"by": "batch", "ranks": self._world_size, "batch_size": loader.batch_size, **workers, **divided}

    def _finished(self, batch: Any) -> Any:
        return self.finish(batch) if self.finish and batch is not END else batch

    def _count_batch(self, place: Place) -> None:
        place.taken = self.order.after(place) if self._skips else place.taken + 1

    def _tail(self, place: Place, loop: Activity) -> Tail:
        if self._skips and self.order.shares > 1:
            return SharedTail(self.order, place, loop)
        # A thread that loads ahead is not in step with the loop's collectives.
        in_step = threading.current_thread() is threading.main_thread()
        if self.evens_out and in_step and dist.is_initialized():
            again = functools.partial(own_batches_again, self._loader, self._kind, self.order, self.division, place)
            return OwnTail(place, loop, again)
        return Tail()

    def _open(self, place: Place) -> Iterator[Any]:
        # torch draws the workers' seed from this; left alone, it would draw again on resuming.
        given, self._loader.generator = self._loader.generator, torch.Generator().manual_seed(place.noise or 0)
        try:
            batches: Iterator[Any] = self._kind.__iter__(self._loader)
        finally:
            self._loader.generator = given
        self._fetcher = getattr(batches, "_dataset_fetcher", None) if self._has_own else None
        return batches

    def _open_afresh(self, place: Place) -> Iterator[Any]:
        """Given its state from an epoch's end, one dataset starts the next epoch, and another gives nothing once."""
        self._may_be_spent = False
        batches = self._open(place)
        if (first := next(batches, END)) is END:
            batches = self._open(place)
        else:
            yield first
        yield from batches

    def _reopen(self, place: Place) -> Iterator[Any]:
        if place.spent:
            return iter(())
        with rng.seeded(0):  # Whatever catching up draws, the run that was saved had already drawn.
            if place.streams:
                rng.restore(place.streams, _CPU)
            batches = self._open(place)
            if not self._skips and place.own is None:
                read = sum(1 for _ in islice(batches, place.taken))
                if place.in_lockstep:
                    place.taken, place.repeats = read, place.taken - read
        return batches

    @property
    def _loader(self) -> Any:
        return self._owner()

    @property
    def shared(self) -> bool:
        """The order is that of all ranks together, so that one rank's place serves for all."""
        self.order.settle()
        return self.order.distributed or self.order.shares > 1 or self._world_size == 1

    @property
    def dataset(self) -> Any:
        return self._loader.dataset

    @property
    def _overtakes(self) -> bool:
        return bool(self._loader.num_workers and not self._loader.in_order)

    @property
    def _has_own(self) -> bool:
        # Workers advance copies of the dataset, and run ahead of the loop.
        return self._stateful or (self._stream and _keeps_state(self.dataset) and not self._loader.num_workers)

    def _load_own(self, state: Any) -> None:
        if self._stateful:
            self._kind.load_state_dict(self._loader, state)
        else:
            self.dataset.load_state_dict(state)


class Pass:
    """Not a generator, since a DataLoader's iterator has a length and goes on after a batch has raised."""

    def __init__(self, loader: Sized, passes: Passes, place: Place, batches: Iterator[Any], tail: Tail) -> None:
        self._loader, self._passes, self._place, self._tail = loader, passes, place, tail
        self._batches: Iterator[Any] | None = batches
        self.close = weakref.finalize(self, tail.close_in, os.getpid())  # A `break` tells an iterator nothing.
        self.close.atexit = False

    def __iter__(self) -> "Pass":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._batches is None:
            raise StopIteration
        try:
            return self._passes.advance(self._place, self._batches, self._tail)
        except StopIteration:
            self._batches = None
            self.close()
            raise


def _keeps_state(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
