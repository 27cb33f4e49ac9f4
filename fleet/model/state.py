"""The coordinator's whole state: unfinished jobs, nodes and projects."""

from dataclasses import dataclass, field
from typing import Any

from fleet.model.jobs import Job
from fleet.model.nodes import Node
from fleet.model.resources import Resources
from fleet.model.spec import DEFAULT


@dataclass(slots=True, frozen=True)
class Project:
    """A project's terms in one pool."""

    name: str
    pool: str = DEFAULT
    weight: float = 1.0
    quota: Resources = field(default_factory=dict)
    """What the project can always get, by preempting projects that have borrowed it."""
    limit: Resources = field(default_factory=dict)
    version: int = 1

    @property
    def key(self) -> str:
        return f"{self.pool}/{self.name}"


@dataclass(slots=True)
class State:
    jobs: dict[str, Job] = field(default_factory=dict)
    """Unfinished jobs only."""
    nodes: dict[str, Node] = field(default_factory=dict)
    due: dict[str, float] = field(default_factory=dict)
    """When each job next needs looking at."""
    replan: bool = True
    """The queue or the free resources have changed since placement last ran."""
    sequence: int = 0
    projects: dict[str, Project] = field(default_factory=dict)
    """By key. Any other project has a weight of 1."""
    index: Any = field(default=None, compare=False, repr=False)
    """The core's `Index`, which it builds from the other fields when it is first needed."""
