"""Drives the core by hand: each call is one batch of events, ended by a tick."""

from fleet.core import decide
from fleet.model import commands, events, features, layout, resources
from fleet.model.checkpoints import File, Part
from fleet.model.failures import Failure
from fleet.model.jobs import Job
from fleet.model.nodes import NodeInfo
from fleet.model.spec import Function, JobSpec
from fleet.model.state import Project, State

WITH_CALLBACKS = {"command": None, "function": Function(blob="0" * 64, python="3", callbacks="1" * 64)}


class Core:
    def __init__(self):
        self.state = State()
        self.now = 1000.0
        self.log = []
        """Every write and send so far."""
        self.storage_answers = True
        """Whether storage says yes at once to every manifest and deletion."""
        self.inbox = []
        """Events that arrive just before the next checkpoint is condemned."""
        self.manifests = {}
        self._counts = {}

    def tell(self, *batch, drained=True):
        decision = commands.Decision(self.now, f"seed {len(self.log)}")
        for event in (*batch, events.Tick(drained)):
            decide(self.state, event, decision)
        self.log += [*decision.writes, *decision.sends]
        answers = [
            events.MarkedForDeletion(w.job_id, w.mark)
            for w in decision.writes
            if isinstance(w, commands.MarkForDeletion)
        ]
        answers = [*self.inbox, *answers] if answers else []
        self.inbox = [] if answers else self.inbox
        if self.storage_answers:
            answers += filter(None, map(self._store, decision.sends))
        if answers:
            self.tell(*answers)
        return decision

    def wait(self, seconds):
        self.now += seconds
        self.tell()

    def seen(self, kind):
        return [command for command in self.log if isinstance(command, kind)]

    def notes(self, job):
        return "\n".join(note.text for note in self.seen(commands.AppendLog) if note.job_id == job.id)

    def node(self, name, cpus=2, gpus=0, custom=None, incarnation=None, **fields):
        amounts = resources.to_units({"CPU": cpus, "GPU": gpus, **(custom or {})})
        cards = [f"gpu{number}" for number in range(gpus)]
        fields.setdefault("features", list(features.ALL))
        self.tell(events.NodeJoined(NodeInfo(name, incarnation or f"{name}.1", name, amounts, cards, **fields)))
        return self.state.nodes[name]

    def lose(self, name):
        self.tell(events.NodeGone(name, self.state.nodes[name].info.incarnation, "lost", "no heartbeat"))

    def submit(self, drained=True, task=None, **spec):
        job_id = f"job{self.state.sequence + 1}"
        job = Job(job_id, JobSpec(**{"command": ["train"], **spec}), "/s", "/s", f"/s/{job_id}", self.now)
        job.awaiting, job.task = job.wanted.predecessors, task
        job.choosing_start = bool(job.awaiting and job.wanted.start_from)
        self.tell(events.Submitted(job), drained=drained)
        return job

    def project(self, name, weight=1.0, quota=None, limit=None, pool="default"):
        terms = resources.to_units(quota or {}), resources.to_units(limit or {})
        self.tell(events.ProjectConfigured(Project(name, pool, weight, *terms)))

    def replace_leader(self):
        self.state.index, self.state.replan = None, True
        self.tell(events.TookOver())

    def obey(self, *jobs):
        """The ranks of those that have been asked to stop do so."""
        for job in stopping(jobs):
            attempt = job.attempt
            generations = enumerate(map(attempt.generation_of, range(len(attempt.ranks))))
            self.tell(*(events.RankExited(job.id, attempt.token, n, 0, 0, True, generation=g) for n, g in generations))

    def settle(self):
        """Until nobody is being asked to stop."""
        for _ in range(10):
            if not (jobs := stopping(self.state.jobs.values())):
                return
            self.obey(*jobs)
        raise AssertionError("jobs keep stopping each other")

    def checkpoint(self, job):
        self.save(job, 0, job.attempt.commits + 1, complete=True)

    def ask(self, job, action):
        self.tell(events.Requested(job.id, action))

    def rank(self, job, kind, rank, *fields, attempt=None):
        """An event from the rank's present process."""
        attempt = attempt or job.attempt
        return self.tell(kind(job.id, attempt.token, rank, *fields, generation=attempt.generation_of(rank)))

    def exit(self, job, *ranks, code=0, attempt=None):
        """The given ranks end, or else all that are left."""
        attempt = attempt or job.attempt
        for rank in ranks or range(len(attempt.ranks)):
            reports = attempt.ranks[rank].reports
            self.rank(job, events.RankExited, rank, reports, code, code != 0, attempt=attempt)

    def fail(self, job, rank=0, kind="process", message="boom", attempt=None, type="RuntimeError", local=False):
        attempt = attempt or job.attempt
        failure = Failure(kind, type, message, rank=rank, node=attempt.ranks[rank].node, local=local)
        self.rank(job, events.RankFailed, rank, failure, attempt=attempt)

    def crash(self, job, **failure):
        self.fail(job, **failure)
        self.exit(job, code=1)

    def report(self, job, rank, index, *, complete=False, score=None, suffix="", step=None, metrics=None, **fields):
        """Announce a part, as a worker does, and return its checkpoint's id."""
        serial, ordinal = self._counts.get((job.attempt.token, rank), (0, 0))
        serial, ordinal = self._counts[job.attempt.token, rank] = serial + 1, ordinal + (not complete)
        checkpoint_id = layout.checkpoint_id(job.id, job.attempt.number, index) + (suffix or f".rank{rank}" * complete)
        part = Part(
            rank,
            ordinal,
            "checkpoint",
            metrics or f'{{"rank": {rank}}}',
            score,
            position={} if step is None else {"step": step},
            **fields,
        )
        self.rank(
            job,
            events.PartHeld if part.in_memory else events.PartReported,
            rank,
            checkpoint_id,
            serial,
            index,
            complete,
            part,
        )
        return checkpoint_id

    def hold(self, job, rank, index, *, complete=False, **fields):
        """Announce a part of a memory snapshot, and return the snapshot's id."""
        return self.report(job, rank, index, complete=complete, in_memory=True, **fields)

    def upload(self, job, rank, checkpoint_id, files=None, requires=(), error=None, attempt=None):
        """`files` maps paths to their contents."""
        files = {f"shard{rank}": "x"} if files is None else files
        stored = [] if error else [File(path, 1, content, f"{rank}/{path}") for path, content in files.items()]
        self.rank(job, events.PartStored, rank, checkpoint_id, stored, list(requires), error, attempt=attempt)

    def save(self, job, rank, index, files=None, requires=(), error=None, **part):
        checkpoint_id = self.report(job, rank, index, **part)
        self.upload(job, rank, checkpoint_id, files, requires, error)
        return checkpoint_id

    def _store(self, command):
        if isinstance(command, commands.WriteManifest):
            self.manifests[command.manifest.id] = command.manifest
            return events.ManifestWritten(command.job_id, command.manifest.id)
        if isinstance(command, commands.DeleteCheckpoint):
            self.manifests.pop(command.checkpoint_id, None)
            return events.DeletionEnded(command.job_id, command.checkpoint_id)
        if isinstance(command, commands.DeleteStrayUploads):
            return events.DeletionEnded(command.job_id, command.ID)
        return None


def nodes_of(job):
    return [rank.node for rank in job.attempt.ranks]


def stopping(jobs):
    return [job for job in jobs if job.attempt and job.attempt.order.stop]


def running(jobs):
    return [job for job in jobs if job.attempt and not job.attempt.order.stop]


def kept(job):
    """The reports whose checkpoints the job has, oldest first."""
    return [checkpoint.index for checkpoint in job.checkpoints]
