"""Passes over a prepared loader: counting what the loop is handed, and going on from a saved place."""

import copy
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import fields
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from fleet.model.errors import FormatError
from fleet.train.torch import rng
from fleet.train.torch.order import Order, Place, draw
from fleet.train.torch.uneven import Agreement

_VERSION = 1
_CPU = torch.device("cpu")
_END = object()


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
        self._shared = order.distributed or order.shares > 1 or world_size == 1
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
        if self._skips and self._shared:
            return  # The shares are equal.
        self.agreement = Agreement()
        # Batch samplers that pack by size often only estimate their length.
        if self._skips and not self.order.batched and isinstance(self.order.source, Sized):
            self.length = self.agreement.fewest(len(self.order))

    def begin(self) -> "Pass":
        place = self.order.begin()
        self.order.start = place.taken if self._skips else 0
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
        return Pass(self._loader, self, place, batches)

    def advance(self, place: Place, batches: Iterator[Any]) -> Any:
        """The next batch of the pass that is at `place`."""
        if not self.order.resuming:
            self.order.place = place  # The loop may have made another pass in the middle of this one.
        step = self.order.step if self._skips else 1
        try:
            batch = next(batches, _END)
        except Exception:
            place.taken += step  # A loop that carries on gets the batch after it.
            raise
        goes_on = batch is not _END
        if self.agreement and self.length is None:
            goes_on = self.agreement.all_have(goes_on)
        if goes_on:
            place.taken += step
            return self.finish(batch) if self.finish else batch
        self._ran_out = batch is _END
        if self.order.place is place:
            self.order.place = Place(self.order.epoch)
        raise StopIteration

    def state_dict(self) -> dict[str, Any]:
        sampling = self.order.capture()
        place = copy.copy(self.order.place)
        if place.taken and self._loader.num_workers and not self._loader.in_order:
            raise ValueError("with in_order=False batches overtake each other, so there is no place to save mid-epoch")
        if self._has_own and not self.order.resuming and (place.noise is not None or self._ran_out):
            place.own = self._kind.state_dict(self._loader) if self._stateful else self._dataset.state_dict()
            # Filling a short last batch runs a dataset to its end, where many rewind their state.
            ended = getattr(self._fetcher, "ended", False)
            place.spent = place.noise is not None and not self._stateful and (ended or place.spent)
        return {
            "version": _VERSION,
            "length": self._dataset_length(),
            "layout": self._layout(),
            "rank": None if self._shared else self._rank,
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
        layout, length = self._layout(), self._dataset_length()
        # Ranks that hold their own data are expected to hold other amounts when there are more or fewer of them.
        if state["length"] != length and state["layout"].get("ranks") == layout.get("ranks"):
            raise ValueError(
                f"the loader's state is for a dataset of {state['length']} samples, and this one has {length}"
            )
        place = Place(**copy.deepcopy({field.name: state[field.name] for field in fields(Place)}))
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

    def _layout(self) -> dict[str, Any]:
        """What has to stay the same for a place to keep its meaning."""
        loader = self._loader
        if self._skips and not self.order.batched:
            return {"by": "sample"} if self._shared else {"by": "sample", "ranks": self._world_size}
        if self._has_own and not self._stateful:
            return {"by": "dataset", "ranks": self._world_size}
        workers = {"num_workers": loader.num_workers} if self._stream or self._stateful else {}
        return {"by": "batch", "ranks": self._world_size, "batch_size": loader.batch_size, **workers}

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
        if (first := next(batches, _END)) is _END:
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
                for _ in islice(batches, place.taken):
                    pass
        return batches

    @property
    def _loader(self) -> Any:
        return self._owner()

    @property
    def _dataset(self) -> Any:
        return self._loader.dataset

    @property
    def _has_own(self) -> bool:
        # Workers advance copies of the dataset, and run ahead of the loop.
        return self._stateful or (self._stream and _keeps_state(self._dataset) and not self._loader.num_workers)

    def _load_own(self, state: Any) -> None:
        if self._stateful:
            self._kind.load_state_dict(self._loader, state)
        else:
            self._dataset.load_state_dict(state)

    def _dataset_length(self) -> int | None:
        try:
            return len(self._dataset)
        except (TypeError, NotImplementedError):
            return None


class Pass:
    """Not a generator, since a DataLoader's iterator has a length and goes on after a batch has raised."""

    def __init__(self, loader: Sized, passes: Passes, place: Place, batches: Iterator[Any]) -> None:
        self._loader, self._passes, self._place = loader, passes, place
        self._batches: Iterator[Any] | None = batches

    def __iter__(self) -> "Pass":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._batches is None:
            raise StopIteration
        try:
            return self._passes.advance(self._place, self._batches)
        except StopIteration:
            self._batches = None
            raise


def _keeps_state(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
