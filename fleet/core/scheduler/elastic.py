"""Growing an elastic gang. Shrinking needs nothing of its own: each attempt starts with as many ranks as fit."""

from dataclasses import replace

from fleet.core import changes
from fleet.core.index import Entry, Pool
from fleet.core.scheduler import graceful_stop, placement, preemption
from fleet.core.scheduler.fair_share import Shares
from fleet.core.scheduler.fitting import TASKS
from fleet.core.scheduler.node_groups import Vacancy
from fleet.core.scheduler.preemption import Eviction
from fleet.model.attempts import StopReason
from fleet.model.commands import Decision
from fleet.model.jobs import Claim, Job
from fleet.model.state import State

_SETTLE_S = 5.0
_RECENT_S = 1800.0
_LONGEST_SETTLE_S = 600.0


def grow(state: State, out: Decision, pool: Pool, shares: Shares, entry: Entry, *, others_wait: bool) -> None:
    """Just after a checkpoint, so that even a job which cannot save on request loses next to nothing."""
    job, attempt = entry.job, entry.job.attempt
    if attempt is None or attempt.order.stop or any(rank.status.has_ended for rank in attempt.ranks):
        return
    if attempt.started_at > (settled := out.now - _settle_s(job, out.now)):
        return
    allowed = shares.most_ranks(job.wanted.project, entry.need, entry.charge)
    found = None if others_wait else _into_idle(state, pool, entry, allowed, settled)
    if found := found or _into_share(pool, shares, entry, allowed, out.now):
        size = sum(share[TASKS] for share in found.claim.shares.values())
        preemption.carry_out(state, out, job, found.victims)
        why = StopReason("growing", f"there is room to grow from {len(attempt.ranks)} to {changes.count(size, 'rank')}")
        graceful_stop.ask(state, out, job, why, Claim(found.claim.shares, [*found.claim.tokens, attempt.token]))
        pool.floor.set_aside(found.claim.shares, lendable=False)


def _into_idle(state: State, pool: Pool, entry: Entry, allowed: int, settled: float) -> Eviction | None:
    need = entry.need
    lots = (lot for lot in pool.floor.lots.values() if need.selects(lot.kind.info))
    if not (roomy := [lot for lot in lots if need.stretched(lot.room).capacity(need.bundle)]):
        return None
    newcomers = {name for lot in roomy for name in lot.names if state.nodes[name].since > settled}
    vacancy = Vacancy(pool.floor, need, without={*newcomers, *entry.job.suspects} - entry.ranks.keys())
    vacancy.change(entry.ranks)
    size = min(placement.most(need, vacancy.offers()), allowed)
    return Eviction([], Claim(vacancy.shares(size), [])) if _is_worthwhile(entry, size) else None


def _into_share(pool: Pool, shares: Shares, entry: Entry, allowed: int, now: float) -> Eviction | None:
    """As far as its project is owed, at the cost of those who have borrowed that."""
    need, project = entry.need, entry.job.wanted.project
    if len(shares.terms) < 2 or need.main not in need.bundle:
        return None
    owed = shares.entitled[project][need.main] - shares.used(project).get(need.main, 0) + entry.charge[need.main]
    if not _is_worthwhile(entry, size := min(allowed, int(owed // need.bundle[need.main]))):
        return None
    return preemption.plan(pool, shares, replace(entry, need=need.at_least(size)), now)


def _is_worthwhile(entry: Entry, size: int) -> bool:
    ranks = len(entry.job.attempts[-1].ranks)
    return size > ranks and (size == entry.need.most or (size - ranks) * 10 >= ranks)


def _settle_s(job: Job, now: float) -> float:
    """How long an attempt, and a node, must have lasted. Each recent growth doubles it, so that the job cannot flap."""
    recent = (attempt for attempt in job.attempts if attempt.ended_at and now - attempt.ended_at < _RECENT_S)
    growths = sum(attempt.yielded is not None and attempt.yielded.cause == "growing" for attempt in recent)
    return float(min(_LONGEST_SETTLE_S, _SETTLE_S * 2**growths))
