"""Growing an elastic gang. Shrinking needs nothing of its own: each attempt starts with as many ranks as fit."""

from fleet.core import placement, story, yielding
from fleet.core.floor import Vacancy
from fleet.core.index import Entry, Pool
from fleet.core.shares import Shares
from fleet.model.commands import Decision
from fleet.model.state import Claim, Job, State, Yield

_SETTLE_S = 5.0
_RECENT_S = 1800.0
_LONGEST_SETTLE_S = 600.0


def grow(state: State, out: Decision, pool: Pool, shares: Shares, entry: Entry) -> None:
    """Just after a checkpoint, so that even a job which cannot save on request loses next to nothing."""
    job, need, attempt = entry.job, entry.need, entry.job.attempt
    if attempt is None or attempt.order.stop or any(rank.state == "exited" for rank in attempt.ranks):
        return
    settled = out.now - _settle_s(job, out.now)
    lots = (lot for lot in pool.floor.lots.values() if need.selects(lot.kind.info))
    roomy = [lot for lot in lots if need.stretched(lot.room).capacity(need.bundle)]
    if attempt.started_at > settled or not roomy:
        return
    newcomers = {name for lot in roomy for name in lot.names if state.nodes[name].since > settled}
    vacancy = Vacancy(pool.floor, need, without={*newcomers, *job.suspects} - entry.ranks.keys())
    vacancy.change(entry.ranks)
    size = min(placement.most(need, vacancy.offers()), shares.most_ranks(job.wanted.project, need, entry.charge))
    if (gain := size - len(attempt.ranks)) > 0 and (size == need.most or gain * 10 >= len(attempt.ranks)):
        claim = Claim(vacancy.shares(size), [attempt.token])
        why = Yield("growing", f"there is room to grow from {len(attempt.ranks)} to {story.count(size, 'rank')}")
        yielding.ask(state, out, job, why, claim)
        pool.floor.set_aside(claim.shares, lendable=False)


def _settle_s(job: Job, now: float) -> float:
    """How long an attempt, and a node, must have lasted. Each recent growth doubles it, so that the job cannot flap."""
    recent = (attempt for attempt in job.attempts if attempt.ended_at and now - attempt.ended_at < _RECENT_S)
    growths = sum(attempt.yielded is not None and attempt.yielded.cause == "growing" for attempt in recent)
    return float(min(_LONGEST_SETTLE_S, _SETTLE_S * 2**growths))
