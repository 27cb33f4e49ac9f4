"""A sweep on a bench: the real policy and the real core, with the driver's loop and the trials played by hand."""

import dataclasses
import json
import math
from collections import defaultdict
from dataclasses import dataclass

from fleet.client.trials import TrialTable
from fleet.model import commands, effects, events, layout, references
from fleet.model.attempts import Attempt
from fleet.model.jobs import Job, Steering
from fleet.model.metrics import has_reached
from fleet.model.spec import JobSpec, Sweep
from fleet.tune import RunConfig, TuneConfig, grid_search
from fleet.tune.engine.definition import define, revise
from fleet.tune.engine.policy import Policy
from fleet.tune.engine.trial_spec import TrialResources, TrialSpecBuilder
from fleet.tune.search import Searcher
from tests.core.harness import Core


def level(config, iteration):
    return {"score": config.get("x", 0)}


def xs(*values):
    return {"x": grid_search(list(values))}


class Listed(Searcher):
    """Says each of `answers` in turn, and then that it has finished. Keeps what it hears."""

    def __init__(self, *answers):
        self.answers, self.results, self.completions = list(answers), [], []

    def suggest(self, trial_id):
        return self.answers.pop(0) if self.answers else self.FINISHED

    def on_trial_result(self, trial_id, result):
        self.results.append((number_of(trial_id), result["training_iteration"]))

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.completions.append((number_of(trial_id), result and result["score"], error))


def number_of(name):
    return int(name.rpartition("-")[2])


@dataclass
class Process:
    job: Job
    attempt: Attempt
    config: dict
    gate: dict | None
    iteration: int
    reports: int = 0
    waiting: bool = False


class Bench:
    """Each slot is a node with one CPU. A trial reports `curve(config, iteration)`, and saves, `length` times."""

    def __init__(self, space=None, *, slots=1, length=3, curve=level, saves=True, shape=None, run=None, **tuning):
        self.length, self.curve, self.saves = length, curve, saves
        tuning = TuneConfig(**{"metric": "score", "mode": "max", **tuning})
        self.definition = define(space or {}, tuning, RunConfig(**run or {}), shape or TrialResources())
        self.core, self.runs, self.journal, self.inbox = Core(), [], [], []
        self.jobs, self.processes, self.said = {}, {}, []
        self.reported, self.gated = defaultdict(list), defaultdict(list)
        """The iterations of each trial's reports, and of those that waited for a verdict, by the trial's number."""
        self.starts = []
        """For each attempt: the trial's number, and the iteration that it went on from."""
        self._iterations, self._logged, self._read, self._entries = {}, 0, 0, 0
        self.core.node("driver", cpus=0)
        for slot in range(slots):
            self.core.node(f"slot{slot}", cpus=1)
        self._submit()

    @property
    def trials(self):
        return self.policy.state.trial_set.trials

    @property
    def statuses(self):
        return [trial.status for trial in self.trials]

    @property
    def searcher(self):
        return self.policy.state.algorithms.searcher

    @property
    def reached(self):
        return [trial.last_result.get("training_iteration", 0) for trial in self.trials]

    @property
    def ended(self):
        return self.sweep.id not in self.core.state.jobs

    @property
    def is_settled(self):
        """The driver has heard every result, and the coordinator every command."""
        return not self.inbox and all(row["kind"] != "result" for row in self._unheard())

    def job(self, number):
        return self.jobs[self.trials[number].job_id]

    def table(self):
        table = TrialTable({"spec": self.sweep.wanted.model_dump(), "home": "/s"}, histories=True)
        table.add(self._collected())
        return table

    # Time passing.

    def run(self, until=lambda: False):
        for _ in range(500):
            if self.ended or until():
                return self
            self.turn()
        raise AssertionError(f"the sweep does not end: {self.statuses}, at {self.reached}")

    def turn(self, times=1):
        """A second, in which the driver, the coordinator and each running trial make one move."""
        for _ in range(times):
            self.drive()
            self.deliver()
            for process in self.running():
                self.play(process)
            self.core.wait(1)

    # The driver.

    def drive(self, *, heed=True):
        """It steps only if there is news or its patience is up, so a policy that oversleeps is found out."""
        driver, unheard = self.sweep.driver, self._unheard()
        if driver is None:
            return
        if driver.order.stop and heed:
            self._exit(self.sweep, driver, interrupted=True)
        elif self.policy.has_ended and not any(row["kind"] == "submitted" for row in unheard):
            if aborted := self.policy.state.aborted:
                self.core.fail(self.sweep, message=aborted["message"], attempt=driver)
            self.core.exit(self.sweep, code=int(bool(aborted)), attempt=driver)
        elif unheard or self.core.now >= self._wake_at:
            self.step()

    def step(self):
        rows, now = self._unheard(), self.core.now
        outcome = self.policy.step(rows, now, self)
        self._append({"kind": "step", "time": now, "cursor": self._entries, "tape": outcome.commands})
        self._read, self._wake_at = len(self.journal), now + self.policy.max_wait_s
        for effect in outcome.effects:
            self._carry_out(effect)
        return outcome

    def snapshot(self):
        return self._read, self.policy.objects.dumps(self.policy.state)

    def replayed(self, snapshot=None):
        """The policy that a new driver would arrive at."""
        policy = Policy(
            self.definition, TrialSpecBuilder(self.sweep.id, self.sweep.wanted, self.definition.resources, "/s")
        )
        start, unheard = 0, []
        if snapshot:
            start = snapshot[0]
            policy.load_state(policy.objects.loads(snapshot[1]))
        for row in json.loads(json.dumps(self.journal[start:])):
            if row["kind"] == "step":
                policy.replay(unheard, row["time"], row["tape"])
                unheard = []
            else:
                unheard.append(row)
        return policy

    def replace_driver(self, snapshot=None):
        self.policy, self._wake_at = self.replayed(snapshot), -math.inf

    def cancel(self):
        self.core.ask(self.sweep, "cancel")
        return self.run()

    def restore(self, space=None, tuning=None, snapshot=None, **options):
        assert self.ended
        self.deliver()
        revised = revise(self.definition, space, tuning, self.definition.resources, len(self.runs))
        self.definition = dataclasses.replace(revised, **{"resume_unfinished": True, "errored": None, **options})
        self._submit(snapshot)
        return self

    # The driver's inventory.

    def is_taken(self, job_id):
        return False

    def has_checkpoint(self, path):
        jobs = [job for job in self.jobs.values() if path.startswith(f"{job.root}/")]
        return any(checkpoint.path == path for checkpoint in jobs[-1].checkpoints)

    def reserve(self, path):
        self.inbox.append(events.Lent(self.sweep.id, sorted(references.in_texts([path])), additional=True))
        self.deliver()
        return path if self.has_checkpoint(path) else None

    # The coordinator.

    def deliver(self):
        batch, self.inbox = self.inbox, []
        if batch or self.core.state.replan:
            self.core.tell(*batch)

    # The trials.

    def running(self):
        jobs = [job for job in self.core.state.jobs.values() if job.attempt]
        self.processes = {job.attempt.token: self.processes.get(job.attempt.token) or self._start(job) for job in jobs}
        return list(self.processes.values())

    def play(self, process, *, heed=True):
        """Without `heed`, its node has yet to hear of an order to stop."""
        job, attempt = process.job, process.attempt
        if attempt.order.stop and heed:
            self._exit(job, attempt, interrupted=True)
        elif process.waiting:
            pass
        elif process.iteration >= self.length:
            self._exit(job, attempt, interrupted=False)
        elif (values := self.curve(process.config, process.iteration + 1)) is None:
            self.core.crash(job)
        else:
            self._report(process, values)

    def _report(self, process, values):
        job, attempt, number = process.job, process.attempt, number_of(process.job.id)
        process.iteration += 1
        process.reports += 1
        metrics = {"training_iteration": process.iteration, "time_total_s": float(process.iteration), **values}
        process.waiting = process.gate is None or metrics.get("done") is True or has_reached(metrics, process.gate)
        self.reported[number].append(process.iteration)
        self.gated[number] += [process.iteration] * process.waiting
        row = {"kind": "result", "job": job.id, "attempt": attempt.number, "index": process.reports, "metrics": metrics}
        self._collected()
        self._append(row | ({"token": attempt.token} if process.waiting else {}))
        if self.saves:
            slot = layout.slot(self.core.save(job, 0, process.reports))
            self._iterations[layout.join(job.root, slot, "checkpoint")] = process.iteration

    def _start(self, job):
        attempt = job.attempt
        plan = next(
            c.plan for c in reversed(self.core.log) if type(c) is commands.OpenAttempt and c.plan.attempt is attempt
        )
        trial = plan.spec.trial
        origin = attempt.resume_from.path if attempt.resume_from else trial.borrowed and plan.spec.start_from
        config = self.policy.objects.decode(json.loads(trial.params), trial.pickled)
        process = Process(job, attempt, config, trial.gate, self._iterations[origin] if origin else 0)
        if origin:
            self.core.rank(job, events.RankResumed, 0)
        self.starts.append((number_of(job.id), process.iteration))
        return process

    def _exit(self, job, attempt, *, interrupted):
        """Helpers leave only when they are told to."""
        for number, rank in enumerate(attempt.ranks if interrupted else attempt.trainers):
            self.core.rank(job, events.RankExited, number, rank.reports, 0, interrupted, attempt=attempt)

    # The journal.

    def _submit(self, snapshot=None):
        self._collected()
        tuning, run_id = self.definition.tune_config, f"sweep{len(self.runs)}"
        sweep = Sweep(blob="0" * 64, python="3", metric=tuning.metric, mode=tuning.mode, earlier=self.runs[:])
        spec = JobSpec(command=["train"], sweep=sweep, **self.definition.run_config._fields())
        self.sweep, self._entries = Job(run_id, spec, "/s", "/s", "/s/sweep", self.core.now), 0
        self.runs.append(run_id)
        self._append({"kind": "submitted", "time": self.core.now})
        self.core.tell(events.Submitted(self.sweep))
        self.replace_driver(snapshot)

    def _append(self, row):
        self._entries += 1
        self.journal.append({**json.loads(json.dumps(row)), "run": self.sweep.id, "number": self._entries})

    def _collected(self):
        for command in self.core.log[self._logged :]:
            if isinstance(command, commands.AppendResult) and command.job_id == self.sweep.id:
                self._append(command.row.document(self.core.now))
        self._logged = len(self.core.log)
        return self.journal

    def _unheard(self):
        return self._collected()[self._read :]

    def _carry_out(self, effect):
        match effect:
            case effects.Launch():
                assert effect.job_id not in self.jobs
                job = Job(
                    effect.job_id, effect.spec, "/s", "/s", layout.join("/s", layout.job(effect.folder)), self.core.now
                )
                job.steering = Steering(rebased=0 if effect.rebased else None)
                earlier = [other for other in self.jobs.values() if other.root == job.root]
                job.checkpoints = earlier[-1].checkpoints[:] if earlier else []
                self.jobs[job.id] = job
                self.inbox.append(events.Submitted(job))
            case effects.Verdict():
                if process := self.processes.get(effect.token):
                    assert process.waiting
                    assert process.reports == effect.report
                    process.waiting, process.gate = False, effect.verdict["gate"]
            case effects.Log():
                self.said.append(effect.text)
            case _:
                self.inbox.append(effect)
