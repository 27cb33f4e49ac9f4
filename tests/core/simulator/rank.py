"""One rank's process and what its worker says of it, as in `workers.attempt.rank_process`."""

from fleet.model import events
from fleet.model.failures import Failure
from tests.core.simulator.uploads import Uploads

# What losing a peer looks like. Only the first can be told from an error in the job's own code.
_PEER_ERRORS = (("RuntimeError", "Connection closed by peer"), ("Signal", "killed by SIGABRT"))


class RankRun:
    def __init__(self, attempt, rank):
        self.attempt, self.rank = attempt, rank
        self._worker, self._world = attempt.worker, attempt.worker.world
        self._random = self._world.clock.random
        self.uploads = Uploads(self)
        self._pace = self._random.choice((0.3, 1, 1))
        self.state = "unclaimed"
        self.reports = self._told = self._steps = 0
        self.exit_code = None
        self.failed = self.interrupted = self.stalled = False

    def tell(self, kind, *fields):
        self._worker.event(kind(self.attempt.plan.job_id, self.attempt.token, self.rank, *fields))

    def start(self):
        self.state = "running"
        self._world.audit.process_started(self.attempt.token, self.rank)
        self.tell(events.RankClaimed, 1000 + self.rank)
        if self.attempt.work.resumes and self.attempt.plan.attempt.resume_from:
            self.tell(events.RankResumed)
        if self.attempt.plan.attempt.role == "driver":
            self._follow()
        elif self._worker.name in self._world.bad:
            self.crash(Failure("process", "RuntimeError", "CUDA error: unknown error"), own=True)
        else:
            late = self.attempt.work.style == "late starter" and self.rank == 1
            self._worker.later(40 * late + self._step_s(), self._step)

    def fail(self, failure, own=False):
        if self.failed:
            return
        self.failed = True
        failure.node = self._worker.name
        if failure.kind != "node":
            driver = self.attempt.plan.attempt.role == "driver"
            failure.kind, failure.rank = ("setup", None) if driver else (failure.kind, self.rank)
        if own:
            self._world.audit.own_failure(self.attempt.plan, failure.kind)
        self.tell(events.RankFailed, failure)

    def crash(self, failure, own):
        self.fail(failure, own)
        self._worker.later(self._world.clock.latency(), self.exit, 1)

    def stall(self, for_s, fatal):
        self.stalled = True
        if fatal:
            self._world.audit.own_failure(self.attempt.plan, "process")
        self.tell(events.RankStalled, 100.0, fatal)
        self._worker.later(for_s, self._revive)

    def stop(self, saving):
        self.uploads.stop_waiting()
        if self.state == "running":
            self._worker.later(self._random.uniform(0, 2), self._stopped, saving)
        self.interrupted = True

    def exit(self, code, interrupted=False):
        if self.state == "exited":
            return
        self.state, self.exit_code = "exited", code
        if code:
            self._world.broken.add(self.attempt.token)
        if all(run.state == "exited" for run in self.attempt.runs.values()):
            self.attempt.wind_up()
        self.tell(events.RankExited, self.reports, code, interrupted or self.failed)

    def tell_progress(self):
        watch = self.attempt.order.watch
        if self.state == "running" and self.reports > self._told and (self._told == 0 or self._told < watch):
            self._told = self.reports
            self.tell(events.RankPassed, self.reports)

    def _stopped(self, saving):
        self.exit(0 if saving and self._random.random() < 0.5 else -15, interrupted=True)

    def _revive(self):
        if self.state == "running" and self.stalled:
            self.stalled = False
            self.tell(events.RankRevived)

    def _step_s(self):
        return self.attempt.work.step_s * self._pace * self._random.uniform(0.5, 1.5)

    def _step(self):
        if self.state != "running" or self.failed or self.interrupted:
            return
        if self.attempt.token in self._world.broken and self._random.random() < 0.7:
            self.crash(Failure("process", *self._random.choice(_PEER_ERRORS)), own=False)
        elif self._steps == self.attempt.work.steps:
            self.exit(0)
        else:
            if not self.stalled:
                self._steps += 1
                self._train()
            self._worker.later(self._step_s(), self._step)

    def _train(self):
        style, first = self.attempt.work.style, self.rank == 0
        last = self.rank == len(self.attempt.plan.attempt.ranks) - 1
        if style == "folder":
            if first:
                self.uploads.add("snapshot")
        elif first or style != "rank 0 reports":
            self.reports += 1
            kind = {
                "rank 0 saves": "shared" if first else None,
                "complete": "complete" if last else None,
                "mixed": "shared" if self._steps % 2 == 0 else "complete" if first else None,
                "one shard skipped": None if self.rank == 1 and self._steps == 2 else "shared",
                "none": None,
            }.get(style, "shared")
            if kind:
                self._told = self.reports
                self.uploads.add(kind)
            self.tell_progress()

    def _follow(self):
        """A driver runs callbacks until its job's outcome is known and its last attempt has ended."""
        if self.state != "running" or self.failed:
            return
        online = self._world.clock.now >= self._worker.cut_off_until
        if online and self.attempt.plan.job_id in self._world.audit.concluded:
            self.exit(0)
        else:
            self._worker.later(1, self._follow)
