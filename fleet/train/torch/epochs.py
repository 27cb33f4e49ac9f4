"""Iterating a prepared loader: counting the batches that the loop is handed, and resuming from a saved position."""

import collections
import copy
import functools
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass, fields, replace
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from fleet.model.errors import FormatError
from fleet.store import documents
from fleet.system import activity, torch_internals
from fleet.system.batch_use import BatchUse, Progress, Rhythm
from fleet.system.pass_history import PassHistory
from fleet.train.torch import gathers, rng
from fleet.train.torch.epoch_end import END, EpochEnd, RankLocalEpochEnd, ShardedEpochEnd
from fleet.train.torch.iterable_sharding import IterableSharder, has_ended
from fleet.train.torch.lockstep import Tallies
from fleet.train.torch.loop_monitor import LoopMonitor
from fleet.train.torch.repeated_batches import repeat_own_batches
from fleet.train.torch.samplers import keeps_state, length_of
from fleet.train.torch.sampling import FIRST_ITEMS, EpochSampler, Position, draw_seed
from fleet.train.torch.stop_together import StopTogether

_VERSION = 1
_NOTES = {"left", "script_epoch", "own_at_end", "may_repeat"}
_CPU = torch.device("cpu")


@dataclass
class Pass:
    """One loop over a loader."""

    position: Position
    batches: Iterator[Any]
    epoch_end: EpochEnd
    loop: LoopMonitor
    use: BatchUse
    """Its marks are positions."""
    site: str
    script_epoch: int | None
    anchor: Position | None = None
    """For data with a state of its own: the position after the first batch, with that state."""


class EpochRunner:
    """Runs a prepared loader's epochs. `kind` is the loader's original class, whose methods do the loading."""

    def __init__(self, loader: DataLoader[Any], kind: Any, order: EpochSampler, rank: int, world_size: int) -> None:
        # Weak, so that dropping a loader ends its persistent workers at once.
        self._owner, self._kind, self.order = weakref.ref(loader), kind, order
        self._rank, self._world_size = rank, world_size
        self._stream = isinstance(loader.dataset, IterableDataset)
        self._stateful = keeps_state(kind)
        # A stateful loader's own samplers track its position, so they are replaced only to divide the data.
        self.ordered = not self._stream and (not self._stateful or order.shares > 1)
        # A class with its own __iter__ may drop or merge batches, so counting them says nothing about the order.
        self._skips_by_index = self.ordered and not self._stateful and kind.__iter__ is DataLoader.__iter__
        order.offers_filler = self._skips_by_index
        self.repeats_own_data = False
        """Ranks that run out of their own data in training repeat some, until all have run out."""
        self.sharder: IterableSharder | None = None
        self.to_device: Callable[[Any], Any] | None = None
        self.stop_together: StopTogether | None = None
        self.length: int | None = None  # In batches, where ranks have agreed on one.
        self.use, self.history, self.tallies = BatchUse(), PassHistory(), Tallies()
        self.reading_sites: set[str] = set()
        """The loops whose latest pass ran to its end without training. A job's loaders share the set, and save it."""
        self._site = ""  # That of the latest pass, as are `use` and the next.
        self.script_epoch: int | None = None
        self._loaded: Mapping[str, Any] = {}
        """The state that the next pass resumes from."""
        self._latest: Position | None = None
        """How far the latest pass has got, even once it has ended."""
        self._fetcher: Any = None
        self._iterator: weakref.ref[EpochIterator] | None = None
        self._ran_out = self._may_be_exhausted = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_owner": None, "_fetcher": None, "_iterator": None, "use": None, "tallies": None}

    def copy_for(self, loader: DataLoader[Any]) -> "EpochRunner":
        clone = copy.copy(self)
        clone._owner, clone.use, clone.history, clone._loaded = weakref.ref(loader), BatchUse(), PassHistory(), {}
        clone.reading_sites, clone._latest, clone._iterator, clone.tallies = set(), None, None, Tallies()
        return clone

    def enable_stop_together(self) -> None:
        if self._skips_by_index and self.shared:
            return  # The shares have equal numbers of batches.
        self.stop_together = StopTogether()
        # Batch samplers that pack by size often only estimate their length.
        if self._skips_by_index and not self.order.batched and isinstance(self.order.source, Sized):
            self.length = self.stop_together.fewest(len(self.order))

    def begin(self) -> "EpochIterator":
        order, site = self.order, activity.call_site()
        order.resolve_sharding()
        only_looks = self.history.only_looks(site)
        if order.resuming and (epoch := self.history.repeat_look(site)) is not None:
            loaded, order.resuming = order.position, False
            looking = self._begin(site, order.begin(epoch), only_looks=True)
            order.position, order.epoch, order.resuming = loaded, loaded.epoch, True
            return EpochIterator(self._loader, self, looking)
        if order.resuming:
            self._settle_loaded_position()
        started = self._begin(site, order.begin(self.history.next_training_epoch(site)), only_looks=only_looks)
        self._follow(started)
        self._iterator = weakref.ref(iterator := EpochIterator(self._loader, self, started))
        return iterator

    @property
    def is_under_way(self) -> bool:
        """Whether the latest pass has neither ended nor been left."""
        return bool(self._iterator and self._iterator() is not None and not self.use.ended)

    @property
    def is_divided(self) -> bool:
        """Whether the ranks have found out how the data is divided among them."""
        return self.order.pending_detection is None and (self.sharder is None or self.sharder.is_decided)

    def settle_division(self) -> None:
        self.order.resolve_sharding()
        if self.sharder:
            _ = self.sharder.divided

    def _settle_loaded_position(self) -> None:
        """A prefetcher ends a pass before its loop does, so only the script can say whether that epoch is over."""
        order, state, self._loaded = self.order, self._loaded, {}
        order.capture()  # This follows a `set_epoch` that was called on the user's own sampler.
        if order.resuming and "left" in state and not order.epoch_was_set:
            epochs = state["script_epoch"], activity.script_epoch()
            if not state["left"] if None in epochs else epochs[0] != epochs[1]:
                order.restore(Position(order.epoch + 1, own=state["own_at_end"]), None, None)
                return
        if order.resuming and state.get("may_repeat") and self._rank == 0:
            print(
                "fleet: a loader was saved while the script held batches that it had fetched ahead, so it goes back to "
                f"a safe place in epoch {order.epoch}, and may repeat samples",
                file=sys.stderr,
            )

    def _follow(self, current: Pass) -> None:
        """Make it the pass that a state describes. The loop may have made another pass in the middle of this one."""
        self.order.position, self.use = current.position, current.use
        self._site, self.script_epoch, self._latest = current.site, current.script_epoch, current.position
        self.history.note(current.site, current.position.epoch, current.use.effort())

    def _begin(self, site: str, position: Position, *, only_looks: bool) -> Pass:
        start = replace(position)
        loop = self.order.loop = LoopMonitor()
        loop.only_reads = site in self.reading_sites
        self.reading_sites.discard(site)
        self.order.start = position.taken if self._skips_by_index else 0
        if self._skips_by_index and self.order.shares > 1 and self.order.may_be_uneven():
            self.order.gathers = gathers.Expectation(loop, self.order.batch_size)
        self.order.for_workers = self._loader.num_workers > 0
        if position.own is not None:
            self._may_be_exhausted = position.spent or position.noise is None
            self._load_own_state(position.own)
        if position.noise is None:
            # A restarted script looks at the data at other times, so a look must leave the random streams alone.
            aside = torch.Generator().manual_seed(self.order.seeds[0] + position.epoch) if only_looks else None
            position.noise = draw_seed(aside or self._loader.generator)
            if not (self._skips_by_index or self._has_own_state or self._loader.num_workers):
                position.streams = rng.capture(_CPU)
            batches = self._open_afresh(position) if self._may_be_exhausted else self._open(position)
        else:
            batches = self._reopen(position)
        position.own, position.reread, self._ran_out = None, 0, False
        if self.stop_together and self.length is not None:
            self.length = self.stop_together.fewest(len(self.order))
            batches = islice(batches, self.stop_together.fewest(self.order.batches(self.order.start)))
        use = BatchUse(start if self._has_own_state else replace(position), self.use)
        return Pass(position, batches, self._epoch_end(position, loop), loop, use, site, activity.script_epoch())

    def advance(self, current: Pass) -> Any:
        """The next batch of that pass."""
        position, batches, epoch_end = current.position, current.batches, current.epoch_end
        try:
            own = END if position.repeats else next(batches, END)
        except Exception:
            self._count_batch(position)  # A loop that catches the error gets the following batch.
            raise
        batch = epoch_end.resolve(self._on_device(own))
        if self.stop_together and self.length is None and not self.stop_together.all_have(batch is not END):
            batch = END
        if batch is END:
            current.use.end()
            if current.use.handed and not (current.use.effort() or current.loop.may_be_skipping()):
                self.reading_sites.add(current.site)
        else:
            if own is END:
                batch = self._on_device(batch)
            else:
                self._count_batch(position)
            current.use.note(batch, self._mark(current))
        if not self.order.resuming:
            self._follow(current)
        if batch is not END:
            return batch
        self._ran_out = own is END
        if self.order.position is position:
            self.order.position = Position(self.order.epoch)
        raise StopIteration

    def _mark(self, current: Pass) -> Position:
        """A copy of the position. A dataset's own state may be large, so one copy of it serves for the whole pass."""
        if not self._has_own_state:
            return copy.copy(current.position)
        if current.anchor is None:
            current.anchor = self._with_own_state(current.position)
        reread = current.position.taken - current.anchor.taken
        return replace(current.position, own=current.anchor.own, spent=current.anchor.spent, reread=reread)

    def _with_own_state(self, position: Position) -> Position:
        own = self._kind.state_dict(self._loader) if self._stateful else self.dataset.state_dict()
        # Filling a short last batch runs a dataset to its end, where many rewind their state.
        ended = self._stream and self._fetcher and (self._fetcher.ended or has_ended(self._fetcher.dataset))
        spent = position.noise is not None and not self._stateful and bool(ended or position.spent)
        return replace(position, own=copy.deepcopy(own), spent=spent)

    def batches_of_stream(self) -> int | None:
        """The length of a loader whose stream Fleet divides."""
        if self.sharder and self.sharder.divided:
            return self.sharder.batches(self._loader, len(self.dataset))
        return None

    def open_dataset(self, open_iterator: Callable[[], Any]) -> Any:
        """Make torch's iterator. It reads `loader.dataset`, which is this rank's share for the length of the call."""
        if self.sharder is None:
            return open_iterator()
        attributes, whole = vars(self._loader), self.dataset
        attributes["dataset"] = self.sharder.dataset_for(self._loader, self.order.position.epoch)
        try:
            return open_iterator()
        finally:
            attributes["dataset"] = whole

    def state_dict(self, *, own: bool = True, progress: Progress | None = None) -> dict[str, Any]:
        """Without `own`, the dataset's own state is left out, so that any rank can load the rest."""
        self.order.resolve_sharding()
        sampling = self.order.capture()
        with self.use.lock:
            position, notes = self._position_of_loop(progress or self.use.progress(), own=own)
        if position.noise is not None and not self.order.resuming and self.order.has_stepped():
            position.padded = position.padded is not False
        if position.taken and self._is_out_of_order:
            raise ValueError(
                "with in_order=False batches overtake each other, so there is no position to save mid-epoch"
            )
        if not own:
            position.own, position.reread = None, 0
        position.spent |= position.repeats > 0
        return {
            "version": _VERSION,
            "length": self.dataset_length(),
            "layout": self._layout(),
            "rank": None if self.shared else self._rank,
            **sampling,
            "rhythm": list(self.use.rhythm() or ()),
            "history": self.history.state(self._site if position.noise is not None else None),
            **copy.deepcopy(notes | vars(position)),
        }

    def is_behind(self, progress: Progress) -> bool:
        """Whether the loop may not have got as far as the loader has."""
        use = self.use
        return not self.order.resuming and (use.is_ahead(progress) or (use.ended and use.may_be_in_loop()))

    def _position_of_loop(self, progress: Progress, *, own: bool) -> tuple[Position, dict[str, Any]]:
        """The position after the batches that the loop has used, and notes for `_settle_loaded_position`."""
        order, use, position = self.order, self.use, replace(self.order.position)
        if order.resuming:
            return position, {name: self._loaded[name] for name in self._loaded.keys() & _NOTES}
        is_behind = self.is_behind(progress)
        if own and self._has_own_state and (self._ran_out or (position.noise is not None and not is_behind)):
            position = self._with_own_state(position)
        if not is_behind:
            if position.noise is None and not order.epoch_was_set:
                position.epoch = self.history.next_training_epoch() or position.epoch
            return position, {}
        notes: dict[str, Any] = {}
        if use.ended:
            # One rank's thread may have ended its pass while another's has not, and both must resume alike.
            left = (progress.exact and progress.unused > 0) or (use.is_threaded() and use.is_in_loop())
            notes = {"left": left, "script_epoch": self.script_epoch, "own_at_end": position.own}
            if use.needs_a_batch and not progress.unused:
                progress = Progress(1, exact=False)
        position = replace(use.mark(progress.unused))
        if self._latest and self._latest.epoch == position.epoch:
            position.padded = self._latest.padded  # Fetching ahead may have settled this since the mark.
        return position, notes | {"may_repeat": not progress.exact}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "version" not in state and self._stateful:  # Saved from the loader before it was prepared.
            self._kind.load_state_dict(self._loader, state)
            return
        documents.check_version(state.get("version", 0), _VERSION, "the loader's state")
        if not state.keys() >= {"version", "layout"}:
            raise FormatError("this is not the state_dict() of a loader from prepare_data_loader")
        self.order.resolve_sharding()
        layout, length = self._layout(), self.dataset_length()
        # Ranks that hold their own data are expected to hold other amounts when there are more or fewer of them.
        if state["length"] != length and state["layout"].get("ranks") == layout.get("ranks"):
            raise ValueError(
                f"the loader's state is for a dataset of {state['length']} samples, and this one has {length}"
            )
        position = Position(**copy.deepcopy({f.name: state[f.name] for f in fields(Position) if f.name in state}))
        if state["layout"] != layout:
            if position.taken:
                warnings.warn(
                    f"the loader's position was saved with {state['layout']} and means nothing with {layout}, "
                    f"so epoch {position.epoch} starts again",
                    stacklevel=3,
                )
            position = Position(position.epoch)
        seeds = state["seeds"] if state["rank"] in (None, self._rank) else None
        self.order.restore(position, seeds, state["sampler_epoch"])
        self.order.saved_name = state.get("named_epoch")
        rhythm = Rhythm(*state["rhythm"]) if state.get("rhythm") else None
        self.use = BatchUse(rhythm=rhythm, is_skipped=state.get("is_skipped", False))
        self.history, self._loaded = PassHistory(state.get("history")), state
        self._site = state["history"]["open"] if "history" in state else ""

    def has_position(self) -> bool:
        """Whether a count of batches says where the loop is. A class with a state of its own restores that itself."""
        return not (self._stateful or self._is_out_of_order)

    def load_rank_zero_state(self, state: Mapping[str, Any]) -> None:
        """Move to the position that rank 0 saved."""
        streams = state["streams"] if self._rank == 0 else None
        # Ranks with their own data have had equal numbers of batches, but not equal numbers of repeated ones.
        step = self.order.step if self._skips_by_index else 1
        counts = {"taken": state["taken"] + state["repeats"] * step, "repeats": 0, "spent": False}
        self.load_state_dict({**state, **counts, "length": self.dataset_length(), "streams": streams})
        position = self.order.position
        if self._skips_by_index and position.in_lockstep and isinstance(self.order.source, Sized):
            position.repeats = max(position.taken // step - self.order.batches(), 0)
            position.taken -= position.repeats * step

    def batches_before(self, state: Mapping[str, Any]) -> int:
        """How many batches of its epoch each rank had used at that state."""
        return int(-(-state["taken"] // (self.order.step if self._skips_by_index else 1)) + state["repeats"])

    def has_known_order(self) -> bool:
        """Whether Fleet itself makes the order of all ranks, so that a script cannot have given it an offset."""
        return self.shared and self._skips_by_index and self.order.plain

    def first_items(self, first_batch: Any) -> Any:
        """The first items of the latest epoch, which show after a restart whether the data starts as it did."""
        return (self.dataset_length(), self.order.first_items) if self._skips_by_index else first_batch

    def read_first_items(self) -> Any:
        """The items that the loaded epoch would start with now."""
        position = self.order.position
        if self._skips_by_index:
            plain = self.order.plain
            return self.dataset_length(), [] if plain else list(islice(self.order.preview(position.epoch), FIRST_ITEMS))
        before = copy.deepcopy(self.dataset.state_dict()) if self._has_own_state else None
        self.order.start, self.order.for_workers = 0, self._loader.num_workers > 0
        with rng.seeded(0):
            if position.streams:
                rng.restore(position.streams, _CPU)
            batch = next(self._open(position), None)
        if before is not None:
            self.dataset.load_state_dict(before)
        return self._on_device(batch)

    def dataset_length(self) -> int | None:
        return length_of(self.dataset)

    def _layout(self) -> dict[str, Any]:
        """What has to stay the same for a position to keep its meaning."""
        loader = self._loader
        if self._skips_by_index and not self.order.batched:
            return {"by": "sample"} if self.shared else {"by": "sample", "ranks": self._world_size}
        divided = {"divided": True} if self.sharder and self.sharder.divided else {}
        if self._has_own_state and not self._stateful:
            return {"by": "dataset", "ranks": self._world_size, **divided}
        workers = {"num_workers": loader.num_workers} if self._stream or self._stateful else {}
        return {"by": "batch", "ranks": self._world_size, "batch_size": loader.batch_size, **workers, **divided}

    def _on_device(self, batch: Any) -> Any:
        return self.to_device(batch) if self.to_device and batch is not END else batch

    def _count_batch(self, position: Position) -> None:
        position.taken = self.order.after(position) if self._skips_by_index else position.taken + 1

    def _epoch_end(self, position: Position, loop: LoopMonitor) -> EpochEnd:
        if self._skips_by_index and self.order.shares > 1:
            return ShardedEpochEnd(self.order, position, loop)
        # A thread that loads ahead is not in step with the loop's collectives.
        in_step = threading.current_thread() is threading.main_thread()
        if self.repeats_own_data and in_step and dist.is_initialized():
            again = functools.partial(repeat_own_batches, self._loader, self._kind, self.order, self.sharder, position)
            return RankLocalEpochEnd(self.order, position, loop, again, self.tallies)
        return EpochEnd()

    def _open(self, position: Position) -> Iterator[Any]:
        # torch draws the workers' seed from this generator, and a resumed epoch must get the same seed.
        given, self._loader.generator = self._loader.generator, torch.Generator().manual_seed(position.noise or 0)
        try:
            batches: Iterator[Any] = self._kind.__iter__(self._loader)
        finally:
            self._loader.generator = given
        self._fetcher = torch_internals.fetcher_of(batches) if self._has_own_state else None
        return batches

    def _open_afresh(self, position: Position) -> Iterator[Any]:
        """After loading a state from an epoch's end, some datasets give one empty epoch. That epoch is skipped."""
        self._may_be_exhausted = False
        batches = self._open(position)
        if (first := next(batches, END)) is END:
            batches = self._open(position)
        else:
            yield first
        yield from batches

    def _reopen(self, position: Position) -> Iterator[Any]:
        if position.spent:
            return iter(())
        with rng.seeded(0):  # The saved run has already drawn the random numbers that catching up draws.
            if position.streams:
                rng.restore(position.streams, _CPU)
            batches = self._open(position)
            collections.deque(islice(batches, position.reread), maxlen=0)
            if not self._skips_by_index and position.own is None:
                read = sum(1 for _ in islice(batches, position.taken))
                if position.in_lockstep:
                    position.taken, position.repeats = read, position.taken - read
        return batches

    @property
    def _loader(self) -> Any:
        return self._owner()

    @property
    def shared(self) -> bool:
        """Whether all ranks follow one order, so that one rank's position serves for all."""
        self.order.resolve_sharding()
        return self.order.distributed or self.order.shares > 1 or self._world_size == 1

    @property
    def dataset(self) -> Any:
        return self._loader.dataset

    @property
    def _is_out_of_order(self) -> bool:
        return bool(self._loader.num_workers and not self._loader.in_order)

    @property
    def _has_own_state(self) -> bool:
        # Workers advance copies of the dataset, and run ahead of the loop.
        return self._stateful or (self._stream and keeps_state(self.dataset) and not self._loader.num_workers)

    def _load_own_state(self, state: Any) -> None:
        if self._stateful:
            self._kind.load_state_dict(self._loader, state)
        else:
            self.dataset.load_state_dict(state)


class EpochIterator:
    """One epoch's iterator. It is no generator, since torch's has a length and continues after a batch has raised."""

    def __init__(self, loader: Sized, runner: EpochRunner, current: Pass) -> None:
        self._loader, self._runner = loader, runner
        self._pass: Pass | None = current
        # An iterator is not told of a `break`.
        self.close = weakref.finalize(self, current.epoch_end.close_in, os.getpid())
        self.close.atexit = False

    def __iter__(self) -> "EpochIterator":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._pass is None:
            raise StopIteration
        try:
            return self._runner.advance(self._pass)
        except StopIteration:
            self._pass = None
            self.close()
            raise
