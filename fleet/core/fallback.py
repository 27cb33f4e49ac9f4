"""Falls back from a snapshot of a script's folder that the script cannot load.

Such a snapshot matches its hashes, since the save was already torn when it was copied. The only sign is that attempts
keep failing in the same way before they train, and that can have other causes. So the fallback is an experiment: if the
earlier snapshots fail in that way too, the job returns to the newest one. No snapshot is deleted.
"""

import re

from fleet.core import attempts, changes, retention
from fleet.model import layout
from fleet.model.attempts import Attempt
from fleet.model.checkpoints import CommittedCheckpoint
from fleet.model.commands import Decision
from fleet.model.failures import Failure
from fleet.model.jobs import Job

_TRIES_AFTER_LOAD_ERROR, _TRIES_AFTER_OTHER_ERROR = 2, 3
_MOST_FALLBACKS = 3
_FALLING_BACK = "the script cannot resume from "

_LOADING = re.compile(r"(?<![A-Za-z])(loads?|read|restore|resume)(?!_data)(_\w+)?\(|corrupt|truncated|Unpickling")
_UNRELATED = re.compile(r"Memory|out of memory|CUDA error|NCCL|Connection|Timeout|HTTP|URLError|Import|ModuleNotFound")


def after_failure(out: Decision, job: Job, attempt: Attempt) -> bool:
    """Choose the next attempt's snapshot. Returns True if that attempt is a test, and so spends no retry."""
    failed = _failed_starts(job, attempt.failures[0])
    offered = [each.resume_from for each in failed if each.resume_from]
    if attempt not in failed or not offered:
        return False
    newest = max(offered, key=lambda checkpoint: checkpoint.number)
    on_newest = [each for each in failed if each.resume_from == newest]
    fallbacks = len(failed) - len(on_newest)
    if not layout.is_snapshot(newest.id):
        return False
    if attempt.resume_from != newest:
        if attempt.resume_from and fallbacks < _MOST_FALLBACKS and _has_earlier(job, attempt.resume_from):
            _fall_back(out, job, attempt.resume_from, attempt.failures[0])
            return True
        _return_to_newest(out, job, offered, newest)
        return False
    is_load_error = _is_load_error(job, attempt.failures[0])
    if fallbacks or not (is_load_error or attempt.resumed) or not _has_earlier(job, newest):
        return False
    if len(on_newest) < (_TRIES_AFTER_LOAD_ERROR if is_load_error else _TRIES_AFTER_OTHER_ERROR):
        return is_load_error
    _fall_back(out, job, newest, attempt.failures[0])
    return True


def _failed_starts(job: Job, cause: Failure) -> list[Attempt]:
    """The attempts since the job last trained that failed with this type of error."""
    if attempts.blames_peer(cause) or _UNRELATED.search(f"{cause.type} {cause.message}"):
        return []
    failed = []
    for attempt in reversed(job.attempts):
        failure = next((each for each in attempt.failures[:1] if each.kind == "process"), None)
        if attempt.commits or (failure and not failure.before_training):
            break
        if failure and failure.type == cause.type:
            failed.append(attempt)
    return failed


def _is_load_error(job: Job, failure: Failure) -> bool:
    if failure.type == "FileNotFoundError":  # It may as well be a dataset that this node lacks.
        folder = job.wanted.checkpoint_dir or "checkpoint"
        return folder == "." or f"{folder}/" in failure.message
    return bool(_LOADING.search(f"{failure.traceback} {failure.message}"))


def _has_earlier(job: Job, snapshot: CommittedCheckpoint) -> bool:
    """A job starts over only from its own first snapshot. From any other, that would discard more than one save."""
    is_first = snapshot.number == 0 and snapshot.job_id == job.id
    return snapshot == job.resume_point and (len(job.checkpoints) > 1 or is_first)


def _fall_back(out: Decision, job: Job, snapshot: CommittedCheckpoint, cause: Failure) -> None:
    retention.mark_damaged(out, job, snapshot)
    instead = f"falling back to {job.resume_point.path}" if job.resume_point else "starting over"
    changes.warn(
        out,
        job,
        f"{_FALLING_BACK}{snapshot.path}, which may hold a half-written save ({cause.headline()}); {instead}. "
        "The snapshot is kept",
    )


def _return_to_newest(out: Decision, job: Job, offered: list[CommittedCheckpoint], newest: CommittedCheckpoint) -> None:
    for snapshot in offered:
        retention.reinstate(out, job, snapshot)
        changes.clear_warnings(out, job, _FALLING_BACK + snapshot.path)
    changes.warn(out, job, f"falling back did not help, so the job's resume point is {newest.path} again")
