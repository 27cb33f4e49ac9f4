"""Users' requests to cancel, pause, resume or reprioritize a job. They are stored, so that they survive Redis's loss.

A client stores a request as an empty object whose name describes it, and then sends it to the coordinator. Each request
has a stamp: a time in microseconds, higher than that of any earlier request. The coordinator records the latest request
of each kind that it has applied. A lost request can therefore be sent again, and is ignored if a later one exists.
"""

import contextlib
import json
import re
import threading
from collections.abc import Callable, Container
from concurrent.futures import wait
from typing import Any, Literal, cast

from fleet.model import codec, layout
from fleet.model.errors import FleetError
from fleet.model.events import Event, Prioritized, Requested
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import Transfer, in_background
from fleet.store.redis import keys
from fleet.store.redis.transactions import Operation

Request = Requested | Prioritized

_STORAGE_TIMEOUT_S = 5.0
"""How long a request waits for storage. After that it is sent without being stored."""
_RETRIES_S = 1.0
_NAME = re.compile(r"(\d{18})\.(cancel|pause|resume|priority=-?\d+)")
_KINDS = ("request:cancel", "request:pause", "request:priority")

_SEND = """
local events, live, active = unpack(KEYS)
if redis.call('SISMEMBER', live, ARGV[1]) == 1 then redis.call('SADD', active, ARGV[1]) end
redis.call('XADD', events, '*', 'e', ARGV[2])
"""


def send(redis: Any, request: Request, stamp: int = 0) -> None:
    """Send without storing. The job counts as active until the coordinator responds, which keeps a local fleet up."""
    redis.eval(_SEND, 3, keys.EVENTS, keys.LIVE, keys.ACTIVE, request.job_id, stamped(request, stamp))


def make(redis: Any, storage: Callable[[], Storage], request: Request) -> str | None:
    """Store the request and send it. Returns the reason if it could not be stored."""
    applied = [int(name[:18]) for name in redis.hmget(keys.cursors(request.job_id), _KINDS) if name]
    folder = layout.job(request.job_id, layout.REQUESTS)
    stamp, problem = store(redis, storage, folder, max(applied, default=0), lambda at: (_name(request, at), b""))
    send(redis, request, stamp)
    return problem


def store(
    redis: Any, storage: Callable[[], Storage], folder: str, known: int, entry: Callable[[int], tuple[str, bytes]]
) -> tuple[int, str | None]:
    """Add an entry to a folder whose names begin with stamps. Returns its stamp, and the error if it was not stored.

    The stamp is Redis's current time, raised if necessary to exceed `known` and every stamp in the folder.
    """
    seconds, microseconds = redis.time()
    stamp = max(seconds * 10**6 + microseconds, known + 1)
    lock, late = threading.Lock(), False

    def write() -> None:
        nonlocal stamp
        stored = [int(name[:18]) for name in storage().children(folder) if name[:18].isdecimal()]
        with lock:
            if not late:
                stamp = max(stamp, max(stored, default=0) + 1)
        name, data = entry(stamp)
        storage().put(layout.join(folder, name), data)

    with contextlib.suppress(FleetError):
        storage()  # Opening it imports botocore, which must not count towards the timeout.
    writing = in_background(lambda: Transfer(_RETRIES_S).run(write))
    wait([writing], _STORAGE_TIMEOUT_S)
    with lock:
        late = True
    if not writing.done():
        return stamp, f"storage has not answered in {_STORAGE_TIMEOUT_S:g} s"
    return stamp, str(writing.exception()) if writing.exception() else None


def stamped(event: Event, stamp: int) -> bytes:
    """Encode an event for the inbox, with its stamp. The core does not need the stamp, and decoding ignores it."""
    entry = codec.encode_event(event)
    return b'%s,"stamp":%d}' % (entry.removesuffix(b"}"), stamp) if stamp else entry


def stamp_of(entry: bytes) -> int:
    """The stamp of an inbox entry, or 0 if it has none."""
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        stamp = json.loads(entry.split(b" ", 2)[2])["stamp"]
        return stamp if isinstance(stamp, int) and 0 < stamp < 10**17 else 0
    return 0


def replay(redis: Any, storage: Storage, job_id: str) -> None:
    """Send the latest stored request of each kind, if the coordinator has not acted on it."""
    found = filter(None, map(_NAME.fullmatch, storage.children(layout.job(job_id, layout.REQUESTS))))
    latest = {_kind(_parse(job_id, name[2])): name for name in found}
    applied = dict(zip(_KINDS, redis.hmget(keys.cursors(job_id), _KINDS), strict=True))
    for kind, name in latest.items():
        if name[0].encode() > (applied[kind] or b""):
            send(redis, _parse(job_id, name[2]), int(name[1]))


def save(redis: Any, storage: Storage, job_id: str) -> None:
    """Store the requests that the coordinator has acted on, since their senders may not have been able to."""
    names = redis.hmget(keys.cursors(job_id), [*_KINDS, *(f"stored {kind}" for kind in _KINDS)])
    for kind, name, stored in zip(_KINDS, names, names[len(_KINDS) :], strict=False):
        if name != stored:
            storage.put(layout.job(job_id, layout.REQUESTS, name.decode()), b"")
            redis.hset(keys.cursors(job_id), f"stored {kind}", name)


class Applied:
    """Tracks which requests the coordinator applies in one batch of events."""

    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._latest: dict[tuple[str, str], str] = {}

    def admit(self, request: Request, entry: bytes) -> bool:
        """Whether to apply the request. A request with no stamp counts as the newest of its kind."""
        job_id, kind = request.job_id, _kind(request)
        last = self._latest.get((job_id, kind)) or (self._redis.hget(keys.cursors(job_id), kind) or b"").decode()
        name = _name(request, stamp_of(entry) or int(last[:18] or 0) + 1)
        if name > last:
            self._latest[job_id, kind] = name
        return name > last

    def operations(self, unfinished: Container[str]) -> list[Operation]:
        """The Redis commands that record the applied requests, for the batch's commit."""
        found: list[Operation] = []
        for (job_id, kind), name in self._latest.items():
            if job_id in unfinished:
                found += [("HSET", keys.cursors(job_id), kind, name), ("HINCRBY", keys.UNARCHIVED, job_id, 1)]
        return found


def _name(request: Request, stamp: int) -> str:
    return f"{stamp:018d}." + (request.action if isinstance(request, Requested) else f"priority={request.priority}")


def _parse(job_id: str, what: str) -> Request:
    if what.startswith("priority="):
        return Prioritized(job_id, int(what.removeprefix("priority=")))
    return Requested(job_id, cast(Literal["cancel", "pause", "resume"], what))


def _kind(request: Request) -> str:
    """A request supersedes earlier ones of the same kind. Pause and resume are one kind."""
    if isinstance(request, Prioritized):
        return "request:priority"
    return "request:cancel" if request.action == "cancel" else "request:pause"
