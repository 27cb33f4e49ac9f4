"""Runs one scenario: submit the jobs, inject the faults, heal everything, and see all work end."""

import itertools
from dataclasses import replace

from fleet.model import codec, events
from fleet.model.failures import Failure
from fleet.model.jobs import Job
from fleet.model.spec import DEFAULT
from tests.core.simulator.audit import Audit
from tests.core.simulator.clock import Clock
from tests.core.simulator.leader import Leader
from tests.core.simulator.redis import Redis
from tests.core.simulator.scenario import PROJECTS, TRAPS
from tests.core.simulator.storage import Storage
from tests.core.simulator.worker import Worker

_PATIENCE_S = 3600


class World:
    def __init__(self, scenario):
        self._scenario = scenario
        self.clock = Clock(scenario.seed, scenario.turbulence)
        self.redis = Redis()
        self.storage = Storage(self.clock)
        self.audit = Audit(self)
        self.work = {f"job{number}": work for number, work in enumerate(scenario.jobs)}
        self.gangs = {}
        self._traps = set()
        """Faults that wait for the next recovery."""
        self.workers = {}
        self._machines = {f"node{number}": machine for number, machine in enumerate(scenario.machines)}
        self.bad = {name for name, machine in self._machines.items() if machine.bad}
        self.calm = False
        self._terms = dict(zip(PROJECTS, scenario.terms, strict=True))
        self._submitted, self._racing = [], []
        self._need_current = set()
        """Jobs whose specs have a key that the first release's workers refuse."""
        self._incarnations = itertools.count()
        self._elect()

    def run(self):
        clock = self.clock
        for name in self._machines:
            self._boot(name)
        for project, terms in self._terms.items():
            self.tell(events.ProjectConfigured(terms.of(project)))
        for job_id, work in self.work.items():
            clock.at(work.at, self._choose_start, job_id, work)
        when, calm_at = 0.0, max(work.at for work in self.work.values())
        for fault in self._scenario.faults:
            when += fault.after_s
            calm_at = max(calm_at, when + fault.lasts_s)
            clock.at(when, self._inject, fault)
        clock.run(until=calm_at + 1, done=self._all_finished)
        self._calm()
        clock.run(until=clock.now + _PATIENCE_S, done=self._all_finished)
        self.audit.all_work_ended()
        clock.run(until=max(clock.now, calm_at) + 25)
        self.audit.nothing_is_left()

    def tell(self, event):
        self.redis.inbox.append(codec.encode_event(event))
        self.leader.wake()

    def wake_workers(self, incarnations):
        for worker in self.workers.values():
            if worker.incarnation in incarnations:
                worker.later(self.clock.latency(), worker.sync)

    def enqueue(self, task):
        self.redis.queues[task.node].append(task)
        self.workers[task.node].later(0, self.workers[task.node].sync)

    def replace_leader(self, after_s):
        self.leader.leading = False
        self.clock.later(after_s, self._elect)

    def springs(self, trap):
        is_set = trap in self._traps
        self._traps.discard(trap)
        return is_set

    def runs(self):
        workers = [worker for worker in self.workers.values() if worker.alive]
        return [run for worker in workers for attempt in worker.attempts.values() for run in attempt.runs.values()]

    def _elect(self):
        self.leader = Leader(self)
        self.leader.start()

    def _boot(self, name):
        if name in self.workers:
            self.workers[name].kill()
        self.workers[name] = Worker(self, name, f"{name}.{next(self._incarnations)}", self._machines[name])

    def _choose_start(self, job_id, work):
        latest = [kept[-1] for other in self.work if (kept := self.audit.checkpoints.kept(other))]
        start = self.clock.random.choice(latest) if latest and work.starts_from_another else None
        if start:
            self._racing.append((job_id, work, start))
            self.clock.later(0.9, self.race)
        else:
            self._submit(job_id, work, None)

    def race(self):
        """Submitters who have seen their checkpoint write to Redis, at the worst moment that can be found."""
        racing, self._racing = self._racing, []
        for job_id, work, start in racing:
            self._submit(job_id, work, None if start.id in self.redis.condemned else start)

    def _submit(self, job_id, work, start):
        start_from = start and start.path
        self.audit.checkpoints.accepted[job_id] = start and start.id
        after = [] if work.after is None else self._submitted[work.after :][:1]
        job = Job(job_id, work.spec(start_from, after), "s3://b", "s3://b", f"s3://b/{job_id}", 0.0, awaiting=after)
        self._submitted.append(job_id)
        if after and work.waits_with != "after":
            self._need_current.add(job_id)
        self.tell(events.Submitted(job))

    def _all_finished(self):
        return len(self.audit.finished) == len(self.work)

    def _calm(self):
        self.clock.turbulence, self.leader.doom = 0.0, None
        self.calm, self.bad, self._traps = True, set(), set()
        for job_id, work in self.work.items():
            limit = self._terms[work.project].limit if work.pool == DEFAULT else {}
            machines = [each for each in self._scenario.machines if not (each.old and job_id in self._need_current)]
            self.tell(events.Requested(job_id, "resume" if work.fits(machines, limit) else "cancel"))
        self._reopen()

    def _reopen(self):
        """The proof against a node can come after it has been mended."""
        for name, node in self.redis.load().nodes.items():
            if node.closure:
                self.tell(events.Undrained(name))
        self.clock.later(30, self._reopen)

    def _inject(self, fault):
        def pick(candidates):
            return candidates[fault.target % len(candidates) :][:1] if candidates else []

        until = self.clock.now + fault.lasts_s
        running = [run for run in self.runs() if run.state == "running" and not run.interrupted]
        match fault.kind:
            case "crash before commit" | "crash before send":
                self.leader.doom = fault.kind, fault.lasts_s
            case "depose leader":
                if self.leader.leading:
                    self.replace_leader(fault.lasts_s)
            case "fail rank" | "fail setup":
                for run in pick(running):
                    run.crash(Failure("process" if fault.kind == "fail rank" else "setup", "ValueError", "x"), own=True)
            case "abort rank":
                for run in pick([run for run in running if run.attempt.plan.attempt.role == "gang"]):
                    run.attempt.abort(run.rank, Failure("process", "ValueError", "x"))
            case trap if trap in TRAPS:
                self._traps.add(trap)
                self._inject(replace(fault, kind="fail rank"))
            case "stall rank" | "hang rank":
                for run in pick([run for run in running if run.attempt.plan.attempt.role == "gang"]):
                    run.stall(fault.lasts_s, fatal=fault.kind == "hang rank")
            case "storage outage":
                self.storage.failing_until = until
            case "slow storage":
                self.storage.slow_until = until
            case "damage checkpoint":
                # Damage shows only at the next resume, so one is brought about.
                for run in pick([run for run in running if self.audit.checkpoints.kept(run.attempt.plan.job_id)]):
                    self.storage.damaged.add(self.audit.checkpoints.kept(run.attempt.plan.job_id)[-1].id)
                    run.crash(Failure("process", "ValueError", "x"), own=True)
            case "lose file":
                for run in pick([run for run in running if self.audit.checkpoints.kept(run.attempt.plan.job_id)]):
                    lost = self.clock.random.choice(self.audit.checkpoints.kept(run.attempt.plan.job_id)).id
                    self.storage.damaged.add(lost)
                    self.storage.files[lost].clear()
            case "cancel" | "pause" | "resume":
                for job_id in pick([job_id for job_id in self.work if job_id not in self.audit.finished]):
                    self.tell(events.Requested(job_id, fault.kind))
                    if fault.kind == "pause":
                        self.clock.at(until, self.tell, events.Requested(job_id, "resume"))
            case "change priority":
                for job_id in pick([job_id for job_id in self._submitted if job_id not in self.audit.finished]):
                    self.tell(events.Prioritized(job_id, self.clock.random.randint(-1, 3)))
            case "change terms":
                (project,) = pick(PROJECTS)
                self._terms[project] = self.clock.random.choice(self._scenario.terms)
                self.tell(events.ProjectConfigured(self._terms[project].of(project)))
            case _:
                self._harm(*pick(list(self.workers.values())), fault, until)

    def _harm(self, worker, fault, until):
        match fault.kind:
            case "kill node":
                worker.kill()
                self.clock.at(until, self._boot, worker.name)
            case "restart node":
                self._boot(worker.name)
            case "stop node":
                worker.later(0, worker.leave)
                self.clock.at(until, self._boot, worker.name)
            case "drain node" | "drain node by a deadline":
                self.tell(events.Drained(worker.name, "", None if fault.kind == "drain node" else fault.target))
                self.clock.at(until, self.tell, events.Undrained(worker.name))
            case "sicken node":
                worker.later(0, worker.ail, "its disk is full")
                worker.later(fault.lasts_s, worker.ail, "")
            case "unmount":
                worker.unmounted_until = until
            case "fill disk":
                worker.full_until = until
            case "freeze node":
                worker.frozen_until = until
            case "cut node off":
                worker.cut_off_until = until
            case "deafen node":
                worker.deaf_until = until
            case "replay events":
                worker.later(0, worker.replay, 1 + 3 * fault.target)
