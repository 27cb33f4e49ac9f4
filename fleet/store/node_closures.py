"""Which nodes are drained or quarantined, kept in storage so that it outlasts Redis.

Changes are stamped as requests are (`fleet.store.jobs.requests`), and a node's newest entry counts. An operator's
command stores its entry before it sends its event. The coordinator stores the outcome, and its own quarantines.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from fleet.model import codec, layout
from fleet.model.errors import MissingObjectError
from fleet.model.events import ClosureFound, Drained, NodeForgotten, Undrained
from fleet.model.state import Closure
from fleet.store.jobs import requests
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import in_parallel
from fleet.store.redis import keys


@dataclass(slots=True, frozen=True)
class Entry:
    name: str
    stamp: int
    closure: Closure | None
    time: float
    version: int = 1


def change(
    redis: Any, storage: Callable[[], Storage], event: Drained | Undrained | NodeForgotten, closure: Closure | None
) -> str | None:
    """Store what the event will do, and send it. If only Redis has it so far, gives the reason."""
    last, now = redis.hget(keys.CLOSURES, event.name), redis.time()[0]
    stamp, trouble = requests.store(
        redis,
        storage,
        _folder(event.name),
        codec.decode(Entry, last).stamp if last else 0,
        lambda stamp: (_file(stamp), codec.encode(Entry(event.name, stamp, closure, now))),
    )
    redis.xadd(keys.EVENTS, {"e": requests.stamped(event, stamp)})
    return trouble


def known(redis: Any) -> dict[str, Entry]:
    found = {}
    for data in redis.hvals(keys.CLOSURES):
        with contextlib.suppress(ValueError):
            entry = codec.decode(Entry, data)
            found[entry.name] = entry
    return found


def record(redis: Any, entries: list[Entry]) -> None:
    pipeline = redis.pipeline()
    for entry in entries:
        pipeline.hset(keys.CLOSURES, entry.name, codec.encode(entry))
        pipeline.sadd(keys.UNSTORED_CLOSURES, f"{entry.stamp} {entry.name}")
    pipeline.execute()


def drop(redis: Any, entry: Entry) -> None:
    pipeline = redis.pipeline().hdel(keys.CLOSURES, entry.name)
    pipeline.sadd(keys.UNSTORED_CLOSURES, f"{entry.stamp + 1} {entry.name}").execute()


def unstored(redis: Any) -> bool:
    return bool(redis.exists(keys.UNSTORED_CLOSURES))


def save(redis: Any, storage: Storage) -> None:
    """Store what has been recorded, and delete the entries that it supersedes."""

    def one(member: bytes) -> None:
        stamp, _, name = member.decode().partition(" ")
        if data := redis.hget(keys.CLOSURES, name):
            stamp = str(codec.decode(Entry, data).stamp)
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
        entry = ours.get(unquote(folder))
        if entry is None or newest[folder] > _file(entry.stamp):
            with contextlib.suppress(MissingObjectError, ValueError):  # Superseded meanwhile, or not one of ours.
                entry = codec.decode(Entry, storage.get(layout.join(layout.NODES, folder, newest[folder])))
                redis.xadd(keys.EVENTS, {"e": requests.stamped(ClosureFound(entry.name, entry.closure), entry.stamp)})

    in_parallel(one, newest)


def _folder(name: str) -> str:
    return layout.join(layout.NODES, layout.segment(name))


def _file(stamp: int) -> str:
    return f"{stamp:018d}.json"
