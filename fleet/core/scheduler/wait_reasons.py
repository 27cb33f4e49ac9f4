"""Why each waiting job waits: in its own record, and in one summary of its pool for clients and autoscalers."""

from dataclasses import dataclass
from itertools import islice

from fleet.core import changes, index
from fleet.core.index import WAITING, Lane, Pool
from fleet.core.scheduler.fair_share import Shares
from fleet.model import resources
from fleet.model.commands import Decision
from fleet.model.jobs import Job
from fleet.model.pool_summary import JobGroupSummary, PoolSummary, ProjectSummary, WaitStatus
from fleet.model.resources import Resources
from fleet.model.state import State

WAITS_FOR_MORE = "; waiting for more to join"

_TOLD_AT_ONCE = 1000
_LANES_SHOWN = 1000


@dataclass(frozen=True)
class Wait:
    lane: Lane
    job: Job
    status: WaitStatus
    reason: str
    others: str
    """For the lane's other jobs. It names none, or a long queue's records would all change whenever it moved."""
    starts_by: float | None = None


def claiming(lane: Lane, job: Job, making_way: list[str]) -> Wait:
    return Wait(lane, job, "claiming", f"waiting for {changes.some(making_way)} to save and make way", "")


def blocked(lane: Lane, job: Job, ahead: str | None, starts_by: float | None) -> Wait:
    wanted = f"waiting for {changes.need(lane.need.gang)}"
    reason = wanted + (f", behind job {ahead}" if ahead else " to be free")
    return Wait(lane, job, "blocked", reason, f"{wanted}, behind earlier jobs of the same size", starts_by)


def limited(lane: Lane, job: Job, limit: Resources, ahead: str | None, *, alone: bool) -> Wait:
    bound = f"project {lane.project}'s limit of {resources.describe(limit)}"
    reason = f"{changes.need(lane.need.gang)} is more than {bound}" if alone else f"waiting for room within {bound}"
    return Wait(lane, job, "limited", reason + (f", behind job {ahead}" if ahead else ""), reason)


def unplaceable(state: State, lane: Lane, job: Job, pool: Pool) -> Wait:
    any_nodes = bool(state.nodes)
    reason = "waiting for a node to join"
    if any_nodes:
        shortfall = changes.shortfall(lane.need.gang, pool.name, pool.floor.total, pool.floor.size)
        reason = f"no present nodes can hold {shortfall}"
        closed = sorted(name for name in index.of(state).closing if state.nodes[name].info.pool == pool.name)
        kinds = pool.floor.kinds.values()
        if older := sorted(n for kind in kinds if lane.need.features - {*kind.info.features} for n in kind.names):
            reason += f", of which {changes.some(older)} must be upgraded to run it"
        reason += f", and {changes.some(closed)} closed (see `fleet nodes`)" * bool(closed) + WAITS_FOR_MORE
    return Wait(lane, job, "unplaceable", reason, reason.rsplit(": ", 1)[0] + WAITS_FOR_MORE * any_nodes)


def publish(state: State, out: Decision, pool: Pool, shares: Shares, waits: list[Wait]) -> None:
    waits = [wait for wait in waits if wait.lane.jobs]
    for wait in waits:
        _tell(state, out, wait)
    projects = {
        name: ProjectSummary(
            used=resources.to_amounts(shares.used(name)), share={k: v / resources.UNIT for k, v in owed.items()}
        )
        for name, owed in shares.entitled.items()
    }
    summary = PoolSummary(projects, list(map(_summarize, waits[:_LANES_SHOWN])))
    if summary != pool.summary:
        pool.summary = out.pool_summaries[pool.name] = summary


def _tell(state: State, out: Decision, wait: Wait) -> None:
    lane = wait.lane
    if lane.told != wait.others:
        lane.told, lane.untold = wait.others, dict.fromkeys(job_id for _, job_id in lane.jobs)
    for job_id in list(islice(lane.untold, _TOLD_AT_ONCE)):
        del lane.untold[job_id]
        if job_id != wait.job.id:
            changes.explain(out, state.jobs[job_id], wait.others)
    state.replan |= bool(lane.untold)
    if len(lane.jobs) > 1:
        lane.untold[wait.job.id] = None  # In case an earlier job comes back, and it is no longer the first.
    if wait.job.attempt is None:
        changes.explain(out, wait.job, wait.reason)


def _summarize(wait: Wait) -> JobGroupSummary:
    lane, need = wait.lane, wait.lane.need
    return JobGroupSummary(
        first=wait.job.id,
        jobs=len(lane.jobs),
        status=wait.status,
        starts_by=wait.starts_by,
        priority=lane.priority,
        project=lane.project,
        sweep=lane.sweep,
        alone=lane.stage != WAITING,
        workers=need.least,
        bundle=resources.to_amounts(need.bundle),
        helpers=list(map(resources.to_amounts, need.helpers)),
        label_selector=need.gang.label_selector,
        placement=need.gang.placement,
    )
