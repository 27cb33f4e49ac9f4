"""The node's main loop: it sends heartbeats, reads its orders, and starts and stops attempts to match them."""

import asyncio
import contextlib
import math
import time
import weakref
from collections import OrderedDict
from collections.abc import AsyncIterator, Coroutine, Iterable
from dataclasses import replace
from typing import Any

import pydantic
import redis
import structlog
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from fleet.model import codec, events, layout
from fleet.model.attempts import Order
from fleet.model.errors import FormatError, SpecError
from fleet.model.failures import Failure
from fleet.model.jobs import Plan
from fleet.model.memory_snapshots import ORDER_PREFIX, SnapshotOrder
from fleet.model.version import VERSION
from fleet.store.redis import keys
from workers.attempt import failures
from workers.attempt.lifecycle import NodeAttempt
from workers.attempt.rank_process import RankProcess
from workers.errors import printable
from workers.memory_snapshots.holdings import Holdings
from workers.node import cgroups
from workers.node.context import Node
from workers.node.health import Health
from workers.node.memory_guard import MemoryGuard
from workers.telemetry import node_usage
from workers.tunnels.serving import Tunnels

log = structlog.get_logger()

_FINISHED_KEPT = 10_000
_SHUTDOWN_S = 20.0
"""How long a stopping worker waits for uploads that are not moving, and then for a Redis that is not answering."""
_ANSWER_S = 3.0
_FIRST_TIMEOUTS = 30
_SILENT_S = 5.0
_TRIM_EVERY_S = 1.0
_CONSUMER_STUCK = "its Celery consumer is taking no tasks"

_BEAT = """
local beats, members, orders, delivered, config, queue = unpack(KEYS)
redis.call('HINCRBY', beats, ARGV[2], 1)
return {
    redis.call('HGET', members, ARGV[1]), redis.call('HGETALL', orders), redis.call('GET', delivered),
    redis.call('HGET', config, 'node_timeout_s'), redis.call('LLEN', queue),
}
"""


class Agent:
    def __init__(self, node: Node, stopping: asyncio.Event) -> None:
        self.node = node
        self.loop = asyncio.get_running_loop()
        self.consuming = asyncio.Event()
        self.forced = False
        """A second signal has arrived, so there is no time to drain the node."""
        self._stopping = stopping
        self.broken = ""
        """Names the component whose failure is ending the worker."""
        self._beat = node.redis.register_script(_BEAT)
        self._syncing = asyncio.Lock()
        self._attempts: dict[str, NodeAttempt] = {}
        self._refused: dict[str, Failure] = {}
        """Attempts that cannot be set up here. Each rank is failed when its task arrives with the job's id."""
        self._finished: OrderedDict[str, int] = OrderedDict()
        """Attempts that have ended here, and in which generation. Only a later one may bring them back."""
        self._timeout_s = node.settings.node_timeout_s
        self._claimed: weakref.WeakSet[RankProcess] = weakref.WeakSet()
        self._synced_at = -math.inf
        self._error: Exception | None = None
        self._name_holder: tuple[str, bytes | None, float] | None = None
        """Another worker that holds this node's name, its heartbeat count, and when the count was first seen."""
        self._is_member = self._was_member = False
        self._joined_at = 0.0
        self._backlog_s = 0.0
        self._tunnels = Tunnels(node, lambda: list(self._claimed))
        node.snapshots = Holdings(node, self.supervise)

    @property
    def ranks(self) -> int:
        return sum(proc.running for proc in self._claimed)

    @property
    def reaches_redis(self) -> bool:
        """Writes are checked too, since heartbeats can continue on an old connection while new ones are refused."""
        return time.monotonic() - self._synced_at < _SILENT_S and self.node.writer.online

    @property
    def health_problem(self) -> str:
        """The problem that restarting the worker would fix, or an empty string."""
        return self.broken or (_CONSUMER_STUCK if self.node.info.problem == _CONSUMER_STUCK else "")

    @property
    def not_ready_reason(self) -> str:
        """Why the node cannot take work now, or an empty string."""
        info, writer = self.node.info, self.node.writer
        error = self._error or (None if writer.online else writer.error)
        reasons = (
            (self._stopping.is_set(), "leaving"),
            (not self.consuming.is_set(), "starting"),
            (not self.reaches_redis, (error and self.node.redis_address.refusal(error)) or "Redis does not answer"),
            (not self._is_member, "waiting for a coordinator to let it join"),
            (info.ailment, f"quarantined: {info.ailment}"),
            (info.problem, info.problem),
            (not info.warm, "warming up"),
        )
        return next((reason for holds, reason in reasons if holds), "")

    @property
    def _period_s(self) -> float:
        return min(1.0, self._timeout_s / 5)

    async def claim_name(self) -> None:
        """Refuse to start if another live worker has this name. The last worker in this folder is known to be dead."""
        node = self.node
        remembered = node.folder / "incarnation"
        try:
            # Redis has just answered. On a busy machine, a first TLS connection can still outlast its timeout.
            patiently = Retry(NoBackoff(), _FIRST_TIMEOUTS, (redis.TimeoutError,))
            holder = await patiently.call_with_retry(
                lambda: node.redis.hget(keys.MEMBERS, node.name), lambda _: asyncio.sleep(0)
            )
            if holder and not (remembered.exists() and remembered.read_bytes() == holder):
                before = await node.redis.hget(keys.HEARTBEATS, holder)
                for _ in range(12):
                    await asyncio.sleep(0.25)
                    if await node.redis.hget(keys.HEARTBEATS, holder) not in (before, None):
                        raise SpecError(f"a live worker is already named {node.name!r}; choose another --name")
        except redis.RedisError as error:
            raise node.redis_address.unavailable(error) from None
        remembered.write_text(node.info.incarnation)

    async def run(self) -> int:
        self.supervise("the Redis writer", self.node.writer.run())
        self.supervise("the agent", self._work())
        await self._stopping.wait()
        code, self.node.stopping = int(bool(self.broken)), True
        try:
            await self._leave()
        except Exception:
            log.exception("could not shut down cleanly")
            code = 1
        log.info("stopped")
        return code

    def supervise(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        """Run an essential task. If the task ends, the worker exits so that its supervisor can restart it."""
        self.node.start(work).add_done_callback(lambda _: self.fail(f"{name} has stopped"))

    def fail(self, why: str) -> None:
        if not self._stopping.is_set():
            log.error(why)
            self.broken = why
            self._stopping.set()

    async def claim(self, job_id: str, token: str, rank: int, generation: int = 0) -> RankProcess | None:
        """Start the rank that a Celery task names. Returns None for a duplicate, or if the attempt is over."""
        self._backlog_s = 0.0
        if self.node.info.problem and not self._stopping.is_set():
            self.node.announce(problem="")
        while token not in self._attempts or self._attempts[token].generation < generation:
            with contextlib.suppress(redis.RedisError, OSError):
                await self._sync()
                break
            await asyncio.sleep(0.2)
        if failure := self._refused.get(token):
            self.node.writer.event(events.RankFailed(job_id, token, rank, failure, generation=generation))
            self.node.writer.event(events.RankExited(job_id, token, rank, 0, None, True, generation=generation))
        if proc := self._attempts[token].claim(rank, generation) if token in self._attempts else None:
            self._claimed.add(proc)
        return proc

    async def _work(self) -> None:
        node = self.node
        health = Health(node.settings, node.folder, node.gpus, node.repair)
        problems = health.watch(node.in_thread, node.health_check_due)
        node.failed_check = await anext(problems)
        node.info = replace(node.info, ailment=node.failed_check, withheld_gpus=node.gpus.withheld)
        await self.consuming.wait()
        self.supervise("the health check", self._check_health(problems))
        if (guard := MemoryGuard(lambda: list(self._claimed))).needed:
            self.supervise("the memory guard", guard.run())
        self.supervise("the shared memory's upkeep", self._trim_shared_memory())
        node.start(self._warm_up())
        node.start(node_usage.publish(node))
        while True:
            try:
                started = time.monotonic()
                backlog = await self._sync()
                node.fork_servers.maintain()
                if rung := await node.redis.blpop([keys.orders_changed(node.info.incarnation)], self._period_s):
                    self._tunnels.answer(rung[1])
                self._check_consumer(backlog, min(time.monotonic() - started, self._period_s))
                self._error = None
            except (redis.RedisError, OSError) as error:
                self._synced_at, self._error = -math.inf, error
                await asyncio.sleep(0.2)

    async def _check_health(self, problems: AsyncIterator[str]) -> None:
        async for problem in problems:
            self.node.failed_check = problem
            self.node.announce_health()

    async def _trim_shared_memory(self) -> None:
        while True:
            await asyncio.sleep(_TRIM_EVERY_S)
            await self._trim_for(None)

    async def _trim_for(self, job_id: str | None) -> None:
        if (memory := self.node.shared_memory).used_bytes:
            await self.node.in_thread(lambda: memory.trim(self._attempts, for_job=job_id))

    async def _warm_up(self) -> None:
        warm = None
        with contextlib.suppress(OSError):  # The pool restarts the server by itself.
            warm = await self.node.fork_servers.warm()
        if warm is None:
            log.warning("there is no warm server here, so ranks start in fresh interpreters")
        self.node.announce(warm=True)
        log.info("warm")

    async def _sync(self) -> int:
        """Send a heartbeat and apply the orders. Only one read runs at a time, so an old order never wins."""
        node, incarnation = self.node, self.node.info.incarnation
        async with self._syncing:
            acknowledged = node.writer.acknowledged
            member, flat, delivered, timeout_s, backlog = await self._beat(
                keys=[
                    *(keys.HEARTBEATS, keys.MEMBERS, keys.orders(incarnation), keys.delivered(incarnation)),
                    *(keys.CONFIG, layout.node_queue(node.name)),
                ],
                args=[node.name, incarnation],
            )
            self._timeout_s, self._synced_at = float(timeout_s or self._timeout_s), time.monotonic()
            if int(delivered or 0) < acknowledged:
                node.writer.rewind(int(delivered or 0))
            await self._apply_orders(dict(zip(map(bytes.decode, flat[::2]), flat[1::2], strict=True)))
            await self._check_membership(member and member.decode())
        return int(backlog)

    async def _apply_orders(self, orders: dict[str, bytes]) -> None:
        snapshot_orders = self._take_snapshot_orders(orders)
        self._refused = {token: failure for token, failure in self._refused.items() if token in orders}
        new = [token for token, order in orders.items() if token not in self._refused and self._is_news(token, order)]
        plans = dict(zip(new, await self.node.redis.hmget(keys.PLANS, new) if new else (), strict=True))
        # Nothing below awaits, so a restart can take over the last attempt's folder before it is removed.
        ended = []
        for token in self._attempts.keys() - orders.keys():
            ended.append(self._attempts.pop(token))
            self.node.start(ended[-1].close())
            self._finished[token] = ended[-1].generation
            if len(self._finished) > _FINISHED_KEPT:
                self._finished.popitem(last=False)
        for token, order in orders.items():
            try:
                if token in self._attempts or plans.get(token):
                    self._follow(token, codec.decode(Order, order), plans.get(token), ended)
            except Exception as error:
                self._refuse(token, error)
        self.node.snapshots.apply_orders(snapshot_orders, self._attempts)

    def _is_news(self, token: str, order: bytes) -> bool:
        """Whether the order is for an attempt, or a generation of one, whose plan this node has not read."""
        known = self._attempts[token].generation if token in self._attempts else self._finished.get(token)
        with contextlib.suppress(pydantic.ValidationError):  # `_follow` reports it.
            return known is None or codec.decode(Order, order).generation > known
        return False

    def _take_snapshot_orders(self, orders: dict[str, bytes]) -> dict[str, SnapshotOrder]:
        taken = {}
        for name in [name for name in orders if name.startswith(ORDER_PREFIX)]:
            try:
                taken[name.removeprefix(ORDER_PREFIX)] = codec.decode(SnapshotOrder, orders.pop(name))
            except pydantic.ValidationError as error:
                log.error("cannot read an order for snapshots", order=name, error=_first_problem(error))
        return taken

    def _follow(self, token: str, order: Order, new_plan: bytes | None, ended: list[NodeAttempt]) -> None:
        if new_plan:
            plan = codec.decode(Plan, new_plan)
            if plan.version != 1:
                raise FormatError(f"its plan has version {plan.version}")
            if all(rank.node != self.node.name for rank in plan.attempt.ranks):
                return  # The plan is newer than the order, which has been withdrawn since.
            if token in self._attempts:
                self._attempts[token].regroup(plan)
            else:
                self._attempts[token] = NodeAttempt(self.node, plan, ended)
                if plan.attempt.role == "gang":
                    self.node.start(self._trim_for(plan.job_id))
            if self._stopping.is_set():
                self._attempts[token].abandon("its worker was stopped")
        self._attempts[token].apply_order(order)

    def _refuse(self, token: str, error: Exception) -> None:
        """Fail the one attempt whose plan or order cannot be used."""
        name = self.node.name
        if isinstance(error, pydantic.ValidationError | FormatError):
            # pydantic's own message would quote the plan, which holds the job's variables.
            what = str(error) if isinstance(error, FormatError) else _first_problem(error)
            problem = f"its worker, of Fleet {VERSION}, needs an upgrade to understand the job ({what})"
            failure = failures.unfit(name, problem)
        else:
            failure = failures.from_error(error, name)
        if token in self._attempts:
            self._attempts[token].abort(failure)
        else:
            self._refused[token] = replace(
                failure, message=printable(failure.message), traceback=printable(failure.traceback), node=name
            )
            log.error("refused an attempt", error=printable(failure.headline()))

    async def _check_membership(self, member: str | None) -> None:
        self._is_member = member == self.node.info.incarnation
        if self._is_member:
            if not self._was_member:
                enforcer = "cgroup" if cgroups.delegated() else "watching"
                log.info("joined", address=self.node.info.address, memory_limits=enforcer)
            self._was_member, self._joined_at, self._name_holder = True, 0.0, None
        elif member and self._was_member and await self._may_be_alive(member):
            return
        elif not self._stopping.is_set() and (not self._joined_at or time.monotonic() - self._joined_at > 30):
            self._joined_at = time.monotonic()
            self.node.announce()

    async def _may_be_alive(self, holder: str) -> bool:
        """Check the other worker's heartbeat, since Redis may name this node's previous worker after a failover."""
        beats, now = await self.node.redis.hget(keys.HEARTBEATS, holder), time.monotonic()
        if self._name_holder is None or self._name_holder[0] != holder:
            self._name_holder = holder, beats, now
        if beats not in (self._name_holder[1], None):
            self.fail("another worker has taken this node's name")
        return now - self._name_holder[2] < _ANSWER_S

    def _check_consumer(self, backlog: int, elapsed_s: float) -> None:
        """Detect that Celery's connection has died while the agent's works: tasks then stay in the queue."""
        self._backlog_s = self._backlog_s + elapsed_s if backlog else 0.0
        if self._backlog_s > self._timeout_s and not self.node.info.problem:
            log.error(_CONSUMER_STUCK)
            self.node.announce(problem=_CONSUMER_STUCK)
        if self.node.info.problem:
            for attempt in self._attempts.values():
                attempt.give_up_unclaimed(self.node.info.problem)

    async def _leave(self) -> None:
        """Drain the node, stop the remaining ranks, finish their uploads, and tell the coordinator."""
        node = self.node
        began, attempts = time.monotonic(), list(self._attempts.values())
        if attempts or node.snapshots.holds_any:
            self.node.announce(problem="its worker is stopping", leaving=True)
            await self._drain()
        await self._finish_attempts()
        await node.snapshots.hand_over(_SHUTDOWN_S, lambda: self.forced or bool(self.broken))
        node.writer.event(events.NodeGone(node.name, node.info.incarnation, "left", "its worker was stopped"))
        has_saved = any(attempt.saved_at >= began for attempt in attempts)
        await self._flush(_SHUTDOWN_S if has_saved else _ANSWER_S)

    async def _drain(self) -> None:
        """Wait for the coordinator to move the jobs. Only it can stop a gang at the same step on every node."""
        began = time.monotonic()
        while self._attempts and not (self.forced or self.broken):
            answered = all(attempt.stopping for attempt in self._attempts.values())
            if not answered and time.monotonic() - began > _ANSWER_S:
                return
            if _silent_s(self._attempts.values(), began) > self.node.settings.drain_s:
                return
            await asyncio.sleep(0.02)

    async def _finish_attempts(self) -> None:
        """Stop the remaining ranks, and wait for as long as their saves and uploads make progress."""
        attempts, began, shortened = list(self._attempts.values()), time.monotonic(), False
        for attempt in attempts:
            attempt.abandon("its worker was stopped")
        unsettled = {self.node.start(attempt.settled()) for attempt in attempts}
        while unsettled and _silent_s([] if self.forced else attempts, began) < _SHUTDOWN_S:
            if self.forced and not shortened:
                shortened = True
                for attempt in attempts:
                    attempt.shorten_grace()
            _, unsettled = await asyncio.wait(unsettled, timeout=0.1)

    async def _flush(self, patience_s: float) -> None:
        """Send the remaining writes to Redis, since an upload counts only once the coordinator knows of it."""
        writer = self.node.writer
        drained, acknowledged, since = self.node.start(writer.drained()), writer.acknowledged, time.monotonic()
        while not drained.done():
            if time.monotonic() - since >= (_ANSWER_S if self.forced or self.broken else patience_s):
                return
            await asyncio.wait([drained], timeout=0.1)
            if writer.acknowledged != acknowledged and not self.forced:
                acknowledged, since = writer.acknowledged, time.monotonic()


def _silent_s(attempts: Iterable[NodeAttempt], since: float) -> float:
    return time.monotonic() - max([since, *(attempt.saved_at for attempt in attempts)])


def _first_problem(error: pydantic.ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc'])) or error.title}: {problem['msg']}"[:200]
