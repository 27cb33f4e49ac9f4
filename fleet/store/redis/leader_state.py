"""The coordinator's state in Redis: the leader lease, loading, and atomic commits."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from fleet.model import codec, commands, memory_snapshots
from fleet.model.checkpoints import CommittedCheckpoint
from fleet.model.commands import Decision
from fleet.model.errors import FormatError, blaming
from fleet.model.events import MarkedForDeletion
from fleet.model.jobs import Job
from fleet.model.layout import Feed
from fleet.model.nodes import Node
from fleet.model.state import Project, State
from fleet.store import documents
from fleet.store.feeds import segments
from fleet.store.redis import attempt_stream, keys, webhooks
from fleet.store.redis.transactions import Operation, guarded, packed

LEASE_S = 3.0
_BATCH = 1000
_APPENDS = (commands.AppendLog, commands.AppendResult)
_MARK_S = 7 * 24 * 3600
"""When a deletion mark expires. Only a mark whose job has vanished lasts this long."""
_DELETED_S = 600
"""How long a mark outlasts its checkpoint: far longer than a submitter takes from seeing one to writing to Redis."""

_HOLD = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""

_EXTEND = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end"

# The count of commits is the fence. It also catches a Redis that has lost its last writes.
_GUARD = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
if (redis.call('HGET', KEYS[2], 'commits') or '0') ~= ARGV[2] then return 0 end
redis.call('HINCRBY', KEYS[2], 'commits', 1)
"""
_COMMIT = guarded(_GUARD, arguments=2)


class LeaseLost(Exception):
    """Another coordinator leads, or Redis has gone back in time. What is in memory no longer counts."""


class LeaderState:
    def __init__(self, redis: Any, *, has_webhook: bool = False) -> None:
        self._redis, self._has_webhook = redis, has_webhook
        self.identity = os.urandom(8).hex()
        self._hold, self._commit = redis.register_script(_HOLD), redis.register_script(_COMMIT)
        self._cursor = "0-0"
        self._commits = 0
        self.unreadable: dict[str, str] = {}
        """The jobs that `load` has left as they are in Redis, and why."""

    def hold(self) -> bool:
        """Take the lease if it is free, or extend ours."""
        return bool(self._hold(keys=[keys.LEADER], args=[self.identity, int(LEASE_S * 1000)]))

    def extend(self) -> None:
        """Extend the lease, but only if this process still holds it."""
        self._redis.eval(_EXTEND, 1, keys.LEADER, self.identity, int(LEASE_S * 1000))

    def release(self) -> None:
        self._redis.eval(_EXTEND, 1, keys.LEADER, self.identity, 0)  # Redis deletes a key that has no time left.

    def clock(self) -> Callable[[], float]:
        """A clock that reads Redis's time once and then runs locally, so that all leaders agree on deadlines."""
        seconds, microseconds = self._redis.time()
        epoch: float = seconds + microseconds / 1e6 - time.monotonic()
        return lambda: epoch + time.monotonic()

    def load(self) -> State:
        cursor, commits = self._redis.hmget(keys.POSITION, "cursor", "commits")
        self._cursor, self._commits = (cursor or b"0-0").decode(), int(commits or 0)
        state, self.unreadable = State(), {}
        for data in self._redis.hvals(keys.NODES):
            node = codec.decode(Node, data)
            state.nodes[node.info.name] = node
        for data in self._redis.hvals(keys.PROJECTS):
            project = codec.decode(Project, data)
            state.projects[project.key] = project
        live = sorted(self._redis.smembers(keys.LIVE))
        for start in range(0, len(live), _BATCH):
            self._load_jobs(state, live[start : start + _BATCH])
        return state

    def _load_jobs(self, state: State, ids: list[bytes]) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        for job_id in ids:
            pipeline.get(keys.record(job_id.decode())).hvals(keys.checkpoints(job_id.decode()))
        replies = pipeline.execute()
        for job_id, record, checkpoints in zip(ids, replies[::2], replies[1::2], strict=True):
            try:
                documents.parse(record, f"the record of job {job_id.decode()} in Redis")
                job = codec.decode(Job, record)
                job.checkpoints = sorted(
                    (codec.decode(CommittedCheckpoint, c) for c in checkpoints), key=lambda c: c.number
                )
            except (FormatError, ValueError) as error:
                self.unreadable[job_id.decode()] = str(error)[:500]
                continue
            state.jobs[job.id] = job
            state.sequence = max(state.sequence, job.sequence)

    def take(self, wait_s: float) -> tuple[list[bytes], bool]:
        """The next events, and whether that was all of them. They stay in the inbox until `commit`."""
        reply = self._redis.xread({keys.EVENTS: self._cursor}, _BATCH, block=max(1, int(wait_s * 1000)))
        entries = reply[0][1] if reply else []
        if entries:
            self._cursor = entries[-1][0].decode()
        return [fields.get(b"e", b"") for _, fields in entries], len(entries) < _BATCH

    def check(self) -> None:
        """Extend the lease, and make sure that Redis still holds what we last committed."""
        if not self.hold() or int(self._redis.hget(keys.POSITION, "commits") or 0) != self._commits:
            raise LeaseLost

    def commit(self, decision: Decision, extra: Iterable[Operation] = ()) -> None:
        """Store the decision, the `extra` commands and the inbox's cursor, all or none, if this process still leads."""
        operations: list[Operation] = [
            ("HSET", keys.POSITION, "cursor", self._cursor),
            ("XTRIM", keys.EVENTS, "MINID", self._cursor),
            *_writes(decision),
        ]
        operations += [("HSET", keys.PROJECTS, each.key, codec.encode(each)) for each in decision.projects]
        for pool, summary in decision.pool_summaries.items():
            operations.append(("HSET", keys.QUEUE_SUMMARIES, pool, json.dumps(summary, default=vars)))
        operations += [("SADD", keys.POOLS, pool) for pool in {node.info.pool for node in decision.nodes.values()}]
        for node in decision.nodes.values():
            operations += _node(node)
        has_new_rows = {write.job_id for write in decision.writes if isinstance(write, _APPENDS)}
        for job in decision.jobs.values():
            with blaming(job.id):
                operations += _job(job)
                if self._has_webhook:
                    operations += webhooks.queued(job)
            if job.id in has_new_rows or not _only_waits(job):
                operations.append(("HINCRBY", keys.UNARCHIVED, job.id, 1))
        arguments = packed([*operations, *extra])
        if not self._commit(keys=[keys.LEADER, keys.POSITION], args=[self.identity, self._commits, *arguments]):
            raise LeaseLost
        self._commits += 1


def _only_waits(job: Job) -> bool:
    """Storage needs only the submitted record of such a job, so a long queue costs the archiver nothing."""
    return job.state == "queued" and not (job.attempts or job.outcome or job.wanted.sweep or job.wanted.trial)


def _job(job: Job) -> list[Operation]:
    operations: list[Operation] = [
        ("SET", keys.record(job.id), codec.encode_record(job)),
        ("SADD" if job.state in ("queued", "running") else "SREM", keys.ACTIVE, job.id),
        ("SADD" if job.finished_at is None else "SREM", keys.LIVE, job.id),
        ("PUBLISH", keys.wake(job.id), ""),
    ]
    if job.finished_at is not None:
        operations += [("DEL", keys.checkpoints(job.id)), ("ZREM", keys.REVOKED, job.id)]
        if job.task:
            operations.append(("HSETNX", keys.OUTBOX, job.id, ""))
        if job.holds_root:
            operations.append(("HDEL", keys.RUNS, job.real_root or job.root))
    return operations


def _node(node: Node) -> list[Operation]:
    name = node.info.name
    member = ("HSET", keys.MEMBERS, name, node.info.incarnation)
    return [
        ("HDEL", keys.NODES, name) if node.state == "left" else ("HSET", keys.NODES, name, codec.encode(node)),
        member if node.state == "ready" else ("HDEL", keys.MEMBERS, name),
    ]


def _order(incarnation: str, name: str, order: object) -> Operation:
    key = keys.orders(incarnation)
    return ("HSET", key, name, codec.encode(order)) if order else ("HDEL", key, name)


def _writes(decision: Decision) -> list[Operation]:
    operations: list[Operation] = []
    rows: dict[tuple[Feed, str], list[object]] = defaultdict(list)
    to_wake = set()
    for write in decision.writes:
        match write:
            case commands.OpenAttempt(plan):
                operations.append(("HSET", keys.PLANS, plan.attempt.token, codec.encode_plan(plan)))
                operations.append(
                    ("XADD", keys.attempt_stream(plan.attempt.token), "*", "d", attempt_stream.encode("open", 0, ""))
                )
            case commands.UpdatePlan(plan):
                operations.append(("HSET", keys.PLANS, plan.attempt.token, codec.encode_plan(plan)))
            case commands.CloseAttempt(token):
                operations += [("HDEL", keys.PLANS, token), ("DEL", keys.attempt_stream(token))]
            case commands.SetOrder(incarnation, token, order):
                operations.append(_order(incarnation, token, order))
                to_wake.add(keys.orders_changed(incarnation))
            case commands.SetSnapshotOrder(incarnation, job_id, snapshot_order):
                operations.append(_order(incarnation, memory_snapshots.ORDER_PREFIX + job_id, snapshot_order))
                to_wake.add(keys.orders_changed(incarnation))
            case commands.ClearOrders(incarnation):
                operations += [("DEL", keys.orders(incarnation)), ("HDEL", keys.HEARTBEATS, incarnation)]
            case commands.AppendLog(job_id, text, warning):
                rows["log", job_id].append(segments.note_row(decision.now, text, warning))
            case commands.AppendResult(job_id, row):
                rows["results", job_id].append(row.document(decision.now))
            case commands.RememberCheckpoint(job_id, checkpoint):
                operations.append(("HSET", keys.checkpoints(job_id), checkpoint.id, codec.encode(checkpoint)))
            case commands.ForgetCheckpoint(job_id, checkpoint_id):
                operations.append(("HDEL", keys.checkpoints(job_id), checkpoint_id))
            case commands.MarkForDeletion(job_id, checkpoint_ids, mark):
                operations += [("SET", keys.deletion_mark(each), 1, "EX", _MARK_S) for each in checkpoint_ids]
                operations.append(("XADD", keys.EVENTS, "*", "e", codec.encode_event(MarkedForDeletion(job_id, mark))))
            case commands.ClearDeletionMark(checkpoint_id, deleted):
                operations.append(("EXPIRE", keys.deletion_mark(checkpoint_id), _DELETED_S if deleted else 0))
    for key in to_wake:
        operations += [("LPUSH", key, 1), ("LTRIM", key, 0, 0), ("EXPIRE", key, 60)]
    for (feed, job_id), entry in rows.items():
        operations.append(("XADD", keys.feed(feed, job_id), "0-*", "d", json.dumps(entry)))
    return operations
