"""One rank's checkpoints on their way to storage, one at a time, as in `workers.checkpoints.uploads`."""

from fleet.model import events, layout
from fleet.model.checkpoints import File, Part

_HUGE_S = 200


class Uploads:
    def __init__(self, run):
        self._run, self._worker = run, run.attempt.worker
        self._serial = self._ordinal = 0
        self._waiting = []

    def add(self, kind):
        run, plan, world = self._run, self._run.attempt.plan, self._worker.world
        self._serial += 1
        self._ordinal += kind == "shared"
        number = self._serial if kind == "snapshot" else run.reports
        suffix = {"shared": "", "complete": f".rank{run.rank}", "snapshot": layout.SNAPSHOT}[kind]
        checkpoint_id = layout.checkpoint_id(plan.job_id, plan.attempt.number, number, plan.attempt.tag) + suffix
        score = world.clock.random.choice((None, -1.0, 0.0, 1.0, 2.0)) if plan.spec.checkpoint_score else None
        part = Part(run.rank, self._ordinal, "checkpoint", "{}", score)
        world.audit.checkpoints.reported(plan, checkpoint_id, part, shared=kind == "shared")
        run.tell(events.PartReported, checkpoint_id, self._serial, run.reports, kind != "shared", part)
        if not self._waiting:
            self._begin()
        self._waiting.append(checkpoint_id)

    def _begin(self):
        world, plan = self._worker.world, self._run.attempt.plan
        huge = world.work[plan.job_id].huge and self._serial == 1 and not world.calm
        if huge and self._worker.is_current:
            for delay_s in range(30, _HUGE_S, 30):
                self._worker.later(delay_s, self._run.tell, events.Uploading, True)
        self._worker.later(world.storage.latency() + (_HUGE_S if huge else 0), self._finish)

    def _finish(self):
        run, storage = self._run, self._worker.world.storage
        checkpoint_id, error, files = self._waiting.pop(0), None, []
        # A withdrawn attempt's uploads are skipped, and announced with no files and no error.
        if not run.attempt.closed and not (error := storage.error()):
            files = [File(path, 1, str(run.rank), f"{run.rank}/{path}") for path in ("config", f"shard{run.rank}")]
            storage.files[checkpoint_id].update(file.key for file in files)
        run.tell(events.PartStored, checkpoint_id, files, [], error)
        if self._waiting:
            self._begin()
