"""The room that is kept for the first job in line, and for how long others may borrow it."""

from dataclasses import dataclass
from itertools import chain

from fleet.core.index import Index, Pool
from fleet.core.scheduler import placement
from fleet.core.scheduler.fitting import TASKS, Need
from fleet.core.scheduler.node_groups import Floor, Vacancy
from fleet.model import limits, resources
from fleet.model.resources import Resources

BLIND_LOAN_S = 900.0
"""When nobody can tell when the holder will start, jobs this short may still go ahead. They delay it by no more."""

_WIDENS_EVERY_S = 300.0


@dataclass(frozen=True)
class Hold:
    shares: dict[str, Resources]
    starts_by: float | None
    """Known if the time limits of running jobs are enough to make room."""


def plan(index: Index, pool: Pool, need: Need, now: float, waited_s: float) -> Hold:
    if pool.ends or pool.stopping:
        vacancy = Vacancy(pool.floor, need)
        for end, job_id in chain(((now, job_id) for job_id in sorted(pool.stopping)), pool.ends):
            vacancy.change(index.entries[job_id].ranks)
            if vacancy.fits():
                return Hold(vacancy.shares(), end)
    return Hold(_nearest(pool.floor, need, waited_s), None)


def _nearest(floor: Floor, need: Need, waited_s: float) -> dict[str, Resources]:
    """The nodes that are closest to empty. One may have a job that never ends, so the longer the wait, the more."""
    kinds = floor.usable(need)
    if need.helpers:
        return {name: {**kind.info.resources, TASKS: limits.TASKS_PER_NODE} for kind in kinds for name in kind.names}
    left, shares = need.least << min(int(waited_s / _WIDENS_EVERY_S), 20), {}
    lots = [lot for lot in floor.lots.values() if lot.kind in kinds]
    lots.sort(key=lambda lot: (-need.slots(lot.room), -lot.room.free.get(need.main, 0), lot.names[0]))
    for lot in lots:
        for name in lot.names:
            count = min(need.slots(lot.kind.empty), need.least, left)
            shares[name], left = resources.add({}, placement.share_of(need.bundle), count), left - count
            if not left:
                return shares
    return shares
