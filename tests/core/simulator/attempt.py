"""A node's share of an attempt, as in `workers.attempt`: prepare once, run what is claimed, stop when told."""

from fleet.model import events
from fleet.model.attempts import Order, Stack
from fleet.model.failures import NODE_UNFIT, Failure
from tests.core.simulator.gang import Gang
from tests.core.simulator.rank import RankRun


class AttemptRun:
    def __init__(self, worker, plan):
        self.worker, self.plan, self.token = worker, plan, plan.attempt.token
        self.work = worker.world.work[plan.job_id]
        self.gang = worker.world.gangs.setdefault(self.token, Gang(len(plan.attempt.ranks)))
        self.gang.hear_of(plan.attempt.generation)
        self.runs = {n: RankRun(self, n) for n, rank in enumerate(plan.attempt.ranks) if rank.node == worker.name}
        self.order = Order()
        self.closed = False
        self.preparing = not plan.attempt.generation  # A replacement gets its state from its peers.
        self.blame = None
        # One node may have the resume point in its cache while another downloads it.
        download_s = worker.world.clock.random.choice((0, 0, 8)) if plan.attempt.resume_from else 0
        worker.later(worker.world.storage.latency() + download_s, self._prepared)

    def claim(self, rank, generation=None):
        run = self.runs.get(rank)
        if run and run.state == "unclaimed" and generation in (None, run.generation):
            run.state = "claimed"
            run.tell(events.RankClaimed)
            self.worker.later(0, self._launch, run)

    def regroup(self, plan):
        self.plan, before = plan, dict(self.runs)
        self.gang.hear_of(plan.attempt.generation)
        for rank, run in before.items():
            if run.generation != plan.attempt.generation_of(rank):
                self.runs.pop(rank).retire()
        for number, rank in enumerate(plan.attempt.ranks):
            if rank.node == self.worker.name and number not in self.runs:
                self.runs[number] = RankRun(self, number, before.get(number))
        if self.work.style == "folder":
            self.runs[min(self.runs)].tell(events.RecoveryFailed, "the program saves into FLEET_CHECKPOINT_DIR")

    def abort(self, rank, failure):
        """The worker fails one rank, and stops its others with no failure of their own."""
        self.runs[rank].fail(failure, own=True)
        self._stop()

    def obey(self, order):
        before, self.order = self.order, order
        for run in self.runs.values():
            run.tell_progress()
            run.uploads.hear(order)
            if (run.rank, run.generation) in order.hung:
                run.kill_as_hung()
            if order.dump > before.dump and run.state == "running":
                run.tell(events.RankInspected, Stack("a stack", 100.0, waiting=not run.stalled))
        if order.stop and order.stop != before.stop:
            self._stop(saving=order.stop == "pause")

    def abandon(self):
        for run in self.runs.values():
            if run.state != "exited":
                run.fail(Failure("node", "NodeLost", "its worker was stopped"))
        self._stop()

    def give_up_unclaimed(self):
        for run in self.runs.values():
            if run.state == "unclaimed":
                run.fail(Failure("node", "NodeUnhealthy", "it cannot start it"))
                self.claim(run.rank)

    def close(self):
        self.closed = True
        self._stop()
        for run in self.runs.values():
            if run.state == "running":
                run.exit(-9, interrupted=True)

    def die(self):
        self.preparing = False
        for run in self.runs.values():
            if run.state == "running":
                self.gang.lose(run)
            run.state = "exited"

    def wind_up(self):
        """The last rank here has gone. Its exit is announced after the folder's last snapshot."""
        runs = self.runs.values()
        has_folder = self.work.style == "folder" and self.plan.attempt.role == "gang" and 0 in self.runs
        if has_folder and all(run.exit_code == 0 for run in runs):
            self.runs[0].uploads.add("snapshot")

    def _stop(self, saving=False):
        self.preparing = False
        for run in self.runs.values():
            run.stop(saving)
            self.claim(run.rank)
            self.worker.later(0, self._launch, run)

    def _prepared(self):
        if not self.preparing:
            return
        self.preparing = False
        resume_from, start_from = self.plan.attempt.resume_from, self.plan.spec.start_from
        origin = resume_from.path if resume_from else start_from
        if (
            self.plan.attempt.role == "gang"
            and origin
            and not self.worker.world.storage.is_intact(origin.split("/")[-2])
        ):
            self.blame = "checkpoint" if resume_from else "setup"
        for run in self.runs.values():
            self._launch(run)

    def _launch(self, run):
        if run.state != "claimed" or (self.preparing and not run.failed):
            return
        if run.failed or run.interrupted:
            run.exit(None, interrupted=True)
        elif self.worker.world.clock.now < self.worker.full_until:
            run.fail(Failure("node", NODE_UNFIT, "its disk is full"))
            run.exit(None)
        elif self.worker.world.clock.now < self.worker.unmounted_until:
            run.fail(Failure("setup", "SetupError", "its storage is not mounted", local=True))
            run.exit(None)
        elif run.generation and self.worker.world.springs("fail replacement's setup"):
            run.fail(Failure("setup", "SetupError", "its code cannot be fetched"))
            run.exit(None)
        elif self.blame:
            run.fail(Failure(self.blame, "DamagedCheckpointError", "a file is missing"), own=True)
            run.exit(None)
        else:
            run.start()
