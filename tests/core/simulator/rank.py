"""One rank's process and what its worker says of it, as in `workers.attempt.rank_process`."""

from fleet.model import events
from fleet.model.failures import Failure
from tests.core.simulator.uploads import Uploads

# What losing a peer looks like. Only the first can be told from an error in the job's own code.
_PEER_ERRORS = (("RuntimeError", "Connection closed by peer"), ("Signal", "killed by SIGABRT"))

_SILENT_S = 100.0


def pid_of(rank, generation):
    return 1000 * (generation + 1) + rank


class RankRun:
    def __init__(self, attempt, rank, former=None):
        """`former` is the process that this one replaces, if this worker had it."""
        self.attempt, self.rank = attempt, rank
        self.generation = attempt.plan.attempt.generation_of(rank)
        self._worker, self._world = attempt.worker, attempt.worker.world
        self._random = self._world.clock.random
        self.uploads = Uploads(self, former and former.uploads)
        self._known_reports = attempt.plan.attempt.ranks[rank].reports
        if former:
            self._known_reports = max(self._known_reports, former.reports, former._known_reports)
        self._has_state, self._has_offered = not self.generation, bool(self.generation)
        self._is_retired, self._has_given_up, self._recovered_at = False, False, None
        self._pace = 1 if attempt.work.recovery == "offered" else self._random.choice((0.3, 1, 1))
        self.state = "unclaimed"
        self.reports = self._told = self._steps = 0
        self.exit_code = None
        self.failed = self.interrupted = self.stalled = self.has_stalled = False

    @property
    def is_healthy(self):
        is_stuck = self.stalled or self._has_given_up or self._world.clock.now < self._worker.frozen_until
        return self.state == "running" and not (self.failed or self.interrupted or is_stuck)

    def tell(self, kind, *fields):
        if not self._is_retired:
            self.tell_of_parts(kind, *fields)

    def tell_of_parts(self, kind, *fields):
        """Uploads outlast their process. Like all events, they carry the generation that the worker's plan has."""
        plan = self.attempt.plan
        generation = plan.attempt.generation_of(self.rank)
        self._worker.event(kind(plan.job_id, self.attempt.token, self.rank, *fields, generation=generation))

    def retire(self):
        self._is_retired, self.state = True, "exited"

    def recover(self, holder):
        """The gang has met. A replacement goes on from its predecessor's state, which `holder` had."""
        self._recovered_at = self._world.clock.now
        if not self._has_state:
            self._has_state, self.reports, self._steps = True, holder.reports, holder._steps
            self.uploads.catch_up(holder.uploads, self._known_reports)
            self.tell_progress()
        if self.generation == self.attempt.plan.attempt.generation:
            self.tell(events.RankRecovered, self._steps)
            if self._world.springs("fail after a recovery"):
                self._give_up()

    def start(self):
        self.state = "running"
        self._world.audit.replacements.process_started(self)
        self.attempt.gang.add(self)
        self.tell(events.RankClaimed, pid_of(self.rank, self.generation))
        if self.attempt.work.resumes and self.attempt.plan.attempt.resume_from and not self.generation:
            self.tell(events.RankResumed)
        if self.attempt.plan.attempt.role == "driver":
            self._follow()
        elif self._worker.name in self._world.bad:
            self.crash(Failure("process", "RuntimeError", "CUDA error: unknown error"), own=True)
        elif self.generation and self._world.springs("fail replacement"):
            self.crash(Failure("process", "ValueError", "x"), own=True)
        elif self.generation:
            self._worker.later(self._world.clock.latency(), self._join)
        else:
            late = self.attempt.work.style == "late starter" and self.rank == 1
            self._worker.later(40 * late + self._step_s(), self._step)

    def fail(self, failure, own=False):
        if self.failed:
            return
        self.failed = True
        failure.node, failure.traceback = self._worker.name, "a traceback"
        if failure.kind != "node":
            driver = self.attempt.plan.attempt.role == "driver"
            failure.kind, failure.rank = ("setup", None) if driver else (failure.kind, self.rank)
        if own:
            # Ranks that fail together count once, and each replacement that fails counts by itself.
            occasion = self.attempt.gang.generation if self._has_state else (self.rank, self.generation)
            self._world.audit.own_failure(self.attempt.plan, failure.kind, occasion)
        self.tell(events.RankFailed, failure)

    def crash(self, failure, own):
        self.fail(failure, own)
        self._worker.later(self._world.clock.latency(), self.exit, 1)

    def stall(self, for_s, fatal):
        if self._has_offered and self.attempt.plan.attempt.generation > self.attempt.gang.generation:
            return  # Silence during a recovery is no stall.
        now, self.stalled, self.has_stalled = self._world.clock.now, True, True
        if fatal:
            self._world.audit.own_failure(self.attempt.plan, "process", self._has_offered and ("hang", now))
        self.tell(events.RankStalled, _SILENT_S if self._recovered_at is None else now - self._recovered_at, fatal)
        self._worker.later(for_s, self._revive)

    def kill_as_hung(self):
        """Some processes take long to die, and the worker gives up on those that never do."""
        if self.state == "running" and not self.interrupted:
            self.interrupted = True
            self._worker.later(self._random.choice((0, 0.1, 20)), self.exit, -9, True)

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
            self.attempt.gang.lose(self)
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

    def _join(self):
        gang, planned = self.attempt.gang, self.attempt.plan.attempt
        if self.state != "running" or self.failed or self.interrupted or self.attempt.work.style == "folder":
            return
        if not self._has_state and self.generation == planned.generation and gang.can_meet(planned):
            if self._world.springs("fail recovery"):
                self._give_up()
                return
            gang.meet(planned.generation)
        self._worker.later(*((self._step_s(), self._step) if self._has_state else (0.5, self._join)))

    def _give_up(self):
        self.tell(events.RecoveryFailed, "it cannot go on exactly")
        self._has_given_up = True

    def _offer(self):
        planned, recovery = self.attempt.plan.attempt, self.attempt.work.recovery
        if recovery and planned.replaces_ranks and self.attempt.gang.has_started and not self._has_offered:
            self._has_offered = True
            self.tell(events.RecoveryOffered, "" if recovery == "offered" else "its state is sharded")

    def _step(self):
        if self.state != "running" or self.failed or self.interrupted:
            return
        gang = self.attempt.gang
        if not gang.is_broken:
            self._offer()
        if self._has_offered and (gang.is_broken or gang.members[self.rank] is not self):
            # It waits for a replacement, unless it was outside a step, or NCCL's watchdog aborts it.
            if any(run.state == "exited" for run in gang.members.values()) and self._random.random() < 0.03:
                self.crash(Failure("process", *self._random.choice(_PEER_ERRORS)), own=False)
            else:
                self._worker.later(1, self._step)
        elif gang.is_broken and self._random.random() < 0.7:
            self.crash(Failure("process", *self._random.choice(_PEER_ERRORS)), own=False)
        elif self._steps == self.attempt.work.steps and not self._has_given_up:
            self.exit(0)
        else:
            if not (self.stalled or self._has_given_up):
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
