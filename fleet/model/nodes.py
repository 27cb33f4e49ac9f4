"""A node's record: what its worker reports, and what the coordinator knows of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from fleet.model.resources import Resources
from fleet.model.spec import DEFAULT

TOPOLOGY = "topology"
"""The label that names a node's switch, or any other group of nodes with a faster network among themselves."""

APPTAINER, UV, MICROMAMBA = PROGRAMS = "apptainer", "uv", "micromamba"
NAMESPACES = "user namespaces"

MOVES_FOR_S = 120.0


@dataclass(slots=True)
class NodeInfo:
    """What a worker says of itself."""

    name: str
    incarnation: str
    """New each time the worker starts, so that a successor never inherits its predecessor's ranks."""
    address: str
    resources: Resources
    gpus: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    stretch: bool = False
    """When it is idle, the node takes a gang that needs more CPUs than it has. The automatic local fleet sets this."""
    warm: bool = False
    problem: str = ""
    """Why it should get no new work for now."""
    pid: int = 0
    pool: str = DEFAULT
    ailment: str = ""
    """The health check that it is failing."""
    leaving: bool = False
    """Its worker has been told to stop, and is giving its jobs a little time to move."""
    fleet: str = ""
    """Its version of Fleet. `python` and `torch` are its own interpreter's."""
    python: str = ""
    torch: str = ""
    features: list[str] = field(default_factory=list)
    """See `fleet.model.features`."""
    withheld_gpus: dict[str, str] = field(default_factory=dict)
    """Why each of these cards must not be given out for now."""
    snapshot_port: int = 0
    """Where other nodes read its memory snapshots. It listens only once it has had one."""
    lacks: list[str] = field(default_factory=list)
    """Those of `PROGRAMS` and `NAMESPACES` that it does not have."""
    mount_roots: dict[str, bool] | None = None
    """The folders that its operator lets jobs mount, and whether each may be written. None if they are not known."""
    missing_paths: list[str] = field(default_factory=list)
    """Paths that it allows, or that jobs have asked to mount, and that it does not have."""

    def usable(self, units: Iterable[int]) -> list[int]:
        """Take a number for each GPU, and put 0 for those that are withheld."""
        return [0 if card in self.withheld_gpus else each for card, each in zip(self.gpus, units, strict=True)]


@dataclass(slots=True, frozen=True)
class Closure:
    """A drain or a quarantine. The node gets no new work until an operator ends it, even if its worker restarts."""

    kind: Literal["drained", "quarantined"]
    reason: str
    deadline: float | None = None
    """When a drain moves all of the node's jobs. With no deadline, the preemptible jobs are moved at once."""
    moves_from: float | None = None
    """Before the deadline, a preemptible job is moved just after the first checkpoint that it saves after this time.

    That holds for `MOVES_FOR_S`, since whoever has closed the node may be gone, and the room elsewhere with it."""


@dataclass(slots=True)
class EarlyFailure:
    """An attempt that failed on a node before making any progress."""

    program: str
    job_id: str
    headline: str
    proven: bool = False
    """The same program has worked on other nodes."""


@dataclass(slots=True)
class Node:
    info: NodeInfo
    state: Literal["ready", "lost", "left"] = "ready"
    reason: str = ""
    since: float = 0.0
    used: Resources = field(default_factory=dict)
    gpu_used: list[int] = field(default_factory=list)
    tasks: int = 0
    closure: Closure | None = None
    faults: list[EarlyFailure] = field(default_factory=list)
    """Early failures since an attempt last succeeded or saved a checkpoint here."""
    trouble: str = ""
    """Why it last could not run a job. This is cleared when `faults` is."""

    @property
    def open(self) -> bool:
        info = self.info
        return self.state == "ready" and not (info.problem or info.ailment or info.leaving or self.closure)
