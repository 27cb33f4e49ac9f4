"""The one interface through which the SDK, the CLI and the dashboard reach a fleet.

Every argument and result is plain data, and every error is a `FleetError`, so a call can be carried over a socket or
HTTP. `fleet.client.direct` implements it on Redis and storage, `server_backend` through a server, and `driver_backend`
through a driver's worker.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypedDict

from fleet.client.interactive.calls import TunnelCalls
from fleet.client.model_calls import ModelCalls
from fleet.client.permissions import needs
from fleet.model.job_query import JobQuery
from fleet.model.layout import Feed
from fleet.model.provenance import Provenance
from fleet.model.records import JobRecord, NodeRecord
from fleet.model.users import Role
from fleet.store.documents import Document

if TYPE_CHECKING:  # These import pydantic, which a command that only reads must not wait for.
    from fleet.model.events import Prioritized, Requested, TraceAsked
    from fleet.model.run_inputs import RunInputs
    from fleet.model.spec import JobSpec


class FleetInfo(NamedTuple):
    local: bool
    """It is this user's local fleet, whose jobs can run in the submitter's folder."""
    stopped: bool
    """It is local, and is not running."""
    established: bool
    """It has answered this client before, and is expected back if it is away."""


@dataclass(frozen=True)
class PackedJob:
    """A job that is ready to be submitted."""

    spec: "JobSpec"
    blobs: dict[str, bytes]
    """Its code and pickles, by role: "code", "function", "callbacks" or "sweep"."""
    import_path: list[str]
    inputs: "RunInputs | None" = None
    """What decides a named run's result, beyond its spec."""
    provenance: Provenance = field(default_factory=Provenance)


class JobPage(NamedTuple):
    records: list[JobRecord]
    next: str | None
    """The next page's `before`, if there are older jobs."""


class Cursor(NamedTuple):
    """How far one follower of a job has read."""

    follower: str
    """Any text that no other follower uses."""
    entries: dict[Feed, int]
    """For each feed that it follows, the number of the last entry that it has."""


class Changes(NamedTuple):
    record: JobRecord
    """It is read before the rows, so if it says that the job has finished and there are no rows, none will come."""
    rows: dict[Feed, list[Document]]
    cursor: Cursor


class ResultsSummary(TypedDict):
    last: Document | None
    """Rank 0's last report."""
    usage: list[Document]
    """The latest ranks' totals at exit."""
    curves: list[Document]
    """A point is [step, time, mean, lowest, highest, the highest's step, how many are not finite]."""


class LogPage(TypedDict):
    rows: list[Document]
    before: str | None
    """None at the start of the log."""
    after: str


class ProjectChanges(NamedTuple):
    """None leaves the weight as it is, and lifts a resource's quota or limit."""

    weight: float | None
    quota: dict[str, float | None]
    limit: dict[str, float | None]


class Backend(ModelCalls, TunnelCalls, Protocol):
    """Any thread may call any method. Those that change something start a stopped local fleet; the rest never do.

    A `home` is the URL of the storage that holds a job's record and feeds, if that is not to be the fleet's. A method
    that returns a `Document` gives what the command of the same name prints with `--json`.
    """

    def info(self) -> FleetInfo:
        """Contacts nothing."""

    def connect(self, start: bool = True) -> bool:
        """Reach the fleet now. False if it is a stopped local fleet, and is not to be started."""

    def has_leader(self) -> bool: ...

    def user(self) -> str | None:
        """The owner of the jobs that are submitted through this backend."""

    # Jobs.

    @needs("user", "submit")
    def submit(self, job_id: str, packed: PackedJob, place: tuple[str, str] | None = None) -> None:
        """It is safe to repeat. `place` is the home and the root of the sweep that the job restores."""

    def resolve_start(self, start_from: str) -> str:
        """The path of the checkpoint that a job submitted now would start from. Starts a stopped local fleet."""

    @needs("owner", "steer")
    def request(self, request: "Requested | Prioritized | TraceAsked") -> str | None:
        """Ask the coordinator to do something to a job. If storage could not keep the request, returns why."""

    def find(self, id_or_name: str) -> str:
        """The id of the job with this id or, failing that, of the newest with this name. A named user's come first."""

    def get(self, job_id: str, home: str | None = None) -> JobRecord: ...

    def patch(self, job_id: str) -> bytes:
        """The uncommitted changes that were stored with a job, or with a trial's sweep. Empty if there are none."""

    def kept_source(self, job_id: str) -> dict[str, bytes] | None:
        """The source, by path, of a local fleet's job that ran in its submitter's folder. None if it is not kept."""

    def is_live(self, job_id: str) -> bool:
        """Whether the job is unfinished, and this fleet is the one that runs it."""

    def jobs(self, everything: bool = False) -> list[JobRecord]:
        """Unfinished and recent jobs, oldest first and without trials. `everything` adds the old ones."""

    def newest_jobs(self, count: int, before: str | None = None) -> JobPage:
        """Newest first and without trials, at a cost that does not grow with the history."""

    def search(self, query: JobQuery) -> list[Document]:
        """The jobs of the whole history that match, without trials, as `fleet jobs --json` shows them.

        The newest is first. In a ranking the best is, and each has the metric's `value`.
        """

    def usage(self, since: float) -> list[Document]:
        """Of the jobs that had not ended by this time."""

    # Feeds: a job's log, results and profile.

    def read(self, job_id: str, feed: Feed, after: int, home: str | None = None) -> list[tuple[int, bytes]]:
        """Some entries after this one, each with its number and a JSON list of rows. None at the feed's end."""

    def follow(self, job_id: str, cursor: Cursor, wait_s: float) -> Changes:
        """Wait up to `wait_s` for news since this follower's last call, and then read. It may return without any."""

    def unfollow(self, follower: str) -> None:
        """Free at once what is held for a follower. Without this, it is freed after the follower has long been idle."""

    def wait_until_stored(self, job_id: str) -> None:
        """Wait a few seconds at most, until storage has all of a finished job."""

    def results_summary(self, job_id: str) -> ResultsSummary: ...

    def log_page(
        self, job_id: str, rank: int | None, lines: int, before: str | None = None, after: str | None = None
    ) -> LogPage:
        """The last lines, or those on one side of a place that an earlier page gave. It may have fewer than asked."""

    def log_tail(self, job_id: str, rank: int | None, lines: int) -> tuple[list[Document], int]:
        """The last lines, however far back they are, and the entry that the log has reached."""

    def partial_lines(self, job_id: str, rank: int | None) -> list[Document]:
        """The lines that running ranks have begun and not ended, such as progress bars, as rows of the log."""

    def storage_url(self) -> str:
        """Files may be terabytes, so clients open the storage themselves, at this URL or at one in a job's record."""

    # The queue and the nodes.

    def why(self, job_id: str) -> Document: ...

    def queue(self) -> list[Document]: ...

    def demand(self) -> list[Document]: ...

    def projects(self) -> list[Document]: ...

    @needs("admin", "set a project's terms in pool {pool}")
    def set_project(self, name: str, pool: str, changes: ProjectChanges) -> None: ...

    def pools(self) -> list[str]: ...

    @needs("admin", "add a pool")
    def add_pool(self, name: str) -> None: ...

    def nodes(self) -> list[NodeRecord]: ...

    def autoscaled_node(self, pool: str) -> Document | None:
        """The resources and labels of each node that the pool's autoscaler starts. None if it has no autoscaler."""

    def node_usage(self) -> dict[str, Document]:
        """What each node has lately measured of its CPUs, memory and GPUs. An older worker's node is left out."""

    def jobs_by_node(self) -> dict[str, list[tuple[str, str]]]:
        """The id and the name of each job that has ranks on each node."""

    @needs("admin", "drain")
    def drain(self, node: str, reason: str, deadline_s: float | None) -> str | None:
        """Returns as `request` does, once the coordinator has acted. So do `undrain` and `forget`."""

    @needs("admin", "undrain")
    def undrain(self, node: str) -> str | None: ...

    @needs("admin", "forget")
    def forget(self, node: str) -> str | None: ...

    def is_empty(self, node: str) -> bool:
        """Whether the node has no attempt left, not even one that is still storing a checkpoint."""

    # Users.

    def users(self) -> list[Document]: ...

    @needs("admin", "add a user with the role {role}")
    def add_user(self, name: str, role: Role) -> str:
        """Returns the user's token."""

    @needs("admin", "remove a user")
    def remove_user(self, name: str) -> None: ...

    @needs("admin", "give the role {role}")
    def set_role(self, name: str, role: Role) -> None: ...

    @needs("viewer", "replace a token")
    def replace_token(self, name: str) -> str:
        """The old token stops working at once. Only an admin may replace another user's."""

    @needs("admin", "export the users")
    def export_users(self) -> dict[str, Document]:
        """Each user's role and the hash of their token, by name."""

    @needs("admin", "import users")
    def import_users(self, saved: dict[str, Document]) -> list[str]:
        """Add those of an export's users who are absent, and return their names."""

    def audit(self, count: int, user: str | None = None, subject: str | None = None) -> list[Document]:
        """The latest actions, newest first."""
