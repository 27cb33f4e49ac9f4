"""Things that happened. The core's only input."""

from dataclasses import dataclass, field
from typing import Literal

from fleet.model.spec import JobSpec
from fleet.model.state import Committed, Failure, File, Job, NodeInfo, Part, Project, Stack, TraceRequest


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


@dataclass(slots=True, frozen=True)
class Published:
    job_id: str
    checkpoint_id: str
    error: str | None = None


@dataclass(slots=True, frozen=True)
class Discarded:
    job_id: str
    checkpoint_id: str
    error: str | None = None


@dataclass(slots=True, frozen=True)
class Troubled:
    """Something that the job's user should know, though it decides nothing: storage is slow to answer."""

    job_id: str
    text: str


@dataclass(slots=True, frozen=True)
class Found:
    """What storage holds of a job, after a restart of Redis that may have lost its last writes."""

    job_id: str
    checkpoints: list[Committed]
    attempts_seen: int


@dataclass(slots=True, frozen=True)
class TookOver:
    """A coordinator has become the leader. Its predecessor's commands may never have been sent."""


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
    | TraceAsked
    | Halted
    | Unparked
    | Amended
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
    | Published
    | Discarded
    | Troubled
    | Found
    | TookOver
    | Tick
)
