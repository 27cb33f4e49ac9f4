"""A checkpoint at each stage: the ranks' parts, the pending whole, its manifest, and the committed result."""

from dataclasses import dataclass, field

from fleet.model.metrics import Unscored


@dataclass(slots=True)
class File:
    path: str
    size: int
    sha256: str
    key: str
    """Where the bytes are, relative to the checkpoint's slot in storage."""


@dataclass(slots=True)
class Part:
    """One rank's contribution to a checkpoint."""

    rank: int
    ordinal: int
    """How many shared checkpoints this rank has reported, counting this one."""
    folder: str
    metrics: str
    """As JSON text."""
    score: float | None = None
    files: list[File] | None = None
    """None until the upload has finished."""
    requires: list[str] = field(default_factory=list)
    """Shards that these files name, and that some rank must therefore supply."""
    error: str | None = None
    position: dict[str, float] = field(default_factory=dict)
    """The epoch and the step among its metrics."""
    denied: bool = False
    """Storage answered, and refused the upload from this node."""
    empty: bool = False
    """The rank reported a folder with no files in it. An upload that was skipped has no files either."""
    parts: int = 1
    """For a snapshot of a script's folder, how many nodes have a part in it."""


@dataclass(slots=True)
class CommittedCheckpoint:
    """What resuming and retention need to know of a checkpoint."""

    id: str
    number: int
    job_id: str
    attempt: int
    index: int
    path: str
    """Empty for one that was uploaded and never committed."""
    score: float | None = None
    unscored: Unscored | None = None
    position: dict[str, float] = field(default_factory=dict)
    lineage: str = ""
    """See `fleet.core.lineage`."""
    empty: bool = False


@dataclass(slots=True)
class Manifest:
    """A checkpoint's commit record in storage."""

    id: str
    number: int
    job_id: str
    attempt: int
    index: int
    folder: str
    metrics: str
    ranks: list[int]
    files: list[File]
    time: float
    lineage: str = ""
    version: int = 1


@dataclass(slots=True)
class PendingCheckpoint:
    """A checkpoint that has been reported and is not committed yet."""

    id: str
    number: int | None
    """Its place in the job's order. None until the rank that leads it has reported."""
    index: int
    complete: bool
    parts: dict[int, Part] = field(default_factory=dict)
    manifest: Manifest | None = None
    """Set once the commit is decided, while the manifest is on its way to storage."""
