"""Resuming a loader that the script does not save itself.

Each checkpoint records where rank 0's loaders stood. After a restart, the interrupted loop goes on from there, unless
the script turns out to skip what it has had: by throwing batches away, or with a sampler or dataset that starts later.
"""

import itertools
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset

from fleet.model.errors import FormatError
from fleet.system.activity import ContinueDetector, Counters, call_site, calling_frames
from fleet.system.step_timer import STEP_TIMER
from fleet.train.session import RankSession
from fleet.train.torch import activity
from fleet.train.torch.comparison import CALL_SITE_DEPTH, fingerprint
from fleet.train.torch.passes import Pass, Passes
from fleet.train.torch.read_detection import watch_reads

_FILE, _VERSION = ".fleet-loaders.pt", 1

_registries: "weakref.WeakKeyDictionary[RankSession, _Registry]" = weakref.WeakKeyDictionary()


class _Registry:
    """A rank's loaders, and the places that the checkpoint which it resumes from has for them."""

    def __init__(self) -> None:
        self.bookmarks: weakref.WeakValueDictionary[int, Bookmark] = weakref.WeakValueDictionary()
        self.numbers = itertools.count()
        self.busy_sites: set[str] = set()
        self.sites: set[str] = set()
        """Every line that has iterated a loader. Those that are not busy only looked at the data, or evaluated."""
        self._saved: dict[str, Any] | None = None

    def write(self, staged: Path) -> None:
        places = [place for bookmark in self.bookmarks.values() if (place := bookmark.capture())]
        places.sort(key=lambda place: not place["under_way"])
        if places and any(staged.iterdir()):
            idle = sorted(self.sites - self.busy_sites)
            torch.save({"version": _VERSION, "places": places, "idle_sites": idle}, staged / _FILE)

    def claim(self, current: RankSession, key: str, site: str) -> tuple[int, dict[str, Any]] | None:
        """A place is given out once, and only if the script has taken up the checkpoint that it belongs to."""
        greeting = current.link.greeting
        if self._saved is None:
            if not (current.has_resumed and greeting.get("resuming", True)):
                return None
            self._saved = _read(Path(greeting["checkpoint"], _FILE))
        if site in self._saved["idle_sites"]:
            return None
        for number, place in enumerate(self._saved["places"]):
            if place and place["key"] == key:
                self._saved["places"][number] = None
                return number, place
        return None


class Bookmark:
    """Follows one loader's passes."""

    def __init__(self, passes: Passes, current: RankSession) -> None:
        self._passes, self._session = passes, weakref.ref(current)
        self._registry = _registries.setdefault(current, _Registry())
        self._registry.bookmarks[next(self._registry.numbers)] = self
        current.stamp_loaders = self._registry.write
        self._outlasts_epochs = not current.has_resumed
        self._open: weakref.ref[Followed] | None = None
        self.loop: _Loop | None = None

    def begin(self) -> Iterator[Any]:
        current = self._session()
        if current is None:
            return self._passes.begin()
        self._outlasts_epochs |= self.loop is not None
        self._note_site()
        loop = self.loop = _Loop()
        self._registry.sites.add(loop.site)
        claimed = self._registry.claim(current, self._key(), loop.site)
        resumed = self._resume(current, loop, *claimed) if claimed else None
        followed = Followed(self._passes, loop, resumed)
        self._open = weakref.ref(followed)
        return followed

    def capture(self) -> dict[str, Any] | None:
        loop, order, current = self.loop, self._passes.order, self._session()
        if loop is None or current is None:
            return None
        # A loop that was left only because the job is being paused has not finished its epoch.
        is_open = self._open is not None and self._open() is not None
        under_way = loop.has_begun and not loop.ended and (is_open or current.link.counters.stopped)
        if loop.evaluates and not loop.has_stepped() and STEP_TIMER.steps:
            return None  # Its sums so far are not in the checkpoint, so it has to start again.
        if under_way:
            self._registry.busy_sites.add(loop.site)
        self._note_site()
        if not (under_way and self._passes.has_a_place()):
            counts_epochs = self._outlasts_epochs and not order.epoch_was_set and loop.has_stepped()
            return {"key": self._key(), "under_way": False, "epoch": order.epoch} if counts_epochs else None
        return {
            "key": self._key(),
            "under_way": True,
            "state": self._passes.place_by_count(),
            "epoch_was_set": order.epoch_was_set,
            "script_epoch": loop.script_epoch,
            "opening": loop.opening,
            "works_on_each_batch": loop.works_on_each_batch(),
            "can_be_watched": loop.has_tensors and not (loop.has_stepped() or loop.may_fetch_ahead),
        }

    def _note_site(self) -> None:
        if self.loop and self.loop.has_stepped():
            self._registry.busy_sites.add(self.loop.site)

    def _key(self) -> str:
        dataset = self._passes.dataset
        return type(dataset).__name__ + (f"/{self._passes.dataset_length()}" if self._passes.shared else "")

    def _resume(self, current: RankSession, loop: "_Loop", number: int, saved: dict[str, Any]) -> "_Resumed | None":
        passes, order = self._passes, self._passes.order
        order.capture()  # It hears a `set_epoch` that was called on the user's own sampler.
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
            _say(current, "its loop does not show which batches it has used")
            return None
        before = passes.place_by_count()
        passes.load_place(state)
        if not self._opens_alike(current, number, saved["opening"]):
            passes.load_place(before)
            _say(current, "its data does not begin as it did")
            return None
        loop.opening, loop.worked = saved["opening"], saved["works_on_each_batch"]
        same_epoch = order.epoch_was_set or saved["epoch_was_set"] or None not in epochs
        return _Resumed(state, saved["works_on_each_batch"], same_epoch)

    def _opens_alike(self, current: RankSession, number: int, opening: str | None) -> bool:
        """A script may resume by giving its sampler or dataset an offset. Every rank must come to the same answer."""
        if self._passes.shared and self._passes.has_plain_order():
            return True
        context, topic = current.context, f"loader:{number}"
        if context.get_world_rank() > 0 and not current.simulated:
            return bool(current.link.ask("read", topic=topic)[0])
        alike = _can_start_again(self._passes.dataset) and fingerprint(self._passes.read_opening()) == opening
        if context.get_world_size() > 1 and not current.simulated:
            current.link.tell("post", topic=topic, text="alike" if alike else "")
        return alike


class _Loop:
    """What the script has done in one pass."""

    def __init__(self) -> None:
        self.site = call_site(CALL_SITE_DEPTH)
        epochs = (frame.f_locals.get("epoch") for frame in calling_frames()[:3])
        self.script_epoch = next((epoch for epoch in epochs if type(epoch) is int), None)
        """Without `set_epoch`, only the script's variable says if it means to finish the saved epoch or start anew."""
        self.evaluates = activity.set_up_to_evaluate()
        self.opening: str | None = None
        self.has_begun = self.has_tensors = self.may_fetch_ahead = self.ended = False
        self.at_first_batch = Counters.now().gradient_work
        self.worked: bool | None = None
        self._steps, self._steps_at_end = STEP_TIMER.steps, 0

    def has_stepped(self) -> bool:
        return (self._steps_at_end if self.ended else STEP_TIMER.steps) > self._steps

    def end(self) -> None:
        self.ended, self._steps_at_end = True, STEP_TIMER.steps

    def works_on_each_batch(self) -> bool:
        """Whether it ran a model with gradients on its first batch, before it asked for the second."""
        return Counters.now().gradient_work != self.at_first_batch if self.worked is None else self.worked


class _Resumed:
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

    def is_skipping(self, loop: _Loop) -> bool:
        self._guard.__exit__()
        return Counters.now().gradient_work == loop.at_first_batch and (self._guard.continued or not self._read)

    def _note_read(self) -> None:
        self._read = True


class Followed:
    """A pass whose first two batches are watched."""

    def __init__(self, passes: Passes, loop: _Loop, resumed: _Resumed | None) -> None:
        self._passes, self._loop, self._resumed = passes, loop, resumed
        self._pass: Pass = passes.begin()
        self._asked, self._first_site = 0, ""

    def __iter__(self) -> "Followed":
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
            self._pass, self._resumed, resumed = self._passes.begin(), None, None
            batch = next(self._pass)
        if resumed is None and not (self._passes.shared and self._passes.has_plain_order()):
            loop.opening = fingerprint(self._passes.opening(batch))
        loop.has_tensors = any(type(leaf) is torch.Tensor for leaf in tree_leaves(batch))
        batch = resumed.watch(batch) if resumed else batch
        self._first_site = call_site()
        loop.has_begun, loop.at_first_batch = True, Counters.now().gradient_work
        return batch

    def _second(self) -> Any:
        loop, resumed = self._loop, self._resumed
        loop.worked = loop.works_on_each_batch()
        loop.may_fetch_ahead = resumed is None and call_site() != self._first_site
        if resumed and resumed.is_skipping(loop):
            self._pass.close()
            self._passes.load_place({**resumed.state, "taken": 0, "repeats": 0})
            self._pass = self._passes.begin()
            next(self._pass)
        return next(self._pass)


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {"places": [], "idle_sites": []}
    saved: dict[str, Any] = torch.load(path, weights_only=True)
    if saved["version"] > _VERSION:
        raise FormatError(
            f"{path} has format version {saved['version']}, and this Fleet reads {_VERSION}; upgrade Fleet"
        )
    return saved


def _can_start_again(dataset: Any) -> bool:
    parts = [dataset, *vars(dataset).values()] if isinstance(dataset, IterableDataset) else []
    return not any(isinstance(part, Iterator) for part in parts)


def _say(current: RankSession, reason: str) -> None:
    if current.context.get_world_rank() == 0:
        print(
            f"fleet: a loader was saved in mid-epoch, but {reason}, and Fleet skips none of it; "
            "to resume exactly, pass it to save_state and load_state",
            file=sys.stderr,
        )
