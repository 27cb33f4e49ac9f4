"""Grows an elastic gang. Shrinking needs no code here, because each attempt starts with as many ranks as fit."""

from dataclasses import replace

from fleet.core import wording
from fleet.core.index import JobEntry, Pool
from fleet.core.scheduler import graceful_stop, placement, preemption
from fleet.core.scheduler.fair_share import FairShares
from fleet.core.scheduler.fitting import TASKS
from fleet.core.scheduler.node_groups import FitSimulation
from fleet.core.scheduler.preemption import Preemption
from fleet.model.attempts import StopReason
from fleet.model.commands import Decision
from fleet.model.jobs import Claim, Job
from fleet.model.state import State

_SETTLE_S = 5.0
_RECENT_S = 1800.0
_LONGEST_SETTLE_S = 600.0


def grow(state: State, out: Decision, pool: Pool, shares: FairShares, entry: JobEntry, *, others_wait: bool) -> None:
    """Restart the job with more ranks if they fit. This is called just after a checkpoint, so little is lost."""
    job, attempt = entry.job, entry.job.attempt
    if attempt is None or attempt.order.stop or any(rank.status.has_ended for rank in attempt.ranks):
        return
    if attempt.started_at > (settled := out.now - _settle_s(job, out.now)):
        return
    allowed = shares.most_ranks(job.wanted.project, entry.demand, entry.charge)
    found = None if others_wait else _grow_into_idle(state, pool, entry, allowed, settled)
    if found := found or _grow_into_share(pool, shares, entry, allowed, out.now):
        size = sum(share[TASKS] for share in found.claim.shares.values())
        preemption.stop_victims(state, out, job, found.victims)
        why = StopReason("growing", f"there is room to grow from {len(attempt.ranks)} to {wording.count(size, 'rank')}")
        graceful_stop.request(state, out, job, why, Claim(found.claim.shares, [*found.claim.tokens, attempt.token]))
        pool.nodes.reserve(found.claim.shares, allow_backfill=False)


def _grow_into_idle(state: State, pool: Pool, entry: JobEntry, allowed: int, settled: float) -> Preemption | None:
    demand = entry.demand
    groups = (group for group in pool.nodes.groups.values() if demand.selects(group.node_type.info))
    if not (with_space := [group for group in groups if demand.stretched(group.free).capacity(demand.bundle)]):
        return None
    newcomers = {name for group in with_space for name in group.names if state.nodes[name].since > settled}
    simulation = FitSimulation(pool.nodes, demand, without={*newcomers, *entry.job.suspects} - entry.ranks.keys())
    simulation.change(entry.ranks)
    size = min(placement.max_ranks(demand, simulation.offers()), allowed)
    return Preemption([], Claim(simulation.reservations(size), [])) if _is_worthwhile(entry, size) else None


def _grow_into_share(pool: Pool, shares: FairShares, entry: JobEntry, allowed: int, now: float) -> Preemption | None:
    """Grow up to the project's fair share, by preempting projects that are over theirs."""
    demand, project, main = entry.demand, entry.job.wanted.project, entry.demand.main_resource
    if len(shares.terms) < 2 or main not in demand.bundle:
        return None
    owed = shares.entitled[project][main] - shares.used(project).get(main, 0) + entry.charge[main]
    if not _is_worthwhile(entry, size := min(allowed, demand.round_down(int(owed // demand.bundle[main])))):
        return None
    return preemption.choose_victims(pool, shares, replace(entry, demand=demand.at_least(size)), now)


def _is_worthwhile(entry: JobEntry, size: int) -> bool:
    ranks = len(entry.job.attempts[-1].ranks)
    return size > ranks and (size == entry.demand.max_ranks or (size - ranks) * 10 >= ranks)


def _settle_s(job: Job, now: float) -> float:
    """How long an attempt, and a node, must have lasted. Each recent growth doubles it, so that the job cannot flap."""
    recent = (attempt for attempt in job.attempts if attempt.ended_at and now - attempt.ended_at < _RECENT_S)
    growths = sum(attempt.yielded is not None and attempt.yielded.cause == "growing" for attempt in recent)
    return float(min(_LONGEST_SETTLE_S, _SETTLE_S * 2**growths))
