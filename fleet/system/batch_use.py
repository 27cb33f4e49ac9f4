"""Which of the batches that a loader or dataset has handed over the training loop has really used.

A prefetcher may stand between the two, and a checkpoint must not count the batches that it holds. Two signs show them:

- The loop's rhythm. A loop that is k batches ahead takes k more before its first gradient work than before its second.
- The variables of the code that saves, which usually still hold a tensor of the batch that the loop is at.

Where they disagree, the earlier position wins, since a repeated batch does less harm than a lost one.
"""

import collections
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from fleet.system import activity

_MOST_BATCHES, _MOST_MEMBERS = 4096, 64


class Rhythm(NamedTuple):
    lookahead: int
    """How many batches the loop keeps in hand."""
    group: int
    """How many batches it takes for each piece of gradient work."""


_ONE_AT_A_TIME = Rhythm(0, 1)


class Progress(NamedTuple):
    unused: int
    """How many of the latest batches a restart has to give again."""
    exact: bool = True
    """If not, the loop may have used some of those."""


class _Batch(NamedTuple):
    parts: list[weakref.ref[Any]]
    before: Any
    """The mark of the place before it."""

    def is_alive(self) -> bool:
        return any(part() is not None for part in self.parts)


class BatchUse:
    """Observes one pass. A mark is whatever its owner needs in order to go back to a place in the data."""

    def __init__(
        self,
        start: Any = None,
        previous: "BatchUse | None" = None,
        *,
        rhythm: Rhythm | None = None,
        is_skipped: bool = False,
    ) -> None:
        """`start` marks where the pass begins, and `previous` is the pass before.

        After a restart, one that is given no batches stands for the pass before. It has the `rhythm` that was saved,
        and `is_skipped` says that the script will throw the next pass's first batches away.
        """
        self._is_skipped = is_skipped
        self._mark = self._start = start
        self._known = rhythm or (previous.rhythm() if previous else None)
        self._batches: collections.deque[_Batch] = collections.deque(maxlen=_MOST_BATCHES)
        self._oldest, self._thread = start, threading.current_thread()
        self.lock: threading.RLock = previous.lock if previous else threading.RLock()
        """Held while a position is saved, so that a thread which fetches ahead cannot move it meanwhile."""
        self.handed = self._in_this_pass = self._run = 0
        self._work = self._first_work = activity.gradient_work()
        self._groups: list[int] = []
        """How many batches the loop took before its first piece of work, and then before its second."""
        self._steps_per_group: set[int] = set()
        self._site, self._collects = "", False
        self.is_primed = False
        """The first two batches were fetched from different lines, as a prefetcher's are."""
        self.drains = False
        """The batches go to a generator that has something left to yield when they end."""
        self.needs_a_batch = False
        """That generator yields even if it has had no batch, and so fails on an empty pass."""
        self.ended = False
        self._loop: activity.ForLoop | None = None
        self._saving_sites: set[str] = set()
        if previous and previous._is_skipped:
            self._keep_rhythm()
        if previous and previous.ended and previous._thread is self._thread:
            with self.lock:
                self._follow(previous)

    def _follow(self, previous: "BatchUse") -> None:
        """A prefetcher that goes round the data begins a pass while it holds the last batches of the one before."""
        if self._known and self._known.lookahead and previous._work == self._work:
            self._keep_rhythm()
            self.handed, self.is_primed = previous.handed, previous.is_primed
        if self.handed or self._thread is not threading.main_thread():
            self._batches, self._oldest = previous._batches, previous._start

    def _keep_rhythm(self) -> None:
        """Keep the known rhythm, as this pass's first batches would mislead."""
        lookahead, group = self._known or _ONE_AT_A_TIME
        self._groups = [lookahead + group, group] if self._known else []

    def note(self, batch: Any, after: Any) -> None:
        """The loop is handed a batch."""
        with self.lock:
            self._note_request()
            self._thread = threading.current_thread()
            if self.handed < 2:
                self._note_asker()
            is_plain = self._groups[:1] == [1] and not self.is_primed and self._thread is threading.main_thread()
            parts = [] if is_plain else [weakref.ref(part) for part in _parts(batch)]
            self._batches.append(_Batch(parts, self._mark))
            self._mark = after
            self.handed += 1
            self._in_this_pass += 1
            self._run += 1

    def _note_asker(self) -> None:
        if not self.handed:
            self._site, self.drains, self._first_work = activity.call_site(), activity.generator_drains(), self._work
            self.needs_a_batch = self.drains and activity.generator_needs_an_item()
            return
        self.is_primed = activity.call_site() != self._site
        asker = [] if self._groups else activity.variables(activity.calling_frames()[:1])
        self._collects = any(type(value) is list and len(value) == 1 for _, value in asker)

    def end(self) -> None:
        """The loop is told that there are no more batches."""
        with self.lock:
            self.ended, self._loop = True, activity.asking_loop()
            self._note_request()
            if self.handed == 1 and not self.effort():
                self._note_asker()

    def mark(self, unused: int) -> Any:
        """The place before that many of the latest batches."""
        if unused > len(self._batches):
            return self._oldest
        return self._batches[-unused].before if unused else self._mark

    def is_ahead(self, progress: Progress) -> bool:
        """Whether the owner's own position may be beyond the loop's."""
        return bool(self._batches) and (progress.unused > 0 or self.is_threaded())

    def effort(self) -> int:
        """2 if the loop has stepped an optimizer between two requests, 1 if it has only used gradients, or else 0."""
        return 2 if self._work[0] != self._first_work[0] else int(self._work != self._first_work)

    def rhythm(self) -> Rhythm | None:
        """None until the loop has shown it, in this pass or in an earlier one that began alike."""
        groups = self._group_sizes()
        if groups[:1] == [1]:
            return _ONE_AT_A_TIME
        if len(groups) > 1:
            return Rhythm(max(groups[0] - groups[1], 0), min(groups[:2]))
        first = groups[0] if groups else self.handed
        fits = self._known and (first == sum(self._known) or (first < sum(self._known) and not groups))
        return self._known if fits else None

    def has_worked(self) -> bool:
        return self.handed > 0 and activity.gradient_work() != self._first_work

    def held(self) -> int:
        """How many batches the loop takes, beyond the first, before it uses any."""
        if rhythm := self.rhythm():
            # At the end of a pass, a prefetcher's loop also works on the latest batch.
            return 0 if not self.ended and self._passes_over(self._named()) else sum(rhythm) - 1
        if self.ended and not self.effort() and self.has_worked():
            return self.handed  # It asked for one more than it got.
        return self.handed - 1 if self.has_worked() else self.progress().unused

    def keeps_first_batch(self) -> bool:
        return 0 < self.handed <= len(self._batches) and self._batches[-self.handed].is_alive()

    def is_threaded(self) -> bool:
        """Whether the batches are fetched by a thread of the script's own."""
        return self._thread not in (threading.current_thread(), threading.main_thread())

    def progress_if_skipping(self) -> Progress:
        """For a script that may skip batches itself. Where the next attempt could not see that, it gets them all."""
        progress = self.progress()
        if not (self.ended and not progress.exact) and not (self.is_threaded() and (progress.unused or not self.ended)):
            return progress
        return Progress(self._in_this_pass if progress.unused <= self._in_this_pass else _MOST_BATCHES + 1, exact=False)

    def is_in_loop(self) -> bool:
        """For a pass that has ended: whether the program is known to be still inside the loop over it."""
        running = self._loop is not None and any(map(self._loop.is_running_in, activity.calling_frames()))
        return running or activity.call_site() in self._saving_sites

    def may_be_in_loop(self) -> bool:
        """For a pass that has ended: whether the loop may have been told so before it had used every batch."""
        if self.is_threaded():
            return bool(self._batches)
        holds = self.rhythm() != _ONE_AT_A_TIME and (self.has_worked() or self.is_primed or self.drains)
        may_be_while = self._loop is None and (self.effort() > 0 or self.keeps_first_batch())
        return holds and (may_be_while or self.is_in_loop())

    def progress(self) -> Progress:
        """Call it from the code that saves."""
        if not self.ended:
            self._saving_sites.add(activity.call_site())
        if self.is_threaded():
            return self._progress_of_thread()
        rhythm = self.rhythm()
        if not self.handed or (rhythm == _ONE_AT_A_TIME and self.ended):
            return Progress(0)
        if rhythm == _ONE_AT_A_TIME and not self.is_primed:
            return Progress(self._unused_by_rhythm(rhythm) or 0)
        if self.ended and self.has_worked() and not (rhythm or self.effort()):
            if self.handed == 1 and self._may_feed_prefetcher():
                return Progress(0)
            if self.keeps_first_batch():
                return Progress(self.handed, exact=False)  # All were collected first, and may be used in any order.
        named = self._named()
        if self.ended and self._loop and not self.is_in_loop() and not min(named, default=0):
            return Progress(0)
        if self._passes_over(named):
            return Progress(int(activity.gradient_work() == self._work))
        if rhythm and (unused := self._unused_by_rhythm(rhythm)) is not None:
            # A loop may also fetch its next batch between the forward and the backward pass.
            overlaps = self.is_primed and rhythm.group == 1 and named[:2] == [0, 1]
            # With no other sign of a prefetcher, the loop may just have done nothing with its first batches.
            exact = bool(named) or self.is_primed or self.drains or self.ended or not rhythm.lookahead
            return Progress(min(max(unused, min(named, default=0), overlaps), self.handed), exact)
        # A loop that fetches ahead in its own body holds the latest batch, and may have only a copy of the one before.
        if named and not (named == [0] and self.is_primed and self.has_worked() and self._steps() < self.handed):
            return Progress(named[-1])
        return self._progress_without_signs()

    def _progress_of_thread(self) -> Progress:
        """The thread's requests keep no rhythm, so only the variables can tell."""
        if not (named := self._named()):
            return Progress(self._in_this_pass if self.ended else _MOST_BATCHES + 1, exact=False)
        reached = self.handed - named[-1]
        return Progress(named[-1] + (1 < self._steps() == reached - 1))  # The loop has its batch, but has yet to step.

    def _progress_without_signs(self) -> Progress:
        if not self.has_worked():
            return Progress(self.handed, exact=False) if self.is_primed or self.drains else Progress(0)
        if self.ended and not self.effort():
            return Progress(self.handed, exact=False) if self._may_feed_prefetcher() else Progress(0)
        if self._collects and self.keeps_first_batch() and not (self.is_primed or self.effort()):
            return Progress(0)  # A prefetcher would have let go of the first batch, so these were joined into one.
        in_hand = sum(rhythm) - 1 if (rhythm := self.rhythm()) else self.handed - 1
        return Progress(min(in_hand, self.handed), exact=False)

    def _may_feed_prefetcher(self) -> bool:
        """For a pass that ended before any work, and so has shown no rhythm."""
        return self.is_primed or self.drains or self.is_in_loop()

    def _unused_by_rhythm(self, rhythm: Rhythm) -> int | None:
        (lookahead, group), now = rhythm, activity.gradient_work()
        in_hand = lookahead + min(self._run, group)
        if now == self._work:
            return in_hand
        if len(self._steps_per_group) == 1 and (steps := max(self._steps_per_group)) and (self.ended or group > 1):
            return max(in_hand - (now[0] - self._work[0]) * group // steps, 0 if self.ended else lookahead)
        if not self.ended:
            return lookahead
        return 0 if in_hand <= group else None

    def _passes_over(self, named: list[int]) -> bool:
        """A loop that filters out its first batches has a prefetcher's rhythm, but works on the latest batch."""
        rhythm = self.rhythm()
        return named == [0] and not self.is_primed and bool(rhythm and rhythm.lookahead)

    def _named(self) -> list[int]:
        """The latest batch that a variable holds, and those just before it that others do. 0 is the last one handed."""
        batches = list(reversed(self._batches))
        owners = collections.defaultdict(set)
        for age, batch in enumerate(batches):
            for part in batch.parts:
                owners[id(part())].add(age)
        named = set()
        for _, value in activity.variables(activity.calling_frames()):
            found = [owners.get(id(each), ()) for part in _parts(value) for each in _with_base(part)]
            # A list of several batches says nothing, and neither does a tensor that several batches share.
            if len(ages := {age for each in found if len(each) == 1 for age in each}) == 1:
                named |= ages
        latest = min(named, default=0)
        if not all(batch.is_alive() for batch in batches[:latest]):
            return []  # It was kept for another purpose, since a prefetcher would hold the later batches.
        return [age for age in sorted(named) if named.issuperset(range(latest, age))]

    def _steps(self) -> int:
        return activity.gradient_work()[0] - self._first_work[0]

    def _note_request(self) -> None:
        work = activity.gradient_work()
        if work != self._work and self._run:
            self._groups = self._group_sizes()
            self._steps_per_group.add(work[0] - self._work[0])
            self._run = 0
        self._work = work

    def _group_sizes(self) -> list[int]:
        """The group that a pass ends with may be cut short, and is left out."""
        is_whole = self._run and not self.ended and activity.gradient_work() != self._work
        return [*self._groups, self._run][:2] if is_whole else self._groups


def _parts(value: Any, depth: int = 3) -> Iterator[Any]:
    """The tensors, arrays and other objects in a batch. No method of a watched batch is called, as that is a read."""
    kind = type(value)
    if issubclass(kind, collections.UserDict):
        yield from _parts(value.data, depth)
    elif issubclass(kind, dict | list | tuple):
        members = dict.values(value) if issubclass(kind, dict) else value
        for member in list(members) if depth and len(members) <= _MOST_MEMBERS else ():
            yield from _parts(member, depth - 1)
    elif kind.__weakrefoffset__:
        yield value


def _with_base(part: Any) -> list[Any]:
    """A view of a batch's tensor stands for that batch too."""
    if "torch" not in sys.modules or not issubclass(type(part), sys.modules["torch"].Tensor):
        return [part]
    from fleet.system import torch_internals

    return [part] if (base := torch_internals.base_of(part)) is None else [part, base]
