"""The bound on checkpoints that wait on a node's disk for their upload."""

import asyncio
from collections import Counter

_PER_RANK = 32


class Budget:
    def __init__(self, limit_bytes: int) -> None:
        self._limit = limit_bytes
        self.used = 0
        self._held: Counter[object] = Counter()
        self._freed = asyncio.Event()

    async def take(self, owner: object, size: int) -> None:
        """Wait for room. A rank's first checkpoint is always let in, so no size is too large for ever."""
        while self._held[owner] and (self.used + size > self._limit or self._held[owner] >= _PER_RANK):
            self._freed.clear()
            await self._freed.wait()
        self.used += size
        self._held[owner] += 1

    def give_back(self, owner: object, size: int) -> None:
        self.used -= size
        self._held -= Counter([owner])
        self._freed.set()
