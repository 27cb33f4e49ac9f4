"""Limits the disk space of the checkpoints that are waiting on a node for their upload."""

import asyncio
from collections import Counter
from collections.abc import Callable

_PER_RANK = 32


class StagingBudget:
    """A job may use whatever is free, and can always have an equal share, whatever other jobs hold.

    Otherwise a job with dead storage would hold all the space, and every other job would wait for each upload.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._limit = limit_bytes
        self.used = 0
        self._by_job: Counter[str] = Counter()
        self._freed = asyncio.Event()

    async def take(self, job_id: str, size: int, uploading: Callable[[], int]) -> None:
        """Wait for room. `uploading` counts the rank's parts that are not stored yet."""
        while not self.admits(job_id, size, uploading()):
            self._freed.clear()
            await self._freed.wait()
        self.used += size
        self._by_job[job_id] += size

    def admits(self, job_id: str, size: int, uploading: int) -> bool:
        """A rank with no upload pending is always admitted, so a checkpoint of any size gets through."""
        return not uploading or (uploading < _PER_RANK and self._has_room(job_id, size))

    def give_back(self, job_id: str, size: int) -> None:
        self.used -= size
        self._by_job -= Counter({job_id: size})
        self._freed.set()

    def _has_room(self, job_id: str, size: int) -> bool:
        share = self._limit / len(self._by_job.keys() | {job_id})
        return self.used + size <= self._limit or self._by_job[job_id] + size <= share
