"""The node's mind: it heartbeats, reads its orders, and makes what runs here match them."""

import asyncio
import contextlib
import math
import time
import weakref
from collections import OrderedDict
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import redis
import structlog

from fleet.model import codec, events, layout
from fleet.model.errors import SpecError
from fleet.model.state import Order, Plan
from fleet.store import keys
from workers.attempt import AttemptRun
from workers.health import Health
from workers.node import Node
from workers.rank_run import RankRun

log = structlog.get_logger()

_FINISHED_KEPT = 10_000
_SHUTDOWN_S = 20.0
_ANSWER_S = 3.0
_SILENT_S = 5.0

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
        self.hurried = False
        """A second signal has come, so there is no time for a drain."""
        self._stopping = stopping
        self._exit_code = 0
        self._beat = node.redis.register_script(_BEAT)
        self._syncing = asyncio.Lock()
        self._attempts: dict[str, AttemptRun] = {}
        self._finished: OrderedDict[str, None] = OrderedDict()
        self._timeout_s = node.settings.node_timeout_s
        self._claimed: weakref.WeakSet[RankRun] = weakref.WeakSet()
        self._synced_at = -math.inf
        self._error: Exception | None = None
        self._rival: tuple[str, bytes | None, float] | None = None
        """Another holder of our name, its count of heartbeats, and when we first saw that."""
        self._is_member = self._was_member = False
        self._joined_at = 0.0
        self._unheard_s = 0.0

    @property
    def ranks(self) -> int:
        return sum(run.running for run in self._claimed)

    @property
    def reaches_redis(self) -> bool:
        """Heartbeats can go on over an old connection while each new one is refused."""
        return time.monotonic() - self._synced_at < _SILENT_S and self.node.uplink.online

    @property
    def hindrance(self) -> str:
        """Why it could not take work now, if it could not."""
        info, uplink = self.node.info, self.node.uplink
        error = self._error or (None if uplink.online else uplink.error)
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
        """Refuse to start if another live worker has our name. Our own predecessor is known to be dead."""
        node = self.node
        remembered = node.folder / "incarnation"
        holder = await node.redis.hget(keys.MEMBERS, node.name)
        if holder and not (remembered.exists() and remembered.read_bytes() == holder):
            before = await node.redis.hget(keys.BEATS, holder)
            for _ in range(12):
                await asyncio.sleep(0.25)
                if await node.redis.hget(keys.BEATS, holder) not in (before, None):
                    raise SpecError(f"a live worker is already named {node.name!r}; choose another --name")
        remembered.write_text(node.info.incarnation)

    async def run(self) -> int:
        self.node.start(self.node.uplink.run())
        working = self.node.start(self._work())
        working.add_done_callback(lambda _: self.fail("the agent has stopped"))
        await self._stopping.wait()
        code = self._exit_code
        with contextlib.suppress(TimeoutError):
            await self._leave()
        log.info("stopped")
        return code

    def fail(self, why: str) -> None:
        if not self._stopping.is_set():
            log.error(why)
            self._exit_code = 1
            self._stopping.set()

    async def claim(self, token: str, rank: int) -> RankRun | None:
        """The rank that a task names, or None if the task is a duplicate or its attempt is over."""
        self._unheard_s = 0.0
        if self.node.info.problem and not self._stopping.is_set():
            self._announce(problem="")
        while token not in self._attempts:
            with contextlib.suppress(redis.RedisError, OSError):
                await self._sync()
                break
            await asyncio.sleep(0.2)
        if run := self._attempts[token].claim(rank) if token in self._attempts else None:
            self._claimed.add(run)
        return run

    async def _work(self) -> None:
        node = self.node
        ailments = Health(node.settings, node.folder, node.info.gpus).watch(node.in_thread)
        ailment = await anext(ailments)
        node.info = replace(node.info, ailment=ailment)
        await self.consuming.wait()
        node.start(self._check_health(ailments))
        node.start(self._warm_up())
        while True:
            try:
                started = time.monotonic()
                backlog = await self._sync()
                node.launcher.tidy()
                await node.redis.blpop([keys.bell(node.info.incarnation)], self._period_s)
                self._check_consumer(backlog, min(time.monotonic() - started, self._period_s))
                self._error = None
            except (redis.RedisError, OSError) as error:
                self._synced_at, self._error = -math.inf, error
                await asyncio.sleep(0.2)

    async def _check_health(self, ailments: AsyncIterator[str]) -> None:
        async for ailment in ailments:
            if ailment != self.node.info.ailment and not self._stopping.is_set():
                log.warning(f"quarantined: {ailment}" if ailment else "healthy again")
                self._announce(ailment=ailment)

    async def _warm_up(self) -> None:
        if await self.node.launcher.warm() is None:
            log.warning("there is no warm server here, so ranks start in fresh interpreters")
        self._announce(warm=True)
        log.info("warm")

    async def _sync(self) -> int:
        """One heartbeat. Orders are only ever read here, one read at a time, so an old one never wins."""
        node, incarnation = self.node, self.node.info.incarnation
        async with self._syncing:
            acknowledged = node.uplink.acknowledged
            member, flat, delivered, timeout_s, backlog = await self._beat(
                keys=[
                    *(keys.BEATS, keys.MEMBERS, keys.orders(incarnation), keys.delivered(incarnation)),
                    *(keys.CONFIG, layout.node_queue(node.name)),
                ],
                args=[node.name, incarnation],
            )
            self._timeout_s, self._synced_at = float(timeout_s or self._timeout_s), time.monotonic()
            if int(delivered or 0) < acknowledged:
                node.uplink.rewind(int(delivered or 0))
            await self._obey({t.decode(): codec.decode(Order, o) for t, o in zip(flat[::2], flat[1::2], strict=True)})
            await self._check_membership(member and member.decode())
        return int(backlog)

    async def _obey(self, orders: dict[str, Order]) -> None:
        new = [token for token in orders if token not in self._attempts and token not in self._finished]
        plans = dict(zip(new, await self.node.redis.hmget(keys.PLANS, new) if new else (), strict=True))
        # Nothing is awaited from here on, so a restart takes its predecessor's folder before that is removed.
        ended = []
        for token in self._attempts.keys() - orders.keys():
            ended.append(self._attempts.pop(token))
            self.node.start(ended[-1].close())
            self._finished[token] = None
            if len(self._finished) > _FINISHED_KEPT:
                self._finished.popitem(last=False)
        for token, order in orders.items():
            if plan := plans.get(token):
                self._attempts[token] = AttemptRun(self.node, codec.decode(Plan, plan), ended)
                if self._stopping.is_set():
                    self._attempts[token].abandon("its worker was stopped")
            if token in self._attempts:
                self._attempts[token].obey(order)

    async def _check_membership(self, member: str | None) -> None:
        self._is_member = member == self.node.info.incarnation
        if self._is_member:
            if not self._was_member:
                log.info("joined", address=self.node.info.address)
            self._was_member, self._joined_at, self._rival = True, 0.0, None
        elif member and self._was_member and await self._may_be_alive(member):
            return
        elif not self._stopping.is_set() and (not self._joined_at or time.monotonic() - self._joined_at > 30):
            self._joined_at = time.monotonic()
            self._announce()

    async def _may_be_alive(self, rival: str) -> bool:
        """A Redis that has gone back in time can name our own predecessor."""
        beats, now = await self.node.redis.hget(keys.BEATS, rival), time.monotonic()
        if self._rival is None or self._rival[0] != rival:
            self._rival = rival, beats, now
        if beats not in (self._rival[1], None):
            self.fail("another worker has taken this node's name")
        return now - self._rival[2] < _ANSWER_S

    def _check_consumer(self, backlog: int, elapsed_s: float) -> None:
        """Celery's connection can die while ours lives. Tasks that lie untaken give it away."""
        self._unheard_s = self._unheard_s + elapsed_s if backlog else 0.0
        if self._unheard_s > self._timeout_s and not self.node.info.problem:
            problem = "its Celery consumer is taking no tasks"
            log.error(problem)
            self._announce(problem=problem)
        if self.node.info.problem:
            for attempt in self._attempts.values():
                attempt.give_up_unclaimed(self.node.info.problem)

    def _announce(self, **changes: Any) -> None:
        self.node.info = replace(self.node.info, **changes)
        self.node.uplink.event(events.NodeJoined(self.node.info))

    async def _leave(self) -> None:
        """Have the jobs save and move; then stop what is left, finish its uploads, and say goodbye."""
        node = self.node
        if self._attempts:
            self._announce(problem="its worker is stopping", leaving=True)
            await self._drain()
        if attempts := list(self._attempts.values()):
            for attempt in attempts:
                attempt.abandon("its worker was stopped")
            await asyncio.wait([node.start(attempt.settled()) for attempt in attempts], timeout=_SHUTDOWN_S)
        node.uplink.event(events.NodeGone(node.name, node.info.incarnation, "left", "its worker was stopped"))
        await asyncio.wait_for(node.uplink.drained(), 3)

    async def _drain(self) -> None:
        """It takes the coordinator to stop a gang's ranks on all of their nodes at one step."""
        began = time.monotonic()
        while self._attempts and not (self.hurried or self._exit_code):
            waited_s = time.monotonic() - began
            unanswered = waited_s > _ANSWER_S and not all(attempt.stopping for attempt in self._attempts.values())
            if unanswered or waited_s > self.node.settings.drain_s:
                return
            await asyncio.sleep(0.02)
