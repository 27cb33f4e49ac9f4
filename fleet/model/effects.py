"""The effects of one step of a sweep's policy. They are committed with the step, all or none."""

from dataclasses import dataclass
from typing import Any

from fleet.model.events import Amended, Halted, Lent, Unparked
from fleet.model.spec import JobSpec


@dataclass(frozen=True)
class Launch:
    job_id: str
    spec: JobSpec
    folder: str
    """The job in whose folder the trial's checkpoints go. For a restored trial, that is an earlier job."""
    rebased: bool
    """Whether the trial starts from `spec.start_from` even if that folder has checkpoints."""


@dataclass(frozen=True)
class Verdict:
    """Lets a trial that is blocked in a report continue."""

    token: str
    report: int
    verdict: dict[str, Any]


@dataclass(frozen=True)
class Log:
    text: str
    warning: bool = False


Effect = Launch | Verdict | Log | Amended | Halted | Lent | Unparked
