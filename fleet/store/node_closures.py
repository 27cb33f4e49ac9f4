"""Records in storage which nodes are drained or quarantined, so that they stay closed if Redis loses writes.

Changes are stamped as requests are (`fleet.store.jobs.requests`), and a node's newest record counts. An operator's
command stores its record before it sends its event. The coordinator's own quarantines, and the outcomes of commands, go
to Redis in the commit that makes them. The coordinator then stores them from its memory, which a failover of Redis does
not touch. If the coordinator dies first, the next leader stores them from Redis.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from fleet.model import codec, layout
from fleet.model.errors import MissingObjectError
from fleet.model.events import ClosureFound, Drained, NodeForgotten, Undrained
from fleet.model.nodes import Closure
from fleet.store.jobs import requests
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import in_parallel
from fleet.store.redis import keys
from fleet.store.redis.transactions import Operation

Change = Drained | Undrained | ClosureFound | NodeForgotten


@dataclass(slots=True, frozen=True)
class ClosureRecord:
    name: str
    stamp: int
    closure: Closure | None
    time: float
    version: int = 1


def change(redis: Any, storage: Callable[[], Storage], event: Change, closure: Closure | None) -> str | None:
    """Store what the event will do, and send it. If storage has not taken it, returns the reason."""
    now = redis.time()[0]
    stamp, trouble = requests.store(
        redis,
        storage,
        _folder(event.name),
        _stamp_in_redis(redis, event.name),
        lambda stamp: (_file(stamp), codec.encode(ClosureRecord(event.name, stamp, closure, now))),
    )
    redis.xadd(keys.EVENTS, {"e": requests.stamped(event, stamp)})
    return trouble


def known(redis: Any) -> dict[str, ClosureRecord]:
    found = {}
    for data in redis.hvals(keys.CLOSURES):
        with contextlib.suppress(ValueError):
            record = codec.decode(ClosureRecord, data)
            found[record.name] = record
    return found


def operations(records: list[ClosureRecord]) -> list[Operation]:
    """The Redis commands that record these changes, for the commit that makes them."""
    found: list[Operation] = []
    for record in records:
        found.append(("HSET", keys.CLOSURES, record.name, codec.encode(record)))
        found.append(("SADD", keys.UNSTORED_CLOSURES, f"{record.stamp} {record.name}"))
    return found


def put(storage: Storage, record: ClosureRecord) -> None:
    storage.put(layout.join(_folder(record.name), _file(record.stamp)), codec.encode(record))


def resend_if_lost(redis: Any, record: ClosureRecord) -> None:
    """Tell the coordinator of a stored change, unless Redis has that change or a later one."""
    if _stamp_in_redis(redis, record.name) < record.stamp:
        _send_found(redis, record)


def drop(redis: Any, record: ClosureRecord) -> None:
    pipeline = redis.pipeline().hdel(keys.CLOSURES, record.name)
    pipeline.sadd(keys.UNSTORED_CLOSURES, f"{record.stamp + 1} {record.name}").execute()


def unstored(redis: Any) -> bool:
    return bool(redis.exists(keys.UNSTORED_CLOSURES))


def save(redis: Any, storage: Storage) -> None:
    """Store the records that Redis lists as unstored, and delete the older records that they supersede."""

    def one(member: bytes) -> None:
        stamp, _, name = member.decode().partition(" ")
        if data := redis.hget(keys.CLOSURES, name):
            stamp = str(codec.decode(ClosureRecord, data).stamp)
            storage.put(layout.join(_folder(name), _file(int(stamp))), data)
        for older in storage.children(_folder(name)):
            if older < _file(int(stamp)):
                storage.delete(layout.join(_folder(name), older))
        redis.srem(keys.UNSTORED_CLOSURES, member)

    while members := redis.smembers(keys.UNSTORED_CLOSURES):
        in_parallel(one, members)


def restore(redis: Any, storage: Storage) -> None:
    """Tell the coordinator of the changes that storage has and Redis has not."""
    ours = known(redis)
    newest = {folder: file for folder, _, file in (key.partition("/") for key in storage.keys(layout.NODES))}

    def one(folder: str) -> None:
        record = ours.get(unquote(folder))
        if record is None or newest[folder] > _file(record.stamp):
            with contextlib.suppress(MissingObjectError, ValueError):  # Superseded meanwhile, or not one of ours.
                stored = storage.get(layout.join(layout.NODES, folder, newest[folder]))
                _send_found(redis, codec.decode(ClosureRecord, stored))

    in_parallel(one, newest)


def _send_found(redis: Any, record: ClosureRecord) -> None:
    redis.xadd(keys.EVENTS, {"e": requests.stamped(ClosureFound(record.name, record.closure), record.stamp)})


def _stamp_in_redis(redis: Any, name: str) -> int:
    data = redis.hget(keys.CLOSURES, name)
    return codec.decode(ClosureRecord, data).stamp if data else 0


def _folder(name: str) -> str:
    return layout.join(layout.NODES, layout.segment(name))


def _file(stamp: int) -> str:
    return f"{stamp:018d}.json"
