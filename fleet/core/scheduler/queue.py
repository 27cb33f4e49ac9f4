"""Who goes next, in one pass over each pool's queue.

First come jobs within their project's quota, then higher priorities, then the project and the sweep that are using
least of their share, then the earliest. A job that cannot start displaces others if it may. Failing that, room is held
for it, which later jobs may borrow only if they will be gone in time.
"""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from fleet.core import changes, index, lifecycle, sweeps
from fleet.core.index import CLAIMING, HOLDING, WAITING, Entry, Lane, Pool
from fleet.core.scheduler import backfill, elastic, placement, preemption, wait_reasons
from fleet.core.scheduler.fair_share import Shares
from fleet.core.scheduler.fitting import TASKS
from fleet.core.scheduler.node_groups import Kind, could_ever_hold
from fleet.core.scheduler.wait_reasons import Wait
from fleet.model import resources
from fleet.model.commands import Decision
from fleet.model.errors import blaming
from fleet.model.failures import Failure
from fleet.model.jobs import Job
from fleet.model.state import State

_STARTS_AT_ONCE = 4096
"""Ranks. More wait for the next commit, so that none outlasts the leader's lease."""


def admit(state: State, out: Decision) -> None:
    state.replan = False
    known = index.of(state)
    known.refresh()
    for entry in sorted(known.driverless.values(), key=lambda entry: entry.job.sequence):
        with blaming(entry.job.id):
            lifecycle.start_driver(state, out, entry.job)
    held_up: set[str] = set()
    for pool in list(known.pools.values()):
        while (turn := _Pass(state, out, pool)).run():
            pass
        wait_reasons.publish(state, out, pool, turn.shares, turn.waits)
        held_up |= turn.held_up
    if not state.replan:
        for sweep in filter(None, map(state.jobs.get, known.trials.keys() - held_up)):
            changes.withdraw(out, sweep, "trials are held up")


class _Pass:
    def __init__(self, state: State, out: Decision, pool: Pool) -> None:
        self._state, self._out, self._pool, self._floor = state, out, pool, pool.floor
        self._index = index.of(state)
        self._index.refresh()
        self.shares = Shares(state, pool)
        self.waits: list[Wait] = []
        self.held_up: set[str] = set()
        """The sweeps that have trials which no present node can take."""
        self._holders: dict[Kind, str] = {}
        self._loan_s: float | None = None
        """How long what is held may be borrowed for."""
        self._limited: dict[tuple[str, str], str] = {}
        self._stages = Counter(lane.stage for lane in pool.lanes.values())
        self._again = False

    def run(self) -> bool:
        """Says whether what it has done calls for another pass."""
        heap = [(self._standing(lane), lane) for lane in self._pool.lanes.values()]
        heapq.heapify(heap)
        while heap:
            if len(self._out.sends) >= _STARTS_AT_ONCE:
                self._state.replan, self._again = True, False
                break
            standing, lane = heapq.heappop(heap)
            # Starting a job only ever lowers a standing, so the stale ones need no looking at until they come up.
            if lane.jobs and (self._standing(lane) != standing or self._serve(lane)) and lane.jobs:
                heapq.heappush(heap, (self._standing(lane), lane))
        if not (self._again or heap):
            self._grow()
        self._floor.end_pass()
        return self._again

    def _grow(self) -> None:
        """Once all who wait have had their turn, since they come first."""
        growable, self._pool.growable = self._pool.growable, {}
        for entry in filter(None, map(self._index.entries.get, growable)):
            wanted = bool(self._holders.keys() & self._floor.usable(entry.need))
            with blaming(entry.job.id):
                elastic.grow(self._state, self._out, self._pool, self.shares, entry, others_wait=wanted)

    def _standing(self, lane: Lane) -> tuple[Any, ...]:
        shares, project = self.shares, lane.project
        guaranteed = shares.within_quota(project, lane.need, {} if lane.stage == CLAIMING else lane.need.total)
        if lane.stage == CLAIMING and shares.terms[project].quota:
            # Or else a victim that its own project's quota covers would get the room back.
            guaranteed |= _took(self._index.entries[lane.jobs[0][1]].job)
        fullness = (shares.fullness(project), shares.fullness(project, lane.sweep)) if lane.stage == WAITING else ()
        return not guaranteed, -lane.priority, lane.stage, fullness, lane.jobs[0]

    def _serve(self, lane: Lane) -> bool:
        """Deal with the lane's first job. Says whether any job has left the lane."""
        with blaming(lane.jobs[0][1]):
            return self._serve_first(lane)

    def _serve_first(self, lane: Lane) -> bool:
        entry = self._index.entries[lane.jobs[0][1]]
        job, need = entry.job, entry.need
        if job.claim:
            return self._redeem(lane, entry)
        if lane.placeable[0] != self._floor.version:
            lane.placeable = self._floor.version, self._floor.could_hold(need)
        if not lane.placeable[1]:
            return self._refuse(lane, job)
        if wait := self._barred(lane, job):
            hopeless = bool(self.shares.past_limit(lane.project, need, need.total, alone=True))
            return self._turn_down(wait, fails=job.gives_up and hopeless, lasting=hopeless)
        if self._start(entry) or self._preempt(entry):
            return True
        if self._may_borrow(lane):
            shortest = self._index.entries[lane.timed[0][2]]
            if self._start(shortest, borrowing=True) or self._preempt(shortest, borrowing=True):
                return True
        return self._hold(lane, entry)

    def _may_borrow(self, lane: Lane) -> bool:
        return bool(lane.timed and self._loan_s and lane.timed[0][0] <= self._loan_s)

    def _redeem(self, lane: Lane, entry: Entry) -> bool:
        job, claim = entry.job, entry.job.claim
        assert claim
        making_way = [job_id for token in claim.tokens for job_id in self._index.tokens.get(token, ())]
        if job.attempt is None and not self.shares.past_limit(lane.project, lane.need, {}):
            # Its turn comes before a holder's only for the room that it has claimed, unless that has gone.
            confined = self._stages[HOLDING] > 0
            least, borrowing = _claimed(job) if making_way and _took(job) else 0, _took(job) and self._may_borrow(lane)
            if confined and self._start(entry, borrowing=borrowing, within=sorted(claim.shares), least=least):
                return True
            if not (confined and making_way) and self._start(entry, borrowing=borrowing, least=least):
                return True
        if making_way:
            own = placement.footprint([r for ranks in entry.ranks.values() for r in ranks if not r.status.has_ended])
            owed = {name: resources.add(share, own.get(name, {}), -1) for name, share in claim.shares.items()}
            self._floor.set_aside({name: _positive(share) for name, share in owed.items()}, lendable=False)
            self.waits.append(wait_reasons.claiming(lane, job, making_way))
            return False
        # The room has gone, with its node or to a higher priority. The job keeps its turn.
        job.claim, job.holding_since, self._again = None, self._out.now, True
        self._changed(job)
        return True

    def _barred(self, lane: Lane, job: Job) -> Wait | None:
        """By its project's limit. The project's later jobs wait behind it, or they could keep it out for ever."""
        need, project = lane.need, lane.project
        if not (limit := self.shares.terms[project].limit):
            return None
        if self.shares.past_limit(project, need, need.total, alone=True):
            return wait_reasons.limited(lane, job, limit, None, alone=True)
        ahead = next((self._limited[project, name] for name in need.total if (project, name) in self._limited), None)
        for name in (past := self.shares.past_limit(project, need, need.total)):
            self._limited.setdefault((project, name), job.id)
        return wait_reasons.limited(lane, job, limit, ahead, alone=False) if past or ahead else None

    def _start(self, entry: Entry, *, borrowing: bool = False, within: Sequence[str] = (), least: int = 0) -> bool:
        job, need, floor = entry.job, entry.need, self._floor

        def offered(without: Sequence[str]) -> list[placement.Offer]:
            found = floor.offers(need, borrowing=borrowing, liked=within or _caching(job), without=without)
            return [offer for offer in found if offer.liked or not within]

        offers = offered(())
        if (size := placement.most(need, offers)) < max(1, least):
            return False
        # If it cannot avoid them all, it goes back to those that it failed on longest ago, which may have mended.
        for oldest in range(len(job.suspects)):
            others = offered(job.suspects[oldest:])
            if fewer := placement.most(need, others):
                offers, size = others, fewer
                break
        if size > need.least:
            # A quota puts it before others' claims, but only for as much as the quota covers.
            project, rivals = job.wanted.project, self._stages[CLAIMING] > bool(job.claim)
            in_quota = rivals and self.shares.within_quota(project, need, {} if job.claim else need.total)
            allowed = self.shares.most_ranks(project, need, entry.charge, in_quota=in_quota)
            # It must not end up over its share by what it has taken from others.
            size = max(need.least, min(size, allowed, _claimed(job) if _took(job) else size))
        allotment = placement.allot(need, offers, size)
        assert allotment
        if borrowing:
            ahead = next(iter(self._holders.values()))
            changes.note(self._out, job, f"goes ahead of job {ahead}, since its time limit is short enough")
        ranks = placement.ranks_of(need, allotment, lambda name: floor.room(name, borrowing=borrowing))
        lifecycle.start(self._state, self._out, job, ranks)
        self._index.refresh()
        self._again |= bool(self.waits)
        return True

    def _refuse(self, lane: Lane, job: Job) -> bool:
        nodes = self._state.nodes
        wait = wait_reasons.unplaceable(self._state, lane, job, self._pool)
        fails = job.gives_up and bool(nodes) and not could_ever_hold(nodes.values(), self._pool.name, lane.need)
        return self._turn_down(wait, fails=fails, lasting=bool(nodes))

    def _turn_down(self, wait: Wait, *, fails: bool, lasting: bool) -> bool:
        job = wait.job
        if fails:
            problem = wait.reason.removesuffix(wait_reasons.WAITS_FOR_MORE)
            lifecycle.conclude(job, "failed", Failure("setup", "Unplaceable", problem))
            self._changed(job)
            return True
        if lasting:
            sweeps.warn(self._state, self._out, job, wait.reason)
            if job.wanted.trial:
                self.held_up.add(job.wanted.trial.sweep)
        self.waits.append(wait)
        return False

    def _preempt(self, entry: Entry, *, borrowing: bool = False) -> bool:
        if not (eviction := preemption.plan(self._pool, self.shares, entry, self._out.now, borrowing=borrowing)):
            return False
        job = entry.job
        preemption.carry_out(self._state, self._out, job, eviction.victims)
        job.claim, self._again = eviction.claim, True
        self._floor.set_aside(eviction.claim.shares, lendable=False)
        self._changed(job)
        return True

    def _hold(self, lane: Lane, entry: Entry) -> bool:
        job, need, floor, now = entry.job, entry.need, self._floor, self._out.now
        kinds = floor.usable(need)
        ahead = next((self._holders[kind] for kind in kinds if kind in self._holders), None)
        if all(kind in self._holders for kind in kinds):
            self.waits.append(wait_reasons.blocked(lane, job, ahead, None))
            return False
        hold = backfill.plan(self._index, self._pool, need, now, now - (job.holding_since or now))
        idles = any(floor.room(name).free.get(need.main, 0) > 0 for name in hold.shares)
        # Or else a project that has more would slip below this one, and ahead of it, whenever one of its jobs ended.
        owed = len(self.shares.terms) > 1 and self.shares.fullness(lane.project) < 1
        if (idles or owed) and job.holding_since is None:
            job.holding_since, self._again = now, True
            changes.note(self._out, job, "it is first in line, so room is kept for it as other jobs end")
            self._changed(job)
        floor.set_aside(hold.shares, lendable=True)
        self._holders = dict.fromkeys(kinds, job.id) | self._holders
        loan_s = backfill.BLIND_LOAN_S if hold.starts_by is None else hold.starts_by - now
        self._loan_s = min(loan_s, math.inf if self._loan_s is None else self._loan_s)
        self.waits.append(wait_reasons.blocked(lane, job, ahead, hold.starts_by))
        return False

    def _changed(self, job: Job) -> None:
        self._index.sync(job, self._out.now)
        changes.touch(self._state, self._out, job)


def _took(job: Job) -> bool:
    """Its claim is to other jobs' room, and not to its own."""
    return bool(job.claim and not (job.attempts and job.claim.tokens == [job.attempts[-1].token]))


def _claimed(job: Job) -> int:
    """How many ranks its claim is for."""
    return sum(share[TASKS] for share in job.claim.shares.values()) - len(job.wanted.helpers) if job.claim else 0


def _positive(share: resources.Resources) -> resources.Resources:
    return {name: amount for name, amount in share.items() if amount > 0}


def _caching(job: Job) -> list[str]:
    """The nodes that last wrote or read the checkpoint that it would resume from."""
    if (point := job.resume_point) is None:
        return []
    users = (attempt for attempt in job.attempts[-3:] if attempt.commits or attempt.resume_from == point)
    return sorted({rank.node for attempt in list(users)[-1:] for rank in attempt.ranks})
