"""The invariants about who runs where, and who is made to stop."""

from collections import Counter

from fleet.model import commands
from fleet.model.resources import CPU, GPU


class SchedulingAudit:
    def __init__(self, world):
        self._world = world
        self._yielded = set()
        self._closures = {}
        self._stops_in_calm = Counter()

    def step(self, decision, state):
        for write in decision.writes:
            if isinstance(write, commands.OpenAttempt):
                self._start(write.plan, state)
        self._closures = {name: node.closure for name, node in state.nodes.items()}
        for job in decision.jobs.values():
            attempt = job.attempt
            if attempt and attempt.yielded and attempt.token not in self._yielded:
                self._yielded.add(attempt.token)
                self._yield(job, attempt, decision.now, state)
        for job in state.jobs.values():
            if (attempt := job.attempt) and not attempt.order.stop and not attempt.exited:
                assert decision.now < (job.deadline or float("inf")), "a job ran on past its time limit"
                assert not any(_must_leave(job, node, decision.now) for node in _hosts(attempt, state)), "not moved"

    def excuses(self, job):
        """Whether it was right for the scheduler to fail it."""
        spec, stored = job.spec, self._world.redis.job
        match job.error.type:
            case "TimeLimit":
                return job.finished_at - spec.time_limit_s >= self._world.work[job.id].at - 1e-6
            case "DependencyFailed":
                return not job.attempts and any(stored(other).state in ("failed", "cancelled") for other in spec.after)
            case "Unplaceable":
                return spec.if_unplaceable == "fail" and not job.attempts
        return False

    def _start(self, plan, state):
        spec, nodes = plan.spec, [state.nodes[rank.node] for rank in plan.attempt.ranks]
        for node in nodes:
            # Drivers start while jobs are still being advanced, so the proof against a node may follow in that tick.
            excused = plan.attempt.role == "driver" and not self._closures.get(node.info.name)
            closure = node.closure and not (excused and node.closure.kind == "quarantined")
            closed = closure or node.info.ailment or node.info.problem or node.info.leaving
            assert not closed, "work started on a closed node"
        if plan.attempt.role != "gang":
            return
        assert {node.info.pool for node in nodes} == {spec.pool}, "a gang started in the wrong pool"
        ended = [self._world.audit.finished.get(other) for other in spec.after]
        assert all(job and job.state == "succeeded" for job in ended), "a job started before one that it comes after"
        assert all(other in self._world.audit.finished for other in spec.after_any), (
            "a job started before another's end"
        )
        assert all(self._world.redis.job(other).state == "failed" for other in spec.after_failure), "nothing had failed"
        if terms := state.projects.get(f"{spec.pool}/{spec.project}"):
            running = [job.attempt for job in _project(state, spec) if job.attempt and not job.attempt.order.stop]
            used = _total(rank.resources for attempt in running for rank in attempt.ranks)
            asked = plan.attempt.ranks[0].resources
            assert all(used[name] <= most for name, most in terms.limit.items() if name in asked), "past a limit"

    def _yield(self, job, attempt, now, state):
        cause = attempt.yielded.cause
        if cause == "preempted":
            _check_preemption(job.spec, state.jobs[attempt.yielded.text.split()[3].rstrip(",")].spec, state)
        elif cause == "drained":
            assert any(_must_leave(job, node, now) for node in _hosts(attempt, state)), "a job was moved for nothing"
        elif cause == "growing":
            assert attempt.commits, "a job grew without a checkpoint"
            assert len(attempt.ranks) < job.spec.workers
        else:
            assert now >= job.deadline
        self._stops_in_calm[job.id] += self._world.calm
        assert self._stops_in_calm[job.id] <= len(self._world.work) + 2, "a job is stopped again and again"


def contents(index):
    """All that an index holds, in a form that does not depend on how it came to."""
    index.refresh()
    tables = index.tokens, index.on_node, index.trials, index.dependents, index.by_root, index.needed
    pools = {name: held for name, pool in index.pools.items() if any(held := _pool_contents(pool))}
    charges = {job_id: (entry.charge, entry.ranks) for job_id, entry in index.entries.items()}
    return list(map(_members, tables)), pools, charges, set(index.driverless), index.closing, index.faulted


def _pool_contents(pool):
    job_groups = {key: (group.jobs, group.timed) for key, group in pool.job_groups.items()}
    node_types = {key: node_type.names for key, node_type in pool.nodes.node_types.items()}
    groups = {
        tuple(group.names): (group.free.amounts, sorted(group.free.gpus), group.free.tasks)
        for group in pool.nodes.groups.values()
    }
    running = pool.usage, pool.sweep_usage, _members(pool.preemptible), set(pool.stopping), pool.ends
    return job_groups, node_types, groups, pool.nodes.total, *running


def _members(table):
    return {key: set(entries) for key, entries in table.items()}


def _hosts(attempt, state):
    return [state.nodes[rank.node] for rank in attempt.ranks if not rank.status.has_ended]


def _must_leave(job, node, now):
    closure = node.closure
    if node.info.leaving or not closure or closure.kind != "drained":
        return node.info.leaving
    return job.spec.preemptible if closure.deadline is None else now >= closure.deadline


def _project(state, spec):
    return [job for job in state.jobs.values() if (job.spec.pool, job.spec.project) == (spec.pool, spec.project)]


def _total(bundles):
    return sum(map(Counter, bundles), Counter())


def _quota(state, spec):
    """If its project has one that covers it."""
    terms = state.projects.get(f"{spec.pool}/{spec.project}")
    return terms.quota if terms and (GPU if spec.gpus_per_worker else CPU) in terms.quota else None


def _check_preemption(victim, preemptor, state):
    assert victim.preemptible, "a job that opted out was preempted"
    assert victim.pool == preemptor.pool
    if victim.project == preemptor.project:
        assert victim.priority < preemptor.priority, "a job was preempted by its own project's equal"
        return
    assert victim.priority <= preemptor.priority or _quota(state, preemptor), "a job was preempted by a lower priority"
    if quota := _quota(state, victim):
        placed = [job for job in _project(state, victim) if job.attempt or job.claim or job.holding_since]
        sizes = [len(job.attempt.ranks) if job.attempt else job.spec.min_workers for job in placed]
        used = _total(bundle for job, size in zip(placed, sizes, strict=True) for bundle in job.spec.bundles(size))
        assert any(used[name] > most for name, most in quota.items()), "a project was preempted within its quota"
