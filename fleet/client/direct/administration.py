"""Operators' requests: draining nodes and setting projects' terms. Each waits until the coordinator has acted."""

import json
from typing import Any

from fleet.client.backend import ProjectChanges
from fleet.client.direct.redis_connection import RedisConnection
from fleet.model import events, resources
from fleet.model.errors import SpecError, UnavailableError
from fleet.model.nodes import Closure
from fleet.model.spec import parse_spec
from fleet.store import node_closures, policies
from fleet.store.documents import Document
from fleet.store.redis import keys, presence

_ANSWER_S = 10.0


def drain(connection: RedisConnection, name: str, reason: str, deadline_s: float | None) -> str | None:
    with connection.using() as redis:
        before = _known(redis, name)["closure"] or {"reason": ""}
        deadline = None if deadline_s is None else redis.time()[0] + deadline_s
        closure = Closure("drained", reason or before["reason"], deadline)
        return _change(connection, redis, events.Drained(name, reason, deadline_s), closure)


def undrain(connection: RedisConnection, name: str) -> str | None:
    with connection.using() as redis:
        _known(redis, name)
        return _change(connection, redis, events.Undrained(name), None)


def forget(connection: RedisConnection, name: str) -> str | None:
    """This also accepts a drained node that is no longer listed, so that it takes work if it ever comes back."""
    with connection.using() as redis:
        entry = node_closures.known(redis).get(name)
        listed = redis.hexists(keys.NODES, name) or not (entry and entry.closure)
        trouble = None
        if not (listed and _known(redis, name)["state"] == "ready"):
            trouble = _change(connection, redis, events.NodeForgotten(name), None)
        if redis.hexists(keys.NODES, name):
            raise SpecError(f"node {name} is alive; stop its worker first, or close it with `fleet drain {name}`")
        return trouble


def set_project(connection: RedisConnection, name: str, pool: str, changes: ProjectChanges) -> None:
    parse_spec({"command": ["-"], "project": name, "pool": pool})
    amounts_given = (each for each in (*changes.quota.values(), *changes.limit.values()) if each is not None)
    if not (all(0 <= each < 1e15 for each in amounts_given) and (changes.weight is None or 0 < changes.weight < 1e9)):
        raise SpecError("a weight should be above 0, and a quota or a limit 0 or more")
    if not changes.quota.keys() <= {resources.CPU, resources.GPU}:
        raise SpecError("a quota is for CPU or GPU")
    with connection.using() as redis:
        policies.check_pool(redis, pool)
        stored = redis.hget(keys.PROJECTS, f"{pool}/{name}")
        terms: Document = {"name": name, "pool": pool, "weight": 1.0, "quota": {}, "limit": {}}
        terms |= json.loads(stored or "{}")
        terms["weight"] = changes.weight or terms["weight"]
        for key, amounts in (("quota", changes.quota), ("limit", changes.limit)):
            for resource, amount in amounts.items():
                terms[key].pop(resource, None)
                terms[key] |= {} if amount is None else resources.to_units({resource: amount}) or {resource: 0}
        for resource in terms["quota"].keys() & terms["limit"].keys():
            if terms["quota"][resource] > terms["limit"][resource]:
                raise SpecError(f"the quota of {resource} would be above its limit")
        policies.set_project(redis, connection.storage(), terms)
        _await_coordinator(redis)


def add_pool(connection: RedisConnection, name: str) -> None:
    parse_spec({"command": ["-"], "pool": name})
    with connection.using() as redis:
        policies.add_pool(redis, connection.storage(), name)


def _change(
    connection: RedisConnection,
    redis: Any,
    event: events.Drained | events.Undrained | events.NodeForgotten,
    closure: Closure | None,
) -> str | None:
    trouble = node_closures.change(redis, connection.storage, event, closure)
    _await_coordinator(redis, trouble)
    return trouble


def _known(redis: Any, name: str) -> Document:
    if not (data := redis.hget(keys.NODES, name)):
        raise SpecError(f"there is no node {name!r}; `fleet nodes` lists them")
    return dict(json.loads(data))


def _await_coordinator(redis: Any, unstored: str | None = None) -> None:
    if not presence.has_processed(redis, redis.xrevrange(keys.EVENTS, count=1)[0][0], _ANSWER_S):
        kept = f"in Redis, but is not yet durable ({unstored})" if unstored else "stored"
        raise UnavailableError(f"no coordinator has answered; the request is {kept}, and takes effect when one does")
