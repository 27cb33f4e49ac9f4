"""A trial, as searchers, schedulers and callbacks see it."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from fleet.client.checkpoint import Checkpoint

__all__ = ["Trial"]


@dataclass(eq=False)
class Trial:
    """Read it; change it only through the `Roster` that a scheduler is given."""

    PENDING: ClassVar[str] = "PENDING"
    RUNNING: ClassVar[str] = "RUNNING"
    PAUSED: ClassVar[str] = "PAUSED"
    TERMINATED: ClassVar[str] = "TERMINATED"
    ERROR: ClassVar[str] = "ERROR"

    trial_id: str
    config: dict[str, Any]
    evaluated_params: dict[str, Any] = field(default_factory=dict)
    """The values that were searched, by names such as `optimizer/lr`."""
    experiment_tag: str = ""
    trial_name: str = ""
    status: str = "PENDING"
    last_result: dict[str, Any] = field(default_factory=dict)
    job_id: str | None = None
    """Its latest job. That is `trial_id`, unless a restored sweep has taken it up again."""
    path: str | None = None
    error: str | None = None

    _checkpoint: str | None = None
    _borrowed: str | None = None
    """The checkpoint that it last took over from another trial."""
    _own_checkpoint: str | None = None
    """The last that it saved itself, with `_own_config`. It goes back to those if the borrowed checkpoint is lost."""
    _own_config: dict[str, Any] | None = None
    _former_config: dict[str, Any] | None = None
    """Its config before it last took over from another trial."""
    _folder: str | None = None
    """The job in whose folder its checkpoints are."""
    _ranked: dict[str, Any] | None = None
    """Its last result that had the sweep's metric."""
    _attempt: int = 0
    _rebased: int = 0
    """What this attempt and earlier ones save is from before it took over the borrowed checkpoint."""
    _stopped_at: tuple[int, float] | None = None
    """The attempt and the iteration of the report in which it was stopped."""
    _parking: bool = False
    _cut_short: bool = False
    _held: bool = False
    """Paused by its user, so the scheduler can neither run it nor count on it."""
    _searched: bool = True
    """The searcher has yet to hear of its completion."""
    _foreign: bool = False
    """An earlier searcher suggested it, so this one can only be told of it as a point evaluated elsewhere."""

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The one that it would resume from."""
        return Checkpoint(self._checkpoint) if self._checkpoint else None

    def is_finished(self) -> bool:
        return self.status in (self.TERMINATED, self.ERROR)

    def __repr__(self) -> str:
        return self.trial_name or self.trial_id
