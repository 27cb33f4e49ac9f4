"""Observing what the loop over a shard does between its batches, and where in the program it is."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from fleet.system import activity
from fleet.system.activity import Counters
from fleet.system.batch_use import BatchUse

Messages = Callable[[], tuple[int, int]]
"""Gives the number of reports, and of Fleet's own collectives, that the rank has made."""

_OBSERVED_BATCHES = 32


@dataclass
class LoopBehaviour:
    """What a loop was seen to do. A checkpoint records it, since a resumed loop has had no time to show it again."""

    site: str = ""
    """Where in the program the loop is."""
    steps: bool = False
    """The loop steps an optimizer."""
    communicates: bool = True
    """The loop makes a collective call for each batch. That is assumed until it has been seen not to."""
    uses_gradients: bool = False
    reports_each_batch: bool = False
    held: int = 0
    """See `BatchUse.held`."""


class LoopMonitor:
    """Observes the loop that consumes one pass."""

    def __init__(self, messages: Messages | None, before: LoopBehaviour | None) -> None:
        """`before` is what the same loop did before a restart."""
        self._messages, self._before = messages, before or LoopBehaviour()
        self.site = activity.call_site()
        self.asks_at = activity.call_site(1)
        """The line that asked for the first batch."""
        self.for_site = for_statement()[0]
        """Where the `for` statement that takes the batches is, whatever wraps them."""
        self.is_for_statement = activity.in_for_statement()
        """If not, the loop calls `next`, and may not expect a pass that has no batches."""
        self.needs_a_batch = activity.in_bare_next()
        self.with_gradients = activity.gradients_are_on()
        self._at_batch: list[Counters] = []

    def now(self) -> Counters:
        return Counters.now(*self._messages()) if self._messages else Counters.now()

    def note_batch(self) -> None:
        if len(self._at_batch) < _OBSERVED_BATCHES:
            self._at_batch.append(self.now())

    def behaviour(self, batches: int, use: BatchUse) -> LoopBehaviour:
        """`batches` is how many the loop has been handed."""
        before, now = self._before, self.now()
        if not self._at_batch:
            return before
        held, rhythm = use.held(), use.rhythm()
        late = rhythm.lookahead if rhythm else max(held, use.is_primed)
        snapshots = [*self._at_batch, now]
        first, second = snapshots[0], snapshots[min(1 + late, len(snapshots) - 1)]
        # DDP broadcasts its buffers in the first forward pass of an evaluation, and in no later one.
        since = second if batches > 1 else first
        reports_each_batch = batches > 1 and now.reports - first.reports >= batches and second.reports != first.reports
        return LoopBehaviour(
            self.site,
            before.steps or now.steps != first.steps,
            now.collectives - since.collectives >= max(1, batches - 1 - late),
            before.uses_gradients or second.autograd_operations != first.autograd_operations,
            before.reports_each_batch or reports_each_batch,
            held,
        )


def for_statement(*, counters: bool = False) -> tuple[str, list[int]]:
    """The site of the `for` statement that is asking for a batch, if one is, and the integer variables around it."""
    loop = activity.asking_loop()
    frames = list(
        itertools.dropwhile(lambda frame: not loop or frame.f_code is not loop.code, activity.calling_frames())
    )
    values = [value for _, value in activity.variables(frames if counters else []) if type(value) is int]
    return ",".join(f"{frame.f_code.co_name}:{frame.f_lineno}" for frame in frames), values
