"""What an autoscaler publishes about its pool, for the coordinator and for `fleet why`."""

from dataclasses import dataclass, field

from fleet.model.nodes import NodeInfo


@dataclass(slots=True)
class PoolCapacity:
    node: NodeInfo
    """What each of its new nodes offers."""
    max_nodes: int
    nodes: int = 0
    """How many machines it has, whether they are starting, working or stopping."""
    starting: int = 0
    awaited: list[str] = field(default_factory=list)
    """The jobs that are to run on nodes which have not joined yet."""
    unfit: list[str] = field(default_factory=list)
    """The first of the jobs that even `max_nodes` such nodes could not run."""
    lacked: list[str] = field(default_factory=list)
    """Paths to mount that its nodes have been found to lack."""
    blocked: str | None = None
    """The first job in line that fits only once running jobs end."""
    problem: str = ""
    retry_at: float = 0.0
    version: int = 1
