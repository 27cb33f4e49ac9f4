"""Telling a program to save and exit: because its job is being paused, or its searcher has halted it."""

import enum

from fleet.compat.determined.core.distributed import DistributedContext
from fleet.compat.determined.core.results import Results
from fleet.train.functions import should_checkpoint_and_stop


class PreemptMode(enum.Enum):
    WorkersAskChief = "WORKERS_ASK_CHIEF"
    """Every rank asks in step, and all get rank 0's answer."""
    ChiefOnly = "CHIEF_ONLY"
    WorkersAskMaster = "WORKERS_ASK_MASTER"
    """Ranks ask when they like, and wait for no other."""


class PreemptContext:
    def __init__(self, results: Results | None, peers: DistributedContext, mode: PreemptMode) -> None:
        self._results, self._peers, self._mode = results, peers, PreemptMode(mode)
        is_independent = self._mode is PreemptMode.WorkersAskMaster and peers.size > 1 and results is not None
        self._halts = peers._side_channel() if is_independent else None
        self._is_preempted = False

    def should_preempt(self, auto_ack: bool = True) -> bool:
        """Once this is true, save and exit. The job goes on from that checkpoint when it is resumed."""
        if self._mode is PreemptMode.ChiefOnly and self._peers.rank:
            raise RuntimeError(f"with PreemptMode.ChiefOnly, rank {self._peers.rank} must not call should_preempt()")
        answer = should_checkpoint_and_stop() or bool(self._results and self._results.halted)
        if self._mode is PreemptMode.WorkersAskChief:
            return bool(self._peers.broadcast(answer))
        if self._halts and not self._is_preempted:
            # Rank 0 sends one message: the answer once it is true, or False as it closes.
            if self._peers.rank == 0 and answer:
                self._halts.broadcast(True)
            elif self._peers.rank and self._halts.has_broadcast():
                answer |= self._halts.broadcast(None)
                self._halts = None
        self._is_preempted |= answer
        return self._is_preempted

    def acknowledge_preemption_signal(self) -> None:
        """There is nothing to do: Fleet takes a rank that has been told to stop to be unfinished."""

    def _close(self) -> None:
        if self._halts and self._results and self._peers.rank == 0 and not self._is_preempted:
            try:
                self._halts.broadcast(self._results.halted)
            except ConnectionError:
                return  # A rank has finished first.
