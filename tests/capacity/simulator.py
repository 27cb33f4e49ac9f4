"""The real core and the real autoscaler's decisions, with a simulated provider, nodes and clock."""

import heapq
import itertools
import math
import random
from dataclasses import dataclass, field, replace

from fleet.capacity.config import Config, PoolConfig
from fleet.capacity.lessons import Lessons
from fleet.capacity.model import CORDON, Failure, FleetView
from fleet.capacity.scaler import Scaler
from fleet.core import decide
from fleet.model import commands, events
from fleet.model.jobs import Job
from fleet.model.spec import parse_spec
from fleet.model.state import State

INTERVAL_S = Config.model_fields["interval"].default
NODE = {"cpus": 64, "gpus": 8}
SWEEP = {"python": "3.11", "blob": "0" * 64}
WITH_CALLBACKS = {**SWEEP, "callbacks": "1" * 64}
STOP_S, RESUME_S = 30, 20
"""How long a job takes to stop, and to get back to work from a checkpoint. It does no useful work meanwhile."""


def new_scaler(config, records=()):
    return Scaler("default", config, list(records), Lessons(config.node.info("default")))


@dataclass
class Faults:
    """The chance of each fault, where it can happen."""

    crash: float = 0.0
    """The autoscaler dies between storing its records and acting, or between acting and storing the answers."""
    refusal: float = 0.0
    lost_answer: float = 0.0
    """A request fails, and has made a machine all the same."""
    dud: float = 0.0
    """A machine that never joins."""
    list_lag_s: float = 0.0


@dataclass
class Machine:
    started_at: float
    listed_at: float
    stopped_at: float | None = None


@dataclass
class Run:
    job: Job
    run_s: float
    saves_every_s: float | None = None
    saved_s: float = 0.0
    """How much of its work its newest checkpoint has."""
    starts: list[float] = field(default_factory=list)


class World:
    def __init__(self, boot_s=120.0, faults=None, seed=0, **pool):
        providers = {"commands": {"start": "$@", "list": "-", "stop": "-"}}
        self.config = PoolConfig.model_validate({"max_nodes": 8, "node": NODE, **providers, **pool})
        self.boot_s, self.faults, self.chance = boot_s, faults or Faults(), random.Random(seed)
        self.state, self.now = State(), 0.0
        self.machines, self.ledger, self.runs = {}, {}, {}
        self.stock = math.inf
        """How many machines the provider can have running."""
        self.refusals_are_certain, self.is_autoscaler_away = True, False
        self.announced = self.config.node.info("default")
        self.requests = []
        """When the provider was asked for a machine."""
        self.before_cordon = lambda: None
        self.scaler = new_scaler(self.config)
        self._names = (f"node{number:05d}" for number in itertools.count())
        self._agenda, self._serial = [], itertools.count()
        self._orders, self._closures = {}, {}

    def submit(self, run_s=3600.0, at=None, saves_every_s=None, **fields):
        """Each rank takes one GPU, unless `fields` say otherwise."""
        job_id, at = f"job{len(self.runs)}", self.now if at is None else at
        spec = parse_spec({**({} if "function" in fields else {"command": ["train"]}), "gpus_per_worker": 1, **fields})
        job = Job(job_id, spec, "/s", "/s", f"/s/{job_id}", at, awaiting=list(spec.after))
        self.runs[job_id] = Run(job, run_s, saves_every_s)
        if at > self.now:
            self._later(at - self.now, lambda: self.tell(events.Submitted(job)))
        else:
            self.tell(events.Submitted(job))
        return job

    @property
    def running(self):
        return [name for name, machine in self.machines.items() if machine.stopped_at is None]

    @property
    def node_seconds(self):
        return sum((each.stopped_at or self.now) - each.started_at for each in self.machines.values())

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self._round(end)

    def finish(self):
        """Run until every job has ended, and the pool is back at its least."""
        end = max(run.job.submitted_at for run in self.runs.values()) + 90 * 86400
        while self._agenda or self.state.jobs or {len(self.running), len(self.ledger)} != {self.config.min_nodes}:
            assert self.now < end, f"stuck, with {list(self.state.jobs)} and {self.running}"
            self._round(end if self._agenda or self.state.jobs else self.now)

    def add_own_worker(self, name, **changes):
        self.tell(events.NodeJoined(replace(self.announced, name=name, incarnation=name, warm=True, **changes)))

    def drain(self, name):
        self.tell(events.Drained(name, "", None))
        self._closures[name] = self.state.nodes[name].closure

    def kill(self, name):
        """The machine goes, and its node is soon missed."""
        self.machines[name].stopped_at = self.now
        self._later(15, lambda: self.tell(events.NodeGone(name, name, "lost", "no heartbeat")))

    def tell(self, *batch):
        while batch or self.state.replan:
            decision = commands.Decision(self.now, str(next(self._serial)))
            for event in (*batch, events.Tick(drained=True)):
                decide(self.state, event, decision)
            batch = [self._claim(send) for send in decision.sends if isinstance(send, commands.StartRank)]
            strays = (send for send in decision.sends if isinstance(send, commands.DeleteStrayUploads))
            batch += [events.DeletionEnded(send.job_id, send.ID) for send in strays]
            for write in decision.writes:
                self._follow(write)

    def _round(self, end):
        is_quiet = self.is_autoscaler_away or self._scale()
        following = self.now + INTERVAL_S
        if is_quiet:  # Nothing can change until the next event, so the rounds before it are skipped.
            upcoming = min(end, self._next_event())
            following = max(following, math.ceil(upcoming / INTERVAL_S) * INTERVAL_S)
        while (upcoming := self._next_event()) <= following:
            self.now = max(self.now, upcoming)
            if self._agenda and self._agenda[0][0] <= self.now:
                heapq.heappop(self._agenda)[2]()
            else:
                self.tell(events.Tick(drained=True))
        self.now = following

    def _next_event(self):
        return min([*self.state.due.values(), self._agenda[0][0] if self._agenda else math.inf])

    def _later(self, delay_s, action):
        heapq.heappush(self._agenda, (self.now + delay_s, next(self._serial), action))

    def _scale(self):
        listed = {name: "running" for name in self.running if self.machines[name].listed_at <= self.now}
        jobs = {job_id: job for job_id, job in self.state.jobs.items() if job.wanted.pool == "default"}
        state = State(jobs, self.state.nodes, projects=self.state.projects)
        view = FleetView(state, frozenset(filter(self._is_busy, self.state.nodes)), dict(self._closures), self.now)
        actions = self.scaler.decide(view, listed, self._names)
        self.ledger |= {record.name: record for record in actions.store}
        acts = any(vars(actions).values())
        if acts and self._crashes():
            return False
        for name in actions.uncordon:
            self._close(name, None)
        for name in actions.cordon:
            self.before_cordon()
            self._close(name, CORDON)
        for name in actions.empty:
            self._close(name, replace(CORDON, moves_from=self.now))
        for name in actions.stop:
            assert name in self._closures, f"{name} was stopped while it could be given work"
            assert not self._is_busy(name), f"{name} was stopped while it had work"
            if name in self.running:
                self.kill(name)
        for name in actions.forget:
            assert name not in self.running, f"{name} has leaked"
            self.tell(events.NodeForgotten(name))
            self._closures.pop(name, None)
            self.ledger.pop(name, None)
        if actions.start:
            self._start(actions.start)
        capacity, nodes = self.scaler.capacity, self.state.nodes
        is_steady = all(name in nodes and nodes[name].open for name in self.scaler.names)
        return is_steady and not (acts or self.scaler.spare or self.scaler.postponed or capacity.problem)

    def _crashes(self):
        if crashed := self.chance.random() < self.faults.crash:
            self.scaler = new_scaler(self.config, self.ledger.values())
        return crashed

    def _start(self, names):
        answers = {}
        for name in names:
            self.requests.append(self.now)
            if len(self.running) >= self.stock or self.chance.random() < self.faults.refusal:
                answers[name] = Failure("none", self.refusals_are_certain)
                continue
            self.machines[name] = Machine(self.now, self.now + self.chance.uniform(0, self.faults.list_lag_s))
            assert len(self.running) <= self.config.max_nodes
            if self.chance.random() >= self.faults.dud:
                self._later(self.boot_s, lambda name=name: self._join(name))
            answers[name] = Failure("lost", False) if self.chance.random() < self.faults.lost_answer else None
        if not self._crashes():
            actions = self.scaler.record_answers(answers, self.now)
            self.ledger = {name: record for name, record in self.ledger.items() if name not in actions.forget}
            self.ledger |= {record.name: record for record in actions.store}

    def _join(self, name):
        if name in self.running:
            closed = [events.ClosureFound(name, self._closures[name])] if name in self._closures else []
            self.tell(events.NodeJoined(replace(self.announced, name=name, incarnation=name, warm=True)), *closed)

    def _close(self, name, closure):
        self._closures = {key: value for key, value in {**self._closures, name: closure}.items() if value}
        self.tell(events.ClosureFound(name, closure))

    def _is_busy(self, name):
        return bool(self._orders.get(name))

    def _follow(self, write):
        if isinstance(write, commands.ClearOrders):
            self._orders.pop(write.incarnation, None)
        elif isinstance(write, commands.SetOrder):
            orders = self._orders.setdefault(write.incarnation, set())
            (orders.add if write.order else orders.discard)(write.token)
            if write.order and write.order.stop:
                self._later(STOP_S, lambda: self._exit(write.token, interrupted=True))

    def _claim(self, task):
        run = self.runs[task.job_id]
        if task.rank == 0 and not (run.job.driver and run.job.driver.token == task.token):
            run.starts.append(self.now)
            delay_s = RESUME_S if run.saved_s else 0
            self._later(delay_s + run.run_s - run.saved_s, lambda: self._exit(task.token, interrupted=False))
            if run.saves_every_s:
                self._later(delay_s + run.saves_every_s, lambda: self._save(run, task.token))
        return events.RankClaimed(task.job_id, task.token, task.rank)

    def _save(self, run, token):
        """Only a commit's effect on the attempt is simulated."""
        if (attempt := run.job.attempt) and attempt.token == token and not attempt.order.stop:
            attempt.commits, attempt.saved_at = attempt.commits + 1, self.now
            self.state.due[run.job.id], run.saved_s = self.now, run.saved_s + run.saves_every_s
            self._later(run.saves_every_s, lambda: self._save(run, token))

    def _exit(self, token, interrupted):
        for job in [job for job in self.state.jobs.values() if job.attempt and job.attempt.token == token]:
            self.tell(*(events.RankExited(job.id, token, n, 0, 0, interrupted) for n in range(len(job.attempt.ranks))))
