"""Which committed checkpoints to delete."""

from fleet.model import layout, limits
from fleet.model.state import Committed, Job, State


def surplus(state: State, job: Job) -> list[Committed]:
    """All but the `keep_checkpoints` best (or newest), the latest, and those that jobs start from."""
    spec = job.wanted
    candidates, count = job.checkpoints, spec.keep_checkpoints
    if count is None:
        # Each snapshot of FLEET_CHECKPOINT_DIR is the whole folder, so keeping all would fill any disk.
        candidates, count = [c for c in candidates if layout.is_snapshot(c.id)], limits.SNAPSHOTS_KEPT
    if len(candidates) <= count:
        return []
    sign = 1 if spec.checkpoint_order == "max" else -1

    def merit(checkpoint: Committed) -> tuple[bool, float, int]:
        return checkpoint.score is not None, sign * (checkpoint.score or 0), checkpoint.number

    keep = {checkpoint.id for checkpoint in sorted(candidates, key=merit)[-count:]}
    keep.add(job.checkpoints[-1].id)
    attempt = job.attempt
    # A node that is still downloading the resume point has a rank with no process yet.
    if attempt and attempt.resume_from and any(r.pid is None and r.state != "exited" for r in attempt.ranks):
        keep.add(attempt.resume_from.id)
    wanted = {other.wanted.start_from for other in state.jobs.values()}
    return [c for c in candidates if c.id not in keep and c.path not in wanted]
