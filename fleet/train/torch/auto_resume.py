"""Resuming a loader that the script does not save itself.

Each checkpoint records where rank 0's loaders stood. After a restart, the interrupted loop continues from there, unless
the script turns out to skip what it has had: by throwing batches away, or with a sampler or dataset that starts later.
"""

import itertools
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset

from fleet.store import documents
from fleet.system.activity import ContinueDetector, Counters, call_site, calling_frames
from fleet.system.step_timer import STEP_TIMER
from fleet.system.torch_internals import tree_leaves
from fleet.train.session import RankSession
from fleet.train.torch import parallel_models
from fleet.train.torch.epochs import EpochIterator, EpochRunner
from fleet.train.torch.fingerprints import fingerprint
from fleet.train.torch.read_detection import watch_reads
from fleet.train.torch.shard_detection import CALL_SITE_DEPTH

_FILE, _VERSION = ".fleet-loaders.pt", 1

_registries: "weakref.WeakKeyDictionary[RankSession, _Registry]" = weakref.WeakKeyDictionary()


class _Registry:
    """A rank's prepared loaders, and their positions in the checkpoint that the rank resumes from."""

    def __init__(self) -> None:
        self.trackers: weakref.WeakValueDictionary[int, AutoResume] = weakref.WeakValueDictionary()
        self.numbers = itertools.count()
        self.busy_sites: set[str] = set()
        self.sites: set[str] = set()
        """Every line that has iterated a loader. Those not in `busy_sites` only evaluated or sampled the data."""
        self._saved: dict[str, Any] | None = None

    def write(self, staged: Path) -> None:
        positions = [position for tracker in self.trackers.values() if (position := tracker.capture())]
        positions.sort(key=lambda position: not position["under_way"])
        if positions and any(staged.iterdir()):
            idle = sorted(self.sites - self.busy_sites)
            torch.save({"version": _VERSION, "places": positions, "idle_sites": idle}, staged / _FILE)

    def claim(self, current: RankSession, key: str, site: str) -> tuple[int, dict[str, Any]] | None:
        """A saved position is given out once, and only if the script has loaded the checkpoint that holds it."""
        greeting = current.link.greeting
        if self._saved is None:
            if not (current.has_resumed and greeting.get("resuming", True)):
                return None
            self._saved = _read(Path(greeting["checkpoint"], _FILE))
        if site in self._saved["idle_sites"]:
            return None
        for number, position in enumerate(self._saved["places"]):
            if position and position["key"] == key:
                self._saved["places"][number] = None
                return number, position
        return None


class AutoResume:
    """Records one loader's position in each checkpoint, and restores the position after a restart."""

    def __init__(self, runner: EpochRunner, current: RankSession) -> None:
        self._runner, self._session = runner, weakref.ref(current)
        self._registry = _registries.setdefault(current, _Registry())
        self._registry.trackers[next(self._registry.numbers)] = self
        current.stamp_loaders = self._registry.write
        self._spans_epochs = not current.has_resumed
        self._open: weakref.ref[ObservedIterator] | None = None
        self.loop: _EpochRecord | None = None

    def begin(self) -> Iterator[Any]:
        current = self._session()
        if current is None:
            return self._runner.begin()
        self._spans_epochs |= self.loop is not None
        self._note_site()
        loop = self.loop = _EpochRecord()
        self._registry.sites.add(loop.site)
        claimed = self._registry.claim(current, self._key(), loop.site)
        resumed = self._resume(current, loop, *claimed) if claimed else None
        iterator = ObservedIterator(self._runner, loop, resumed)
        self._open = weakref.ref(iterator)
        return iterator

    def capture(self) -> dict[str, Any] | None:
        loop, order, current = self.loop, self._runner.order, self._session()
        if loop is None or current is None:
            return None
        # A loop that was left only because the job is being paused has not finished its epoch.
        is_open = self._open is not None and self._open() is not None
        under_way = loop.has_begun and not loop.ended and (is_open or current.link.counters.stopped)
        if loop.evaluates and not loop.has_stepped() and STEP_TIMER.steps:
            return None  # An evaluation's partial sums are not in the checkpoint, so it starts again.
        if under_way:
            self._registry.busy_sites.add(loop.site)
        self._note_site()
        if not (under_way and self._runner.has_position()):
            counts_epochs = self._spans_epochs and not order.epoch_was_set and loop.has_stepped()
            return {"key": self._key(), "under_way": False, "epoch": order.epoch} if counts_epochs else None
        return {
            "key": self._key(),
            "under_way": True,
            "state": self._runner.state_dict(own=False),
            "epoch_was_set": order.epoch_was_set,
            "script_epoch": loop.script_epoch,
            "opening": loop.first_items,
            "works_on_each_batch": loop.works_on_each_batch(),
            "can_be_watched": loop.has_tensors and not (loop.has_stepped() or loop.may_fetch_ahead),
        }

    def _note_site(self) -> None:
        if self.loop and self.loop.has_stepped():
            self._registry.busy_sites.add(self.loop.site)

    def _key(self) -> str:
        dataset = self._runner.dataset
        return type(dataset).__name__ + (f"/{self._runner.dataset_length()}" if self._runner.shared else "")

    def _resume(
        self, current: RankSession, loop: "_EpochRecord", number: int, saved: dict[str, Any]
    ) -> "_SkipDetector | None":
        runner, order = self._runner, self._runner.order
        order.capture()  # This follows a `set_epoch` that was called on the user's own sampler.
        if not saved["under_way"]:
            if not order.epoch_was_set:
                order.epoch = saved["epoch"]
            return None
        state, epochs = saved["state"], (saved["script_epoch"], loop.script_epoch)
        if order.epoch_was_set or saved["epoch_was_set"]:
            if order.epoch != state["epoch"]:
                return None
        elif None not in epochs and epochs[0] != epochs[1]:
            order.epoch = state["epoch"] + 1
            return None
        if not (saved["works_on_each_batch"] or saved["can_be_watched"]):
            _warn_of_restart(current, "its loop does not show which batches it has used")
            return None
        before = runner.state_dict(own=False)
        runner.load_rank_zero_state(state)
        if not self._starts_as_before(current, number, saved["opening"]):
            runner.load_rank_zero_state(before)
            _warn_of_restart(current, "its data does not begin as it did")
            return None
        loop.first_items, loop.worked = saved["opening"], saved["works_on_each_batch"]
        same_epoch = order.epoch_was_set or saved["epoch_was_set"] or None not in epochs
        return _SkipDetector(state, saved["works_on_each_batch"], same_epoch)

    def _starts_as_before(self, current: RankSession, number: int, first_items: str | None) -> bool:
        """A script may resume by giving its sampler or dataset an offset. Every rank must come to the same answer."""
        if self._runner.has_known_order():
            return True
        context, topic = current.context, f"loader:{number}"
        if context.get_world_rank() > 0 and not current.simulated:
            return bool(current.link.ask("read", topic=topic)[0])
        alike = _can_start_again(self._runner.dataset) and fingerprint(self._runner.read_first_items()) == first_items
        if context.get_world_size() > 1 and not current.simulated:
            current.link.tell("post", topic=topic, text="alike" if alike else "")
        return alike


class _EpochRecord:
    """What the script has done in one pass."""

    def __init__(self) -> None:
        self.site = call_site(CALL_SITE_DEPTH)
        epochs = (frame.f_locals.get("epoch") for frame in calling_frames()[:3])
        self.script_epoch = next((epoch for epoch in epochs if type(epoch) is int), None)
        """Without `set_epoch`, only the script's variable shows whether it is still in the saved epoch."""
        self.evaluates = parallel_models.set_up_to_evaluate()
        self.first_items: str | None = None
        self.has_begun = self.has_tensors = self.may_fetch_ahead = self.ended = False
        self.at_first_batch = Counters.now().gradient_work
        self.worked: bool | None = None
        self._steps, self._steps_at_end = STEP_TIMER.steps, 0

    def has_stepped(self) -> bool:
        return (self._steps_at_end if self.ended else STEP_TIMER.steps) > self._steps

    def end(self) -> None:
        self.ended, self._steps_at_end = True, STEP_TIMER.steps

    def works_on_each_batch(self) -> bool:
        """Whether the loop ran a model with gradients on its first batch, before it asked for the second."""
        return Counters.now().gradient_work != self.at_first_batch if self.worked is None else self.worked


class _SkipDetector:
    """Tells from the first batch after a restart whether the loop is skipping batches, and so counts from the start."""

    def __init__(self, state: dict[str, Any], by_work: bool, same_epoch: bool) -> None:
        self.state, self.same_epoch, self._by_work = state, same_epoch, by_work
        self._read = False
        self._guard = ContinueDetector()

    def watch(self, batch: Any) -> Any:
        if self._by_work:
            return batch
        self._guard.__enter__()
        weakref.finalize(self, self._guard.__exit__)  # The loop may never ask for a second batch.
        return watch_reads(batch, self._note_read)

    def is_skipping(self, loop: _EpochRecord) -> bool:
        self._guard.__exit__()
        if Counters.now().gradient_work != loop.at_first_batch:
            return False
        if self._read and self._guard.may_have_missed_it:
            raise RuntimeError(
                "this loader is resuming in mid-epoch and, under a debugger or a coverage tool, cannot tell whether "
                "the loop skips the batches that it has had; pass the loader to save_state and load_state"
            )
        return self._guard.continued or not self._read

    def _note_read(self) -> None:
        self._read = True


class ObservedIterator:
    """An epoch's iterator, which observes what the loop does with the first two batches."""

    def __init__(self, runner: EpochRunner, loop: _EpochRecord, resumed: _SkipDetector | None) -> None:
        self._runner, self._loop, self._resumed = runner, loop, resumed
        self._pass: EpochIterator = runner.begin()
        self._asked, self._first_site = 0, ""

    def __iter__(self) -> "ObservedIterator":
        return self

    def __len__(self) -> int:
        return len(self._pass)

    def __next__(self) -> Any:
        self._asked += 1
        try:
            return next(self._pass) if self._asked > 2 else self._first() if self._asked == 1 else self._second()
        except StopIteration:
            if not self._loop.ended:
                self._loop.end()
            raise

    def _first(self) -> Any:
        loop, resumed = self._loop, self._resumed
        try:
            batch = next(self._pass)
        except StopIteration:
            if resumed is None or resumed.same_epoch:
                raise
            # The save was at the epoch's last batch. The script may count that epoch as done, and must not lose one.
            self._pass, self._resumed, resumed = self._runner.begin(), None, None
            batch = next(self._pass)
        if resumed is None and not self._runner.has_known_order():
            loop.first_items = fingerprint(self._runner.first_items(batch))
        loop.has_tensors = any(type(leaf) is torch.Tensor for leaf in tree_leaves(batch))
        batch = resumed.watch(batch) if resumed else batch
        self._first_site, loop.may_fetch_ahead = call_site(), self._runner.lookahead.is_possible
        loop.has_begun, loop.at_first_batch = True, Counters.now().gradient_work
        return batch

    def _second(self) -> Any:
        loop, resumed = self._loop, self._resumed
        loop.worked = loop.works_on_each_batch()
        loop.may_fetch_ahead |= resumed is None and call_site() != self._first_site
        if resumed and resumed.is_skipping(loop):
            self._pass.close()
            self._runner.load_rank_zero_state({**resumed.state, "taken": 0, "repeats": 0})
            self._pass = self._runner.begin()
            next(self._pass)
        return next(self._pass)


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {"places": [], "idle_sites": []}
    saved: dict[str, Any] = torch.load(path, weights_only=True)
    documents.check_version(saved["version"], _VERSION, path)
    return saved


def _can_start_again(dataset: Any) -> bool:
    parts = [dataset, *vars(dataset).values()] if isinstance(dataset, IterableDataset) else []
    return not any(isinstance(part, Iterator) for part in parts)


def _warn_of_restart(current: RankSession, reason: str) -> None:
    if current.context.get_world_rank() == 0:
        print(
            f"fleet: a loader was saved in mid-epoch, but {reason}, and Fleet skips none of it; "
            "to resume exactly, pass it to save_state and load_state",
            file=sys.stderr,
        )
