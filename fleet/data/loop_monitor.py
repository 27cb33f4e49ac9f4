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


class LoopMonitor:
    """Observes the loop that consumes one pass."""

    def __init__(self, messages: Messages | None, before: LoopBehaviour | None) -> None:
        """`before` is what the same loop did before a restart."""
        self._messages, self._before = messages, before
        self.site = _site()
        self.is_for_statement = activity.in_for_statement()
        """If not, the loop calls `next`, and may not expect a pass that has no batches."""
        self.needs_a_batch = activity.in_bare_next()
        self.with_gradients = activity.gradients_are_on()
        self.known_lookahead: int | None = None
        """How far the loop fetches ahead, if an earlier pass has shown it."""
        self.skips = False
        """The loop threw its first batches away, which must not be mistaken for fetching ahead."""
        self.rows_taken: collections.deque[int] = collections.deque(maxlen=_OBSERVED_BATCHES)
        """The share's count of taken rows after each of the latest observed batches."""
        self._thread = threading.current_thread()
        self._at_batch: list[Counters] = []
        self._at_end: Counters | None = None
        self._handed = self._last_read = 0
        self._saving_sites: set[str] = set()
        self._is_primed = False
        """Before doing any work, the loop fetched batches from two different lines."""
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
        if may_be_priming and self._at_batch[0] == self._at_batch[-1] and _site() != self.site:
            self._is_primed = self._watching = True
        if self._watching:
            number = self._handed
            watched = watch_reads(batch, lambda: self._note_read(number)) if self._measured() is None else None
            self._watching = watched is not None
            return batch if watched is None else watched
        return batch

    def needs_observing(self) -> bool:
        if self._handed == _OBSERVED_BATCHES:
            self.known_lookahead = self.lookahead()
        return self._handed < _OBSERVED_BATCHES or self._watching or bool(self.known_lookahead)

    def end(self) -> None:
        self._at_end = self.now()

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
        if (lookahead := self.lookahead()) is not None:
            if end and lookahead:  # The loop is using up the batches that it had in hand.
                per_step = max(self._groups(lambda counters: counters.steps)[1:2], default=lookahead)
                used = (now.steps - end.steps) * per_step if groups else now.reports - end.reports
                lookahead -= used or lookahead
            return max(min(lookahead, len(self.rows_taken) - 1), 0)
        if self._watching and not self._last_read:
            if end:
                return 0
            return 1 if self._handed == 2 else None  # The batches before the second line's were not watched.
        if self._watching and ((unread := self._handed - self._last_read) or self._read_after_work):
            return unread if unread < len(self.rows_taken) else None
        unknown = groups[0] > 1 if groups else self._is_primed and not self._watching
        return None if unknown and not end else 0

    def saves_ahead(self) -> bool:
        """Call it at each save. Whether the loop is under way although the iterator has moved on, or has even ended."""
        if self._at_end is None:
            self._saving_sites.add(_site())
        is_on_last_batch = self._at_end and self.lookahead() and _site() in self._saving_sites
        return bool(self.unused_batches() or is_on_last_batch)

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
            self.lookahead() or unused or 0,
            unused is None or self._thread not in (threading.current_thread(), threading.main_thread()),
        )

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


def _site() -> str:
    return f"{zlib.crc32(activity.call_site().encode()):08x}"
