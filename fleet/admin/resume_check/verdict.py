"""The result of a check, for people and for programs."""

from dataclasses import dataclass, field
from typing import Any, Literal

from fleet.admin.resume_check.causes import Cause
from fleet.admin.resume_check.differences import Difference
from fleet.admin.resume_check.step_comparison import Divergence
from fleet.system import terminal

Outcome = Literal["exact", "differs", "not deterministic", "inconclusive"]


@dataclass
class Verdict:
    outcome: Outcome
    summary: str
    step: Divergence | None = None
    metric: Difference | None = None
    saved: Difference | None = None
    """The first tensor that differs in the last checkpoint or, if none does, the first value or file."""
    causes: list[Cause] = field(default_factory=list)
    kills: list[str] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)
    exempt: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    jobs: list[str] = field(default_factory=list)
    """The ids of the check's jobs that are still there."""

    def lines(self) -> list[str]:
        rows = [("first step", self.step.describe())] if self.step else []
        if self.metric:
            rows.append(("first metric", f"{self.metric.name} {self.metric.text}"))
        if self.saved:
            rows.append(
                ("first tensor" if self.saved.is_tensor else "checkpoint", f"{self.saved.name} {self.saved.text}")
            )
        rows += [("likely cause" if cause.is_likely else "possible cause", cause.describe()) for cause in self.causes]
        rows += [("killed", kill) for kill in self.kills]
        rows += [("compared", text) for text in self.compared]
        rows += [("left out", f"{terminal.abbreviate(names, 4)} ({reason})") for reason, names in self.exempt.items()]
        rows += [("note", note) for note in self.notes]
        if self.jobs:
            rows.append(("jobs", f"kept for you to examine; remove them with `fleet rm {' '.join(self.jobs)}`"))
        return [f"{self.outcome}: {self.summary}", *(f"  {label:<15} {text}" for label, text in rows)]

    def view(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "verdict": self.outcome,
            "summary": self.summary,
            "step": self.step and {"number": self.step.number, "rank": self.step.rank, "differs": self.step.parts},
            "metric": self.metric and {"name": self.metric.name, "difference": self.metric.text},
            "checkpoint": self.saved and {"name": self.saved.name, "difference": self.saved.text},
            "causes": [{"cause": each.kind, "likely": each.is_likely, "text": each.describe()} for each in self.causes],
            "kills": self.kills,
            "compared": self.compared,
            "left_out": self.exempt,
            "notes": self.notes,
            "jobs": self.jobs,
        }
