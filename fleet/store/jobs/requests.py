"""Users' requests about jobs: cancel, pause, resume and priority. They are stored, so that they outlast Redis.

A client stores its request, as an empty object that is named for it, and then sends it. Each has a **stamp**, which is
higher than that of any request before it. The coordinator records the latest of each kind that it has acted on, so what
Redis has lost can be sent again, and is ignored if a later request has overtaken it.
"""

import contextlib
import json
import re
import threading
from collections.abc import Callable, Container
from typing import Any, Literal, cast

from fleet.model import codec, layout
from fleet.model.errors import FleetError
from fleet.model.events import Event, Prioritized, Requested
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import Transfer
from fleet.store.redis import keys

Request = Requested | Prioritized

_STORAGE_S = 5.0
"""How long storage can delay a request. After that it is sent anyway."""
_RETRIES_S = 1.0
_NAME = re.compile(r"(\d{18})\.(cancel|pause|resume|priority=-?\d+)")
_KINDS = ("request:cancel", "request:pause", "request:priority")

_SEND = """
local events, live, active = unpack(KEYS)
if redis.call('SISMEMBER', live, ARGV[1]) == 1 then redis.call('SADD', active, ARGV[1]) end
redis.call('XADD', events, '*', 'e', ARGV[2])
"""


def send(redis: Any, request: Request, stamp: int = 0) -> None:
    """To Redis alone. The job counts as active until the coordinator has answered, so a local fleet stays up for it."""
    redis.eval(_SEND, 3, keys.EVENTS, keys.LIVE, keys.ACTIVE, request.job_id, stamped(request, stamp))


def make(redis: Any, storage: Callable[[], Storage], request: Request) -> str | None:
    """Store the request and send it. If only Redis has it so far, gives the reason."""
    applied = [int(name[:18]) for name in redis.hmget(keys.cursors(request.job_id), _KINDS) if name]
    folder = layout.job(request.job_id, layout.REQUESTS)
    stamp, trouble = store(redis, storage, folder, max(applied, default=0), lambda at: (_name(request, at), b""))
    send(redis, request, stamp)
    return trouble


def store(
    redis: Any, storage: Callable[[], Storage], folder: str, known: int, entry: Callable[[int], tuple[str, bytes]]
) -> tuple[int, str | None]:
    """Add an entry to a folder whose names begin with stamps. Gives its stamp, and why it is not stored if it is not.

    The stamp follows `known` and all that are stored. Redis's clock orders it among those that neither of them shows.
    """
    seconds, microseconds = redis.time()
    stamp = max(seconds * 10**6 + microseconds, known + 1)
    trouble: str | None = f"storage has not answered in {_STORAGE_S:g} s"
    lock, late = threading.Lock(), False

    def write() -> None:
        nonlocal stamp
        stored = [int(name[:18]) for name in storage().children(folder) if name[:18].isdecimal()]
        with lock:
            if not late:
                stamp = max(stamp, max(stored, default=0) + 1)
        name, data = entry(stamp)
        storage().put(layout.join(folder, name), data)

    def attempt() -> None:
        nonlocal trouble
        try:
            Transfer(_RETRIES_S).run(write)
            trouble = None
        except Exception as error:
            trouble = str(error)

    with contextlib.suppress(FleetError):
        storage()  # Its library's import is not storage's silence.
    (thread := threading.Thread(target=attempt, name="request", daemon=True)).start()
    thread.join(_STORAGE_S)
    with lock:
        late = True
        return stamp, trouble


def stamped(event: Event, stamp: int) -> bytes:
    """The event as an entry of the inbox. The stamp is not the core's concern, and decoding passes over it."""
    entry = codec.encode_event(event)
    return b'%s,"stamp":%d}' % (entry.removesuffix(b"}"), stamp) if stamp else entry


def stamp_of(entry: bytes) -> int:
    """0 if it has none."""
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
    """The coordinator's account of one batch's requests."""

    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._latest: dict[tuple[str, str], str] = {}

    def admit(self, request: Request, entry: bytes) -> bool:
        """Says whether to act on it. One that has no stamp follows whatever came before it."""
        job_id, kind = request.job_id, _kind(request)
        last = self._latest.get((job_id, kind)) or (self._redis.hget(keys.cursors(job_id), kind) or b"").decode()
        name = _name(request, stamp_of(entry) or int(last[:18] or 0) + 1)
        if name > last:
            self._latest[job_id, kind] = name
        return name > last

    def record(self, unfinished: Container[str]) -> None:
        """After the commit."""
        if latest := {key: name for key, name in self._latest.items() if key[0] in unfinished}:
            pipeline = self._redis.pipeline()
            for (job_id, kind), name in latest.items():
                pipeline.hset(keys.cursors(job_id), kind, name).hincrby(keys.UNARCHIVED, job_id, 1)
            pipeline.execute()


def _name(request: Request, stamp: int) -> str:
    return f"{stamp:018d}." + (request.action if isinstance(request, Requested) else f"priority={request.priority}")


def _parse(job_id: str, what: str) -> Request:
    if what.startswith("priority="):
        return Prioritized(job_id, int(what.removeprefix("priority=")))
    return Requested(job_id, cast(Literal["cancel", "pause", "resume"], what))


def _kind(request: Request) -> str:
    """A request overtakes those of its own kind."""
    if isinstance(request, Prioritized):
        return "request:priority"
    return "request:cancel" if request.action == "cancel" else "request:pause"
