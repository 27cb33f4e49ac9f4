"""Moves a job off nodes that are alive and cannot run it: a missing mount, a full disk, a secret that is not set."""

from collections.abc import Collection

from fleet.core import attempts, changes, index, quarantine
from fleet.core.scheduler.node_groups import could_ever_hold
from fleet.model.attempts import Attempt
from fleet.model.checkpoints import Part
from fleet.model.commands import Decision
from fleet.model.failures import NODE_UNFIT, Failure
from fleet.model.jobs import Job
from fleet.model.nodes import Node
from fleet.model.recovery import LOST_PART
from fleet.model.state import State

_FRUITLESS_TRIES = 20
"""With backoff, these take about seven minutes. The job itself may be what fills each node's disk."""


def blames_node(failure: Failure) -> bool:
    return failure.type == NODE_UNFIT if failure.kind == "node" else failure.kind == "setup" and failure.local


def blame_uploads(state: State, job: Job, attempt: Attempt, parts: list[Part]) -> None:
    """End the attempt if a node cannot store checkpoints and others may be able to. A mere outage is waited out."""
    failed = {
        attempt.ranks[part.rank].node: part
        for part in parts
        if part.error and not (attempt.ranks[part.rank].status.is_lost or part.error.endswith(LOST_PART))
    }
    others_stored = any(attempt.ranks[part.rank].node not in failed for part in parts if not part.error)
    for name, part in failed.items():
        if (part.denied or others_stored) and not attempt.order.stop and _has_alternative(state, job, failed.keys()):
            message = f"node {name} cannot store checkpoints: {part.error}"
            attempts.record_failure(attempt, Failure("node", NODE_UNFIT, message, node=name))


def record_outage(state: State, out: Decision, job: Job, cause: Failure) -> None:
    """Try other nodes, in case only this one is cut off from storage. An outage never fails the job."""
    if node := state.nodes.get(cause.node or ""):
        quarantine.suspect(job, node.info.name)
        if _has_alternative(state, job):
            _note_trouble(state, out, job, node, cause)


def record(state: State, out: Decision, job: Job, attempt: Attempt) -> None:
    """Mark the nodes that could not run the attempt. The job avoids them from now on, where it can."""
    job.refusals = 1 if attempt.has_saved else job.refusals + 1
    for failure in filter(blames_node, attempt.failures):
        if (node := state.nodes.get(failure.node or "")) and not _is_ruled_out(state, job, node):
            quarantine.suspect(job, node.info.name)
            _note_trouble(state, out, job, node, failure)


def _is_ruled_out(state: State, job: Job, node: Node | None) -> bool:
    """Whether the node has announced what it lacks, such as a mount's path. The scheduler then keeps the job away."""
    return node is not None and index.of(state).entries[job.id].demand.needs.obstacle(node.info) is not None


def _note_trouble(state: State, out: Decision, job: Job, node: Node, failure: Failure) -> None:
    node.trouble = _trouble_prefix(job) + failure.message.strip().partition("\n")[0][:500]
    changes.mark_node_dirty(state, out, node)


def _has_alternative(state: State, job: Job, also_bad: Collection[str] = ()) -> bool:
    """Whether the job would fit on the nodes that it has not failed on."""
    bad = {*job.suspects, *also_bad}
    others = [each for name, each in state.nodes.items() if each.state == "ready" and not (each.closure or name in bad)]
    fits = could_ever_hold(others, job.wanted.pool, index.of(state).entries[job.id].demand)
    return fits and len(bad) < quarantine.SUSPECTS_KEPT


def is_hopeless(state: State, job: Job, cause: Failure) -> bool:
    """Whether to fail the job. If it has never run and every node lacks what it needs, the mistake is the job's."""
    if job.wanted.if_unplaceable != "fail" and _is_ruled_out(state, job, state.nodes.get(cause.node or "")):
        return False  # It waits for a node that has what it needs.
    has_run = any(attempt.generation or all(rank.pid for rank in attempt.ranks) for attempt in job.attempts)
    return not _has_alternative(state, job) and _gives_up(job, cause, has_run=has_run)


def driver_may_move(job: Job, cause: Failure, *, untried: bool) -> bool:
    """`untried` says whether a node that the job has not failed on could run its driver."""
    if untried and len(job.suspects) < quarantine.SUSPECTS_KEPT:
        return True
    return not _gives_up(job, cause, has_run=job.drivers > job.refusals)


def _gives_up(job: Job, cause: Failure, *, has_run: bool) -> bool:
    if cause.kind == "setup" and not has_run:
        return True
    return job.refusals >= _FRUITLESS_TRIES and job.wanted.max_failures != -1


def clear_blame(state: State, out: Decision, job: Job) -> None:
    """Unmark the nodes that the job failed on. It has failed everywhere, so the fault is its own."""
    for node in filter(None, map(state.nodes.get, job.suspects)):
        if node.trouble.startswith(_trouble_prefix(job)):
            node.trouble = ""
            changes.mark_node_dirty(state, out, node)


def _trouble_prefix(job: Job) -> str:
    return f"it could not run job {job.id}: "
