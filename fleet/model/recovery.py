"""Live recovery: the replacement of a gang's failed ranks while the others keep their processes."""

from dataclasses import dataclass, field

from fleet.model.failures import Failure

LOST_PART = "was replaced before its files were stored"
"""Ends the error of a checkpoint's part that was lost with its rank."""


@dataclass(slots=True)
class Replacement:
    """A new process for one rank."""

    rank: int
    generation: int
    node: str
    former_generation: int
    former_node: str
    cause: Failure
    started_at: float
    recovered_at: float | None = None
    step: int | None = None
    """How many steps were finished when training went on."""


@dataclass(slots=True)
class Recovery:
    """An attempt has this once its program has made a `Recoverable`."""

    obstacle: str = ""
    """Why no rank can be replaced. The attempt then restarts after a failure, as any other does."""
    is_given_up: bool = False
    generation: int = 0
    """How many times the ranks have been told to form a new process group."""
    generations: dict[int, int] = field(default_factory=dict)
    """For each rank that has been replaced, the generation in which its present process was started."""
    failed: list[int] = field(default_factory=list)
    """The ranks that have reported a failure, and have yet to be replaced."""
    joining: list[int] = field(default_factory=list)
    """The replacements that do not have their state yet."""
    cause: Failure | None = None
    """What began the recovery that is under way, in full. The attempt ends with it if the recovery fails."""
    is_charged: bool = False
    """The recovery that is under way has spent one of `max_failures`."""
    replacements: list[Replacement] = field(default_factory=list)
    """The latest ones, oldest first."""
    count: int = 0
    """How many there have been in all."""
    last_step: int | None = None
    repeats: int = 0
    """How many recoveries in a row have gone on from `last_step`."""
