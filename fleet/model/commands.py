"""The core's output: a `Decision`, which holds the changed jobs and nodes and the commands to carry out."""

from dataclasses import dataclass, field
from typing import ClassVar

from fleet.model.attempts import Order
from fleet.model.checkpoints import Clashes, CommittedCheckpoint, Manifest, Part
from fleet.model.jobs import Job, Plan
from fleet.model.memory_snapshots import SnapshotOrder
from fleet.model.nodes import Node
from fleet.model.pool_summary import PoolSummary
from fleet.model.result_rows import Row
from fleet.model.state import Project


@dataclass(slots=True, frozen=True)
class OpenAttempt:
    """Let an attempt's nodes read its plan and write to its job's feeds."""

    plan: Plan


@dataclass(slots=True, frozen=True)
class UpdatePlan:
    """Replace the plan of an open attempt, some of whose ranks have been replaced."""

    plan: Plan


@dataclass(slots=True, frozen=True)
class CloseAttempt:
    token: str


@dataclass(slots=True, frozen=True)
class SetOrder:
    """Set one node's order for an attempt. None withdraws it, and the node kills what is left."""

    incarnation: str
    token: str
    order: Order | None


@dataclass(slots=True, frozen=True)
class SetSnapshotOrder:
    """Set one node's order for a job's memory snapshots. None withdraws it, and the node frees them."""

    incarnation: str
    job_id: str
    order: SnapshotOrder | None


@dataclass(slots=True, frozen=True)
class ClearOrders:
    """Withdraw all of a node's orders."""

    incarnation: str


@dataclass(slots=True, frozen=True)
class AppendLog:
    """A line from the coordinator for the job's log."""

    job_id: str
    text: str
    warning: bool = False


@dataclass(slots=True, frozen=True)
class AppendResult:
    """A row for the job's results feed, which drivers and followers read."""

    job_id: str
    row: Row


@dataclass(slots=True, frozen=True)
class RememberCheckpoint:
    job_id: str
    checkpoint: CommittedCheckpoint


@dataclass(slots=True, frozen=True)
class ForgetCheckpoint:
    job_id: str
    checkpoint_id: str


@dataclass(slots=True, frozen=True)
class MarkForDeletion:
    """Mark checkpoints, so that submissions which name them fail, and put `MarkedForDeletion` in the inbox."""

    job_id: str
    checkpoint_ids: list[str]
    mark: str


@dataclass(slots=True, frozen=True)
class ClearDeletionMark:
    checkpoint_id: str
    deleted: bool
    """The mark then stays a little longer, for submitters who saw the checkpoint just before it went."""


@dataclass(slots=True, frozen=True)
class StartRank:
    job_id: str
    attempt: int
    token: str
    rank: int
    node: str
    generation: int = 0


@dataclass(slots=True, frozen=True)
class WriteManifest:
    """Commit a checkpoint, by writing its manifest to storage. `ManifestWritten` is the answer."""

    job_id: str
    root: str
    manifest: Manifest
    anchor: str | None = None
    parts: tuple[Part, ...] = ()
    """If given, the manifest's files are to be made from these. It is not written if they lack a shard."""


@dataclass(slots=True, frozen=True)
class CompareNames:
    """Find the names that several of a checkpoint's ranks have. `NamesCompared` is the answer."""

    job_id: str
    root: str
    checkpoint_id: str
    names: dict[int, list[str] | None]
    blank: Clashes
    """The answer, but for its `owners`."""


@dataclass(slots=True, frozen=True)
class DeleteCheckpoint:
    job_id: str
    root: str
    checkpoint_id: str
    successors: tuple[str, ...] = ()
    """The checkpoints that supersede it, all of which must be whole in storage. An unfinished upload has none."""
    anchor: str | None = None


@dataclass(slots=True, frozen=True)
class DeleteStrayUploads:
    """Delete what these attempts uploaded, unless it has a manifest or is among `keep`."""

    ID: ClassVar[str] = "strays"
    """Stands for a checkpoint's id in the answer."""

    job_id: str
    root: str
    attempts: tuple[int, ...]
    keep: frozenset[str]
    anchor: str | None = None


Write = (
    OpenAttempt
    | UpdatePlan
    | CloseAttempt
    | SetOrder
    | SetSnapshotOrder
    | ClearOrders
    | AppendLog
    | AppendResult
    | RememberCheckpoint
    | ForgetCheckpoint
    | MarkForDeletion
    | ClearDeletionMark
)
"""Applied to Redis in the same transaction as the state."""

Send = StartRank | CompareNames | WriteManifest | DeleteCheckpoint | DeleteStrayUploads
"""Carried out after the commit. Each is idempotent, and the state shows which are unanswered."""


@dataclass(slots=True)
class Decision:
    now: float
    seed: str
    """Fresh randomness, from which attempts' tokens are derived."""
    jobs: dict[str, Job] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    projects: list[Project] = field(default_factory=list)
    pool_summaries: dict[str, PoolSummary] = field(default_factory=dict)
    """The summaries that have changed, by pool."""
    writes: list[Write] = field(default_factory=list)
    sends: list[Send] = field(default_factory=list)
