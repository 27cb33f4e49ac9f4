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
    """None until the upload has finished, or if they are `listed`."""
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
    """How many parts the whole has, where that is known: for a script's folder, and for a state that is in memory."""
    listed: int = 0
    """How many files it has, if its `files` and `requires` are in storage."""
    in_memory: bool = False
    """It is a part of a memory snapshot. Its node holds it, unless it has an `error`, and uploads nothing."""

    @property
    def is_uploaded(self) -> bool:
        """Whether its upload has ended, well or badly."""
        return self.files is not None or self.listed > 0 or self.in_memory

    @property
    def has_files(self) -> bool:
        return bool(self.files or self.listed or (self.in_memory and not self.empty))


@dataclass(slots=True, frozen=True)
class Clashes:
    """Tells the ranks of one report which of their files they may upload straight to the checkpoint's folder."""

    index: int
    folder: str | None = None
    """None if the names could not be compared, so that no rank may."""
    absent: tuple[int, ...] = ()
    """The ranks that had no part when the names were compared."""
    owners: dict[str, int] | str = field(default_factory=dict)
    """The lowest rank for each name that several have or, if those are many, the key at which storage has that."""


@dataclass(slots=True, frozen=True)
class Contents:
    """What the core needs to know of the names in a checkpoint."""

    absent: tuple[str, ...] = ()
    """The first few of the shards that it names and lacks. It must not be committed if there are any."""
    absent_count: int = 0
    has_rank_files: bool = False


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
    awaits_score: bool = False
    """See `fleet.core.late_scores`."""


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
    outline: Manifest | None = None
    """Takes the place of `manifest` if some parts are `listed`, and has no files.

    It is a field of its own because a coordinator of the first release would write it to storage as it is."""
    names: dict[int, list[str] | None] = field(default_factory=dict)
    """Each rank's names, until they have been compared. None stands for a list in storage."""
    comparing: bool = False
    clashes: Clashes | None = None
    validation_passed: bool = False
    """Its program has since validated its step, or a later one."""

    @property
    def decided(self) -> Manifest | None:
        return self.manifest or self.outline
