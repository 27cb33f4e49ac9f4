"""Handles a rank's messages about live recovery. `fleet.train.torch.recovery` is the rank's side."""

import asyncio
import contextlib
from dataclasses import asdict, dataclass
from typing import Any

import redis

from fleet.model import events
from fleet.store.redis import keys
from workers.attempt.context import AttemptContext

_LEAST_PATIENCE_S = 60.0
_CHECK_EVERY_S = 2.0


@dataclass(frozen=True)
class Regroup:
    """Tells a surviving rank to leave its process group, and to form a new one with the replacements."""

    generation: int
    variables: dict[str, str]
    """What `init_process_group` reads."""
    nodes: list[str]
    replaced: list[int]


class RankRecovery:
    def __init__(self, ctx: AttemptContext, rank: int) -> None:
        self._ctx, self._rank = ctx, rank
        self._order: Regroup | None = None
        self._is_stopping = False
        self._changed = asyncio.Event()
        self._is_on_probation = False
        self.is_under_way = ctx.plan.attempt.generation_of(rank) > 0
        """The rank is waiting for others, or fetching state, so its silence is no stall."""

    def regroup(self, order: Regroup) -> None:
        self._order, self.is_under_way = order, True
        self._changed.set()

    def stop(self) -> None:
        """The attempt is being stopped, so a rank that has lost a peer need not wait for a replacement."""
        self._is_stopping = True
        self._changed.set()

    async def next_order(self, after: int) -> dict[str, Any] | None:
        """Wait for an order of a later generation. None says that there will be none."""
        while not (self._order and self._order.generation > after):
            if self._is_stopping:
                return None
            self._changed.clear()
            await self._changed.wait()
        return asdict(self._order)

    async def expect_order(self, after: int) -> bool:
        """For a rank that has lost a peer: whether an order comes. None does if only the network between them failed.

        Time in which no coordinator could have sent one does not count.
        """
        node, order = self._ctx.node, self._ctx.node.start(self.next_order(after))
        patience_s = max(_LEAST_PATIENCE_S, 4 * node.settings.node_timeout_s)
        try:
            while patience_s > 0 and not (await asyncio.wait([order], timeout=_CHECK_EVERY_S))[0]:
                with contextlib.suppress(redis.RedisError, OSError):
                    patience_s -= _CHECK_EVERY_S * await asyncio.wait_for(
                        node.redis.exists(keys.LEADER), _CHECK_EVERY_S
                    )
            return order.done() and order.result() is not None
        finally:
            order.cancel()

    def offer(self, obstacle: str) -> None:
        self._ctx.send(events.RecoveryOffered(*self._ctx.ids, self._rank, obstacle))

    def record_recovered(self, generation: int, step: int, on_probation: bool = False) -> None:
        """A replacement that is `on_probation` says so again once it has got past where its predecessor failed."""
        ctx, self._is_on_probation = self._ctx, on_probation
        if generation == ctx.plan.attempt.generation:
            self.is_under_way = False
            if generation == ctx.plan.attempt.generation_of(self._rank) and not on_probation:
                ctx.send(events.RankRecovered(*ctx.ids, self._rank, step))

    def note_failure(self) -> None:
        if self._is_on_probation:
            self.give_up(f"the replacement of rank {self._rank} has failed in the same step")

    def give_up(self, reason: str) -> None:
        self._ctx.send(events.RecoveryFailed(*self._ctx.ids, self._rank, reason))
