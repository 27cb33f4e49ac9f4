"""One rank's checkpoints on their way to storage, one at a time, as in `workers.checkpoints.uploads`."""

from dataclasses import replace

from fleet.model import events, layout, rank_files
from fleet.model.checkpoints import File, Part
from fleet.model.recovery import LOST_PART

_HUGE_S = 200
_NAMES_WAIT_S, _BRIEF_S = 30, 2


def names_of(rank):
    """Every rank has a config, and ranks 1 and 2 share a name that rank 0 lacks."""
    return ["config", f"shard{rank}", f"pair{(rank + 1) // 2}"]


class Uploads:
    def __init__(self, run, former):
        self._run, self._worker = run, run.attempt.worker
        self._serial = max(run.attempt.plan.attempt.ranks[run.rank].parts, former._serial if former else 0)
        self._ordinal = 0
        self._made = []
        """The rank's parts so far, of which a peer keeps a list."""
        self._waiting = []
        self._placed = {}
        """For each part that no longer waits for other ranks' names: their clashes, or None."""
        self._blocked = False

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
        run.tell_of_parts(events.PartReported, checkpoint_id, self._serial, run.reports, kind != "shared", part)
        self._made.append((checkpoint_id, run.reports, kind != "shared", part))
        announces = kind == "shared" and plan.attempt.lists_in_storage and len(plan.attempt.trainers) > 1
        if announces:
            self._worker.later(world.storage.latency(), self._announce, checkpoint_id)
        self._waiting.append((checkpoint_id, run.reports, kind != "shared" or run.rank == 0))
        if announces and run.rank:
            self._worker.later(_BRIEF_S if run.attempt.order.stop else _NAMES_WAIT_S, self._place, checkpoint_id, None)
        else:
            self._placed[checkpoint_id] = None
        if len(self._waiting) == 1:
            self._begin()
        elif kind != "shared":
            self.stop_waiting()

    def catch_up(self, former, known_reports):
        """Go on from a predecessor, and report as lost each part that the coordinator may not have heard of."""
        self._ordinal, self._made = former._ordinal, list(former._made)
        for checkpoint_id, index, complete, part in self._made:
            if index > known_reports:
                self._serial += 1
                lost = replace(part, files=[], error=f"rank {part.rank} {LOST_PART}")
                self._run.tell_of_parts(events.PartReported, checkpoint_id, self._serial, index, complete, lost)

    def hear(self, order):
        for checkpoint_id, index, _ in self._waiting:
            for clashes in order.clashes:
                if clashes.index == index:
                    self._place(checkpoint_id, clashes)

    def stop_waiting(self):
        for checkpoint_id, _, _ in self._waiting:
            self._place(checkpoint_id, None)

    def _is_long(self):
        return self._run.attempt.plan.attempt.lists_in_storage and self._worker.world.clock.random.random() < 0.5

    def _announce(self, checkpoint_id):
        run, storage = self._run, self._worker.world.storage
        if run.attempt.closed or storage.error():
            self._place(checkpoint_id, None)
        elif self._is_long():
            storage.lists[checkpoint_id][run.rank, "names"] = names_of(run.rank)
            run.tell_of_parts(events.PartNamed, checkpoint_id, None)
        else:
            run.tell_of_parts(events.PartNamed, checkpoint_id, names_of(run.rank))

    def _place(self, checkpoint_id, clashes):
        self._placed.setdefault(checkpoint_id, clashes)
        if self._blocked:
            self._begin()

    def _begin(self):
        world, plan = self._worker.world, self._run.attempt.plan
        self._blocked = self._waiting[0][0] not in self._placed
        if self._blocked:
            return
        huge = world.work[plan.job_id].huge and self._serial == 1 and not world.calm
        if huge and self._worker.is_current:
            for delay_s in range(30, _HUGE_S, 30):
                self._worker.later(delay_s, self._run.tell_of_parts, events.Uploading, True)
        self._worker.later(world.storage.latency() + (_HUGE_S if huge else 0), self._finish)

    def _finish(self):
        run, storage = self._run, self._worker.world.storage
        (checkpoint_id, _, owns_names), error, files = self._waiting.pop(0), None, []
        clashes = self._placed[checkpoint_id]
        # A withdrawn attempt's uploads are skipped, and announced with no files and no error.
        if not run.attempt.closed and not (error := storage.error()):
            compared = clashes and clashes.folder and run.rank not in clashes.absent
            for path in names_of(run.rank):
                direct = owns_names or (compared and rank_files.keeps_name(run.rank, path, clashes.owners))
                files.append(File(path, 1, str(run.rank), f"{'checkpoint' if direct else run.rank}/{path}"))
                storage.write(checkpoint_id, files[-1].key, run.rank)
        if files and self._is_long():
            storage.lists[checkpoint_id][run.rank, "files"] = files
            run.tell_of_parts(events.PartListed, checkpoint_id, len(files))
        else:
            run.tell_of_parts(events.PartStored, checkpoint_id, files, [], error)
        if self._waiting:
            self._begin()
