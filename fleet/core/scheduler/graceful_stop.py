"""Asks a running job to save and stop: for a preemption, a drain, a larger gang or its time limit."""

import math

from fleet.core import attempts, changes, index
from fleet.core.scheduler import placement
from fleet.model.attempts import Attempt, StopReason
from fleet.model.commands import Decision
from fleet.model.failures import Failure
from fleet.model.jobs import Claim, Job
from fleet.model.nodes import MOVES_FOR_S
from fleet.model.state import State


def request(state: State, out: Decision, job: Job, why: StopReason, claim: Claim | None = None) -> None:
    """Stop the job as a pause does, so that it spends no retry. It then goes back to its place in the queue."""
    attempt = job.attempts[-1]
    job.claim = claim
    if attempt.order.stop is None and not attempt.exited:
        attempt.yielded = why
        changes.log(out, job, f"{why.text}; its ranks are asked to save and stop")
        attempts.stop(state, out, attempt, "pause")
    changes.reindex(state, out, job)
    state.replan = True


def claim_own_nodes(attempt: Attempt) -> Claim:
    """A claim that keeps other jobs from taking a restarting job's resources as its ranks exit one by one."""
    return Claim(placement.footprint([rank for rank in attempt.ranks if not rank.status.is_lost]), [attempt.token])


def check(state: State, out: Decision, job: Job, attempt: Attempt) -> float | None:
    """Stop the attempt if its time is up or one of its nodes is closing. Otherwise, return when to check again."""
    if attempt.order.stop or attempt.exited:
        return None
    closing = index.of(state).closing
    names = sorted({rank.node for rank in attempt.ranks if rank.node in closing and not rank.status.has_ended})
    when, name = min(((_moves_at(state, job, attempt, name), name) for name in names), default=(math.inf, ""))
    limit = (job.deadline if attempt.role == "gang" else None) or math.inf
    if out.now >= limit:
        text = f"it has reached its time limit of {job.wanted.time_limit_s:g} s"
        request(state, out, job, StopReason("time limit", text))
    elif out.now >= when:
        node = state.nodes[name]
        text = f"node {name} is " + (node.closure.kind if node.closure and not node.info.leaving else "stopping")
        if attempt.role == "gang":
            request(state, out, job, StopReason("drained", text), claim_own_nodes(attempt))
        else:
            attempts.record_failure(attempt, Failure("node", "NodeDrained", text, node=name))
    return min(when, limit) if out.now < min(when, limit) < math.inf else None


def _moves_at(state: State, job: Job, attempt: Attempt, name: str) -> float:
    node = state.nodes[name]
    if node.info.leaving:
        return 0
    if node.closure is None or node.closure.kind == "quarantined":
        return math.inf
    saved_after_s = (attempt.saved_at or -math.inf) - (node.closure.moves_from or math.inf)
    if job.wanted.preemptible and 0 < saved_after_s <= MOVES_FOR_S:
        return 0
    if node.closure.deadline is not None:
        return node.closure.deadline
    return 0 if job.wanted.preemptible or attempt.role == "driver" else math.inf
