"""What the autoscaler's decisions take and give: a provider's answers, a view of the fleet, records and actions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from fleet.model.nodes import Closure
from fleet.model.state import State

CORDON = Closure("drained", "the autoscaler is stopping it", deadline=4e9)
"""The autoscaler's own drain, whose deadline never comes. An operator's may inherit only its reason."""

START_S = 300.0
"""The longest that a provider may take to answer a request."""

AT_ONCE = 32
"""The most requests for machines that may await an answer."""


@dataclass(frozen=True)
class Stuck:
    """A machine that waits in the provider's own queue, and will never leave it."""

    why: str


@dataclass(frozen=True)
class Failure:
    """A request for a machine has failed."""

    why: str
    is_certain: bool
    """It has left no machine behind. Otherwise one is counted until it has had time to appear."""


Listing = Mapping[str, Literal["pending", "running"] | Stuck]
"""A provider's machines, by name. A pending one waits in the provider's own queue."""


@dataclass(slots=True, frozen=True)
class MachineRecord:
    """What is stored about a machine. It is stored before the provider is asked to start or stop that machine."""

    name: str
    requested_at: float
    phase: Literal["requested", "started", "joined", "stopping"] = "requested"
    has_joined: bool = False
    version: int = 1


@dataclass(frozen=True)
class FleetView:
    state: State
    """The pool's jobs, and all of the fleet's nodes and projects."""
    busy: frozenset[str]
    """The nodes that have ranks, a driver, uploads or memory snapshots. This is read after the closures."""
    closures: Mapping[str, Closure]
    """Those of the pool's machines, including any that are not nodes now."""
    now: float


@dataclass
class Actions:
    """What to do, in the order of these fields."""

    store: list[MachineRecord] = field(default_factory=list)
    uncordon: list[str] = field(default_factory=list)
    cordon: dict[str, str] = field(default_factory=dict)
    """With the reason for each."""
    empty: list[str] = field(default_factory=list)
    """These are cordoned too, and their jobs move at their next checkpoints."""
    start: list[str] = field(default_factory=list)
    stop: list[str] = field(default_factory=list)
    forget: list[str] = field(default_factory=list)
    """Machines that have gone. Their nodes and their records are removed."""
