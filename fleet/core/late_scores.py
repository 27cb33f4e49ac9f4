"""Ranks a checkpoint by a validation that comes after it, as in a program on Determined's Core API.

Until then the checkpoint awaits its score, and is not deleted. The score is not in its manifest: the worker stores it
for other readers (`fleet.store.checkpoints.late_scores`).
"""

from dataclasses import replace

from fleet.model.attempts import Attempt
from fleet.model.checkpoints import CommittedCheckpoint
from fleet.model.commands import Decision, RememberCheckpoint
from fleet.model.events import Validated
from fleet.model.jobs import Job

MOST_AWAITING = 4
"""A program that never validates must not fill its storage."""


def record(out: Decision, job: Job, attempt: Attempt, event: Validated) -> None:
    """Validations come in the order of their steps, so a checkpoint of an earlier step will get none."""
    for pending in attempt.pending:
        if (
            (lead := pending.parts.get(0))
            and lead.score is None
            and lead.position.get("step", event.step + 1) <= event.step
        ):
            lead.score = event.score if lead.position["step"] == event.step else None
            pending.validation_passed = True
    for each in list(job.checkpoints):
        step = each.position.get("step")
        if each.score is None and step == event.step and event.score is not None:
            _settle(out, job, each, event.score)
        elif each.awaits_score and step is not None and step <= event.step:
            _settle(out, job, each, None)


def stop_waiting(out: Decision, job: Job, *, but_for: int = 0) -> None:
    """Rank the checkpoints that await a score last, except for the newest `but_for`."""
    for each in [each for each in reversed(job.checkpoints) if each.awaits_score][but_for:]:
        _settle(out, job, each, None)


def _settle(out: Decision, job: Job, checkpoint: CommittedCheckpoint, score: float | None) -> None:
    settled = replace(checkpoint, score=score, unscored="interim" if score is None else None, awaits_score=False)
    job.checkpoints[job.checkpoints.index(checkpoint)] = settled
    out.writes.append(RememberCheckpoint(job.id, settled))
