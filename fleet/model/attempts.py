"""An attempt, which is one placement of a job's gang or of its driver, and its ranks."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Annotated, Literal

from pydantic import Field

from fleet.model.checkpoints import Clashes, CommittedCheckpoint, PendingCheckpoint
from fleet.model.failures import Failure
from fleet.model.recovery import Recovery
from fleet.model.resources import Resources

StopCause = Literal["failure", "cancel", "pause"]


class RankStatus(Enum):
    """Where a rank is in its life. Each value is the `state`, `interrupted` and `lost` that a record stores for it."""

    SENT = "sent", False, False
    """Its resources are reserved and its task is sent, but its node has not taken the task yet."""
    CLAIMED = "claimed", False, False
    """Its node is preparing it or running it."""
    EXITED = "exited", False, False
    """Its process has ended by itself."""
    INTERRUPTED = "exited", True, False
    """It was stopped, or failed, before its work was done."""
    LOST = "exited", True, True
    """Its node has gone, and its work was not done. A node that joins under that name has no part in the attempt."""
    EXITED_THEN_LOST = "exited", False, True
    """Its process had ended by itself before its node went."""

    def __init__(self, state: str, interrupted: bool, lost: bool) -> None:
        self.has_ended, self.is_cut_short, self.is_lost = state == "exited", interrupted, lost

    def after_node_loss(self) -> "RankStatus":
        return RankStatus.EXITED_THEN_LOST if self.has_ended and not self.is_cut_short else RankStatus.LOST


_STATUS_OF_STORED = {status.value: status for status in RankStatus}


@dataclass(slots=True)
class Rank:
    node: str
    resources: Resources
    gpus: list[int]
    """Positions in the node's list of GPUs."""
    status: Annotated[RankStatus, Field(exclude=True)] = field(default=RankStatus.SENT, init=False)
    """Change it only with `move_to`."""
    pid: int | None = None
    reports: int = 0
    """How many reports the coordinator knows that it has made."""
    parts: int = 0
    """How many parts of checkpoints it has reported."""
    exit_code: int | None = None
    contributes_from: int | None = None
    """The first report at which it had a part of a shared checkpoint."""
    helper: bool = False
    """It only runs functions for rank 0. Helpers come after all the other ranks."""

    # The stored form of `status`, which no decision reads. It is kept ready, because computing it for each rank at
    # each commit would make a large gang's record two thirds slower to encode.
    state: Literal["sent", "claimed", "exited"] = "sent"
    interrupted: bool = False
    lost: bool = False

    def __post_init__(self) -> None:
        if (status := _STATUS_OF_STORED.get((self.state, self.interrupted, self.lost))) is None:
            raise ValueError(f"a rank that is {self.state} cannot be interrupted or lost")
        self.status = status

    def move_to(self, status: RankStatus) -> None:
        self.status = status
        self.state, self.interrupted, self.lost = status.value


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
    """Nodes tell the coordinator of each rank's progress until the rank has passed this report."""
    dump: int = 0
    """Each time this goes up, send every rank's stack."""
    report: int = 0
    """With a pause: rank 0 of a trial is waiting in this report, and every rank is to end there."""
    final: bool = False
    """With `report`: the trial will not be resumed."""
    traces: tuple[TraceRequest, ...] = ()
    """The latest few requests. A node acts on each once."""
    clashes: tuple[Clashes, ...] = ()
    """For the shared checkpoints that are being uploaded."""
    generation: int = 0
    """Each time this goes up, ranks have been replaced. The node reads the attempt's plan again."""
    hung: tuple[tuple[int, int], ...] = ()
    """The rank and generation of each process that is to be killed, and whose GPUs are then checked."""


@dataclass(slots=True)
class Stack:
    text: str
    silent_s: float
    waiting: bool
    """The rank is inside a collective, so it is more likely a stall's victim than its cause."""


@dataclass(slots=True, frozen=True)
class TransferProgress:
    """How far a node has got with the checkpoints that it is reading or storing."""

    direction: Literal["reading", "storing"]
    moved_bytes: int
    total_bytes: int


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
    """The likeliest root cause is first."""
    sends: int = 0
    resend_at: float = 0.0
    pending: list[PendingCheckpoint] = field(default_factory=list)
    judged: int = 0
    """The newest report whose shared checkpoint takes no more parts."""
    solo_at: float | None = None
    """When rank 0's checkpoints start to count alone, unless another rank reports first."""
    drain_until: float | None = None
    """Once its ranks have exited: when to stop waiting for their uploads."""
    commits: int = 0
    storage_error: str | None = None
    """Why the newest checkpoint could not be stored."""
    newest_stored: int = -1
    """The number of the newest checkpoint that storage has taken or failed to take."""
    yielded: StopReason | None = None
    """Set if the scheduler has asked it to stop."""
    saved_at: float | None = None
    """When it last committed a checkpoint, or made a memory snapshot."""
    waited_s: float = 0.0
    """How long the job waited in the queue before this attempt."""
    tag: str = ""
    """Part of its token, for its checkpoints' ids: two leaders that cannot hear each other may both use its number.

    It is empty if any of its nodes runs the first release."""
    lineage: str | None = None
    """The lineage of its checkpoints, which is fixed at the first one."""
    transfers: dict[str, TransferProgress] = field(default_factory=dict)
    """By node, for those with a long transfer."""
    size: int | None = None
    """How many ranks it had, once it is old and `ranks` has only the first few."""
    lists_in_storage: bool = False
    """Its nodes keep long lists of files in storage, and announce names. Not if any runs the first release."""
    keeps_snapshots: bool = False
    """All of its nodes can hold memory snapshots."""
    snapshots: int = 0
    """How many whole memory snapshots it has made."""
    warned_of_snapshots: bool = False
    no_earlier_outputs: bool = False
    """The attempts before it are known to have stored no outputs, so its nodes need not ask storage for any."""
    nodes_without_outputs: int = 0
    replaces_ranks: bool = False
    """Its coordinator and all of its nodes can replace a rank while the others live."""
    recovery: Recovery | None = None

    @property
    def generation(self) -> int:
        return self.recovery.generation if self.recovery else 0

    def generation_of(self, rank: int) -> int:
        """The generation in which the rank's present process was started."""
        return self.recovery.generations.get(rank, 0) if self.recovery else 0

    def find_pending(self, checkpoint_id: str) -> PendingCheckpoint | None:
        return next((pending for pending in self.pending if pending.id == checkpoint_id), None)

    @property
    def trainers(self) -> list[Rank]:
        return [rank for rank in self.ranks if not rank.helper]

    @property
    def has_saved(self) -> bool:
        return bool(self.commits or self.snapshots)

    @property
    def exited(self) -> bool:
        return all(rank.status.has_ended for rank in self.ranks)

    @property
    def succeeded(self) -> bool:
        return self.exited and not self.failures and not any(rank.status.is_cut_short for rank in self.trainers)
