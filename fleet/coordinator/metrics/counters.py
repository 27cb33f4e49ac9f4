"""Counters of what this process has committed while it led, and the bounds on every metric's labels."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import Metric

from fleet.model import commands, events, resources
from fleet.model.attempts import Attempt
from fleet.model.commands import Decision
from fleet.model.failures import HANG, Failure
from fleet.model.jobs import Job, Outcome
from fleet.model.recovery import LOST_PART, Recovery
from fleet.model.result_rows import CheckpointSettled
from fleet.model.spec import DEFAULT

POOLS, PROJECTS, RESOURCES, VERSIONS = 20, 50, 20, 10
OTHER = "other"

_WAITS_S = (0.1, 1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 24 * 3600)
_PAUSES_S = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_KINDS = ("job", "sweep", "trial")
_CAUSES = ("failure", "hang", "node", "checkpoint", "preempted", "drained", "growing", "paused")
_TIMED = (resources.CPU, resources.GPU)
_STORAGE_ERRORS: dict[type, str] = {
    events.PartStored: "upload",
    events.ManifestWritten: "commit",
    events.DeletionEnded: "delete",
}


class BoundedLabel:
    """Keeps a label's first `most` values for the life of the process, and maps all later ones to OTHER."""

    def __init__(self, most: int, *first: str, on_new: Callable[[str], None] = lambda _: None) -> None:
        self._most, self._on_new, self._values = most, on_new, dict[str, None]()
        for value in first:
            self(value)

    def __call__(self, value: str) -> str:
        if value not in self._values:
            value = value if len(self._values) < self._most else OTHER
            if value not in self._values:
                self._values[value] = None
                self._on_new(value)
        return value

    def known(self) -> list[str]:
        return list(self._values)

    def named(self) -> set[str]:
        return set(self._values) - {OTHER}


class RecoverySample(NamedTuple):
    """How much of an attempt's live recovery has been counted."""

    generation: int = 0
    resumed_at: float | None = None
    is_given_up: bool = False

    @classmethod
    def of(cls, recovery: Recovery | None) -> "RecoverySample":
        return cls(recovery.generation, recovery.resumed_at, recovery.is_given_up) if recovery else cls()


class Counters:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._ended = self._counter("fleet_jobs_ended", "Jobs that have ended.", kind=_KINDS, outcome=get_args(Outcome))
        meaning = "Attempts after a job's first, by what ended the last."
        self._restarts = self._counter("fleet_restarts", meaning, cause=_CAUSES)
        meaning = "Ranks that were replaced while their peers kept running, by what had failed."
        self._replacements = self._counter("fleet_replacements", meaning, cause=("failure", "hang", "node"))
        meaning = "Failures after which a job that uses live recovery could not go on by replacing ranks."
        self._given_up = Counter("fleet_recoveries_given_up", meaning, registry=registry)
        meaning = "How long training waited for its replacements, from when the coordinator heard of the failure."
        self._pauses = Histogram("fleet_recovery_pause_seconds", meaning, buckets=_PAUSES_S, registry=registry)
        self._checkpoints = self._counter("fleet_checkpoints", "Reported checkpoints.", outcome=("committed", "failed"))
        meaning, operations = "Requests to storage given up on.", ("probe", *_STORAGE_ERRORS.values())
        self.storage_errors = self._counter("fleet_storage_errors", meaning, operation=operations)
        meaning = "How long each attempt waited."
        self._waits = Histogram("fleet_queue_wait_seconds", meaning, ["pool"], buckets=_WAITS_S, registry=registry)
        meaning = "CPU- and GPU-seconds that attempts reserved, by whether their work was kept."
        self._reserved = self._counter("fleet_reserved_seconds", meaning, pool=(), resource=(), work=())
        self.pools = BoundedLabel(POOLS, DEFAULT, on_new=self._create_pool_series)
        self.projects = BoundedLabel(PROJECTS, DEFAULT)
        self.resources, self.versions = BoundedLabel(RESOURCES, *resources.BUILT_IN), BoundedLabel(VERSIONS)

    def record(self, batch: list[events.Event], decision: Decision) -> None:
        for event in batch:
            if getattr(event, "error", None) and type(event) in _STORAGE_ERRORS:
                self.storage_errors.labels(_STORAGE_ERRORS[type(event)]).inc()
        for write in decision.writes:
            if isinstance(write, commands.OpenAttempt) and write.plan.attempt.role == "gang":
                self._waits.labels(self.pools(write.plan.spec.pool)).observe(write.plan.attempt.waited_s)
                if len(attempts := decision.jobs[write.plan.job_id].attempts) > 1:
                    self._restarts.labels(_cause(attempts[-2])).inc()
            elif isinstance(write, commands.AppendResult) and isinstance(write.row, CheckpointSettled):
                self._checkpoints.labels("committed" if write.row.path else "failed").inc()
        for job in decision.jobs.values():
            if job.finished_at is not None:
                kind = "trial" if job.spec and job.spec.trial else "sweep" if job.spec and job.spec.sweep else "job"
                self._ended.labels(kind, job.state).inc()

    def count_recovery(self, recovery: Recovery, before: RecoverySample) -> None:
        for each in recovery.replacements if recovery.generation > before.generation else ():
            if each.generation > before.generation:
                self._replacements.labels(_kind(each.cause)).inc()
        if recovery.resumed_at != before.resumed_at:
            self._pauses.observe(recovery.pause_s)
        self._given_up.inc(recovery.is_given_up and not before.is_given_up)

    def count_reserved_time(self, job: Job, attempt: Attempt, since: float) -> None:
        """Count an attempt's time from `since`, as far as its fate is known: to its latest commit, or to its end."""
        safe_until = attempt.saved_at or since
        self._add_reserved_time(job, attempt, safe_until - since, "kept")
        if attempt.ended_at is not None:
            # A trial that its sweep has stopped early has done all the work that was wanted of it.
            done = attempt.succeeded or (job.steering.halt == "stop" and not attempt.failures)
            kept = done and not attempt.storage_error
            self._add_reserved_time(job, attempt, attempt.ended_at - safe_until, "kept" if kept else "lost")

    def metrics(self) -> Iterable[Metric]:
        for family in self._registry.collect():
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family

    def _counter(self, name: str, meaning: str, **labels: Iterable[str]) -> Counter:
        """Starts a series at 0 for the labels' known values. One that began at 1 would hide that event from rate()."""
        counter = Counter(name, meaning, list(labels), registry=self._registry)
        for values in product(*labels.values()):
            counter.labels(*values)
        return counter

    def _create_pool_series(self, pool: str) -> None:
        self._waits.labels(pool)
        for resource in _TIMED:
            for work in ("kept", "lost"):
                self._reserved.labels(pool, resource, work)

    def _add_reserved_time(self, job: Job, attempt: Attempt, seconds: float, work: str) -> None:
        for resource in _TIMED if seconds > 0 else ():
            held = sum(rank.resources.get(resource, 0) for rank in attempt.ranks) / resources.UNIT
            self._reserved.labels(self.pools(job.wanted.pool), resource, work).inc(held * seconds)


def _cause(attempt: Attempt) -> str:
    if attempt.failures:
        return _kind(attempt.failures[0])
    if attempt.succeeded and (attempt.storage_error or "").endswith(LOST_PART):
        return "node"
    return attempt.yielded.cause if attempt.yielded else "paused"


def _kind(root: Failure) -> str:
    return root.kind if root.kind in ("node", "checkpoint") else "hang" if root.type == HANG else "failure"
