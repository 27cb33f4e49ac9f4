"""The rows that the coordinator adds to a job's results feed, which drivers and followers read."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from fleet.model.checkpoints import CommittedCheckpoint
from fleet.model.failures import Failure
from fleet.model.jobs import JobState


@dataclass(slots=True, frozen=True)
class Row:
    KIND: ClassVar[str]

    def document(self, time: float) -> dict[str, Any]:
        """The row as the feed holds it."""
        return {"kind": self.KIND, "time": time, **asdict(self)}


@dataclass(slots=True, frozen=True)
class AttemptStarted(Row):
    KIND = "started"

    attempt: int
    job_id: str
    token: str
    world_size: int
    nodes: list[str]
    resume_from: CommittedCheckpoint | None


@dataclass(slots=True, frozen=True)
class AttemptEnded(Row):
    KIND = "ended"

    attempt: int
    failures: list[Failure]
    last: bool


@dataclass(slots=True, frozen=True)
class CheckpointSettled(Row):
    KIND = "checkpoint"

    attempt: int
    index: int
    path: str | None
    """None if the checkpoint was not committed."""


@dataclass(slots=True, frozen=True)
class SweepPaused(Row):
    KIND = "sweep"

    paused: bool
    """False when the sweep is resumed."""


@dataclass(slots=True, frozen=True)
class TrialSaved(Row):
    """In a sweep's feed: one of its trials has committed a checkpoint."""

    KIND = "saved"

    job: str
    attempt: int
    path: str


@dataclass(slots=True, frozen=True)
class TrialChanged(Row):
    """In a sweep's feed: one of its trials has changed state."""

    KIND = "trial"

    job: str
    state: JobState
    attempt: int
    parked: bool
    """The sweep's scheduler has paused the trial."""
    held: bool
    """A user has paused the trial."""
    error: Failure | None
    abandoned: bool
