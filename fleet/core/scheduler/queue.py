"""Decides which jobs start next, in one pass over each pool's queue.

First come jobs within their project's quota, then higher priorities, then the project and the sweep that are using
least of their share, then the earliest. A job that cannot start preempts others if it may. Failing that, resources are
held for it, which later jobs may use only if their time limits will end them first.
"""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from fleet.core import changes, index, lifecycle, sweeps
from fleet.core.index import CLAIMING, HOLDING, WAITING, JobEntry, JobGroup, Pool
from fleet.core.scheduler import backfill, elastic, placement, preemption, wait_reasons
from fleet.core.scheduler.fair_share import FairShares
from fleet.core.scheduler.fitting import TASKS, Offer
from fleet.core.scheduler.node_groups import NodeType, could_ever_hold
from fleet.core.scheduler.wait_reasons import Wait
from fleet.model import resources
from fleet.model.commands import Decision
from fleet.model.errors import blaming
from fleet.model.failures import Failure
from fleet.model.jobs import Job
from fleet.model.state import State

_STARTS_AT_ONCE = 4096
"""The most ranks that one commit starts, so that no commit outlasts the leader's lease."""


def schedule(state: State, out: Decision) -> None:
    state.replan = False
    indexed = index.of(state)
    indexed.refresh()
    for entry in sorted(indexed.driverless.values(), key=lambda entry: entry.job.sequence):
        with blaming(entry.job.id):
            lifecycle.start_driver(state, out, entry.job)
    held_up: set[str] = set()
    for pool in list(indexed.pools.values()):
        while (queue_pass := _Pass(state, out, pool)).run():
            pass
        wait_reasons.publish(state, out, pool, queue_pass.shares, queue_pass.waits)
        held_up |= queue_pass.held_up
    if not state.replan:
        for sweep in filter(None, map(state.jobs.get, indexed.trials.keys() - held_up)):
            changes.clear_warnings(out, sweep, "trials are held up")


class _Pass:
    def __init__(self, state: State, out: Decision, pool: Pool) -> None:
        self._state, self._out, self._pool, self._nodes = state, out, pool, pool.nodes
        self._index = index.of(state)
        self._index.refresh()
        self.shares = FairShares(state, pool)
        self.waits: list[Wait] = []
        self.held_up: set[str] = set()
        """The sweeps that have trials which no present node can take."""
        self._holders: dict[NodeType, str] = {}
        """For each type of node, the job that has a hold on it."""
        self._backfill_s: float | None = None
        """The longest time limit with which a job may use held resources."""
        self._limited: dict[tuple[str, str], str] = {}
        self._stages = Counter(group.stage for group in pool.job_groups.values())
        self._again = False

    def run(self) -> bool:
        """Returns whether another pass is needed."""
        heap = [(self._sort_key(group), group) for group in self._pool.job_groups.values()]
        heapq.heapify(heap)
        while heap:
            if len(self._out.sends) >= _STARTS_AT_ONCE:
                self._state.replan, self._again = True, False
                break
            key, group = heapq.heappop(heap)
            # Starting a job can only move groups back, so a stale key need not be corrected until it is popped.
            if group.jobs and (self._sort_key(group) != key or self._schedule_group(group)) and group.jobs:
                heapq.heappush(heap, (self._sort_key(group), group))
        if not (self._again or heap):
            self._grow()
        self._nodes.end_pass()
        return self._again

    def _grow(self) -> None:
        """Grow elastic jobs. This comes last, because waiting jobs have the first call on free resources."""
        growable, self._pool.growable = self._pool.growable, {}
        for entry in filter(None, map(self._index.entries.get, growable)):
            wanted = bool(self._holders.keys() & self._nodes.usable(entry.demand))
            with blaming(entry.job.id):
                elastic.grow(self._state, self._out, self._pool, self.shares, entry, others_wait=wanted)

    def _sort_key(self, group: JobGroup) -> tuple[Any, ...]:
        shares, project = self.shares, group.project
        guaranteed = shares.within_quota(project, group.demand, {} if group.stage == CLAIMING else group.demand.total)
        if group.stage == CLAIMING and shares.terms[project].quota:
            # Otherwise a victim within the same project's quota would get its resources back.
            guaranteed |= _has_preempted(self._index.entries[group.jobs[0][1]].job)
        used = (shares.share_used(project), shares.share_used(project, group.sweep)) if group.stage == WAITING else ()
        return not guaranteed, -group.priority, group.stage, used, group.jobs[0]

    def _schedule_group(self, group: JobGroup) -> bool:
        """Try to start the group's first job. Returns whether any job has left the group."""
        with blaming(group.jobs[0][1]):
            return self._schedule_first(group)

    def _schedule_first(self, group: JobGroup) -> bool:
        entry = self._index.entries[group.jobs[0][1]]
        job, demand = entry.job, entry.demand
        if job.claim:
            return self._start_claimed(group, entry)
        if group.placeable[0] != self._nodes.version:
            group.placeable = self._nodes.version, self._nodes.could_hold(demand)
        if not group.placeable[1]:
            return self._handle_unplaceable(group, job)
        if wait := self._wait_for_limit(group, job):
            never_fits = bool(self.shares.past_limit(group.project, demand, demand.total, alone=True))
            return self._fail_or_wait(wait, fails=job.gives_up and never_fits, lasting=never_fits)
        if self._start(entry) or self._preempt(entry):
            return True
        if self._may_backfill(group):
            shortest = self._index.entries[group.timed[0][2]]
            if self._start(shortest, backfilling=True) or self._preempt(shortest, backfilling=True):
                return True
        return self._hold(group, entry)

    def _may_backfill(self, group: JobGroup) -> bool:
        return bool(group.timed and self._backfill_s and group.timed[0][0] <= self._backfill_s)

    def _start_claimed(self, group: JobGroup, entry: JobEntry) -> bool:
        job, claim = entry.job, entry.job.claim
        assert claim
        making_way = [job_id for token in claim.tokens for job_id in self._index.tokens.get(token, ())]
        if job.attempt is None and not self.shares.past_limit(group.project, group.demand, {}):
            # It goes ahead of a job that has a hold only on the nodes that it has claimed, unless those are gone.
            confined = self._stages[HOLDING] > 0
            least = _claimed_ranks(job) if making_way and _has_preempted(job) else 0
            backfilling = _has_preempted(job) and self._may_backfill(group)
            if confined and self._start(entry, backfilling=backfilling, within=sorted(claim.shares), least=least):
                return True
            if not (confined and making_way) and self._start(entry, backfilling=backfilling, least=least):
                return True
        if making_way:
            own = placement.footprint([r for ranks in entry.ranks.values() for r in ranks if not r.status.has_ended])
            owed = {name: resources.add(share, own.get(name, {}), -1) for name, share in claim.shares.items()}
            self._nodes.reserve({name: _positive(share) for name, share in owed.items()}, allow_backfill=False)
            self.waits.append(wait_reasons.claiming(group, job, making_way))
            return False
        # The claimed resources were lost with their node, or went to a higher priority. The job keeps its turn.
        job.claim, job.holding_since, self._again = None, self._out.now, True
        changes.reindex(self._state, self._out, job)
        return True

    def _wait_for_limit(self, group: JobGroup, job: Job) -> Wait | None:
        """The wait, if the project's limit blocks the job. Its later jobs then wait too, or they could starve it."""
        demand, project = group.demand, group.project
        if not (limit := self.shares.terms[project].limit):
            return None
        if self.shares.past_limit(project, demand, demand.total, alone=True):
            return wait_reasons.limited(group, job, limit, None, alone=True)
        ahead = next((self._limited[project, name] for name in demand.total if (project, name) in self._limited), None)
        for name in (past := self.shares.past_limit(project, demand, demand.total)):
            self._limited.setdefault((project, name), job.id)
        return wait_reasons.limited(group, job, limit, ahead, alone=False) if past or ahead else None

    def _start(self, entry: JobEntry, *, backfilling: bool = False, within: Sequence[str] = (), least: int = 0) -> bool:
        job, demand, nodes = entry.job, entry.demand, self._nodes

        def offered(without: Sequence[str]) -> list[Offer]:
            preferred = within or _nodes_with_checkpoint(job)
            found = nodes.offers(demand, backfilling=backfilling, preferred=preferred, without=without)
            return [offer for offer in found if offer.preferred or not within]

        offers = offered(())
        if (size := placement.max_ranks(demand, offers)) < max(1, least):
            return False
        # Avoid the nodes that the job has failed on. If it needs some, those of the oldest failures come back first.
        for oldest in range(len(job.suspects)):
            others = offered(job.suspects[oldest:])
            if fewer := placement.max_ranks(demand, others):
                offers, size = others, fewer
                break
        if size > demand.min_ranks:
            # A quota puts it before others' claims, but only for as much as the quota covers.
            project, rivals = job.wanted.project, self._stages[CLAIMING] > bool(job.claim)
            in_quota = rivals and self.shares.within_quota(project, demand, {} if job.claim else demand.total)
            allowed = self.shares.most_ranks(project, demand, entry.charge, in_quota=in_quota)
            # A job that has preempted gets no more than it claimed, or it could end up over its share.
            size = max(demand.min_ranks, min(size, allowed, _claimed_ranks(job) if _has_preempted(job) else size))
        assignment = placement.assign(demand, offers, size)
        assert assignment
        if backfilling:
            ahead = next(iter(self._holders.values()))
            changes.log(self._out, job, f"goes ahead of job {ahead}, since its time limit is short enough")
        ranks = placement.ranks_of(demand, assignment, lambda name: nodes.free_on(name, backfilling=backfilling))
        lifecycle.start(self._state, self._out, job, ranks)
        self._index.refresh()
        self._again |= bool(self.waits)
        return True

    def _handle_unplaceable(self, group: JobGroup, job: Job) -> bool:
        nodes = self._state.nodes
        wait = wait_reasons.unplaceable(self._state, group, job, self._pool)
        fails = job.gives_up and bool(nodes) and not could_ever_hold(nodes.values(), self._pool.name, group.demand)
        return self._fail_or_wait(wait, fails=fails, lasting=bool(nodes))

    def _fail_or_wait(self, wait: Wait, *, fails: bool, lasting: bool) -> bool:
        job = wait.job
        if fails:
            problem = wait.reason.removesuffix(wait_reasons.WAITS_FOR_MORE)
            lifecycle.conclude(job, "failed", Failure("setup", "Unplaceable", problem))
            changes.reindex(self._state, self._out, job)
            return True
        if lasting:
            sweeps.warn(self._state, self._out, job, wait.reason)
            if job.wanted.trial:
                self.held_up.add(job.wanted.trial.sweep)
        self.waits.append(wait)
        return False

    def _preempt(self, entry: JobEntry, *, backfilling: bool = False) -> bool:
        plan = preemption.choose_victims(self._pool, self.shares, entry, self._out.now, backfilling=backfilling)
        if plan is None:
            return False
        job = entry.job
        preemption.stop_victims(self._state, self._out, job, plan.victims)
        job.claim, self._again = plan.claim, True
        self._nodes.reserve(plan.claim.shares, allow_backfill=False)
        changes.reindex(self._state, self._out, job)
        return True

    def _hold(self, group: JobGroup, entry: JobEntry) -> bool:
        job, demand, nodes, now = entry.job, entry.demand, self._nodes, self._out.now
        node_types = nodes.usable(demand)
        ahead = next((self._holders[node_type] for node_type in node_types if node_type in self._holders), None)
        if all(node_type in self._holders for node_type in node_types):
            self.waits.append(wait_reasons.blocked(group, job, ahead, None))
            return False
        hold = backfill.plan_hold(self._index, self._pool, demand, now, now - (job.holding_since or now))
        idles = any(nodes.free_on(name).amounts.get(demand.main_resource, 0) > 0 for name in hold.shares)
        # A project under its share keeps its turn, or a larger one would overtake it whenever one of its jobs ended.
        owed = len(self.shares.terms) > 1 and self.shares.share_used(group.project) < 1
        if (idles or owed) and job.holding_since is None:
            job.holding_since, self._again = now, True
            changes.log(self._out, job, "it is first in line, so room is kept for it as other jobs end")
            changes.reindex(self._state, self._out, job)
        nodes.reserve(hold.shares, allow_backfill=True)
        self._holders = dict.fromkeys(node_types, job.id) | self._holders
        backfill_s = backfill.UNTIMED_BACKFILL_S if hold.starts_by is None else hold.starts_by - now
        self._backfill_s = min(backfill_s, math.inf if self._backfill_s is None else self._backfill_s)
        self.waits.append(wait_reasons.blocked(group, job, ahead, hold.starts_by))
        return False


def _has_preempted(job: Job) -> bool:
    """Whether the job's claim is to other jobs' resources, and not only to its own last attempt's."""
    return bool(job.claim and not (job.attempts and job.claim.tokens == [job.attempts[-1].token]))


def _claimed_ranks(job: Job) -> int:
    """How many ranks its claim is for."""
    return sum(share[TASKS] for share in job.claim.shares.values()) - len(job.wanted.helpers) if job.claim else 0


def _positive(share: resources.Resources) -> resources.Resources:
    return {name: amount for name, amount in share.items() if amount > 0}


def _nodes_with_checkpoint(job: Job) -> list[str]:
    """The nodes that hold the snapshot that it would resume from, or that last wrote or read the checkpoint."""
    if job.snapshots and job.snapshots.kept:
        return sorted({name for share in job.snapshots.kept[-1].shares for name in share.holders})
    if (point := job.resume_point) is None:
        return []
    users = (attempt for attempt in job.attempts[-3:] if attempt.commits or attempt.resume_from == point)
    return sorted({rank.node for attempt in list(users)[-1:] for rank in attempt.ranks})
