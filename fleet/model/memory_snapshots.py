"""Memory snapshots: resume points that nodes keep in their memory, and what the nodes are told to do with them."""

from dataclasses import dataclass, field

from fleet.model.checkpoints import Clashes, CommittedCheckpoint, Manifest

ORDER_PREFIX = "snapshots:"
"""With a job's id, this names a `SnapshotOrder` among a node's orders."""


@dataclass(slots=True)
class Share:
    """The parts of a snapshot that one node's ranks made."""

    ranks: list[int]
    holders: list[str]
    """The nodes that have those parts."""
    copier: str | None = None
    """The peer that has been told to copy them, and has not answered."""


@dataclass(slots=True)
class MemorySnapshot:
    """A snapshot that is whole: every rank has passed its report, and each part is held by some node."""

    point: CommittedCheckpoint
    folder: str
    metrics: str
    shares: list[Share]
    disjoint: bool
    """No two ranks have a file of the same name."""
    unreadable: bool = False
    """A node could not read it from its holders, so it has to go through storage."""

    @property
    def part_count(self) -> int:
        return sum(len(share.ranks) for share in self.shares)

    @property
    def is_copying(self) -> bool:
        return any(share.copier for share in self.shares)

    @property
    def is_replicated(self) -> bool:
        return all(len(share.holders) > 1 for share in self.shares)


@dataclass(slots=True)
class Commit:
    """A snapshot on its way to storage."""

    snapshot: MemorySnapshot
    uploading: dict[str, list[int]]
    """The nodes that have yet to answer, and the ranks whose parts each is to upload."""
    file_counts: dict[int, int] = field(default_factory=dict)
    """By rank, for the parts that are stored."""
    manifest: Manifest | None = None
    """Set once all parts are stored. It has no files, since their lists are in storage."""
    names: dict[int, list[str] | None] = field(default_factory=dict)
    """Each rank's names, until they have been compared. None stands for a list in storage."""
    clashes: Clashes | None = None


@dataclass(slots=True)
class JobSnapshots:
    key: str
    """The job's nodes prove to each other that they know this."""
    kept: list[MemorySnapshot] = field(default_factory=list)
    """Oldest first."""
    token: str = ""
    """The last attempt that has made one."""
    judged: int = 0
    """The newest report of that attempt whose snapshot has been kept or dropped."""
    commit: Commit | None = None
    commit_after: float = 0.0
    """When a commit that has failed may be tried again."""
    copy_again_at: float | None = None
    """When to give a second holder back to the parts of the snapshot that an attempt has resumed from."""
    ordered: dict[str, str] = field(default_factory=dict)
    """The nodes that have a `SnapshotOrder`, and their incarnations."""
    changed: bool = False
    """Their orders are out of date."""


@dataclass(slots=True, frozen=True)
class Holder:
    node: str
    address: str
    port: int


@dataclass(slots=True, frozen=True)
class ShareLocation:
    snapshot_id: str
    ranks: tuple[int, ...]
    holders: tuple[Holder, ...]


@dataclass(slots=True, frozen=True)
class SnapshotLocation:
    """Where an attempt's nodes find the snapshot that it resumes from."""

    key: str
    metrics: str
    shares: tuple[ShareLocation, ...]


@dataclass(slots=True, frozen=True)
class SnapshotUpload:
    snapshot_id: str
    ranks: tuple[int, ...]
    folder: str
    disjoint: bool
    root: str
    anchor: str | None
    compared_parts: int = 0
    """How many parts the snapshot has, if the node is to announce the names in its own and wait for `clashes`."""
    clashes: Clashes | None = None


@dataclass(slots=True, frozen=True)
class SnapshotOrder:
    """What one node should do with a job's snapshots. Unlike an attempt's order, it outlasts the attempt."""

    key: str
    keep: tuple[str, ...]
    token: str
    settled: int
    """Up to this report of that attempt, snapshots need no more copying, and those that are not in `keep` can go."""
    copies: tuple[ShareLocation, ...] = ()
    upload: SnapshotUpload | None = None
