"""`Backend`, on Redis and storage. The protocol documents each method.

Modules that only some commands need are imported where they are used, to keep `fleet status` quick.
"""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from fleet.client import backend as api
from fleet.client.direct import log_pages, queue
from fleet.client.direct.models import DirectModelCalls
from fleet.client.direct.subscriptions import Subscriptions
from fleet.client.direct.team import TeamCalls
from fleet.client.direct.tunnels import DirectTunnels
from fleet.model import layout
from fleet.model.errors import (
    FleetError,
    JobNotFoundError,
    MissingObjectError,
    SpecError,
    StorageError,
    UnavailableError,
)
from fleet.model.job_query import JobQuery
from fleet.model.layout import Feed
from fleet.model.records import JobRecord, NodeRecord
from fleet.store import policies
from fleet.store.documents import Document
from fleet.store.jobs import lookup
from fleet.store.jobs.history import FINISHED, History
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from fleet.store.tasks import waiting
from fleet.system import server_login
from fleet.system.polling import wait_until
from fleet.system.settings import Settings

if TYPE_CHECKING:
    from fleet.model.events import Prioritized, Requested, TraceAsked

_ARCHIVE_WAIT_S = 10.0

_subscriptions = Subscriptions()


class DirectBackend(TeamCalls, DirectModelCalls, DirectTunnels):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        # A History remembers its listings of storage, so that reading a feed page by page lists it only once.
        self._histories = functools.lru_cache(16)(self._new_history)

    @contextlib.contextmanager
    def history(self, home: str | None = None) -> Iterator[History]:
        with self.using(start=False) as redis:
            yield self._histories(redis, home)

    def _new_history(self, redis: Any, home: str | None) -> History:
        return History(redis, functools.partial(open_storage, home) if home else self.storage)

    def info(self) -> api.FleetInfo:
        return api.FleetInfo(self.local is not None, self.stopped, self.established)

    def connect(self, start: bool = True) -> bool:
        return self.redis(start=start) is not None

    def has_leader(self) -> bool:
        with self.using(start=False) as redis:
            return bool(redis and redis.exists(keys.LEADER))

    def submit(self, job_id: str, packed: api.PackedJob, place: tuple[str, str] | None = None) -> None:
        from fleet.client.direct import submitting

        submitting.submit(self, job_id, packed, place, self.user())

    def resolve_start(self, start_from: str) -> str:
        from fleet.store.checkpoints import starting_points

        with self.using() as redis:
            return starting_points.resolve(redis, self.storage(), start_from)

    def request(self, request: "Requested | Prioritized | TraceAsked") -> str | None:
        from fleet.model.events import Requested, TraceAsked
        from fleet.store.jobs import inbox, requests
        from fleet.store.tasks import revocations

        with self.using() as redis:
            if isinstance(request, TraceAsked):
                inbox.send(redis, request)
                return None
            job_id = request.job_id
            is_message = not redis.exists(keys.record(job_id)) and waiting.record(redis, "", job_id)
            if redis.exists(keys.record(job_id)):  # Otherwise the coordinator would drop the request.
                return requests.make(redis, self.storage, request)
            action = request.action if isinstance(request, Requested) else "change the priority of"
            if is_message and action == "cancel":
                revocations.revoke(redis, [job_id])
                try:
                    revocations.cancel(redis, self.storage(), job_id)
                except (StorageError, UnavailableError) as error:
                    return str(error)
                return None
            why = (
                "no coordinator has taken its message yet"
                if is_message
                else "Redis has lost it; run `fleet recover` first"
            )
            raise FleetError(f"cannot {action} job {job_id}: {why}")

    def find(self, id_or_name: str) -> str:
        with self.using(start=False) as redis:
            try:
                return lookup.find(self._histories(redis, None), id_or_name)
            except (JobNotFoundError, UnavailableError):
                return self._record(redis, id_or_name)["id"]

    def get(self, job_id: str, home: str | None = None) -> JobRecord:
        with self.using(start=False) as redis:
            return self._record(redis, job_id, home)

    def _record(self, redis: Any, job_id: str, home: str | None = None) -> JobRecord:
        """A job's record, or one that stands for a message which no coordinator has taken yet."""
        history = self._histories(redis, home)
        try:
            return cast(JobRecord, history.record(job_id))
        except (JobNotFoundError, UnavailableError):  # The storage is unknown until a coordinator has run.
            found = redis and waiting.record(redis, self._published or "", job_id)
        return cast(JobRecord, found or history.record(job_id))  # It may have become a job in the meantime.

    def patch(self, job_id: str) -> bytes:
        trial = (self.get(job_id)["spec"] or {}).get("trial")
        with contextlib.suppress(MissingObjectError):
            return open_storage(self.storage_url()).get(layout.patch(trial["sweep"] if trial else job_id))
        return b""

    def kept_source(self, job_id: str) -> dict[str, bytes] | None:
        return self.local.source_of(job_id) if self.local else None

    def is_live(self, job_id: str) -> bool:
        with self.using(start=False) as redis:
            return bool(redis and redis.exists(keys.record(job_id))) and self.get(job_id)["state"] not in FINISHED

    def jobs(self, everything: bool = False) -> list[JobRecord]:
        with self.history() as history:
            return cast(list[JobRecord], history.records(everything=everything))

    def newest_jobs(self, count: int, before: str | None = None) -> api.JobPage:
        if before is not None and not re.fullmatch(r"[0-9]{5}/[0-9]{3}/[0-9]{8}\.[^/]+", before):
            raise SpecError(f"{before[:80]!r} is not a place in the list of jobs")
        with self.history() as history:
            records, following = history.newest(count, before)
        return api.JobPage(cast(list[JobRecord], records), following)

    def search(self, query: JobQuery) -> list[Document]:
        from fleet.store.jobs import search

        with self.using(start=False) as redis:
            return search.search(redis, self.storage(), query)

    def usage(self, since: float) -> list[Document]:
        from fleet.store.jobs import usage

        with self.using(start=False) as redis:
            return usage.by_user_and_project(redis, self.storage(), since)

    def read(self, job_id: str, feed: Feed, after: int, home: str | None = None) -> list[tuple[int, bytes]]:
        with self.history(home) as history:
            return history.page(job_id, feed, after)

    def follow(self, job_id: str, cursor: api.Cursor, wait_s: float) -> api.Changes:
        with self.using(start=False) as redis:
            if redis is not None:
                _subscriptions.wait(redis, cursor.follower, job_id, wait_s)
            history = self._histories(redis, None)
            try:
                record = self._record(redis, job_id)
            except JobNotFoundError:
                self.unfollow(cursor.follower)
                raise
            if redis is None and self.local and record["state"] not in FINISHED:
                raise UnavailableError(self.local.why_stopped())
            rows, entries = {}, {}
            for feed, after in cursor.entries.items():
                rows[feed], entries[feed] = history.read(job_id, feed, after)
        return api.Changes(record, rows, api.Cursor(cursor.follower, entries))

    def unfollow(self, follower: str) -> None:
        _subscriptions.close(follower)

    def wait_until_stored(self, job_id: str) -> None:
        with self.using(start=False) as redis:
            wait_until(lambda: not (redis and redis.hexists(keys.UNARCHIVED, job_id)), _ARCHIVE_WAIT_S)

    def results_summary(self, job_id: str) -> api.ResultsSummary:
        with self.history() as history:
            summary = history.summary(job_id, "results")
        return {"last": summary["last"], "usage": summary["usage"], "curves": list(summary["curves"].view())}

    def log_page(
        self, job_id: str, rank: int | None, lines: int, before: str | None = None, after: str | None = None
    ) -> api.LogPage:
        with self.history() as history:
            return log_pages.page(history, job_id, rank=rank, lines=lines, before=before, after=after)

    def log_tail(self, job_id: str, rank: int | None, lines: int) -> tuple[list[Document], int]:
        with self.history() as history:
            return log_pages.tail(history, job_id, rank, lines)

    def partial_lines(self, job_id: str, rank: int | None) -> list[Document]:
        with self.history() as history:
            return log_pages.partial_lines(history, history.record(job_id), rank)

    def storage_url(self) -> str:
        with self.using(start=False):
            return self.storage().url

    def why(self, job_id: str) -> Document:
        with self.using(start=False) as redis:
            return queue.why(redis, self._histories(redis, None), self._record(redis, job_id))

    def queue(self) -> list[Document]:
        with self.using(start=False) as redis:
            return [*queue.waiting(redis), *queue.untaken(redis)] if redis else []

    def demand(self) -> list[Document]:
        with self.using(start=False) as redis:
            return queue.demand(redis) if redis else []

    def projects(self) -> list[Document]:
        with self.using(start=False) as redis:
            return queue.projects(redis) if redis else []

    def set_project(self, name: str, pool: str, changes: api.ProjectChanges) -> None:
        from fleet.client.direct import administration

        administration.set_project(self, name, pool, changes)

    def pools(self) -> list[str]:
        with self.using(start=False) as redis:
            return policies.pools(redis) if redis else ["default"]

    def add_pool(self, name: str) -> None:
        from fleet.client.direct import administration

        administration.add_pool(self, name)

    def nodes(self) -> list[NodeRecord]:
        with self.history() as history:
            return cast(list[NodeRecord], history.nodes())

    def autoscaled_node(self, pool: str) -> Document | None:
        from fleet.store.redis import autoscaling

        with self.using(start=False) as redis:
            capacity = autoscaling.capacity(redis, pool) if redis else None
        return {name: capacity["node"][name] for name in ("resources", "labels")} if capacity else None

    def node_usage(self) -> dict[str, Document]:
        with self.using(start=False) as redis:
            names = [name.decode() for name in redis.hkeys(keys.MEMBERS)] if redis else []
            samples = redis.mget(map(keys.node_usage, names)) if names else []
        return {name: json.loads(sample) for name, sample in zip(names, samples, strict=True) if sample}

    def jobs_by_node(self) -> dict[str, list[tuple[str, str]]]:
        with self.using(start=False) as redis:
            return queue.running(redis) if redis else {}

    def drain(self, node: str, reason: str, deadline_s: float | None) -> str | None:
        from fleet.client.direct import administration

        return administration.drain(self, node, reason, deadline_s)

    def undrain(self, node: str) -> str | None:
        from fleet.client.direct import administration

        return administration.undrain(self, node)

    def forget(self, node: str) -> str | None:
        from fleet.client.direct import administration

        return administration.forget(self, node)

    def is_empty(self, node: str) -> bool:
        with self.using() as redis:
            incarnation = redis.hget(keys.MEMBERS, node)
            return not (incarnation and redis.exists(keys.orders(incarnation.decode())))


def as_direct(backend: api.Backend) -> DirectBackend:
    """For the tools whose job is Redis or storage itself."""
    if not isinstance(backend, DirectBackend):
        if login := server_login.current():
            raise FleetError(
                f"this needs the fleet's Redis, and does not work through the server at {login.url}; set "
                "FLEET_REDIS_URL, with no FLEET_URL. For the local fleet, run `fleet logout`"
            )
        raise FleetError("this needs the fleet's Redis; run it outside any job")
    return backend
