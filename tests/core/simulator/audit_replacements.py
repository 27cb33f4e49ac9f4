"""The invariants of live recovery: who is replaced, whose word counts, and what it costs."""

from collections import defaultdict

from fleet.model import commands, features
from fleet.model.failures import HANG
from tests.core.simulator.rank import pid_of


class ReplacementAudit:
    def __init__(self, world):
        self._world = world
        self.processes = {}
        """By token, rank and generation."""
        self._joining = defaultdict(set)
        """For each attempt, the replacements that the coordinator has not heard to have their state."""
        self._generations = defaultdict(dict)
        self._charged = {}
        """For each attempt, its job's failures when it last trained, and the kinds of failure since."""

    def process_started(self, run):
        token = run.attempt.token
        assert (token, run.rank, run.generation) not in self.processes, "a rank was started twice"
        self.processes[token, run.rank, run.generation] = run
        running = (each for each in self._world.runs() if each.state == "running" and each.attempt.token == token)
        assert sum(each.rank == run.rank and self._is_ordered(each) for each in running) <= 1, "a rank runs twice"

    def _is_ordered(self, run):
        """Whether its node would keep it, if it read its orders now."""
        order = self._world.redis.orders.get(run.attempt.worker.incarnation, {}).get(run.attempt.token)
        return order is not None and order.generation == run.attempt.plan.attempt.generation

    def step(self, decision, state):
        for write in decision.writes:
            if isinstance(write, commands.OpenAttempt) and write.plan.attempt.role == "gang":
                self._charged[write.plan.attempt.token] = decision.jobs[write.plan.job_id].failures, set()
            elif isinstance(write, commands.UpdatePlan):
                self._replace(decision.jobs[write.plan.job_id], write.plan.attempt, state)
        for job in decision.jobs.values():
            if job.attempt and job.attempt.recovery:
                self._check_processes(job.attempt, state)
            for attempt in job.attempts[-2:]:
                if attempt.recovery and attempt.token in self._charged:
                    self._check_cost(job, attempt)

    def _replace(self, job, planned, state):
        token, known = planned.token, self._generations[planned.token]
        assert job.attempt.replaces_ranks, "a rank was replaced in a gang that has a worker of the first release"
        assert self._world.work[job.id].recovery == "offered", "a rank was replaced in a job that cannot take it"
        made = [each for each in job.attempt.recovery.replacements if each.generation > known.get(each.rank, 0)]
        for each in made:
            former = self.processes.get((token, each.rank, known.get(each.rank, 0)))
            if former and former.is_healthy and not former.has_stalled and each.rank not in self._joining[token]:
                assert each.cause.type == "NodeLost", "a survivor was replaced"
                assert each.cause.node == each.former_node, "a survivor was replaced"
            node, known[each.rank] = state.nodes[each.node], each.generation
            assert features.LIVE_RECOVERY in node.info.features
            assert node.info.pool == job.spec.pool, "a rank moved to another pool"
            is_closed = node.info.ailment or node.info.problem or node.info.leaving
            is_closed = is_closed or (node.closure and node.closure.kind == "drained")
            assert each.node == each.former_node or not is_closed, "a rank moved to a closed node"
            self._charged[token][1].add(each.cause.kind)
        self._joining[token] = {each.rank for each in made}
        assert len(self._joining[token]) < len(planned.ranks), "every rank was replaced"

    def _check_processes(self, attempt, state):
        recovery, orders = attempt.recovery, self._world.redis.orders
        assert len(recovery.replacements) <= 50, "the record grows with each replacement"
        for number, rank in enumerate(attempt.ranks):
            generation = attempt.generation_of(number)
            run = self.processes.get((attempt.token, number, generation))
            assert rank.pid in (None, pid_of(number, generation)), "a replaced process's claim was accepted"
            if not rank.status.is_lost:
                order = orders[state.nodes[rank.node].info.incarnation].get(attempt.token)
                assert order, "a node lost its order while it had a rank"
                assert order.generation == attempt.generation, "a node was not told of a replacement"
                assert not (rank.status.has_ended and run and run.state == "running"), "another's exit was accepted"
            if number in self._joining[attempt.token] and number not in recovery.joining and not recovery.is_given_up:
                assert self._world.gangs[attempt.token].generation >= generation, "a recovery ended too soon"
                self._joining[attempt.token].remove(number)
        for failure in [] if recovery.is_given_up else attempt.failures:
            if failure.kind == "process" and failure.type != HANG:
                run = self.processes[attempt.token, failure.rank, attempt.generation_of(failure.rank)]
                assert run.failed, "a replaced process's failure was accepted"

    def _check_cost(self, job, attempt):
        """`Audit` checks that no more is spent than the job's own failures explain. This checks for no less."""
        before, kinds = self._charged[attempt.token]
        if attempt.ended_at is not None:
            if not kinds and attempt.recovery.blamed_rank is not None:  # It ends for a failure that was paid for.
                before -= 1
            kinds |= {failure.kind for failure in attempt.failures}
            del self._charged[attempt.token]
        elif attempt.recovery.joining or attempt.failures or attempt.order.stop:
            return
        else:
            self._charged[attempt.token] = job.failures, set()
        if kinds == {"process"} and attempt.yielded is None and not job.outcome:
            assert job.failures > before, "a failure spent nothing of max_failures"
        elif "process" not in kinds:
            assert job.failures <= before, "a node's fault spent max_failures"
