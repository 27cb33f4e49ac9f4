"""An attempt, which is one placement of a job's gang or of its driver, and its ranks."""

from dataclasses import dataclass, field
from typing import Literal

from fleet.model.checkpoints import CommittedCheckpoint, PendingCheckpoint
from fleet.model.failures import Failure
from fleet.model.resources import Resources

StopCause = Literal["failure", "cancel", "pause"]


@dataclass(slots=True)
class Rank:
    node: str
    resources: Resources
    gpus: list[int]
    """Positions in the node's list of GPUs."""
    state: Literal["sent", "claimed", "exited"] = "sent"
    pid: int | None = None
    reports: int = 0
    parts: int = 0
    exit_code: int | None = None
    interrupted: bool = False
    """It ended because it was told to, not because its work was done."""
    lost: bool = False
    """Its node has gone. Whatever bears that node's name from now on has no part in this attempt."""
    contributes_from: int | None = None
    """The first report at which it had a part of a shared checkpoint."""
    helper: bool = False
    """It only runs functions for rank 0. Helpers come after all the other ranks."""


@dataclass(slots=True, frozen=True)
class TraceRequest:
    id: str
    steps: int
    rank: int | None = None
    """None for every rank."""
    first: int = 0
    """The trace starts at this step or, if that has passed, at the next."""


@dataclass(slots=True, frozen=True)
class Order:
    """What an attempt's nodes should be doing. They compare it with what they run, and act."""

    stop: StopCause | None = None
    watch: int = 0
    """Tell the coordinator of each rank's progress until it has passed this report."""
    dump: int = 0
    """Each time this goes up, send every rank's stack."""
    report: int = 0
    """With a pause: rank 0 of a trial is waiting in this report, and every rank is to end there."""
    final: bool = False
    """With `report`: the trial will not be resumed."""
    traces: tuple[TraceRequest, ...] = ()
    """The latest few. A node acts on each once."""


@dataclass(slots=True)
class Stack:
    text: str
    silent_s: float
    waiting: bool
    """It is inside a collective, so it is more likely a stall's victim than its cause."""


@dataclass(slots=True)
class Stall:
    """Ranks have stopped making progress."""

    silent_s: float
    ranks: set[int]
    name_at: float
    """When to name the cause, even if some stacks have not arrived."""
    fatal: bool = False
    stacks: dict[int, Stack] = field(default_factory=dict)
    verdict: str | None = None


@dataclass(slots=True, frozen=True)
class StopReason:
    """Why the scheduler has asked an attempt to save and stop."""

    cause: Literal["preempted", "drained", "growing", "time limit"]
    text: str


@dataclass(slots=True)
class Attempt:
    number: int
    token: str
    role: Literal["gang", "driver"]
    ranks: list[Rank]
    started_at: float
    ended_at: float | None = None
    order: Order = Order()
    resume_from: CommittedCheckpoint | None = None
    resumed: bool = False
    """A rank has read the checkpoint that it was offered."""
    reads_hidden: bool = False
    """A node cannot see whether its ranks read the job's `start_from`."""
    stall: Stall | None = None
    failures: list[Failure] = field(default_factory=list)
    """In order of arrival while the attempt lives; the root cause first once it has ended."""
    sends: int = 0
    resend_at: float = 0.0
    pending: list[PendingCheckpoint] = field(default_factory=list)
    judged: int = 0
    """The newest report whose shared checkpoint takes no more parts."""
    solo_at: float | None = None
    """When rank 0's checkpoints start to count alone, unless another rank reports first."""
    drain_until: float | None = None
    commits: int = 0
    storage_error: str | None = None
    """Why the newest checkpoint could not be stored."""
    newest_stored: int = -1
    """The number of the newest checkpoint that storage has taken or failed to take."""
    yielded: StopReason | None = None
    saved_at: float | None = None
    """When it last committed a checkpoint."""
    waited_s: float = 0.0
    """In the queue, before it started."""
    tag: str = ""
    """Part of its token, for its checkpoints' ids: two leaders that cannot hear each other may both use its number.

    It is empty if any of its nodes runs the first release."""
    lineage: str | None = None
    """Of its checkpoints, from the first one on."""
    size: int | None = None
    """How many ranks it had, once it is old and `ranks` has only the first few."""

    @property
    def trainers(self) -> list[Rank]:
        return [rank for rank in self.ranks if not rank.helper]

    @property
    def exited(self) -> bool:
        return all(rank.state == "exited" for rank in self.ranks)

    @property
    def succeeded(self) -> bool:
        return self.exited and not self.failures and not any(rank.interrupted for rank in self.trainers)
