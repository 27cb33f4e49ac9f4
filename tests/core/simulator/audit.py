"""The invariants, checked after every commit against what really happened in the simulated world."""

from collections import Counter, defaultdict

from fleet.core import decide
from fleet.core.index import Index
from fleet.model import commands, events
from fleet.model.resources import GPU, UNIT
from tests.core.simulator.audit_checkpoints import CheckpointAudit
from tests.core.simulator.audit_replacements import ReplacementAudit
from tests.core.simulator.audit_scheduling import SchedulingAudit, contents


class Audit:
    def __init__(self, world):
        self._world = world
        self.checkpoints = CheckpointAudit(world)
        self.scheduling = SchedulingAudit(world)
        self.replacements = ReplacementAudit(world)
        self.may_linger = self.checkpoints.may_linger
        self.finished = {}
        self.concluded = set()
        self._held = {}
        self._cancelled = set()
        self._open = {}
        self._hosts = defaultdict(set)
        self._own = defaultdict(set)

    def own_failure(self, plan, kind, occasion):
        self._own[plan.job_id, kind].add((plan.attempt.token, occasion))

    def step(self, batch, decision, state):
        self._note_requests(batch)
        self._attempts(decision, state)
        self._bookings(state)
        self._exits(state)
        for job in decision.jobs.values():
            self._job(job)
        self.checkpoints.step(decision, state)
        self.scheduling.step(decision, state)
        self.replacements.step(decision, state)
        self._reload(decision, state)

    def all_work_ended(self):
        stuck = {job.id: (job.state, job.reason) for job in self._world.redis.load().jobs.values()}
        assert self.finished.keys() == self._world.work.keys(), f"work did not end once faults stopped: {stuck}"

    def nothing_is_left(self):
        redis = self._world.redis
        state = redis.load()
        assert not any(node.used or node.tasks or any(node.gpu_used) for node in state.nodes.values())
        assert not redis.plans, "a plan outlived its attempt"
        assert not any(redis.orders.values()), "an order outlived its attempt"
        assert not self._world.runs(), "a node still holds an attempt"
        for job in self.finished.values():
            self.checkpoints.left_by(job)

    def _note_requests(self, batch):
        for event in batch:
            if isinstance(event, events.Submitted):
                self._held[event.job.id] = False
            elif isinstance(event, events.Requested) and event.job_id in self._held:
                self._held[event.job_id] = event.action != "resume"
                if event.action == "cancel":
                    self._cancelled.add(event.job_id)

    def _attempts(self, decision, state):
        for write in decision.writes:
            if isinstance(write, commands.CloseAttempt):
                del self._open[write.token]
            elif isinstance(write, commands.ClearOrders):
                self._hosts[write.incarnation].clear()
            elif isinstance(write, commands.SetOrder):
                assert write.token in self._hosts[write.incarnation], "a node was given an attempt that is not its own"
            elif isinstance(write, commands.UpdatePlan):
                assert write.plan.attempt.token in self._open, "a closed attempt was given a plan"
                for rank in write.plan.attempt.ranks:
                    self._hosts[state.nodes[rank.node].info.incarnation].add(write.plan.attempt.token)
                _check_gang(write.plan.spec, write.plan.attempt.ranks)
            elif isinstance(write, commands.OpenAttempt):
                plan, attempt = write.plan, write.plan.attempt
                assert (plan.job_id, attempt.role) not in self._open.values(), "a job has two open attempts"
                self._open[attempt.token] = plan.job_id, attempt.role
                for rank in attempt.ranks:
                    self._hosts[state.nodes[rank.node].info.incarnation].add(attempt.token)
                if attempt.role == "gang":
                    assert plan.job_id not in self._cancelled, "a cancelled job started"
                    assert not self._held[plan.job_id], "a paused job started"
                    _check_gang(plan.spec, attempt.ranks)
        for send in decision.sends:
            if isinstance(send, commands.StartRank):
                assert send.token in self._open, "a task was sent for no open attempt"

    def _bookings(self, state):
        live = [attempt for job in state.jobs.values() for attempt in job.live]
        assert {attempt.token for attempt in live} == self._open.keys()
        ranks = [rank for attempt in live for rank in attempt.ranks if not rank.status.has_ended]
        assert all(state.nodes[rank.node].state == "ready" for rank in ranks), "a rank is on a node that has gone"
        for name, node in state.nodes.items():
            here = [rank for rank in ranks if rank.node == name]
            used, cards = Counter(), [0] * len(node.info.gpus)
            for rank in here:
                used.update(rank.resources)
                for card in rank.gpus:
                    cards[card] += min(rank.resources[GPU], UNIT)
            assert (node.used, node.gpu_used, node.tasks) == (used, cards, len(here)), "bookings differ from ranks"
            assert used <= Counter(node.info.resources), "a node is overbooked"
            assert max(cards, default=0) <= UNIT, "a GPU is overbooked"

    def _exits(self, state):
        """Resources are released only when the process has gone, or its node has been dismissed."""
        redis = self._world.redis
        running = {rank for job in state.jobs.values() for attempt in job.live for rank in _running(attempt)}
        for run in self._world.runs():
            token, worker = run.attempt.token, run.attempt.worker
            order = redis.orders.get(worker.incarnation, {}).get(token)
            if run.state == "running" and order and order.generation == run.attempt.plan.attempt.generation:
                assert (token, run.rank) in running, "a running rank holds no reservation"

    def _job(self, job):
        assert job.id not in self.finished, "a finished job changed"
        own = len(self._own[job.id, "process"])
        # Until a recovery is over, the loss of a node may yet explain the failure that began it.
        doubtful = bool(job.attempt and job.attempt.recovery and job.attempt.recovery.joining)
        assert 0 <= job.failures <= own + doubtful, "max_failures was spent on what was not the job's failure"
        budget = job.spec.max_failures
        assert job.outcome or budget == -1 or job.failures <= budget, "a job outlived its max_failures"
        if job.outcome and job.attempt is None:
            self.concluded.add(job.id)
        if job.finished_at is None:
            return
        self.finished[job.id] = job
        assert not job.live, "a job finished while it had processes"
        if job.state == "cancelled":
            endings = [self._world.redis.job(other).state for other in job.spec.after_failure]
            assert job.id in self._cancelled or endings in (["succeeded"], ["cancelled"])
        elif job.state == "failed":
            excused = self._own[job.id, "setup"] or job.error.type == "StorageError" or self.scheduling.excuses(job)
            if job.error.local:  # Only a job that no node has ever been able to start, or only its callbacks.
                assert job.error.rank is None or not any(all(r.pid for r in each.ranks) for each in job.attempts)
                excused = True
            assert excused or 0 <= budget < own, "a job failed within its max_failures"
            assert job.error.type != "ValueError" or job.error.traceback, "the job's error has lost its traceback"
        else:
            last, processes = job.attempts[-1], self.replacements.processes
            assert all((last.token, rank, last.generation_of(rank)) in processes for rank in range(len(last.ranks)))
            is_broken = self._world.gangs[last.token].is_broken
            assert not is_broken or self._own[job.id, "process"], "a broken gang succeeded"

    def _reload(self, decision, state):
        loaded = self._world.redis.load()
        stored = loaded.jobs, loaded.nodes, loaded.projects
        assert stored == (state.jobs, state.nodes, state.projects), "a change was not stored"
        loaded.index = Index(loaded, decision.now)
        assert contents(state.index) == contents(loaded.index), "the index differs from one made afresh"
        idle = not state.replan and all(when > decision.now for when in state.due.values())
        if idle:
            # A successor looks at everything afresh, so it finds whatever this leader has overlooked.
            fresh = commands.Decision(decision.now, "")
            loaded.due = dict.fromkeys(loaded.jobs, decision.now)
            decide(loaded, events.Tick(), fresh)
            assert (fresh.writes, fresh.sends) == ([], []), "the core slept on work that was ready"


def _running(attempt):
    return [(attempt.token, number) for number, rank in enumerate(attempt.ranks) if not rank.status.has_ended]


def _check_gang(spec, ranks):
    assert (spec.min_workers or spec.workers) <= len(ranks) <= spec.workers, "part of a gang was placed"
    assert [rank.resources for rank in ranks] == spec.bundles(len(ranks))
    assert all(len(set(rank.gpus)) == -(-spec.gpus_per_worker // 1) for rank in ranks)
    nodes = len({rank.node for rank in ranks})
    assert nodes == {"STRICT_PACK": 1, "STRICT_SPREAD": len(ranks)}.get(spec.placement, nodes)
    assert not spec.workers_per_node or set(Counter(rank.node for rank in ranks).values()) == {spec.workers_per_node}
