"""Checks that the workers answer, and that the whole fleet runs the same versions."""

import contextlib
import importlib.metadata
import platform
import time
from collections.abc import Iterator
from typing import Any

from fleet.admin.doctor.findings import Finding, failed, ok, unchecked, warning
from fleet.client import views
from fleet.model import layout
from fleet.model.records import NodeRecord
from fleet.model.version import VERSION
from fleet.store.redis import broker, keys, presence
from fleet.store.redis.address import Address
from fleet.system.polling import wait_until
from fleet.system.terminal import abbreviate


def states(records: list[NodeRecord]) -> Iterator[Finding]:
    shown = [views.node(record) for record in records]
    if not shown:
        yield failed("nodes", "there are none", "start `fleet worker` on each machine", "bad-node")
    if ready := [node["name"] for node in shown if node["state"] == "ready"]:
        yield ok("nodes", f"ready: {abbreviate(ready)}")
    for node, record in zip(shown, records, strict=True):
        name, state = node["name"], node["state"]
        detail = f"{name} is {state}: {node['reason']}" if node["reason"] else f"{name} is {state}"
        forget = f"if it is gone for good, run `fleet forget {name}`"
        if _is_drained(record) and state == "lost":
            fix = f"when it is back, run `fleet undrain {name}`; {forget}"
            yield warning("nodes", f"{name} is drained, and its worker is not running", fix, "bad-node")
        elif state in ("drained", "draining"):
            yield warning("nodes", detail, f"when it is fit for work, run `fleet undrain {name}`", "bad-node")
        elif state == "quarantined":
            how = f"then run `fleet undrain {name}`" if record.get("closure") else "it returns once its check passes"
            yield failed("nodes", detail, f"mend the cause; {how}", "bad-node")
        elif state == "suspect":
            fix = f"mend the cause; `fleet drain {name}` keeps all jobs off it meanwhile"
            yield warning("nodes", detail, fix, "bad-node")
        elif state != "ready":
            fix = f"check its machine and network, and restart the worker {name}"
            yield failed("nodes", detail, f"{fix}; {forget}" if state == "lost" else fix, "bad-node")
    if records and all(_is_drained(record) or views.node(record)["state"] == "draining" for record in records):
        yield failed("nodes", "none takes work", "undrain one, or start another `fleet worker`", "bad-node")


def _is_drained(record: NodeRecord) -> bool:
    return (record.get("closure") or {}).get("kind") == "drained"


def heartbeats(redis: Any, records: list[NodeRecord], timeout_s: float, bad: set[str]) -> Iterator[Finding]:
    """Check that each node's heartbeat advances, and add the silent nodes to `bad`."""
    names = {record["info"]["incarnation"].encode(): record["info"]["name"] for record in records}
    before = redis.hgetall(keys.HEARTBEATS)

    def silent() -> list[str]:
        now = redis.hgetall(keys.HEARTBEATS)
        return [name for key, name in names.items() if now.get(key) in (before.get(key), None)]

    wait_until(lambda: not silent(), timeout_s)
    bad.update(found := silent())
    if found:
        fix = "start any of them that has stopped; the others' logs and /readyz say why Redis is not reached"
        yield failed("heartbeats", f"none in {timeout_s:g} s from {abbreviate(found)}", fix, "bad-node")
    else:
        yield ok("heartbeats", f"they move on {abbreviate(list(names.values()))}")


def consumers(address: Address, records: list[NodeRecord], timeout_s: float, bad: set[str]) -> Iterator[Finding]:
    """Ping the Celery loop that takes each node's tasks, and add the unresponsive nodes to `bad`."""
    names = [record["info"]["name"] for record in records]
    unresponsive, deadline = {broker.worker_name(name): name for name in names}, time.monotonic() + timeout_s
    with broker.celery_app(address) as app:
        while unresponsive and (left := deadline - time.monotonic()) > 0:  # Pub/sub can drop the question.
            answers = app.control.inspect(list(unresponsive), timeout=min(2, left)).active_queues() or {}
            for host in answers.keys() & unresponsive.keys():
                if layout.node_queue(unresponsive[host]) in (queue["name"] for queue in answers[host]):
                    del unresponsive[host]
    bad.update(silent := list(unresponsive.values()))
    if silent:
        detail = f"Celery has not said in {timeout_s:g} s that it takes tasks on {abbreviate(silent)}"
        yield failed("consumers", detail, "restart those workers; their logs may say why", "bad-node")
    else:
        yield ok("consumers", f"Celery answers, and consumes its node's queue, on {abbreviate(names)}")


def own_versions() -> dict[str, str | None]:
    torch = None
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        torch = importlib.metadata.version("torch")
    return {"fleet": VERSION, "python": platform.python_version(), "torch": torch}


def versions(redis: Any, records: list[NodeRecord]) -> Iterator[Finding]:
    """Compare versions across the fleet. A coordinator runs no user's code, so only its Fleet version matters."""
    nodes = [views.node(record) for record in records]
    everyone = {
        "this client": own_versions(),
        **{f"coordinator {c['host']} (pid {c['pid']})": {"fleet": c["fleet"]} for c in presence.coordinators(redis)},
        **{f"node {node['name']}": node["versions"] for node in nodes},
    }
    for part, precision, fix in (
        ("fleet", 9, "install one version of Fleet everywhere, and restart the coordinators and then the workers"),
        ("python", 2, "use one minor version of Python: a function given to fit() loads only in the one that sent it"),
        ("torch", 9, "install one version of torch on all of a pool's nodes, and where jobs are submitted"),
    ):
        name, holders = f"{part} version", dict[str, list[str]]()
        for who, found in everyone.items():
            if part in found and (found[part] or who != "this client"):
                holders.setdefault(_release(found[part], precision), []).append(who)
        detail = "; ".join(f"{version} on {abbreviate(who)}" for version, who in holders.items())
        in_pools = {(node["pool"], _release(node["versions"][part], precision)) for node in nodes}
        if len(holders) > 1:
            # A gang stays within a pool, and a client only loads what ranks have saved.
            mild = part == "torch" and len(in_pools) == len({pool for pool, _ in in_pools})
            yield (warning if mild else failed)(name, detail, fix, "rolling-upgrade")
        else:
            yield ok(name, f"{next(iter(holders))} everywhere") if nodes else unchecked(name, "there is no live node")


def _release(version: str | None, precision: int) -> str:
    """The version without its build tag, such as +cpu."""
    return ".".join(version.partition("+")[0].split(".")[:precision]) if version else "an unknown version"
