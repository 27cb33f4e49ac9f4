"""Observing what the loop over a shard does with its batches."""

import collections
import itertools
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fleet.data.read_detection import watch_reads
from fleet.system import activity
from fleet.system.activity import Counters

Messages = Callable[[], tuple[int, int]]
"""Gives the number of reports, and of Fleet's own collectives, that the rank has made."""

_OBSERVED_BATCHES = 128
"""How many of a pass's first batches are observed. Later ones cost nothing, unless the loop fetches ahead."""
_DEEPEST_PRIMING = 16


@dataclass
class LoopBehaviour:
    """What a loop was seen to do. A checkpoint records it, since a resumed loop has had no time to show it again."""

    site: str = ""
    """Where in the program the loop is."""
    steps: bool = False
    """The loop steps an optimizer."""
    communicates: bool = True
    """The loop makes a collective call for each batch. That is assumed until it has been seen not to."""
    builds_graphs: bool = False
    """The loop runs a model with gradients on each batch in turn."""
    reports_each_batch: bool = False
    lookahead: int = 0
    """How many batches the loop fetches before it uses the first of them."""
    fetches_ahead: bool = False
    """The loop may have had unused batches, and their number is unknown."""
    group_size: int = 1
    """How many batches the loop takes at a time, as for gradient accumulation."""


class LoopMonitor:
    """Observes the loop that consumes one pass."""

    def __init__(self, messages: Messages | None, before: LoopBehaviour | None) -> None:
        """`before` is what the same loop did before a restart."""
        self._messages, self._before = messages, before
        self.site = site()
        self.asks_at = site(1)
        """The line that asked for the first batch or, once the pass has ended, the one that was told so."""
        self.for_site = for_statement()[0]
        """Where the `for` statement that takes the batches is, whatever wraps them."""
        self.is_for_statement = activity.in_for_statement()
        """If not, the loop calls `next`, and may not expect a pass that has no batches."""
        self.needs_a_batch = activity.in_bare_next()
        self.with_gradients = activity.gradients_are_on()
        self.known_lookahead: int | None = None
        """How far the loop fetches ahead, if an earlier pass has shown it."""
        self.uses_all = False
        """The loop is known to use each group of batches whole before it saves."""
        self.skips = False
        """The loop threw its first batches away, which must not be mistaken for fetching ahead."""
        self.rows_taken: collections.deque[int] = collections.deque(maxlen=_OBSERVED_BATCHES)
        """The share's count of taken rows after each of the latest observed batches."""
        self._thread = threading.current_thread()
        self._at_batch: list[Counters] = []
        self._at_end: Counters | None = None
        self._handed = self._last_read = 0
        self._saving_sites: set[str] = set()
        self._for_loop: activity.ForLoop | None = None
        self._is_primed = False
        """Before doing any work, the loop fetched batches from two different lines."""
        self._in_groups = False
        """The loop takes several batches at a time, so only its reads show how many of them it has used."""
        self._watching = self._read_after_work = False

    def now(self) -> Counters:
        return Counters.now(*self._messages()) if self._messages else Counters.now()

    def observe(self, batch: Any, rows_taken: int) -> Any:
        """Note that the loop is handed a batch. Gives the batch to hand over."""
        self._handed += 1
        self.rows_taken.append(rows_taken)
        if self._handed <= _OBSERVED_BATCHES:
            self._at_batch.append(self.now())
        may_be_priming = 1 < self._handed <= _DEEPEST_PRIMING and not self._is_primed
        if may_be_priming and self._at_batch[0] == self._at_batch[-1]:
            self._is_primed = site() != self.site
            self._watching = self._is_primed or not (self.is_for_statement or self.uses_all)
        if self._watching:
            number = self._handed
            if self._handed <= _OBSERVED_BATCHES:
                self._in_groups = self._group_size() > 1 and self._measured() == 0
            wanted = self._in_groups or ((self._is_primed or number < _OBSERVED_BATCHES) and self._measured() is None)
            watched = watch_reads(batch, lambda: self._note_read(number), if_compiled=False) if wanted else None
            self._watching = watched is not None
            return batch if watched is None else watched
        return batch

    def needs_observing(self) -> bool:
        if self._handed == _OBSERVED_BATCHES:
            self.known_lookahead = self.lookahead()
        return self._handed < _OBSERVED_BATCHES or self._watching or bool(self.known_lookahead)

    def end(self) -> None:
        self._at_end, self.asks_at, self._for_loop = self.now(), site(1), activity.asking_loop()

    def is_idle(self) -> bool:
        """The loop has neither stepped an optimizer nor reported."""
        now = self.now()
        return all((now.steps, now.reports) == (first.steps, first.reports) for first in self._at_batch[:1])

    def lookahead(self) -> int | None:
        """How many batches the loop keeps in hand, if this pass or an earlier one has shown it."""
        measured = None if self.skips else self._measured()
        return self.known_lookahead if measured is None else measured

    def unused_batches(self) -> int | None:
        """How many of the batches that the loop was handed it has not used yet. None if that cannot be known."""
        now, end = self.now(), self._at_end
        groups = self._groups(lambda counters: counters.gradient_work)
        if self._reads_show_use():
            unread = self._handed - max(self._last_read, 1) if not end or self._is_in_body() else 0
            return unread if unread < self._group_size() else 0  # A compiled function's reads are not seen.
        if (lookahead := self.lookahead()) is not None:
            if end and lookahead:  # The loop is using up the batches that it had in hand.
                per_step = max(self._groups(lambda counters: counters.steps)[1:2], default=lookahead)
                used = (now.steps - end.steps) * per_step if groups else now.reports - end.reports
                lookahead -= used or lookahead
            return max(min(lookahead, len(self.rows_taken) - 1), 0)
        if self._is_primed and self._watching and not self._last_read:
            if end:
                return 0
            return 1 if self._handed == 2 else None  # The batches before the second line's were not watched.
        if self._is_primed and self._watching and ((unread := self._handed - self._last_read) or self._read_after_work):
            return unread if unread < len(self.rows_taken) else None
        unknown = groups[0] > 1 if groups else self._is_primed and not self._watching
        return None if unknown and not end else 0

    def saves_ahead(self) -> bool:
        """Call it at each save. Whether the loop is under way although the iterator has moved on, or has even ended."""
        if self._at_end is None:
            self._saving_sites.add(site())
        return bool(self.unused_batches() or (self._at_end and self._holds_batches() and self._is_in_body()))

    def may_be_under_way(self) -> bool:
        """For a save that is not known to be in the loop: whether the loop may still be training on what it took."""
        may_be_in_body = self._for_loop is None and self._holds_batches()
        return self.trains_on_collected() or (may_be_in_body and self._stepped_since_end())

    def trains_on_collected(self) -> bool:
        """The loop took all of the batches before it trained on any, as `list` does."""
        return self._stepped_since_end() and self._handed > 1 and not self._groups(lambda each: each.gradient_work)

    def behaviour(self, batches: int) -> LoopBehaviour:
        """`batches` is how many the loop has been handed."""
        before, now = self._before or LoopBehaviour(), self.now()
        if not self._at_batch:
            return before
        unused = self.unused_batches()
        snapshots = [*self._at_batch, now]
        first, second = snapshots[0], snapshots[min(1 + (unused or 0), len(snapshots) - 1)]
        # DDP broadcasts its buffers in the first forward pass of an evaluation, and in no later one.
        since = second if batches > 1 else first
        reports_each_batch = batches > 1 and now.reports - first.reports >= batches and second.reports != first.reports
        return LoopBehaviour(
            self.site,
            before.steps or now.steps != first.steps,
            now.collectives - since.collectives >= max(1, batches - 1 - (unused or 0)),
            before.builds_graphs or second.autograd_operations != first.autograd_operations,
            before.reports_each_batch or reports_each_batch,
            0 if self._reads_show_use() else self.lookahead() or unused or 0,
            unused is None or self._thread not in (threading.current_thread(), threading.main_thread()),
            self._group_size() if self._reads_show_use() else before.group_size,
        )

    def _reads_show_use(self) -> bool:
        """The loop takes its batches in groups, and leaves none over from one group to the next."""
        in_first_group = self._read_after_work and not self._is_primed
        return self._watching and not self.lookahead() and (self._in_groups or in_first_group)

    def _stepped_since_end(self) -> bool:
        return self._at_end is not None and self._at_end.steps != self.now().steps

    def _holds_batches(self) -> bool:
        """The loop may be told of the pass's end before it has used its last batches."""
        return bool(self.lookahead()) or (not self.skips and self._group_size() > 1)

    def _is_in_body(self) -> bool:
        """Whether the program is inside the loop, although the pass has ended."""
        loop = self._for_loop
        return site() in self._saving_sites or bool(loop and any(map(loop.is_running_in, activity.calling_frames())))

    def _group_size(self) -> int:
        """How many batches the loop takes at a time. The first group may be larger, to fill a queue."""
        return min(self._groups(lambda counters: counters.gradient_work)[:2], default=1)

    def _measured(self) -> int | None:
        """A loop that fetches ahead takes more batches before its first piece of work than before its second."""
        groups = self._groups(lambda counters: counters.gradient_work)
        if not groups and self._is_primed:
            groups = self._groups(lambda counters: counters.reports)
            if groups[1:3] != [1, 1]:  # Only a report for each batch marks the work as well as gradients do.
                return None
        if groups[:1] == [1]:
            return 0
        return max(groups[0] - groups[1], 0) if len(groups) > 1 else None

    def _groups(self, work: Callable[[Counters], object]) -> list[int]:
        """How many batches the loop took before each piece of work."""
        pending = [self._at_end or self.now()] if self._handed < _OBSERVED_BATCHES else []
        runs = itertools.groupby([*self._at_batch, *pending], work)
        return [len(list(run)) for _, run in runs][:-1]

    def _note_read(self, number: int) -> None:
        if number > self._last_read:
            self._last_read = number
            self._read_after_work = self.now().gradient_work != self._at_batch[0].gradient_work


def site(depth: int | None = None) -> str:
    """A short name for the lines that the program is running."""
    return f"{zlib.crc32(activity.call_site(depth).encode()):08x}"


def for_statement(*, counters: bool = False) -> tuple[str, list[int]]:
    """The site of the `for` statement that is asking for a batch, if one is, and the integer variables around it."""
    loop = activity.asking_loop()
    frames = list(
        itertools.dropwhile(lambda frame: not loop or frame.f_code is not loop.code, activity.calling_frames())
    )
    values = [value for frame in frames if counters for value in list(frame.f_locals.values()) if type(value) is int]
    return ",".join(f"{frame.f_code.co_name}:{frame.f_lineno}" for frame in frames), values
