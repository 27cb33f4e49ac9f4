"""Reads what a pool's decisions need from Redis."""

import contextlib
from collections.abc import Collection
from typing import Any

from fleet.capacity.model import FleetView
from fleet.model import codec
from fleet.model.jobs import Job
from fleet.model.nodes import Node
from fleet.model.state import Project, State
from fleet.store.node_closures import ClosureRecord
from fleet.store.redis import keys, presence

_ANSWER_S = 10.0


class Observer:
    def __init__(self, redis: Any, pool: str) -> None:
        self._redis, self._pool = redis, pool
        self._elsewhere: set[bytes] = set()
        """The jobs of other pools, which need not be read again."""
        self._decoded: dict[bytes, Job | None] = {}
        self._writes: dict[str, bytes | None] = {}

    def read(self, machines: Collection[str]) -> FleetView | None:
        """None if no coordinator leads, since then no node can join and no record is current."""
        live = self._redis.smembers(keys.LIVE)
        self._elsewhere &= live
        ids, names = list(live - self._elsewhere), list(machines)
        # In one transaction, or a job that had just been placed could be counted on its nodes and in the queue.
        pipeline = self._redis.pipeline().time().exists(keys.LEADER).hvals(keys.NODES).hvals(keys.PROJECTS)
        pipeline.mget([keys.record(""), *(keys.record(job_id.decode()) for job_id in ids)])
        pipeline.hmget(keys.CLOSURES, ["", *names])
        (seconds, microseconds), is_led, nodes, projects, (_, *records), (_, *closed) = pipeline.execute()
        if not is_led:
            return None
        state = State(self._jobs(dict(zip(ids, records, strict=True))))
        state.nodes = {node.info.name: node for node in (codec.decode(Node, data) for data in nodes)}
        state.projects = {project.key: project for project in (codec.decode(Project, data) for data in projects)}
        found = {each.name: each.closure for each in (codec.decode(ClosureRecord, data) for data in closed if data)}
        found |= {name: node.closure for name, node in state.nodes.items()}
        closures = {name: closure for name, closure in found.items() if closure}
        return FleetView(state, self._busy(state), closures, seconds + microseconds / 1e6)

    def now(self) -> float:
        """By Redis's clock, as in a view."""
        seconds, microseconds = self._redis.time()
        return float(seconds + microseconds / 1e6)

    def safe_to_stop(self, names: list[str]) -> list[str]:
        """Those that are still closed and empty once the coordinator has acted on all that it has been sent so far.

        A request to open one of them again may have been on its way when the decision was made.
        """
        sent = self._redis.xrevrange(keys.EVENTS, count=1)
        if sent and not presence.has_processed(self._redis, sent[0][0], _ANSWER_S):
            return []
        view = self.read(names)
        return [name for name in names if view and name in view.closures and name not in view.busy]

    def _jobs(self, records: dict[bytes, bytes | None]) -> dict[str, Job]:
        known, self._decoded, jobs = self._decoded, {}, {}
        for job_id, data in records.items():
            if data is None:
                continue
            job = self._decoded[data] = known[data] if data in known else _decode(data)
            if job and job.wanted.pool != self._pool:
                self._elsewhere.add(job_id)
            elif job and job.finished_at is None:
                jobs[job.id] = job
        return jobs

    def _busy(self, state: State) -> frozenset[str]:
        """A node has orders until its attempts' last uploads are committed, and while it holds a memory snapshot.

        Its count of writes shows the jobs that have come and gone since the last look.
        """
        ready = [node for node in state.nodes.values() if node.state == "ready"]
        pipeline = self._redis.pipeline()
        for node in ready:
            pipeline.exists(keys.orders(node.info.incarnation)).get(keys.delivered(node.info.incarnation))
        replies, before, self._writes, busy = pipeline.execute(), self._writes, {}, set()
        for node, has_orders, writes in zip(ready, replies[::2], replies[1::2], strict=True):
            self._writes[node.info.name] = writes
            if has_orders or node.tasks or before.get(node.info.name, writes) != writes:
                busy.add(node.info.name)
        return frozenset(busy)


def _decode(data: bytes) -> Job | None:
    """A job that only a newer release can read gets no nodes. Those that it has still count as busy."""
    with contextlib.suppress(ValueError):
        job = codec.decode(Job, data)
        return job if job.spec else None
    return None
