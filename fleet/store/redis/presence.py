"""The list of running coordinators, including standbys. It is shown to operators, and no decision depends on it."""

import json
import os
import socket
from typing import Any

from fleet.model.version import VERSION
from fleet.store.documents import Document
from fleet.store.redis import keys

_KEPT_S = 5


def announce(redis: Any, identity: str, problem: str = "") -> None:
    now = redis.time()[0]
    entry = {"version": 1, "host": socket.gethostname(), "pid": os.getpid(), "fleet": VERSION, "seen_at": now}
    entry["problem"] = problem
    _, entries = (
        redis.pipeline().hset(keys.COORDINATORS, identity, json.dumps(entry)).hgetall(keys.COORDINATORS).execute()
    )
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


def _recent(entries: dict[bytes, bytes], now: int) -> dict[bytes, Document]:
    parsed = {identity: json.loads(data) for identity, data in entries.items()}
    return {identity: entry for identity, entry in parsed.items() if now - entry["seen_at"] <= _KEPT_S}
