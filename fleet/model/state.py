"""What the coordinator knows: jobs, their attempts and checkpoints, and nodes."""

from dataclasses import dataclass, field
from typing import Any, Literal

from fleet.model.metrics import Unscored
from fleet.model.resources import Resources
from fleet.model.spec import DEFAULT, JobSpec

JobState = Literal["queued", "running", "paused", "succeeded", "failed", "cancelled"]
Outcome = Literal["succeeded", "failed", "cancelled"]
StopCause = Literal["failure", "cancel", "pause"]

NODE_UNFIT = "NodeUnfit"
"""The type of a `node` failure in which the node is alive, and its own trouble has stopped the attempt."""

STORAGE_AWAY = "StorageUnavailable"
"""The type of a `node` failure in which storage stayed silent for too long. It says nothing against the node."""

OLDER_PEERS = "OlderPeers"
"""The type of a `node` failure in which a rank cannot work with its peers on nodes that have yet to be upgraded."""


@dataclass(slots=True)
class Failure:
    """Why a process ended badly. `kind` says whose fault it was, and so whether to retry.

    process: the job's own code; spends `max_failures`.
    setup: it could not start, or a callback or storage failed; a retry would fail the same way.
    node: the node was lost, left or is in trouble, or storage was away; retried for free.
    checkpoint: the resume point is damaged; retried for free from an older one.
    """

    kind: Literal["process", "setup", "node", "checkpoint"]
    type: str
    message: str
    traceback: str = ""
    rank: int | None = None
    node: str | None = None
    exit_code: int | None = None
    pickled: str | None = None
    echoed: bool = False
    """The traceback was read from the rank's own output, so followers have seen it already."""
    local: bool = False
    """With `setup`: this node lacks something that others may have, such as a mount, so they are tried first."""
    before_training: bool = False
    """The rank exited with an error before its first optimizer step or report."""

    def headline(self) -> str:
        who = " on ".join(filter(None, (None if self.rank is None else f"rank {self.rank}", self.node)))
        first_line = self.message.strip().partition("\n")[0][:500]
        return ": ".join(filter(None, (who, self.type, first_line)))


@dataclass(slots=True)
class File:
    path: str
    size: int
    sha256: str
    key: str
    """Where the bytes are, relative to the checkpoint's slot in storage."""


@dataclass(slots=True)
class Part:
    """One rank's contribution to a checkpoint."""

    rank: int
    ordinal: int
    """How many shared checkpoints this rank has reported, counting this one."""
    folder: str
    metrics: str
    """As JSON text."""
    score: float | None = None
    files: list[File] | None = None
    """None until the upload has finished."""
    requires: list[str] = field(default_factory=list)
    """Shards that these files name, and that some rank must therefore supply."""
    error: str | None = None
    position: dict[str, float] = field(default_factory=dict)
    """The epoch and the step among its metrics."""
    denied: bool = False
    empty: bool = False
    """The rank reported a folder with no files in it. An upload that was skipped has no files either."""
    parts: int = 1
    """Of a snapshot of a script's folder: how many nodes have a part in it."""


@dataclass(slots=True)
class Committed:
    """A checkpoint, as much of it as resuming and retention need."""

    id: str
    number: int
    job_id: str
    attempt: int
    index: int
    path: str
    """Empty for one that was uploaded and never committed."""
    score: float | None = None
    unscored: Unscored | None = None
    position: dict[str, float] = field(default_factory=dict)
    lineage: str = ""
    """See `fleet.core.lineage`."""
    empty: bool = False


@dataclass(slots=True)
class Manifest:
    """A checkpoint's commit record in storage."""

    id: str
    number: int
    job_id: str
    attempt: int
    index: int
    folder: str
    metrics: str
    ranks: list[int]
    files: list[File]
    time: float
    lineage: str = ""
    version: int = 1


@dataclass(slots=True)
class Pending:
    """A checkpoint that has been reported and is not committed yet."""

    id: str
    number: int | None
    """Its place in the job's order. None until the rank that leads it has reported."""
    index: int
    complete: bool
    parts: dict[int, Part] = field(default_factory=dict)
    manifest: Manifest | None = None
    """Set once the commit is decided, while the manifest is on its way to storage."""


@dataclass(slots=True)
class Rank:
    node: str
    resources: Resources
    gpus: list[int]
    """Positions in the node's list of GPUs."""
    state: Literal["sent", "claimed", "exited"] = "sent"
    pid: int | None = None
    reports: int = 0
    parts: int = 0
    exit_code: int | None = None
    interrupted: bool = False
    """It ended because it was told to, not because its work was done."""
    lost: bool = False
    """Its node has gone. Whatever bears that node's name from now on has no part in this attempt."""
    contributes_from: int | None = None
    """The first report at which it had a part of a shared checkpoint."""
    helper: bool = False
    """It only runs functions for rank 0. Helpers come after all the other ranks."""


@dataclass(slots=True, frozen=True)
class TraceRequest:
    id: str
    steps: int
    rank: int | None = None
    """None for every rank."""
    first: int = 0
    """The trace starts at this step or, if that has passed, at the next."""


@dataclass(slots=True, frozen=True)
class Order:
    """What an attempt's nodes should be doing. They compare it with what they run, and act."""

    stop: StopCause | None = None
    watch: int = 0
    """Tell the coordinator of each rank's progress until it has passed this report."""
    dump: int = 0
    """Each time this goes up, send every rank's stack."""
    report: int = 0
    """With a pause: rank 0 of a trial is waiting in this report, and every rank is to end there."""
    final: bool = False
    """With `report`: the trial will not be resumed."""
    traces: tuple[TraceRequest, ...] = ()
    """The latest few. A node acts on each once."""


@dataclass(slots=True)
class Stack:
    text: str
    silent_s: float
    waiting: bool
    """It is inside a collective, so it is more likely a stall's victim than its cause."""


@dataclass(slots=True)
class Stall:
    """Ranks have stopped making progress."""

    silent_s: float
    ranks: set[int]
    name_at: float
    """When to name the cause, even if some stacks have not arrived."""
    fatal: bool = False
    stacks: dict[int, Stack] = field(default_factory=dict)
    verdict: str | None = None


@dataclass(slots=True, frozen=True)
class Yield:
    """Why the scheduler has asked an attempt to save and stop."""

    cause: Literal["preempted", "drained", "growing", "time limit"]
    text: str


@dataclass(slots=True)
class Attempt:
    number: int
    token: str
    role: Literal["gang", "driver"]
    ranks: list[Rank]
    started_at: float
    ended_at: float | None = None
    order: Order = Order()
    resume_from: Committed | None = None
    resumed: bool = False
    """A rank has read the checkpoint that it was offered."""
    reads_hidden: bool = False
    """A node cannot see whether its ranks read the job's `start_from`."""
    stall: Stall | None = None
    failures: list[Failure] = field(default_factory=list)
    """In order of arrival while the attempt lives; the root cause first once it has ended."""
    sends: int = 0
    resend_at: float = 0.0
    pending: list[Pending] = field(default_factory=list)
    judged: int = 0
    """The newest report whose shared checkpoint takes no more parts."""
    solo_at: float | None = None
    """When rank 0's checkpoints start to count alone, unless another rank reports first."""
    drain_until: float | None = None
    commits: int = 0
    storage_error: str | None = None
    """Why the newest checkpoint could not be stored."""
    newest_stored: int = -1
    """The number of the newest checkpoint that storage has taken or failed to take."""
    yielded: Yield | None = None
    saved_at: float | None = None
    """When it last committed a checkpoint."""
    waited_s: float = 0.0
    """In the queue, before it started."""
    tag: str = ""
    """Part of its token, for its checkpoints' ids: two leaders that cannot hear each other may both use its number.

    It is empty if any of its nodes runs the first release."""
    lineage: str | None = None
    """Of its checkpoints, from the first one on."""
    size: int | None = None
    """How many ranks it had, once it is old and `ranks` has only the first few."""

    @property
    def trainers(self) -> list[Rank]:
        return [rank for rank in self.ranks if not rank.helper]

    @property
    def exited(self) -> bool:
        return all(rank.state == "exited" for rank in self.ranks)

    @property
    def succeeded(self) -> bool:
        return self.exited and not self.failures and not any(rank.interrupted for rank in self.trainers)


@dataclass(slots=True)
class Steering:
    """What a trial's sweep has asked of it."""

    halt: Literal["park", "stop"] | None = None
    """The scheduler has paused it, or has had enough of it."""
    suspended: bool = False
    """The whole sweep is paused."""
    abandoned: bool = False
    """The sweep ended first. A restored sweep takes such a trial up again."""
    rebased: int | None = None
    """Its last attempt before it took over another trial's checkpoint. Its own up to there are no resume points."""
    stopped_at: tuple[int, int] | None = None
    """The attempt and the report in which its sweep stopped it. With no `halt`, it is running to that point again."""
    told: str = ""
    """What the sweep last heard of it."""


@dataclass(slots=True, frozen=True)
class Claim:
    """Room that is about to come free, and that only this job, or one of a higher standing, may take."""

    shares: dict[str, Resources]
    """By node."""
    tokens: list[str]
    """The attempts that are making way: its victims', or its own if it is restarting."""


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
    not_before: float = 0.0
    sequence: int = 0
    finished_at: float | None = None
    warnings: list[str] = field(default_factory=list)
    checkpoints: list[Committed] = field(default_factory=list)
    """Oldest first. Stored beside the record, so that a commit costs the same however many there are."""
    next_checkpoint: int = 0
    found: list[Committed] = field(default_factory=list)
    """Commits that storage has and Redis lost. The next attempt takes them into account."""
    attempts_seen: int = 0
    """The last attempt that storage knows of, which can be later than the last that Redis does."""
    refused: str | None = None
    """The newest checkpoint that did not line up. The log has named its folder, so `fleet gc` spares it."""
    unchecked: bool = False
    """Redis may have lost some of its last writes, so nothing is started or deleted until `Found` has come."""
    uncommitted: list[Committed] = field(default_factory=list)
    """Checkpoints whose files were stored, and that could not be committed."""
    damaged: list[Committed] = field(default_factory=list)
    """Resume points that a node could not read. They stay in storage."""
    republished: list[str] = field(default_factory=list)
    """Manifests that a former leader may still be writing."""
    condemned: dict[str, str] = field(default_factory=dict)
    """Checkpoints that are to be deleted once `Condemned` has come with this mark."""
    doomed: list[str] = field(default_factory=list)
    """Deletions that storage has yet to answer."""
    deleting: list[Committed] = field(default_factory=list)
    """Those of `doomed` that are spared if their witnesses turn out not to be whole."""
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
    """Those of `after` that have yet to succeed."""
    claim: Claim | None = None
    holding_since: float | None = None
    """From when room has stood idle for it, or been owed. It keeps its turn, whatever the projects' shares do."""
    displaced: dict[str, int] = field(default_factory=dict)
    """The jobs that it has preempted, and how often, since it last kept the room that it had taken."""
    ran_s: float = 0.0
    """How much of its time limit its ended attempts have used."""
    suspects: list[str] = field(default_factory=list)
    """Nodes on which it failed before it had got anywhere, or that could not run it."""
    refusals: int = 0
    """How many attempts in a row nodes could not run."""
    features: list[str] = field(default_factory=list)
    """What its nodes have turned out to need, beyond what its spec shows."""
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
    def in_line(self) -> bool:
        """It waits for room, and not for another job or for its user."""
        return self.state == "queued" and not (self.outcome or self.awaiting or self.wanted.sweep)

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
            return self.driver is None and self.outcome is None and not self.awaiting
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
    def resume_point(self) -> Committed | None:
        latest = self.checkpoints[-1] if self.checkpoints else None
        if latest is None or self.steering.rebased is None:
            return latest
        return latest if latest.job_id == self.id and latest.attempt > self.steering.rebased else None

    @property
    def wanted(self) -> JobSpec:
        assert self.spec is not None
        return self.spec


@dataclass(slots=True)
class NodeInfo:
    """What a worker says of itself."""

    name: str
    incarnation: str
    """New each time the worker starts, so that a successor never inherits its predecessor's ranks."""
    address: str
    resources: Resources
    gpus: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    stretch: bool = False
    """Takes a gang that needs more CPUs than it has, when nothing else runs: the automatic local fleet."""
    warm: bool = False
    problem: str = ""
    """Why it should get no new work for now."""
    pid: int = 0
    pool: str = DEFAULT
    ailment: str = ""
    """The health check that it is failing."""
    leaving: bool = False
    """Its worker has been told to stop, and is giving its jobs a little time to move."""
    fleet: str = ""
    """Its version of Fleet. `python` and `torch` are its own interpreter's."""
    python: str = ""
    torch: str = ""
    features: list[str] = field(default_factory=list)
    """See `fleet.model.features`."""


@dataclass(slots=True, frozen=True)
class Closure:
    """A node gets no work until an operator says so, even if its worker restarts."""

    kind: Literal["drained", "quarantined"]
    reason: str
    deadline: float | None = None
    """Of a drain: when all of its jobs are moved. With none, those that allow preemption are moved at once."""


@dataclass(slots=True)
class Fault:
    """An attempt that failed on a node before it had got anywhere."""

    program: str
    job_id: str
    headline: str
    proven: bool = False
    """The same program has worked on other nodes."""


@dataclass(slots=True)
class Node:
    info: NodeInfo
    state: Literal["ready", "lost", "left"] = "ready"
    reason: str = ""
    since: float = 0.0
    used: Resources = field(default_factory=dict)
    gpu_used: list[int] = field(default_factory=list)
    tasks: int = 0
    closure: Closure | None = None
    faults: list[Fault] = field(default_factory=list)
    """Since it last did any work well."""
    trouble: str = ""
    """Why it last had to give up a job, until it next does any work well."""

    @property
    def open(self) -> bool:
        info = self.info
        return self.state == "ready" and not (info.problem or info.ailment or info.leaving or self.closure)


@dataclass(slots=True, frozen=True)
class Project:
    """A project's terms in one pool."""

    name: str
    pool: str = DEFAULT
    weight: float = 1.0
    quota: Resources = field(default_factory=dict)
    """What it can always get, by taking back what others have borrowed."""
    limit: Resources = field(default_factory=dict)
    version: int = 1

    @property
    def key(self) -> str:
        return f"{self.pool}/{self.name}"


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
    version: int = 1


@dataclass(slots=True)
class State:
    jobs: dict[str, Job] = field(default_factory=dict)
    """Unfinished jobs only."""
    nodes: dict[str, Node] = field(default_factory=dict)
    due: dict[str, float] = field(default_factory=dict)
    """When each job next needs looking at."""
    replan: bool = True
    """The queue or the free resources have changed since placement last ran."""
    sequence: int = 0
    projects: dict[str, Project] = field(default_factory=dict)
    """By key. Any other project has a weight of 1."""
    index: Any = field(default=None, compare=False, repr=False)
    """The core's own, made from the rest when it is first needed."""
