"""Keeps all of a job's attempts, and all of a sweep's trials, on the digest that its image had at the first one."""

from fleet.core import attempts, changes
from fleet.model.attempts import Attempt
from fleet.model.commands import Decision
from fleet.model.failures import Failure
from fleet.model.jobs import Job
from fleet.model.state import State


def record(state: State, out: Decision, job: Job, attempt: Attempt, digest: str) -> None:
    """The first digest that a node finds stands. An attempt that has found another starts again, at no charge."""
    owner = attempts.image_owner(state, job)
    if owner.image_digest is None:
        owner.image_digest = digest
        changes.log(out, owner, f"its image {job.wanted.image} is pinned to {digest}")
        changes.mark_dirty(state, out, owner)
    job.image_digest = job.image_digest or owner.image_digest
    if digest != job.image_digest:
        message = f"its image changed as the attempt began, and the job is pinned to {job.image_digest}"
        attempts.record_failure(attempt, Failure("node", "ImageChanged", message))
