"""Which checkpoints descend from which.

Checkpoints share a lineage when training is known to have gone on from each to the next. An attempt that ignored its
resume point, or fell back past a damaged one, starts a new lineage. Retention never looks outside the newest.
"""

from fleet.core import story
from fleet.model import metrics
from fleet.model.commands import Decision
from fleet.model.state import Attempt, Job, Part


def of(job: Job, attempt: Attempt, lead: Part) -> str:
    """The lineage of a checkpoint of this attempt, whose lowest rank's part is `lead`."""
    if attempt.lineage is not None:
        return attempt.lineage
    latest, origin = job.checkpoints[-1] if job.checkpoints else None, attempt.resume_from
    if latest and attempt.commits:  # A coordinator that recorded no lineages has committed for it.
        return latest.lineage
    if origin and not _restart(attempt, lead) and all(each.number < origin.number for each in job.damaged):
        return origin.lineage
    if latest and not origin and attempt.resumed and job.steering.rebased is not None:
        return latest.lineage  # Its sweep has had it give up its own progress for a better trial's.
    return f"{job.id}.{attempt.number}"


def settle(out: Decision, job: Job, attempt: Attempt, lead: Part) -> str:
    """Fix the attempt's lineage at its first checkpoint, and tell the user if it has not resumed."""
    if attempt.lineage is None:
        attempt.lineage = of(job, attempt, lead)
        if attempt.resume_from and not attempt.commits and (evidence := _restart(attempt, lead)):
            story.warn(
                out,
                job,
                f"attempt {attempt.number} seems to have started again instead of resuming from "
                f"{attempt.resume_from.path}: {evidence}. The earlier checkpoints are kept. To resume, load "
                "fleet.train.get_checkpoint(), or the files in FLEET_CHECKPOINT_DIR",
            )
    return attempt.lineage


def _restart(attempt: Attempt, lead: Part) -> str | None:
    """Why it cannot be said that training went on from the resume point."""
    assert attempt.resume_from
    if not attempt.resumed:
        return "no rank was seen to read it"
    if metrics.is_behind(lead.position, before := attempt.resume_from.position):
        return f"that was at {_describe(before)}, and the new checkpoint is at {_describe(lead.position)}"
    return None


def _describe(position: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.15g}" for name, value in position.items())
