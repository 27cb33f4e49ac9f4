"""A trial, as searchers, schedulers and callbacks see it."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from fleet.client.checkpoint import Checkpoint

__all__ = ["Trial"]


@dataclass(eq=False)
class Trial:
    """Read-only. A scheduler changes a trial through the `tune_controller` that it is given."""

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
    """The trial's latest job. This is `trial_id` unless a restored sweep has started the trial again."""
    path: str | None = None
    error: str | None = None
    trainable_name: str = ""

    _checkpoint: str | None = None
    _borrowed: str | None = None
    """The checkpoint that it last took over from another trial."""
    _own_checkpoint: str | None = None
    """The last checkpoint that it saved itself. It returns to this and `_own_config` if the borrowed one is lost."""
    _own_config: dict[str, Any] | None = None
    _former_config: dict[str, Any] | None = None
    """Its config before it last took over from another trial."""
    _folder: str | None = None
    """The job in whose folder its checkpoints are."""
    _ranked: dict[str, Any] | None = None
    """Its last result that had the sweep's metric."""
    _attempt: int = 0
    _rebased: int = 0
    """Checkpoints of this attempt and of earlier ones were saved before the trial took over the borrowed one."""
    _stopped_at: tuple[int, float] | None = None
    """The attempt and the iteration of the report in which it was stopped."""
    _last_report: tuple[tuple[str, int], int, bool] | None = None
    """The job and attempt of its latest result, that result's number, and whether rank 0 had been replaced."""
    _parking: bool = False
    _cut_short: bool = False
    _held: bool = False
    """Paused by its user, so the scheduler can neither run it nor count on it."""
    _searched: bool = True
    """The searcher has not yet been told that the trial is complete."""
    _foreign: bool = False
    """An earlier searcher suggested it, so the current one gets its result through `add_evaluated_point`."""

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint that the trial would resume from."""
        return Checkpoint(self._checkpoint) if self._checkpoint else None

    @property
    def local_path(self) -> str | None:
        """Ray's name for `path`, which may be on S3."""
        return self.path

    logdir = local_path

    def is_finished(self) -> bool:
        return self.status in (self.TERMINATED, self.ERROR)

    def __repr__(self) -> str:
        return self.trial_name or self.trial_id
