"""A summary of each pool's queue, for clients and autoscalers. The core writes it, and never decides from it."""

from dataclasses import dataclass
from typing import Literal

WaitStatus = Literal["claiming", "blocked", "limited", "unplaceable"]


@dataclass(frozen=True)
class ProjectSummary:
    used: dict[str, float]
    share: dict[str, float]


@dataclass(frozen=True)
class JobGroupSummary:
    """Waiting jobs that have the same shape, priority, project and sweep."""

    first: str
    """The id of the job that is next."""
    jobs: int
    status: WaitStatus
    starts_by: float | None
    priority: int
    project: str
    sweep: str
    alone: bool
    """The job has resources claimed or held for it, and so is a group by itself."""
    workers: int
    bundle: dict[str, float]
    helpers: list[dict[str, float]]
    label_selector: dict[str, str]
    placement: str
    workers_per_node: int | None = None


@dataclass(frozen=True)
class PoolSummary:
    projects: dict[str, ProjectSummary]
    lanes: list[JobGroupSummary]
    """The groups of waiting jobs, in the order in which the scheduler considers them."""
    version: int = 1
