"""The core's input: events from clients, workers, drivers and the coordinator's own threads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeVar, dataclass_transform

from fleet.model.attempts import Stack, TraceRequest, TransferProgress
from fleet.model.checkpoints import Clashes, CommittedCheckpoint, Contents, File, Part
from fleet.model.failures import Failure
from fleet.model.jobs import Job, Outcome
from fleet.model.nodes import Closure, NodeInfo
from fleet.model.spec import JobSpec
from fleet.model.state import Project

T = TypeVar("T")

STORED_NAMES: dict[type, str] = {}
"""Each event's name in Redis. Other releases read and write these, so they stay the same when a class is renamed."""


@dataclass_transform(frozen_default=True)
def _stored_as(name: str) -> Callable[[type[T]], type[T]]:
    """Make the class a frozen dataclass, and give it its stored name."""

    def define(kind: type[T]) -> type[T]:
        kind = dataclass(slots=True, frozen=True)(kind)
        STORED_NAMES[kind] = name
        return kind

    return define


class Event:
    __slots__ = ()


@dataclass(slots=True, frozen=True)
class JobEvent(Event):
    """The core ignores it unless the job is unfinished."""

    job_id: str


@_stored_as("Submitted")
class Submitted(Event):
    job: Job


@_stored_as("Requested")
class Requested(JobEvent):
    action: Literal["cancel", "pause", "resume"]


@_stored_as("Prioritized")
class Prioritized(JobEvent):
    priority: int


@_stored_as("Awaited")
class DependencyEnded(JobEvent):
    """A job that this one comes after had ended by the time that this one was taken in."""

    other: str
    state: str


@_stored_as("StartChosen")
class StartChosen(JobEvent):
    """The checkpoint that `start_from` names now that the job's predecessors have ended, or why there is none."""

    path: str | None
    error: str = ""


@_stored_as("Configured")
class ProjectConfigured(Event):
    project: Project


@_stored_as("Drained")
class Drained(Event):
    name: str
    reason: str = ""
    deadline_s: float | None = None


@_stored_as("Undrained")
class Undrained(Event):
    name: str


@_stored_as("ClosureFound")
class ClosureFound(Event):
    """Storage says that a node is drained or quarantined, or with None that it is not, and Redis has lost that."""

    name: str
    closure: Closure | None


@_stored_as("NodeForgotten")
class NodeForgotten(Event):
    """An operator says that a node is gone for good."""

    name: str


@_stored_as("TraceAsked")
class TraceAsked(JobEvent):
    attempt: int
    request: TraceRequest


@_stored_as("Halted")
class Halted(JobEvent):
    """A sweep has stopped a trial for good or, if not `final`, parked it: paused it until the sweep resumes it."""

    final: bool
    attempt: int = 0
    report: int = 0
    """The report in which the trial is waiting for the sweep's verdict, or 0 if it is not waiting."""


@_stored_as("Unparked")
class Unparked(JobEvent):
    """A sweep has resumed a trial that it had parked."""


@_stored_as("Amended")
class Amended(JobEvent):
    """A sweep has changed what a trial's next attempts run, or a queued sweep's driver has filled in its own spec."""

    spec: JobSpec
    donor: str | None = None
    """If set, those attempts go on from this job's checkpoint, `spec.start_from`, and not from the trial's own."""


@_stored_as("Lent")
class Lent(JobEvent):
    """The ids of all the checkpoints that a sweep's trials have borrowed, and may still have to go on from."""

    checkpoints: list[str]
    additional: bool = False
    """These are about to be lent, and the loans that the coordinator knows of stand."""


@_stored_as("NodeJoined")
class NodeJoined(Event):
    info: NodeInfo


@_stored_as("NodeGone")
class NodeGone(Event):
    name: str
    incarnation: str
    state: Literal["lost", "left"]
    reason: str


@dataclass(slots=True, frozen=True)
class RankEvent(JobEvent):
    """An event from a worker about one rank. It counts only while the attempt with this token is live."""

    token: str
    rank: int
    generation: int = field(default=0, kw_only=True)
    """That of the rank's process. What a process says after it has been replaced does not count."""


@_stored_as("RankClaimed")
class RankClaimed(RankEvent):
    pid: int | None = None


@_stored_as("ImageResolved")
class ImageResolved(RankEvent):
    """The digest that the attempt's first node has found for the job's image. It is sent before any rank starts."""

    digest: str


@_stored_as("RankFailed")
class RankFailed(RankEvent):
    """Sent as soon as it is known, which can be well before the process is gone."""

    failure: Failure


@_stored_as("RankExited")
class RankExited(RankEvent):
    reports: int
    exit_code: int | None
    interrupted: bool = False
    left_no_outputs: bool = False
    """It is its node's last rank, and that node has stored no change to the working folder."""


@_stored_as("RankResumed")
class RankResumed(RankEvent):
    """The rank has read the checkpoint that it was offered."""

    hidden: bool = False
    """Whether it has is unknown, because its node cannot see reads of the job's `start_from`."""


@_stored_as("DeletionAsked")
class DeletionAsked(RankEvent):
    """The program no longer wants those of its job's checkpoints whose folders have this name."""

    folder: str


@_stored_as("Validated")
class Validated(RankEvent):
    """A validation that has come after its step's checkpoint. The score is None if it ranks no checkpoint."""

    step: int
    score: float | None


@_stored_as("RankStalled")
class RankStalled(RankEvent):
    silent_s: float
    fatal: bool


@_stored_as("RankRevived")
class RankRevived(RankEvent):
    pass


@_stored_as("RankInspected")
class RankInspected(RankEvent):
    stack: Stack


@_stored_as("RankPassed")
class RankPassed(RankEvent):
    reports: int


@_stored_as("RecoveryOffered")
class RecoveryOffered(RankEvent):
    """The program has made a `Recoverable`, and each rank's state is with a peer, unless there is an obstacle."""

    obstacle: str = ""


@_stored_as("RankRecovered")
class RankRecovered(RankEvent):
    """A replacement has its state, and its peers go on with it."""

    step: int


@_stored_as("RecoveryFailed")
class RecoveryFailed(RankEvent):
    """The rank or its worker has found that the gang cannot go on exactly with its replacements."""

    reason: str


@_stored_as("PartReported")
class PartReported(RankEvent):
    checkpoint_id: str
    serial: int
    """Counts this rank's parts, so that a repeated event is known for one."""
    index: int
    complete: bool
    part: Part


@_stored_as("PartHeld")
class PartHeld(PartReported):
    """As `PartReported`, for a part of a memory snapshot. No upload follows."""


@_stored_as("SnapshotCopied")
class SnapshotCopied(JobEvent):
    """A node has copied its peer's share of a memory snapshot, or has failed to."""

    snapshot_id: str
    node: str
    ranks: list[int]
    error: str | None = None


@_stored_as("SnapshotNamed")
class SnapshotNamed(JobEvent):
    """As `PartNamed`, by rank, for the parts of a memory snapshot that a node is about to upload."""

    snapshot_id: str
    names: dict[int, list[str] | None]


@_stored_as("SnapshotUploaded")
class SnapshotUploaded(JobEvent):
    """A node has stored these ranks' parts of a memory snapshot, and the lists of their files, or has failed to."""

    snapshot_id: str
    node: str
    ranks: list[int]
    file_counts: list[int]
    error: str | None = None


@_stored_as("PartNamed")
class PartNamed(RankEvent):
    checkpoint_id: str
    names: list[str] | None
    """The names of a shared part's files, or None if they are in storage."""


@_stored_as("NamesCompared")
class NamesCompared(JobEvent):
    checkpoint_id: str
    clashes: Clashes


@_stored_as("PartListed")
class PartListed(RankEvent):
    """As `PartStored`, for a part whose list of files is in storage."""

    checkpoint_id: str
    count: int


@_stored_as("PartStored")
class PartStored(RankEvent):
    checkpoint_id: str
    files: list[File] = field(default_factory=list)
    requires: list[str] = field(default_factory=list)
    error: str | None = None
    denied: bool = False
    """Storage answered, and refused the upload from this node."""


@_stored_as("Transferring")
class Transferring(RankEvent):
    """Sent for a node's first rank, every few seconds during a long transfer, and with None after it."""

    progress: TransferProgress | None


@_stored_as("Uploading")
class Uploading(RankEvent):
    """Sent every few seconds once the rank has exited, for as long as its worker is still storing its parts."""

    moving: bool
    """Storage has taken some of them since the last such event."""


@_stored_as("Published")
class ManifestWritten(JobEvent):
    checkpoint_id: str
    error: str | None = None
    contents: Contents = Contents()
    """What was found in the lists of a `WriteManifest` that has `parts`."""


@_stored_as("Condemned")
class MarkedForDeletion(JobEvent):
    """Every job that was accepted before these checkpoints were marked for deletion has been taken in."""

    mark: str


@_stored_as("Discarded")
class DeletionEnded(JobEvent):
    checkpoint_id: str
    error: str | None = None
    intact: bool = False
    """Nothing of it was deleted."""
    damaged: str | None = None
    """The checkpoint whose damage prevented the deletion: one of its successors, or itself."""


@_stored_as("Troubled")
class Troubled(JobEvent):
    """A warning for the job's user, such as that storage is slow to answer or that nothing has been saved yet."""

    text: str
    stuck: bool = False
    """A commit or a deletion is waiting for storage."""


@_stored_as("Crashed")
class DecisionFailed(JobEvent):
    """The core has raised while deciding for this job. The job is failed, so that all others can go on."""

    error: str


@_stored_as("Found")
class StorageChecked(JobEvent):
    """What storage holds of a job, after a restart of Redis that may have lost its last writes."""

    checkpoints: list[CommittedCheckpoint]
    attempts_seen: int
    outcome: Outcome | None = None
    """Set if the job's result has been given to its Celery task already."""
    error: Failure | None = None


@_stored_as("TookOver")
class TookOver(Event):
    """A coordinator has become the leader. Its predecessor's commands may never have been sent."""

    server_changed: bool = False
    """Redis has restarted or failed over since its jobs were last checked against storage."""


@_stored_as("Tick")
class Tick(Event):
    """Ends every batch of events. Placement waits until the inbox is drained, so a cancel is never missed."""

    drained: bool = True
