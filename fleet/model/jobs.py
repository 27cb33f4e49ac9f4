"""A job's record, and the plan from which nodes run one attempt of it."""

from dataclasses import dataclass, field
from typing import Literal

from fleet.model.attempts import Attempt
from fleet.model.checkpoints import CommittedCheckpoint
from fleet.model.failures import Failure
from fleet.model.memory_snapshots import JobSnapshots, SnapshotLocation
from fleet.model.provenance import GitState, Parent
from fleet.model.resources import Resources
from fleet.model.spec import JobSpec
from fleet.model.tasks import Task

JobState = Literal["queued", "running", "paused", "succeeded", "failed", "cancelled"]

Outcome = Literal["succeeded", "failed", "cancelled"]


@dataclass(slots=True)
class Steering:
    """What a trial's sweep has asked of it."""

    halt: Literal["park", "stop"] | None = None
    """The sweep's scheduler has paused the trial ("park"), or has stopped it for good."""
    suspended: bool = False
    """The whole sweep is paused."""
    abandoned: bool = False
    """The sweep ended first. A restored sweep takes such a trial up again."""
    rebased: int | None = None
    """Its last attempt before it took over another trial's checkpoint. It resumes from none of its own up to there."""
    stopped_at: tuple[int, int] | None = None
    """The attempt and the report in which its sweep stopped it. With no `halt`, it is running to that point again."""
    told: str = ""
    """A fingerprint of the trial's state as it was last reported to the sweep."""


@dataclass(slots=True, frozen=True)
class Claim:
    """Resources that are about to come free, and that only this job, or one that outranks it, may take."""

    shares: dict[str, Resources]
    """By node."""
    tokens: list[str]
    """The attempts that are freeing them: the job's victims', or its own if it is restarting."""


@dataclass(slots=True)
class Job:
    id: str
    spec: JobSpec | None
    """None only for a queue message that was rejected."""
    storage: str
    """The fleet's storage, which holds the job's code and history."""
    home: str
    """The storage that holds this job's outputs: its own, or the fleet's."""
    root: str
    """Where its checkpoints go. Runs that continue one another share it."""
    submitted_at: float
    state: JobState = "queued"
    reason: str = ""
    attempts: list[Attempt] = field(default_factory=list)
    driver: Attempt | None = None
    driver_done: bool = False
    outcome: Outcome | None = None
    """Decided before `state` shows it: processes, uploads and callbacks finish first."""
    paused: bool = False
    error: Failure | None = None
    failures: int = 0
    quick_failures: int = 0
    """How many failures have come in a row with no progress between them. The delay before a retry grows with it."""
    not_before: float = 0.0
    """The earliest time at which its next attempt may start."""
    sequence: int = 0
    """Its place in the order in which jobs reached the coordinator."""
    finished_at: float | None = None
    warnings: list[str] = field(default_factory=list)
    checkpoints: list[CommittedCheckpoint] = field(default_factory=list)
    """Oldest first. Stored beside the record, so that a commit costs the same however many there are."""
    next_checkpoint: int = 0
    found: list[CommittedCheckpoint] = field(default_factory=list)
    """Commits that storage has and Redis lost. The next attempt takes them into account."""
    attempts_seen: int = 0
    """The last attempt that storage knows of, which can be later than the last that Redis does."""
    refused: str | None = None
    """The newest checkpoint that did not line up. The log has named its folder, so `fleet gc` spares it."""
    unchecked: bool = False
    """Redis may have lost some of its last writes, so nothing is started or deleted until `StorageChecked` has come."""
    uncommitted: list[CommittedCheckpoint] = field(default_factory=list)
    """Checkpoints whose files were stored, and that could not be committed."""
    damaged: list[CommittedCheckpoint] = field(default_factory=list)
    """Resume points that a node could not read. They stay in storage."""
    republished: list[str] = field(default_factory=list)
    """Manifests that a former leader may still be writing."""
    unwanted: list[str] = field(default_factory=list)
    """Checkpoints that its program has asked to have deleted. Some may not be committed yet."""
    condemned: dict[str, str] = field(default_factory=dict)
    """Checkpoints that are marked for deletion, each with the mark that its `MarkedForDeletion` will carry."""
    doomed: list[str] = field(default_factory=list)
    """Deletions that storage has yet to answer."""
    deleting: list[CommittedCheckpoint] = field(default_factory=list)
    """Those of `doomed` that are spared if their successors turn out not to be whole."""
    strays_discarded: bool = False
    needs: list[str] = field(default_factory=list)
    """The ids of checkpoints that it names and that its spec does not show: in a pickle, or through a link."""
    storage_trouble: str = ""
    """Why the coordinator's requests to its storage are failing, for as long as they are."""
    steering: Steering = field(default_factory=Steering)
    driver_not_before: float = 0.0
    drivers: int = 0
    """How many have been started."""
    awaiting: list[str] = field(default_factory=list)
    """The ids of the jobs that it still waits for."""
    choosing_start: bool = False
    """`spec.start_from` is still as its user gave it. The checkpoint is chosen once `awaiting` is empty."""
    early: bool = False
    """Its task's `eta` has not come yet."""
    task: Task | None = None
    """The Celery task that submitted it, if it came through the queue."""
    why_cancelled: str = ""
    """Set if Fleet cancelled it, and not a user."""
    claim: Claim | None = None
    holding_since: float | None = None
    """Since when resources have been held for it. It keeps its turn, however the projects' usage changes."""
    displaced: dict[str, int] = field(default_factory=dict)
    """The jobs that it has preempted, and how often, since it last ran without being preempted soon after."""
    ran_s: float = 0.0
    """How much of its time limit its ended attempts have used."""
    suspects: list[str] = field(default_factory=list)
    """Nodes on which it failed before making any progress, or that could not run it."""
    refusals: int = 0
    """How many attempts in a row nodes could not run."""
    features: list[str] = field(default_factory=list)
    """What its nodes need beyond what its spec shows: to load its pickles, or as its ranks have found."""
    in_line_since: float | None = None
    anchor: str | None = None
    """The URL of an object that was put in `home` at submission. Whoever cannot see it cannot see the job's storage."""
    changes_run: bool = False
    """It continues a named run with other settings, so its checkpoints do not supersede the earlier jobs'."""
    real_root: str | None = None
    """`root` with its links resolved, if it has any, so that two spellings of one run exclude each other."""
    continues_finished_run: bool = False
    result_from: str | None = None
    """The earlier job whose result this one has returned, since it added nothing to a finished run."""
    snapshots: JobSnapshots | None = None
    owner: str | None = None
    """Who submitted it. None if it came through the queue, or from the first release."""
    tags: dict[str, str] = field(default_factory=dict)
    git: GitState | None = None
    rerun_of: str | None = None
    parent: Parent | None = None
    image_digest: str | None = None
    """What its image was at its first attempt, or at the start of its sweep."""
    version: int = 1

    @property
    def attempt(self) -> Attempt | None:
        """The one attempt that may still commit."""
        return self.attempts[-1] if self.attempts and self.attempts[-1].ended_at is None else None

    @property
    def live(self) -> list[Attempt]:
        return [attempt for attempt in (self.attempt, self.driver) if attempt]

    @property
    def halted(self) -> bool:
        """Its user or its sweep wants it to have no attempt."""
        return self.paused or self.steering.suspended or self.steering.halt is not None

    @property
    def held_back(self) -> bool:
        """It waits for other jobs, for its time or for a snapshot's commit, and asks for no resources yet."""
        committing = self.snapshots and self.snapshots.commit and not self.attempt
        return bool(self.awaiting or self.choosing_start or self.early or committing)

    @property
    def in_line(self) -> bool:
        """It waits for resources, and not for another job or for its user."""
        return self.state == "queued" and not (self.outcome or self.held_back or self.wanted.sweep)

    @property
    def deadline(self) -> float | None:
        """When its live attempt reaches its time limit."""
        limit, attempt = self.wanted.time_limit_s, self.attempt
        return attempt.started_at + limit - self.ran_s if limit and attempt else None

    @property
    def gives_up(self) -> bool:
        """It fails, rather than waits, if no node could hold it. Once it has run, its nodes may yet come back."""
        return self.wanted.if_unplaceable == "fail" and not self.attempts

    @property
    def lacks_driver(self) -> bool:
        if self.wanted.sweep:
            return self.driver is None and self.outcome is None and not self.held_back
        function = self.wanted.function
        if not (function and function.callbacks and self.attempts) or self.driver or self.driver_done:
            return False
        return self.attempt is not None or self.outcome in ("succeeded", "failed")

    @property
    def holds_root(self) -> bool:
        """Another job could be given the same root, and is refused until this one has finished."""
        spec = self.spec
        return spec is not None and spec.trial is None and bool(spec.storage_path or spec.sweep)

    @property
    def resume_point(self) -> CommittedCheckpoint | None:
        latest = self.checkpoints[-1] if self.checkpoints else None
        if latest is None or self.steering.rebased is None:
            return latest
        return latest if latest.job_id == self.id and latest.attempt > self.steering.rebased else None

    @property
    def wanted(self) -> JobSpec:
        """The job's spec, for callers that know that the job was not rejected."""
        assert self.spec is not None
        return self.spec


@dataclass(slots=True)
class Plan:
    """Everything that a node needs to run its share of an attempt. Tasks carry only its token."""

    job_id: str
    spec: JobSpec
    storage: str
    home: str
    root: str
    attempt: Attempt
    addresses: dict[str, str]
    anchor: str | None = None
    snapshot: SnapshotLocation | None = None
    """Set if the attempt's `resume_from` is a memory snapshot."""
    image_digest: str | None = None
    """If the job has an image and this is not set, the attempt's first node finds it out."""
    version: int = 1
