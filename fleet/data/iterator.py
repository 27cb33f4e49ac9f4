"""One rank's share of a dataset, epoch after epoch."""

import contextlib
import copy
import math
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NoReturn

from fleet.data import batching, columns, counting
from fleet.data.blocks import Columns
from fleet.data.context import DataContext, ReaderBudget
from fleet.data.epoch_end import EpochEnd
from fleet.data.loop_monitor import Messages
from fleet.data.plan import Plan
from fleet.data.position import Assignment, Position
from fleet.data.reader import Reader, Request
from fleet.model import limits
from fleet.model.errors import DataError
from fleet.store import documents
from fleet.system import activity
from fleet.system.batch_use import BatchUse, Progress, Rhythm
from fleet.system.pass_history import PassHistory
from fleet.system.step_timer import DATA, STEP_TIMER

_STATE_VERSION = 1
_AHEAD_BYTES = 32 * limits.MIB
_ANY_BATCH = 4096
_PROGRESS_EVERY_S = 10.0

Finish = Callable[[Columns], list[Any]]
"""Turns rows into what the loop is handed: one batch, or each row."""


@dataclass
class RankInfo:
    """What an iterator knows about the rank that uses it. A trainer fills this in for each rank."""

    name: str = "dataset"
    ranks: int = 1
    cpus: float = os.cpu_count() or 1
    device: Callable[[], Any] | None = None
    exact: bool | None = False
    """With True, a pass continues from where the last one was left. With None, it does so only after a restart."""
    fewest_rows: int | None = None
    """The number of rows that the shortest rank has, if ranks were given datasets of different lengths."""
    messages: Messages | None = None
    with_idle_ranks: Callable[[str, bool], contextlib.AbstractContextManager[None]] | None = None
    """A context for a pass in which some ranks have no rows. It takes the name, and whether this rank has any."""


@dataclass(frozen=True)
class Options:
    batch_size: int
    drop_last: bool
    prefetch_batches: int
    buffer: int
    buffer_seed: int | None
    by_row: bool = False
    may_be_skipped: bool = True
    """The loop may skip batches itself after a restart."""
    every_row: bool = False
    """The loop wants all of the rows, and copes with ranks that have different numbers of batches."""


class BatchIterable:
    """What `iter_batches` returns. Each loop over it is one pass over the data."""

    def __init__(self, iterator: "DataIterator", options: Options, finish: Finish) -> None:
        self._iterator, self._options, self._finish = iterator, options, finish

    def __iter__(self) -> Iterator[Any]:
        batches = self._iterator._iterate(self._options, self._finish)
        return batches if self._options.by_row else _timed(batches)

    def __len__(self) -> int:
        if (length := self._iterator._length(self._options)) is None:
            raise TypeError("the number of batches is not known beforehand; count() gives the number of rows")
        return length

    def __bool__(self) -> bool:
        return True

    def with_options(self, **changes: Any) -> "BatchIterable":
        return BatchIterable(self._iterator, replace(self._options, **changes), self._finish)


class DataIterator:
    """Comes from `get_dataset_shard`, `Dataset.iterator` or `Dataset.streaming_split`."""

    def __init__(self, plan: Plan, context: DataContext, share: int = 0, shares: int = 1, equal: bool = True) -> None:
        self._plan, self._context, self._share, self._shares, self._equal = plan, context, share, shares, equal
        self._rank_info = RankInfo(ranks=shares)
        self._position = Position(plan.seed)
        self._pass: object | None = None
        self._begun = False
        self._spent = False
        self._reordered = False
        self._just_loaded = False
        self._owes_nothing = False
        self._reader: Reader | None = None
        self._forget_loops()

    def _forget_loops(self) -> None:
        self._use, self._history = BatchUse(), PassHistory()
        """The marks of `_use` are a pass's position, and the rows that had been taken in it."""
        self._site = ""
        """Where the latest loop is in the program, or else the one that was under way in the loaded state."""
        self._script_epoch: int | None = None
        self._named_epoch: int | None = None
        """What the script last gave `set_epoch`. Its passes since then have had that epoch and the following ones."""
        self._saved_name: int | None = None
        """The same, in the loaded state."""
        self._is_loaded = False
        """A state has been loaded, and no pass has begun since."""
        self._unfinished: Mapping[str, Any] | None = None
        """Where the epoch before the loaded one was left. With a `script_epoch`, its loop may have been under way."""

    def iter_rows(self) -> Iterable[dict[str, Any]]:
        options = Options(1, False, 1, 0, None, by_row=True)
        return BatchIterable(self, options, columns.to_rows)

    def iter_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        batch_format: str | None = "default",
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
    ) -> Iterable[Any]:
        """Dicts of numpy arrays or, by `batch_format`, DataFrames or Arrow tables."""
        columns.check_format(batch_format)
        options = _options(batch_size, drop_last, prefetch_batches, local_shuffle_buffer_size, local_shuffle_seed)
        return BatchIterable(self, options, lambda batch: [columns.to_batch(batch, batch_format)])

    def iter_torch_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        dtypes: Any = None,
        device: Any = "auto",
        collate_fn: Callable[[dict[str, Any]], Any] | None = None,
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
        pin_memory: bool = False,
    ) -> Iterable[Any]:
        """Dicts of tensors, or what `collate_fn` makes of a dict of arrays, on the rank's device or on `device`."""
        import torch

        from fleet.data import tensors
        from fleet.system import devices

        for dtype in dtypes.values() if isinstance(dtypes, Mapping) else [dtypes]:
            if not isinstance(dtype, torch.dtype | None):
                raise TypeError(f"dtypes takes torch dtypes, such as torch.float32, not {dtype!r}")
        if collate_fn and dtypes is not None:
            raise ValueError("with a collate_fn, set the dtypes in it")
        options = _options(batch_size, drop_last, prefetch_batches, local_shuffle_buffer_size, local_shuffle_seed)
        if device == "auto":
            device = self._rank_info.device and self._rank_info.device()
        target = torch.device("cpu" if device is None else device)
        pin = pin_memory and torch.cuda.is_available()

        def finish(batch: Columns) -> list[Any]:
            arrays = columns.to_batch(batch, "numpy")
            made = collate_fn(arrays) if collate_fn else tensors.convert(arrays, dtypes)
            return [devices.move(made, target, pin_memory=pin) if pin or target.type != "cpu" else made]

        return BatchIterable(self, options, finish)

    def count(self) -> int:
        """The rows that this iterator gives in a whole epoch."""
        if any(step.unchecked for step in self._plan.transforms):
            self._plan, self._reader = counting.checked(self._plan, thorough=True), None
        each, extra = divmod(self._plan.rows, self._shares)
        return each + (not self._equal and self._share < extra)

    def get_context(self) -> DataContext:
        return self._context

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. If it is the one under way, its position is kept."""
        self._named_epoch = whole_number("epoch", epoch, 0)
        if self._is_loaded and self._position.deals and epoch == self._saved_name:
            return
        if self._unfinished and epoch == self._unfinished["epoch"]:
            self._go_to(self._unfinished)
        elif self._just_loaded and epoch == self._position.epoch - 1 and not self._position.deals:
            self._owes_nothing = True  # The state was saved after that epoch's loop had ended.
        elif epoch != self._position.epoch or (self._begun and not self._rank_info.exact):
            self._move_to(Position(self._position.seed, self._named_epoch))

    def state_dict(self) -> dict[str, Any]:
        """What the loop has used. It is plain JSON, and any rank's serves every rank."""
        if self._reordered and self._position.deals:
            raise DataError("rows have overtaken each other, so set preserve_order to save a position")
        with self._use.lock:
            return self._state(self._use.progress())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give what had not been used, divided among however many ranks there now are."""
        documents.check_version(state["version"], _STATE_VERSION, f"the position in {self._rank_info.name}")
        if state["data"] != self._plan.fingerprint:
            raise DataError(
                f"the saved position is in other data than {self._rank_info.name}, or in another shuffle of it"
            )
        if state["deals"] and state.get("grouping") != self._plan.grouping:
            warnings.warn(
                f"{self._rank_info.name} was shuffled in another order when its position was saved, so epoch "
                f"{state['epoch']} starts again",
                stacklevel=2,
            )
            state = {**state, "deals": []}
        self._go_to(state)
        self._just_loaded, self._is_loaded, self._unfinished = True, True, state.get("unfinished")
        self._saved_name = state.get("named_epoch")
        self._use = BatchUse(rhythm=Rhythm(*state["rhythm"]) if "rhythm" in state else None)
        self._history, self._site = PassHistory(state.get("history")), state.get("history", {}).get("open") or ""

    def __iter__(self) -> NoReturn:
        raise TypeError("loop over its iter_batches(), iter_torch_batches() or iter_rows()")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None, "_pass": None, "_use": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_seat" in state:  # Its name in the pickles of 0.1.0.
            state["_rank_info"] = state.pop("_seat")
        vars(self).update(state)
        self._forget_loops()

    @property
    def _epoch_was_set(self) -> bool:
        return self._named_epoch is not None

    def _pieces(self) -> Iterator[Columns]:
        """The first epoch's rows as they come, with no position kept."""
        position = Position(self._plan.seed, deals=[Assignment(1, True, 0, 0)])
        with self._reading(position, Options(1, False, 0, 0, None)) as (pieces, _):
            yield from pieces

    def _state(self, progress: Progress) -> dict[str, Any]:
        use, place = self._use, asdict(self._position)
        if self._is_behind(progress):
            place = self._place(progress)
        elif use.ended and use.may_be_in_loop():
            place["unfinished"] = self._place(progress) | {"script_epoch": self._script_epoch}
        elif self._unfinished:
            place["unfinished"] = self._unfinished
        if not (self._position.deals or self._is_behind(progress) or self._epoch_was_set or self._is_loaded):
            place["epoch"] = self._history.next_training_epoch() or place["epoch"]
        state = {"version": _STATE_VERSION, "data": self._plan.fingerprint, "grouping": self._plan.grouping}
        state["named_epoch"] = self._named_epoch
        state["history"] = self._history.state(self._site if place["deals"] else None)
        return state | place | ({"rhythm": list(rhythm)} if (rhythm := use.rhythm()) else {})

    def _place(self, progress: Progress) -> dict[str, Any]:
        """The position before the batches that the loop has not used."""
        position, taken = copy.deepcopy(self._use.mark(progress.unused))
        position.deals[-1].taken = taken
        return asdict(position) | ({} if progress.exact else {"may_repeat": True})

    def _go_to(self, place: Mapping[str, Any]) -> None:
        deals, epoch = [Assignment(**assignment) for assignment in place["deals"]], place["epoch"]
        self._move_to(Position(place["seed"], epoch, deals))
        if place.get("may_repeat"):
            where = f"goes back to a safe place in epoch {epoch}" if deals and deals[-1].taken else ""
            self._tell(
                "was saved while the script held batches that it had fetched ahead, so it "
                f"{where or f'starts epoch {epoch} again'}, and may repeat rows"
            )

    def _clone_for_look(self, site: str) -> "DataIterator | None":
        """A copy for a loop that comes before the interrupted one in the program, and only looks at the data."""
        # Between epochs, a look that follows `set_epoch` is part of that epoch, and takes its turn.
        if (self._epoch_was_set and not self._position.deals) or (epoch := self._history.repeat_look(site)) is None:
            return None
        clone = copy.copy(self)
        clone._move_to(Position(self._position.seed, epoch))
        return clone

    def _choose_epoch(self, site: str) -> None:
        """Called before each loop's pass. Where the script does not call `set_epoch`, this does the like for it."""
        if (unfinished := self._unfinished) and "script_epoch" in unfinished:
            epochs = unfinished["script_epoch"], activity.script_epoch()
            if None in epochs:
                self._tell(
                    f"had handed over all of epoch {unfinished['epoch']} when it was saved, and the loop may not have "
                    "finished it, so this loop gets a whole epoch, and may repeat rows"
                )
            elif epochs[0] == epochs[1]:
                self._go_to(unfinished)
        elif not (self._is_loaded or self._epoch_was_set or self._rank_info.exact):
            epoch = self._history.next_training_epoch(site)
            if epoch is not None:
                self._move_to(Position(self._position.seed, epoch))
        self._site, self._script_epoch, self._unfinished, self._is_loaded = site, activity.script_epoch(), None, False

    def _is_behind(self, progress: Progress) -> bool:
        """Whether the loop is known to be under way, although this iterator has gone further, or has even ended."""
        use = self._use
        if not use.ended:
            return use.is_ahead(progress)
        return progress.exact and (progress.unused > 0 or (use.may_be_in_loop() and use.is_in_loop()))

    def _tell(self, text: str) -> None:
        if self._share == 0:
            print(f"fleet: {self._rank_info.name} {text}", file=sys.stderr)

    def _move_to(self, position: Position) -> None:
        self._position, self._pass, self._begun, self._spent, self._reordered = position, None, False, False, False
        self._just_loaded, self._owes_nothing, self._unfinished = False, False, None

    # A trainer's shard overrides these four.

    def _iterate(self, options: Options, finish: Finish) -> Generator[Any, None, None]:
        site = activity.call_site()
        if not (clone := self._clone_for_look(site)):
            self._choose_epoch(site)
        yield from (clone or self)._run(options, finish)

    def _assignment(self, options: Options, position: Position) -> Assignment:
        seed = position.seed if options.buffer_seed is None else options.buffer_seed
        return Assignment(self._shares, self._equal, options.buffer, seed)

    def _batches(
        self, batches: Iterator[Columns], options: Options, position: Position, end: EpochEnd
    ) -> Iterator[Columns]:
        return batches

    def _length(self, options: Options) -> int | None:
        return None

    def _run(self, options: Options, finish: Finish) -> Generator[Any, None, None]:
        self._just_loaded, owes_nothing, self._owes_nothing = False, self._owes_nothing, False
        if owes_nothing:
            return
        if self._begun and (self._spent or not self._rank_info.exact):
            self._move_to(self._position.next_epoch())
        # A copy, so that an earlier pass which is still going cannot move this one's position.
        position = self._position = copy.deepcopy(self._position)
        self._pass, self._begun = position, True
        assignment = position.assignment(self._assignment(options, position))
        use = self._use = BatchUse((position, assignment.taken), self._use)
        is_observed = options.may_be_skipped and not options.by_row  # Other loops use all that they take.
        site, exhausted = self._site, False
        self._history.note(site, position.epoch)
        try:
            with self._reading(position, options) as (pieces, end):
                smallest, printed_at = options.batch_size if options.drop_last else 1, time.monotonic()
                batches = _slices(pieces) if options.by_row else batching.rebatch(pieces, options.batch_size)
                for batch in self._batches(batches, options, position, end):
                    rows = 1 if options.by_row else columns.length(batch)
                    for item in finish(batch) if rows >= smallest else ():
                        if assignment.taken >= end.rows:
                            break
                        if self._pass is position:
                            self._spent = end.rows - assignment.taken - rows < smallest
                        elif self._rank_info.exact:
                            raise DataError(f"a later pass over {self._rank_info.name} has taken this one's place")
                        assignment.taken += rows
                        if is_observed:
                            use.note(item, (position, assignment.taken))
                            self._history.note(site, position.epoch, use.effort())
                        yield item
                    if time.monotonic() - printed_at >= _PROGRESS_EVERY_S:
                        printed_at = self._print_progress(position, assignment.taken)
                    if assignment.taken >= end.rows and self._rank_info.fewest_rows is not None:
                        break
            exhausted = True
            use.end()
            self._history.note(site, position.epoch, use.effort())
            self._print_progress(position, assignment.taken)
        finally:
            if self._pass is position:
                self._pass = None
                if exhausted or self._spent:
                    self._move_to(position.next_epoch())

    @contextlib.contextmanager
    def _reading(self, position: Position, options: Options) -> Iterator[tuple[Iterable[Columns], EpochEnd]]:
        """This share's rows that have not been taken, and where the pass ends."""
        assignment, settings = position.deals[-1], self._context.execution_options
        share = position.share(self._plan.rows, self._share)
        skipped = assignment.taken // assignment.buffer * assignment.buffer if assignment.buffer else assignment.taken
        unchecked = any(step.unchecked for step in self._plan.transforms)
        counted = not unchecked or len(share) - skipped < self._plan.rows
        end = EpochEnd(self._end(len(share) if counted else math.inf, options))
        if not (wanted := share.cut(skipped, len(share))):
            yield (), end
            return
        budget = ReaderBudget.of(settings, self._rank_info.cpus, self._rank_info.ranks)
        reader, self._reader = self._reader or Reader(self._plan, budget.processes), None
        in_order = settings.preserve_order or self._rank_info.exact is not False or assignment.taken
        self._reordered = reader.parallel and not in_order
        stopped, complete = threading.Event(), False
        pieces: Iterable[Columns]
        pieces = reader.open(Request(position.seed, position.epoch, wanted, counted, not self._reordered), stopped)
        if assignment.buffer:
            pieces = self._shuffle_locally(pieces, position, assignment.taken)
        ahead = None
        if options.prefetch_batches:
            rows, size = options.prefetch_batches * options.batch_size, max(_AHEAD_BYTES, self._plan.window_bytes // 2)
            pieces = ahead = batching.Prefetcher(iter(pieces), stopped, rows, size, budget.prefetch_bytes)
        try:
            yield pieces, end
            complete = self._rank_info.fewest_rows is None
        finally:
            stopped.set()
            if not complete:
                reader.close()
            if ahead:
                ahead.close()
            self._reader = reader

    def _shuffle_locally(self, pieces: Iterable[Columns], position: Position, taken: int) -> Iterator[Columns]:
        size = position.deals[-1].buffer
        first, skip = divmod(taken, size)
        for number, buffer in enumerate(batching.rebatch(pieces, size), start=first):
            order = position.buffer_order(len(position.deals) - 1, self._share, number, columns.length(buffer))
            yield columns.take(buffer, order[skip:] if number == first else order)

    def _end(self, rows: float, options: Options) -> float:
        name, size, fewest = self._rank_info.name, options.batch_size, self._rank_info.fewest_rows
        if options.drop_last and 0 < self._plan.rows < size * self._shares:
            warnings.warn(
                f"{name} gives no batches: drop_last is set, and a share has fewer than {size} rows", stacklevel=2
            )
        if fewest is None:
            return rows
        batches, own = ((count if options.drop_last else count + size - 1) // size for count in (fewest, int(rows)))
        if batches < own:
            warnings.warn(
                f"{name} ends after {batches} of this rank's {own} batches, when the shortest rank's does, so that "
                "no collective hangs; list it in unequal_split_datasets to get them all",
                stacklevel=2,
            )
        return min(rows, batches * size)

    def _print_progress(self, position: Position, taken: int) -> float:
        if self._context.execution_options.verbose_progress:
            print(f"{self._rank_info.name}: epoch {position.epoch}, {taken} rows", file=sys.stderr, flush=True)
        return time.monotonic()


def _timed(batches: Generator[Any, None, None]) -> Iterator[Any]:
    """Count the wait for each batch as the rank's data time."""
    with contextlib.closing(batches):
        while True:
            began = STEP_TIMER.begin_wait()
            try:
                batch = next(batches)
            except StopIteration:
                return
            finally:
                STEP_TIMER.end_wait(began, DATA)
            yield batch


def _slices(pieces: Iterable[Columns]) -> Iterator[Columns]:
    return (part for piece in pieces for part in batching.rebatch([piece], _ANY_BATCH))


def _options(batch_size: int | None, drop_last: bool, prefetch: int, buffer: int | None, seed: int | None) -> Options:
    size = _ANY_BATCH if batch_size is None else whole_number("batch_size", batch_size, 1)
    if seed is not None and buffer is None:
        raise ValueError("local_shuffle_seed needs a local_shuffle_buffer_size")
    shuffled = 0 if buffer is None else max(size, whole_number("local_shuffle_buffer_size", buffer, 1))
    seed = None if seed is None else whole_number("local_shuffle_seed", seed, 0)
    return Options(size, drop_last, whole_number("prefetch_batches", prefetch, 0), shuffled, seed)


def whole_number(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more (got {value!r})")
    return int(value)
