"""What an operator asks of the coordinator: closing nodes, and projects' terms. Each waits to see it done."""

import json
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from fleet.client.connection import Connection
from fleet.model import events, resources
from fleet.model.errors import SpecError, UnavailableError
from fleet.model.nodes import Closure
from fleet.store import node_closures, policies
from fleet.store.documents import Document
from fleet.store.redis import keys
from fleet.system import terminal

_ANSWER_S = 10.0


def drain(connection: Connection, name: str, reason: str, deadline_s: float | None) -> None:
    with connection.using() as redis:
        before = _known(redis, name)["closure"] or {"reason": ""}
        deadline = None if deadline_s is None else redis.time()[0] + deadline_s
        closure = Closure("drained", reason or before["reason"], deadline)
        _change(connection, redis, "drain", events.Drained(name, reason, deadline_s), closure)


def undrain(connection: Connection, name: str) -> Document:
    with connection.using() as redis:
        _known(redis, name)
        _change(connection, redis, "undrain", events.Undrained(name), None)
        return _known(redis, name)


def forget(connection: Connection, name: str) -> None:
    """Also for a closed node that is no longer listed, so that it is open if it ever comes back."""
    with connection.using() as redis:
        entry = node_closures.known(redis).get(name)
        listed = redis.hexists(keys.NODES, name) or not (entry and entry.closure)
        if not (listed and _known(redis, name)["state"] == "ready"):
            _change(connection, redis, "forget", events.NodeForgotten(name), None)
        if redis.hexists(keys.NODES, name):
            raise SpecError(f"node {name} is alive; stop its worker first, or close it with `fleet drain {name}`")


def warn_if_unstored(action: str, trouble: str | None) -> None:
    if trouble:
        warning = (
            f"warning: the request to {action} takes effect, but is not yet durable: {trouble}. The coordinator stores "
            "it when storage is back; if Redis loses data before then, repeat it"
        )
        print(terminal.plain(warning), file=sys.stderr)


def wait_until_empty(connection: Connection, name: str, timeout_s: float | None) -> bool:
    """Until it has no attempt left, not even one that is still storing a checkpoint."""
    with connection.using() as redis:

        def is_empty() -> bool:
            incarnation = redis.hget(keys.MEMBERS, name)
            return not (incarnation and redis.exists(keys.orders(incarnation.decode())))

        return _until(is_empty, timeout_s)


def set_project(connection: Connection, name: str, pool: str, changes: Mapping[str, Any]) -> None:
    """In `quota` and `limit`, an amount of None lifts that resource's."""
    with connection.using() as redis:
        policies.check_pool(redis, pool)
        stored = redis.hget(keys.PROJECTS, f"{pool}/{name}")
        terms: Document = {"name": name, "pool": pool, "weight": 1.0, "quota": {}, "limit": {}}
        terms |= json.loads(stored or "{}")
        terms["weight"] = changes.get("weight") or terms["weight"]
        for key in ("quota", "limit"):
            for resource, amount in changes.get(key, {}).items():
                terms[key].pop(resource, None)
                terms[key] |= {} if amount is None else resources.to_units({resource: amount}) or {resource: 0}
        for resource in terms["quota"].keys() & terms["limit"].keys():
            if terms["quota"][resource] > terms["limit"][resource]:
                raise SpecError(f"the quota of {resource} would be above its limit")
        _ask(redis, lambda: policies.set_project(redis, connection.storage(), terms))


def _change(
    connection: Connection,
    redis: Any,
    action: str,
    event: events.Drained | events.Undrained | events.NodeForgotten,
    closure: Closure | None,
) -> None:
    def send() -> None:
        warn_if_unstored(f"{action} node {event.name}", node_closures.change(redis, connection.storage, event, closure))

    _ask(redis, send)


def _known(redis: Any, name: str) -> Document:
    if not (data := redis.hget(keys.NODES, name)):
        raise SpecError(f"there is no node {name!r}; `fleet nodes` lists them")
    return dict(json.loads(data))


def _ask(redis: Any, send: Callable[[], None]) -> None:
    """The coordinator has acted on an event once its cursor has passed it."""

    def position(entry: bytes | None) -> tuple[int, ...]:
        return tuple(map(int, (entry or b"0-0").split(b"-")))

    send()
    sent = position(redis.xrevrange(keys.EVENTS, count=1)[0][0])
    if not _until(lambda: position(redis.hget(keys.POSITION, "cursor")) >= sent, _ANSWER_S):
        raise UnavailableError("no coordinator has answered; the request is stored, and takes effect when one does")


def _until(condition: Callable[[], bool], timeout_s: float | None) -> bool:
    began = time.monotonic()
    while not condition():
        if timeout_s is not None and time.monotonic() - began >= timeout_s:
            return False
        time.sleep(min(0.25, 0.005 + (time.monotonic() - began) / 10))
    return True
