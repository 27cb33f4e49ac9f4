"""What a step of the policy wants done. The driver commits it all with the step, or none of it."""

from dataclasses import dataclass
from typing import Any

from fleet.model.events import Amended, Halted, Lent, Unparked
from fleet.model.spec import JobSpec


@dataclass(frozen=True)
class Launch:
    job_id: str
    spec: JobSpec
    root: str
    """Where its checkpoints go: to an earlier job's folder, if the trial is being taken up again."""
    rebased: bool
    """It goes on from `spec.start_from`, whatever that folder holds."""


@dataclass(frozen=True)
class Proceed:
    """The verdict that lets a waiting trial go on."""

    token: str
    report: int
    verdict: dict[str, Any]


@dataclass(frozen=True)
class Say:
    text: str
    warning: bool = False


Effect = Launch | Proceed | Say | Amended | Halted | Lent | Unparked
