"""Tracks which checkpoints descend from which, and warns when training has not gone on from a checkpoint.

Checkpoints share a lineage when training is known to have gone on from each to the next. An attempt that ignored its
resume point, or fell back past a damaged one, starts a new lineage. Retention never looks outside the newest.
"""

from fleet.core import changes
from fleet.model import metrics, notices
from fleet.model.attempts import Attempt
from fleet.model.checkpoints import Part
from fleet.model.commands import Decision
from fleet.model.jobs import Job

_STARTS_OVER = "starting over: "
_START_UNREAD = "start_from seems to have been ignored: "
_HOW_TO_LOAD = (
    "give the script its own option for that with --resume-args, or load fleet.train.get_checkpoint() or the files in "
    "FLEET_CHECKPOINT_DIR"
)
_PROTECT = "If the script saves its progress, name the folder with --checkpoint-dir"


def of(job: Job, attempt: Attempt, lead: Part) -> str:
    """The lineage of a checkpoint of this attempt, whose lowest rank's part is `lead`."""
    if attempt.lineage is not None:
        return attempt.lineage
    latest, origin = job.checkpoints[-1] if job.checkpoints else None, attempt.resume_from
    if latest and attempt.commits:  # A coordinator that recorded no lineages has committed for it.
        return latest.lineage
    if origin and origin.job_id != job.id and job.changes_run:
        return f"{job.id}.{attempt.number}"
    if origin and not _restart(attempt, lead) and all(each.number < origin.number for each in job.damaged):
        return origin.lineage
    if latest and not origin and attempt.resumed and job.steering.rebased is not None:
        return latest.lineage  # The sweep has replaced this trial's progress with a better trial's.
    return f"{job.id}.{attempt.number}"


def assign(out: Decision, job: Job, attempt: Attempt, lead: Part) -> str:
    """Fix the attempt's lineage at its first checkpoint, and tell the user if it has not resumed."""
    if attempt.lineage is None:
        attempt.lineage = of(job, attempt, lead)
        if attempt.resume_from and not attempt.commits and (evidence := _restart(attempt, lead)):
            changes.warn(
                out,
                job,
                f"attempt {attempt.number} seems to have started again instead of resuming from "
                f"{attempt.resume_from.path}: {evidence}. The earlier checkpoints are kept. To resume, {_HOW_TO_LOAD}",
            )
        _check_start_was_read(out, job, attempt)
    changes.clear_warnings(out, job, notices.NOTHING_SAVED)
    return attempt.lineage


def record_read(out: Decision, job: Job, attempt: Attempt, *, hidden: bool) -> None:
    if hidden:
        attempt.reads_hidden = True
    else:
        attempt.resumed = True
    if not attempt.resume_from:
        changes.clear_warnings(out, job, _START_UNREAD)


def explain_end(out: Decision, job: Job, attempt: Attempt) -> None:
    """Tell the user if an attempt that did not fail has ignored its `start_from`, or its `checkpoint_dir`."""
    if attempt.failures or not any(rank.pid for rank in attempt.ranks):
        return
    if attempt.succeeded:
        _check_start_was_read(out, job, attempt)
    has_saved = job.checkpoints or job.damaged or attempt.commits or attempt.storage_error
    # A trial that its sweep stops early may well not have come to its first save.
    if job.wanted.checkpoint_dir and not has_saved and job.steering.halt != "stop":
        changes.warn_once(out, job, notices.nothing_saved(job.wanted.checkpoint_dir))


def explain_start(out: Decision, job: Job, attempt: Attempt, earlier: list[Attempt]) -> None:
    """Tell the user if the work of earlier attempts has to be done again, and how to prevent that."""
    ran = [each for each in earlier if any(rank.pid for rank in each.ranks)]
    # A damaged checkpoint has a warning of its own, and a trial that takes over another's checkpoint loses nothing.
    if attempt.resume_from or not ran or job.damaged or job.steering.rebased is not None:
        return
    spec = job.wanted
    if any(each.snapshots for each in ran):
        advice = "since its snapshots are lost and none was committed"
    elif spec.checkpoint_dir:
        advice = f"since no whole save in the checkpoint folder {spec.checkpoint_dir} had reached storage"
    elif spec.function:
        advice = "since none had been saved"
    elif any(failure.kind == "node" for failure in ran[-1].failures) and (spec.code or spec.trial):
        advice = "and what a lost node held in the working folder is gone. " + _PROTECT
    else:
        advice = "and files in the working folder outlive a rank, but not a node's disk. " + _PROTECT
    origin = "from start_from again, " if spec.start_from else ""
    changes.clear_warnings(out, job, _STARTS_OVER)
    changes.warn(
        out, job, f"{_STARTS_OVER}attempt {attempt.number} starts {origin}with no checkpoint to resume, {advice}"
    )


def explain_old_result(out: Decision, job: Job, attempt: Attempt) -> None:
    """Tell the user if a job has succeeded without adding to a finished run. They may have changed an unseen input."""
    origin = attempt.resume_from
    if not (job.continues_finished_run and origin and origin.job_id != job.id):
        return
    if not attempt.commits:
        evidence = "saved no checkpoint"
    elif origin.position.keys() - {"epoch"} and job.checkpoints[-1].position == origin.position:
        evidence = f"is still at {_describe(origin.position)}"
    else:
        return
    job.result_from = origin.job_id
    reused = "weights" if not attempt.commits and any(rank.reports for rank in attempt.ranks) else "result"
    changes.warn(
        out,
        job,
        f"this job returns the {reused} of the earlier job {origin.job_id}: the run {job.wanted.name!r} had already "
        f"finished, and this job {evidence}. To train with other settings or data, choose another name",
    )


def _check_start_was_read(out: Decision, job: Job, attempt: Attempt) -> None:
    # A trial that has just been told to take over another's checkpoint has a start_from that it was never offered.
    start = None if job.wanted.trial and job.wanted.trial.borrowed else job.wanted.start_from
    if start and not (attempt.resume_from or attempt.resumed or attempt.reads_hidden):
        changes.warn_once(
            out, job, f"{_START_UNREAD}no rank was seen to read {start}. To start from it, {_HOW_TO_LOAD}"
        )


def _restart(attempt: Attempt, lead: Part) -> str | None:
    """The evidence that the attempt did not go on from its resume point, or None if it did."""
    assert attempt.resume_from
    if not attempt.resumed:
        return "no rank was seen to read it"
    if metrics.is_behind(lead.position, before := attempt.resume_from.position):
        return f"that was at {_describe(before)}, and the new checkpoint is at {_describe(lead.position)}"
    return None


def _describe(position: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.15g}" for name, value in position.items())
