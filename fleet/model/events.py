"""Things that happened. The core's only input."""

from dataclasses import dataclass, field
from typing import Literal

from fleet.model.spec import JobSpec
from fleet.model.state import Closure, Committed, Failure, File, Job, NodeInfo, Part, Project, Stack, TraceRequest


@dataclass(slots=True, frozen=True)
class Submitted:
    job: Job


@dataclass(slots=True, frozen=True)
class Requested:
    job_id: str
    action: Literal["cancel", "pause", "resume"]


@dataclass(slots=True, frozen=True)
class Prioritized:
    job_id: str
    priority: int


@dataclass(slots=True, frozen=True)
class Awaited:
    """A job that this one comes after had ended by the time that this one was taken in."""

    job_id: str
    other: str
    state: str


@dataclass(slots=True, frozen=True)
class Configured:
    project: Project


@dataclass(slots=True, frozen=True)
class Drained:
    name: str
    reason: str = ""
    deadline_s: float | None = None


@dataclass(slots=True, frozen=True)
class Undrained:
    name: str


@dataclass(slots=True, frozen=True)
class ClosureFound:
    """Storage says that a node is drained or quarantined, or with None that it is not, and Redis has lost that."""

    name: str
    closure: Closure | None


@dataclass(slots=True, frozen=True)
class NodeForgotten:
    """An operator says that a node is gone for good."""

    name: str


@dataclass(slots=True, frozen=True)
class TraceAsked:
    job_id: str
    attempt: int
    request: TraceRequest


@dataclass(slots=True, frozen=True)
class Halted:
    """A sweep has stopped a trial for good or, if not `final`, parked it."""

    job_id: str
    final: bool
    attempt: int = 0
    report: int = 0
    """Where the trial is waiting for this word, if it is."""


@dataclass(slots=True, frozen=True)
class Unparked:
    job_id: str


@dataclass(slots=True, frozen=True)
class Amended:
    """A sweep has changed what a trial's next attempts run."""

    job_id: str
    spec: JobSpec
    donor: str | None = None
    """They go on from this job's checkpoint, `spec.start_from`, and not from the trial's own."""


@dataclass(slots=True, frozen=True)
class Lent:
    """The ids of all the checkpoints that a sweep's trials have borrowed, and may still have to go on from."""

    job_id: str
    checkpoints: list[str]
    additional: bool = False
    """These are about to be lent, and the loans that the coordinator knows of stand."""


@dataclass(slots=True, frozen=True)
class NodeJoined:
    info: NodeInfo


@dataclass(slots=True, frozen=True)
class NodeGone:
    name: str
    incarnation: str
    state: Literal["lost", "left"]
    reason: str


@dataclass(slots=True, frozen=True)
class RankEvent:
    """From a worker. The token fences it: it counts only while that attempt is live."""

    job_id: str
    token: str
    rank: int


@dataclass(slots=True, frozen=True)
class RankClaimed(RankEvent):
    pid: int | None = None


@dataclass(slots=True, frozen=True)
class RankFailed(RankEvent):
    """Sent as soon as it is known, which can be well before the process is gone."""

    failure: Failure


@dataclass(slots=True, frozen=True)
class RankExited(RankEvent):
    reports: int
    exit_code: int | None
    interrupted: bool = False


@dataclass(slots=True, frozen=True)
class RankResumed(RankEvent):
    """It has read the checkpoint that it was offered."""

    hidden: bool = False
    """It may or may not: its node cannot see reads of the job's `start_from`."""


@dataclass(slots=True, frozen=True)
class RankStalled(RankEvent):
    silent_s: float
    fatal: bool


@dataclass(slots=True, frozen=True)
class RankRevived(RankEvent):
    pass


@dataclass(slots=True, frozen=True)
class RankInspected(RankEvent):
    stack: Stack


@dataclass(slots=True, frozen=True)
class RankPassed(RankEvent):
    reports: int


@dataclass(slots=True, frozen=True)
class PartReported(RankEvent):
    checkpoint_id: str
    serial: int
    """Counts this rank's parts, so that a repeated event is known for one."""
    index: int
    complete: bool
    part: Part


@dataclass(slots=True, frozen=True)
class PartStored(RankEvent):
    checkpoint_id: str
    files: list[File] = field(default_factory=list)
    requires: list[str] = field(default_factory=list)
    error: str | None = None
    denied: bool = False
    """Storage has answered, and will not take it from this node."""


@dataclass(slots=True, frozen=True)
class Uploading(RankEvent):
    """Sent every few seconds once the rank has exited, for as long as its worker is still storing its parts."""

    moving: bool
    """Storage has taken some of them since the last such event."""


@dataclass(slots=True, frozen=True)
class Published:
    job_id: str
    checkpoint_id: str
    error: str | None = None


@dataclass(slots=True, frozen=True)
class Condemned:
    """Every job that was accepted before these checkpoints were marked for deletion has been taken in."""

    job_id: str
    mark: str


@dataclass(slots=True, frozen=True)
class Discarded:
    job_id: str
    checkpoint_id: str
    error: str | None = None
    intact: bool = False
    """Nothing of it was deleted."""
    damaged: str | None = None
    """That is because this checkpoint is not whole: one that was to supersede it, or itself."""


@dataclass(slots=True, frozen=True)
class Troubled:
    """Something that the job's user should know, though it decides nothing: storage is slow to answer."""

    job_id: str
    text: str
    stuck: bool = False
    """It is a commit or a deletion that waits."""


@dataclass(slots=True, frozen=True)
class Crashed:
    """The core has raised while deciding for this job. The job is failed, so that all others can go on."""

    job_id: str
    error: str


@dataclass(slots=True, frozen=True)
class Found:
    """What storage holds of a job, after a restart of Redis that may have lost its last writes."""

    job_id: str
    checkpoints: list[Committed]
    attempts_seen: int


@dataclass(slots=True, frozen=True)
class TookOver:
    """A coordinator has become the leader. Its predecessor's commands may never have been sent."""

    server_changed: bool = False
    """Redis has restarted or failed over since its jobs were last checked against storage."""


@dataclass(slots=True, frozen=True)
class Tick:
    """Ends every batch of events. Placement waits until the inbox is drained, so a cancel is never missed."""

    drained: bool = True


Event = (
    Submitted
    | Requested
    | Prioritized
    | Awaited
    | Configured
    | Drained
    | Undrained
    | ClosureFound
    | NodeForgotten
    | TraceAsked
    | Halted
    | Unparked
    | Amended
    | Lent
    | NodeJoined
    | NodeGone
    | RankClaimed
    | RankFailed
    | RankExited
    | RankPassed
    | RankResumed
    | RankStalled
    | RankRevived
    | RankInspected
    | PartReported
    | PartStored
    | Uploading
    | Published
    | Condemned
    | Discarded
    | Troubled
    | Crashed
    | Found
    | TookOver
    | Tick
)
