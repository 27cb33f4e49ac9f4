"""Which coordinators are running, standbys included, the release of each, and how far the leader has read."""

import json
import os
import socket
from typing import Any

from fleet.model.errors import FormatError
from fleet.model.version import VERSION
from fleet.store.documents import Document
from fleet.store.redis import keys
from fleet.system.polling import wait_until
from fleet.system.versions import release

_KEPT_S = 5


def announce(redis: Any, identity: str, problem: str = "") -> None:
    now = redis.time()[0]
    entry = {"version": 1, "host": socket.gethostname(), "pid": os.getpid(), "fleet": VERSION, "seen_at": now}
    entry["problem"] = problem
    pipeline = redis.pipeline().hset(keys.COORDINATORS, identity, json.dumps(entry))
    _, entries = pipeline.hgetall(keys.COORDINATORS).execute()
    if gone := entries.keys() - _recent(entries, now).keys():
        redis.hdel(keys.COORDINATORS, *gone)


def withdraw(redis: Any, identity: str) -> None:
    redis.hdel(keys.COORDINATORS, identity)


def coordinators(redis: Any) -> list[Document]:
    """Each coordinator's `host`, `pid`, `fleet` version, `problem` and whether it is `leading`, the leader first."""
    (now, _), leader, entries = redis.pipeline().time().get(keys.LEADER).hgetall(keys.COORDINATORS).execute()
    found = [
        {"problem": "", **entry, "leading": identity == leader} for identity, entry in _recent(entries, now).items()
    ]
    return sorted(found, key=lambda entry: (not entry["leading"], entry["host"], entry["pid"]))


def require_upgraded_leader(redis: Any) -> None:
    """A 0.1 coordinator silently drops a job whose spec has a key that it does not know. Later ones keep it."""
    leader = next((each for each in coordinators(redis) if each["leading"]), None)
    if leader and release(leader["fleet"])[:2] == (0, 1):
        raise FormatError(
            f"the coordinator on {leader['host']} runs Fleet {leader['fleet']}, which cannot read jobs from Fleet "
            f"{VERSION}; upgrade the coordinators first or, for the local fleet, run `fleet down`"
        )


def _recent(entries: dict[bytes, bytes], now: int) -> dict[bytes, Document]:
    parsed = {identity: json.loads(data) for identity, data in entries.items()}
    return {identity: entry for identity, entry in parsed.items() if now - entry["seen_at"] <= _KEPT_S}


def has_processed(redis: Any, event_id: bytes, timeout_s: float) -> bool:
    """Wait for the coordinator to act on an event, which it has done once its cursor has passed the event."""

    def position(entry: bytes | None) -> tuple[int, ...]:
        return tuple(map(int, (entry or b"0-0").split(b"-")))

    return wait_until(lambda: position(redis.hget(keys.POSITION, "cursor")) >= position(event_id), timeout_s)
