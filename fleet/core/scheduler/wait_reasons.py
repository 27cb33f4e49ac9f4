"""Says why each waiting job waits, in the job's record and in a summary of its pool."""

from dataclasses import dataclass
from itertools import islice

from fleet.core import changes, index, wording
from fleet.core.index import WAITING, JobGroup, Pool
from fleet.core.scheduler.fair_share import FairShares
from fleet.model import resources
from fleet.model.commands import Decision
from fleet.model.jobs import Job
from fleet.model.pool_summary import JobGroupSummary, PoolSummary, ProjectSummary, WaitStatus
from fleet.model.resources import Resources
from fleet.model.state import State

WAITS_FOR_MORE = "; waiting for more to join"

_REASONS_AT_ONCE = 1000
_GROUPS_SHOWN = 1000


@dataclass(frozen=True)
class Wait:
    group: JobGroup
    job: Job
    status: WaitStatus
    reason: str
    others: str
    """The reason for the group's other jobs. It names no job, so their records do not change as the queue moves."""
    starts_by: float | None = None


def claiming(group: JobGroup, job: Job, making_way: list[str]) -> Wait:
    return Wait(group, job, "claiming", f"waiting for {wording.listed(making_way)} to save and make way", "")


def blocked(group: JobGroup, job: Job, ahead: str | None, starts_by: float | None) -> Wait:
    wanted = f"waiting for {wording.describe_gang(group.demand.gang)}"
    reason = wanted + (f", behind job {ahead}" if ahead else " to be free")
    return Wait(group, job, "blocked", reason, f"{wanted}, behind earlier jobs of the same size", starts_by)


def limited(group: JobGroup, job: Job, limit: Resources, ahead: str | None, *, alone: bool) -> Wait:
    bound = f"project {group.project}'s limit of {resources.describe(limit)}"
    gang = wording.describe_gang(group.demand.gang)
    reason = f"{gang} is more than {bound}" if alone else f"waiting for room within {bound}"
    return Wait(group, job, "limited", reason + (f", behind job {ahead}" if ahead else ""), reason)


def unplaceable(state: State, group: JobGroup, job: Job, pool: Pool) -> Wait:
    if not state.nodes:
        return Wait(group, job, "unplaceable", "waiting for a node to join", "waiting for a node to join")
    shortfall = wording.describe_shortfall(group.demand.gang, pool.name, pool.nodes.total, pool.nodes.size)
    reason = f"no present nodes can hold {shortfall}"
    lacking = (each for each in pool.nodes.node_types.values() if group.demand.features - {*each.info.features})
    if older := sorted(name for each in lacking for name in each.names):
        reason += f", of which {wording.listed(older)} must be upgraded to run it"
    node_types = pool.nodes.node_types.values()
    reason += wording.describe_obstacles((group.demand.needs.obstacle(each.info), each.names) for each in node_types)
    if withheld := sum(len(each.info.withheld_gpus) * len(each.names) for each in pool.nodes.node_types.values()):
        reason += f", with {wording.count(withheld, 'GPU')} withheld (see `fleet nodes`)"
    if closed := sorted(name for name in index.of(state).closing if state.nodes[name].info.pool == pool.name):
        reason += f", and {wording.listed(closed)} closed (see `fleet nodes`)"
    return Wait(group, job, "unplaceable", reason + WAITS_FOR_MORE, reason.rsplit(": ", 1)[0] + WAITS_FOR_MORE)


def publish(state: State, out: Decision, pool: Pool, shares: FairShares, waits: list[Wait]) -> None:
    waits = [wait for wait in waits if wait.group.jobs]
    for wait in waits:
        _set_reasons(state, out, wait)
    projects = {}
    for name, owed in shares.entitled.items():
        share = {resource: units / resources.UNIT for resource, units in owed.items()}
        projects[name] = ProjectSummary(resources.to_amounts(shares.used(name)), share)
    summary = PoolSummary(projects, list(map(_summarize, waits[:_GROUPS_SHOWN])))
    if summary != pool.summary:
        pool.summary = out.pool_summaries[pool.name] = summary


def _set_reasons(state: State, out: Decision, wait: Wait) -> None:
    group = wait.group
    if group.shared_reason != wait.others:
        group.shared_reason, group.lacking_reason = wait.others, dict.fromkeys(job_id for _, job_id in group.jobs)
    for job_id in list(islice(group.lacking_reason, _REASONS_AT_ONCE)):
        del group.lacking_reason[job_id]
        if job_id != wait.job.id:
            changes.set_reason(out, state.jobs[job_id], wait.others)
    state.replan |= bool(group.lacking_reason)
    if len(group.jobs) > 1:
        group.lacking_reason[wait.job.id] = None  # In case an earlier job comes back, and it is no longer the first.
    if wait.job.attempt is None:
        changes.set_reason(out, wait.job, wait.reason)


def _summarize(wait: Wait) -> JobGroupSummary:
    group, demand = wait.group, wait.group.demand
    return JobGroupSummary(
        first=wait.job.id,
        jobs=len(group.jobs),
        status=wait.status,
        starts_by=wait.starts_by,
        priority=group.priority,
        project=group.project,
        sweep=group.sweep,
        alone=group.stage != WAITING,
        workers=demand.min_ranks,
        bundle=resources.to_amounts(demand.bundle),
        helpers=list(map(resources.to_amounts, demand.helpers)),
        label_selector=demand.gang.label_selector,
        placement=demand.gang.placement,
        workers_per_node=demand.gang.workers_per_node,
    )
