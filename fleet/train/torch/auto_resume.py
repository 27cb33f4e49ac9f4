"""Resuming a loader that the script does not save itself.

Each checkpoint records where rank 0's loaders stood. After a restart, the interrupted loop continues from there, unless
the script turns out to skip what it has had: by throwing batches away, or with a sampler or dataset that starts later.
"""

import collections
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset

from fleet.store import documents
from fleet.system.activity import call_site, script_epoch
from fleet.system.pass_history import PassHistory
from fleet.system.skipping import SkipDetector
from fleet.system.step_timer import STEP_TIMER
from fleet.system.torch_internals import tree_leaves
from fleet.train.session import RankSession
from fleet.train.torch import parallel_models
from fleet.train.torch.epoch_end import END
from fleet.train.torch.epochs import EpochIterator, EpochRunner
from fleet.train.torch.fingerprints import fingerprint
from fleet.train.torch.read_detection import watch_reads
from fleet.train.torch.shard_detection import CALL_SITE_DEPTH

_FILE, _VERSION = ".fleet-loaders.pt", 1

_registries: "weakref.WeakKeyDictionary[RankSession, _Registry]" = weakref.WeakKeyDictionary()


class _Registry:
    """A rank's prepared loaders, and their positions in the checkpoint that the rank resumes from."""

    def __init__(self, checkpoint: str | None) -> None:
        self.trackers: weakref.WeakValueDictionary[int, AutoResume] = weakref.WeakValueDictionary()
        self.runners: weakref.WeakValueDictionary[int, EpochRunner] = weakref.WeakValueDictionary()
        self.numbers = itertools.count()
        self.busy_sites: set[str] = set()
        self.sites: set[str] = set()
        """Every line that has iterated a loader. Those not in `busy_sites` only evaluated or sampled the data."""
        self._saved = _read(Path(checkpoint, _FILE)) if checkpoint else {}
        self.reading_sites = set(self._saved.get("reading_sites", ()))
        """See `EpochRunner.reading_sites`. Such a loop may come before the script loads its checkpoint."""

    def write(self, staged: Path) -> None:
        positions = [position for tracker in self.trackers.values() if (position := tracker.capture())]
        positions.sort(key=lambda position: not position["under_way"])
        if (positions or self.reading_sites) and any(staged.iterdir()):
            sites = {"idle_sites": sorted(self.sites - self.busy_sites), "reading_sites": sorted(self.reading_sites)}
            torch.save({"version": _VERSION, "places": positions, **sites}, staged / _FILE)

    def claim(self, current: RankSession, key: str, site: str) -> tuple[int, dict[str, Any]] | None:
        """A saved position is given out only if the script has loaded the checkpoint that holds it.

        A loop that only looks at the data leaves the position for the next one, and gets the number -1.
        """
        if not (current.has_resumed and current.link.greeting.get("resuming", True)):
            return None
        for number, position in enumerate(self._saved["places"]):
            if position and position["key"] == key:
                if site in self._saved["idle_sites"]:
                    return -1, position
                self._saved["places"][number] = None
                return number, position
        return None


def runners(current: RankSession) -> dict[int, EpochRunner]:
    """Those of the rank's prepared loaders, named or not, by the order in which they were prepared."""
    return dict(_registries[current].runners) if current in _registries else {}


class AutoResume:
    """Records one loader's position in each checkpoint, and restores the position after a restart."""

    def __init__(self, runner: EpochRunner, current: RankSession) -> None:
        self._runner, self._session = runner, weakref.ref(current)
        if current not in _registries:
            _registries[current] = _Registry(current.link.greeting["checkpoint"])
        self._registry = _registries[current]
        runner.reading_sites = self._registry.reading_sites
        number = next(self._registry.numbers)
        self._registry.trackers[number], self._registry.runners[number] = self, runner
        current.stamp_loaders = self._registry.write
        self._spans_epochs = not current.has_resumed
        self._loop: _EpochRecord | None = None

    def begin(self) -> Iterator[Any]:
        current = self._session()
        if current is None:
            return self._runner.begin()
        self._spans_epochs |= self._loop is not None
        self._note_site()
        loop = self._loop = _EpochRecord(call_site(CALL_SITE_DEPTH), parallel_models.set_up_to_evaluate())
        self._registry.sites.add(loop.site)
        claimed = self._registry.claim(current, self._key(), loop.site)
        iterator = ObservedIterator(self._runner, loop, self._resume(current, loop, *claimed) if claimed else None)
        loop.iterator = weakref.ref(iterator)
        return iterator

    def capture(self) -> dict[str, Any] | None:
        loop, current = self._loop, self._session()
        with self._runner.use.lock:
            return self._capture(loop, stopping=current.link.counters.stopped) if loop and current else None

    def _capture(self, loop: "_EpochRecord", *, stopping: bool) -> dict[str, Any] | None:
        runner, order, use = self._runner, self._runner.order, self._runner.use
        progress = use.progress_if_skipping()
        # A loop that was left only because the job is being paused has not finished its epoch.
        is_open = not use.ended and (loop.iterator() is not None or stopping)
        under_way = (is_open and loop.has_begun) or ((is_open or use.ended) and runner.is_behind(progress))
        if loop.evaluates and not order.has_stepped() and STEP_TIMER.steps:
            under_way = False  # An evaluation's partial sums are not in the checkpoint, so it starts again.
        self._note_site(under_way=under_way)
        if not (under_way and runner.has_position()):
            epoch = runner.history.next_training_epoch() if self._spans_epochs and not order.epoch_was_set else None
            record = {"key": self._key(), "under_way": False, "epoch": epoch, "history": runner.history.state(None)}
            return None if epoch is None else record
        state = runner.state_dict(own=False, progress=progress)
        return {
            "key": self._key(),
            "under_way": True,
            "state": state,
            "history": state["history"],
            "script_epoch": runner.script_epoch,
            "opening": loop.first_items,
            "had": runner.batches_before(state),
            "held": use.held(),
            "uses_gradients": loop.uses_gradients or use.has_worked(),
            "can_be_watched": loop.has_tensors,
        }

    def _note_site(self, *, under_way: bool = False) -> None:
        if self._loop and (under_way or self._runner.use.effort() == 2):
            self._registry.busy_sites.add(self._loop.site)

    def _key(self) -> str:
        dataset = self._runner.dataset
        return type(dataset).__name__ + (f"/{self._runner.dataset_length()}" if self._runner.shared else "")

    def _resume(
        self, current: RankSession, loop: "_EpochRecord", number: int, saved: dict[str, Any]
    ) -> dict[str, Any] | None:
        """Move the loader to the saved position. Gives `saved` if the loop may go on to skip batches itself."""
        runner, order = self._runner, self._runner.order
        runner.history = PassHistory(saved["history"])
        if number < 0:
            return None
        order.capture()  # This follows a `set_epoch` that was called on the user's own sampler.
        if not saved["under_way"]:
            if not order.epoch_was_set:
                order.epoch = saved["epoch"]
            return None
        state, epochs = saved["state"], (saved["script_epoch"], script_epoch())
        is_named = order.epoch_was_set or state["named_epoch"] is not None
        if is_named:
            if order.epoch != state["epoch"] and order.named_epoch != state["named_epoch"]:
                return None
        elif None not in epochs and epochs[0] != epochs[1]:
            order.epoch = state["epoch"] + 1
            return None
        if not (saved["uses_gradients"] or saved["can_be_watched"] or not saved["had"]):
            _warn_of_restart(current, "its loop does not show which batches it has used")
            return None
        before = runner.state_dict(own=False)
        runner.load_rank_zero_state(state)
        if not self._starts_as_before(current, number, saved["opening"]):
            runner.load_rank_zero_state(before)
            _warn_of_restart(current, "its data does not begin as it did")
            return None
        if not saved["had"]:
            return None
        loop.first_items, loop.uses_gradients = saved["opening"], saved["uses_gradients"]
        return saved | {"same_epoch": is_named or None not in epochs}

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


@dataclass
class _EpochRecord:
    """What the script has done in one pass."""

    site: str
    evaluates: bool
    iterator: Callable[[], object] = lambda: None
    """A weak reference."""
    first_items: str | None = None
    has_begun: bool = False
    has_tensors: bool = False
    uses_gradients: bool = False
    """It did so before the restart."""


class ObservedIterator:
    """An epoch's iterator, which observes the first batches. After a restart they show whether the loop skips."""

    def __init__(self, runner: EpochRunner, loop: _EpochRecord, resumed: dict[str, Any] | None) -> None:
        self._loop, self._passes = loop, [runner.begin()]
        # It must not refer to this iterator, which has to be freed as soon as the loop lets go of it.
        self._first_batches = _resumed_batches(runner, self._passes, resumed) if resumed else iter(())
        self._runner, self._is_resumed = runner, resumed is not None

    def __iter__(self) -> "ObservedIterator":
        return self

    def __len__(self) -> int:
        return len(self._passes[-1])

    def __next__(self) -> Any:
        loop, runner = self._loop, self._runner
        if (batch := next(self._first_batches, END)) is END:
            batch = next(self._passes[-1])
        if not loop.has_begun:
            if not self._is_resumed and not runner.has_known_order():
                loop.first_items = fingerprint(runner.first_items(batch))
            loop.has_begun, loop.has_tensors = True, any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(batch))
        return batch


def _resumed_batches(runner: EpochRunner, passes: list[EpochIterator], saved: dict[str, Any]) -> Iterator[Any]:
    """The first batches after a restart. If the loop needs the epoch from its start, that is added to `passes`."""
    use = runner.use
    detector = SkipDetector(
        "this loader",
        ("pass the loader to save_state and load_state in place of the skipping", "pass it to them as well"),
        RuntimeError,
        had=saved["had"],
        held=saved["held"],
        by_gradients=saved["uses_gradients"],
        watch_reads=watch_reads,
        keeps_first_batch=use.keeps_first_batch,
    )
    if skipped := (yield from detector.probe(passes[-1])):
        passes[-1].close()
        state = {name: value for name, value in saved["state"].items() if name not in ("left", "may_repeat")}
        runner.load_rank_zero_state({**state, "taken": 0, "repeats": 0, "is_skipped": True})
        passes.append(runner.begin())
        collections.deque(itertools.islice(passes[-1], skipped), maxlen=0)
        yield from detector.confirm(passes[-1])
    elif not (use.handed or saved["same_epoch"]):
        # The save was at the epoch's last batch. The script may count that epoch as done, and must not lose one.
        passes.append(runner.begin())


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
