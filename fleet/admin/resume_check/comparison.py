"""Compares a run with the undisturbed one: their steps, their metrics and their last checkpoints."""

from typing import Self

from fleet.admin.resume_check import checkpoint_comparison, metric_comparison, step_comparison
from fleet.admin.resume_check.differences import Difference, Findings
from fleet.admin.resume_check.exemptions import Exemptions
from fleet.admin.resume_check.runs import Run
from fleet.admin.resume_check.verdict import Outcome, Verdict
from fleet.system import terminal

_VARIES = "they differ between undisturbed runs too"


class Comparison:
    def __init__(self, expected: Run, found: Run, exemptions: Exemptions) -> None:
        self._expected, self._found = expected, found
        self.divergence = step_comparison.first_divergence(expected.history, found.history)
        self.ends_alike = step_comparison.end_alike(expected.history, found.history)
        self.metrics = metric_comparison.compare(expected.history, found.history, exemptions)
        self.checkpoint = Findings()
        if expected.checkpoint and found.checkpoint:
            first, second = (expected.record["root"], expected.checkpoint), (found.record["root"], found.checkpoint)
            self.checkpoint = checkpoint_comparison.compare(first, second, exemptions)
        else:
            self.checkpoint.add(Difference("the last checkpoint", "is missing"))

    @property
    def is_same(self) -> bool:
        return self.ends_alike and not (self.metrics.differences or self.checkpoint.differences)

    @property
    def trains_differently(self) -> bool:
        """Whether the training itself differs, and not only what the job measures or notes beside it."""
        if self._expected.history.has_steps:
            return not self.ends_alike
        return bool(self.checkpoint.differences)

    def excuse(self, repeat: Self) -> None:
        """Leave out whatever also differs in a second undisturbed run."""
        self.metrics.excuse(set(repeat.metrics.differences), _VARIES)
        self.checkpoint.excuse(set(repeat.checkpoint.differences), _VARIES)

    def evidence_of_resuming(self) -> list[str]:
        """What was compared that a resumed attempt produced. With none of that, the comparison could not fail."""
        history, evidence = self._found.history, []
        if any(attempt.steps[0] for attempt in history.attempts[1:]):
            evidence.append(f"the weights, gradients and optimizer state at the last step, {max(history.steps(0))}")
        if self.metrics.compared:
            evidence.append(f"every report of {terminal.abbreviate(sorted(self.metrics.compared))}")
        if self.checkpoint.compared and self._found.has_saved_since_resuming():
            evidence.append("the last checkpoint")
        return evidence

    def verdict(self, outcome: Outcome, summary: str) -> Verdict:
        saved = sorted(self.checkpoint.differences.values(), key=lambda each: (not each.is_real, not each.is_tensor))
        exempt: dict[str, list[str]] = {}
        for reason, names in (*self.metrics.exempt.items(), *self.checkpoint.exempt.items()):
            exempt.setdefault(reason, []).extend(sorted(names))
        step = None if outcome == "exact" else self.divergence
        metric = next(iter(self.metrics.differences.values()), None)
        return Verdict(outcome, summary, step, metric, next(iter(saved), None), exempt=exempt)
