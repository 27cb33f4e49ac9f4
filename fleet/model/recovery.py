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
    former_pid: int | None
    """None if the rank's last process had not started."""
    cause: Failure
    """Without its traceback. It is another rank's if the process was a replacement that still lacked its state."""
    started_at: float
    recovered_at: float | None = None
    step: int | None = None
    """How many steps were finished when training went on."""

    @property
    def is_own_failure(self) -> bool:
        """Whether the cause is that of the replaced process, or of its node."""
        return self.cause.node == self.former_node if self.cause.rank is None else self.cause.rank == self.rank


@dataclass(slots=True)
class Recovery:
    """An attempt has this once its program has made a `Recoverable`."""

    obstacle: str = ""
    """Why no rank can be replaced. The attempt then restarts after a failure, as any other does."""
    is_given_up: bool = False
    blamed_rank: int | None = None
    """Once it is given up: the attempt's failure of this rank is that of a process which had been replaced."""
    generation: int = 0
    """How many times the ranks have been told to form a new process group."""
    generations: dict[int, int] = field(default_factory=dict)
    """For each rank that has been replaced, the generation in which its present process was started."""
    moves: dict[int, int] = field(default_factory=dict)
    """For each rank that has changed workers, the generation in which it came to its present one."""
    failed: set[int] = field(default_factory=set)
    """The ranks that have reported a failure, and have yet to be replaced."""
    joining: list[int] = field(default_factory=list)
    """The replacements that do not have their state yet."""
    cause: Failure | None = None
    """The root cause of the latest recovery, in full. The attempt ends with it if that recovery fails.

    If its kind is `process`, it has spent one of `max_failures`."""
    failed_tries: int = 0
    """How many times in a row replacements have failed before they had their state."""
    paused_at: float | None = None
    """When the coordinator heard of the failure that training is waiting on."""
    resumed_at: float | None = None
    """When training last went on, after a pause of `pause_s`."""
    pause_s: float = 0.0
    replacements: list[Replacement] = field(default_factory=list)
    """The latest ones, oldest first."""
    count: int = 0
    """How many there have been in all."""
    last_step: int | None = None
    repeats: int = 0
    """How many recoveries in a row have gone on from `last_step`."""
