"""Passing a sweep scheduler's decisions to every rank of a Trial, since only rank 0 receives them."""

import contextlib
import signal
from collections.abc import Callable

from fleet.launch.pytorch.lengths import Position
from fleet.launch.pytorch.peers import Peers
from fleet.train.torch.recovery.recoverable import RecoverableLoop
from fleet.train.trial_progress import Halt, TrialProgress


class SweepDecisions:
    def __init__(self, progress: TrialProgress, peers: Peers) -> None:
        self._progress, self._peers = progress, peers
        self.gate = progress.gate

    def next_due(self, position: Position) -> float:
        """The count of batches at which the scheduler next decides, if it goes by one of our counters."""
        return position.next_gate(self.gate or {})

    def may_halt(self, position: Position) -> bool:
        """Whether the scheduler could pause the trial at a validation, by a measure that we cannot foresee."""
        return self.gate is None or bool(self.gate.keys() - position.counters().keys())

    def report(self, report: Callable[[], None], steps: RecoverableLoop, *, last: bool) -> None:
        """Make the report. If it halts the trial, `Halt` is raised on every rank."""
        self._progress.leaving = last
        signals: list[int] = []
        # The other ranks are told of a halt by SIGTERM, which would end them before their callbacks had run.
        before = signal.signal(signal.SIGTERM, lambda number, _: signals.append(number)) if self._peers.rank else None
        final = None
        try:
            report()
        except Halt as halt:
            final = halt.final
        with contextlib.suppress(RuntimeError) if signals else contextlib.nullcontext():
            final, self.gate = steps.call(self._peers.broadcast, (final, self._progress.gate))
        if final is not None:
            raise Halt(final=final)
        if self._peers.rank:
            signal.signal(signal.SIGTERM, before)
            if signals:
                signal.raise_signal(signal.SIGTERM)
