"""Sends a node's writes to Redis in order and exactly once, and spools them to disk while Redis is unreachable.

Writes travel in numbered batches, and Redis remembers the last number that it applied. So a batch whose reply was lost
is not applied twice, and batches that a failover lost are noticed and sent again.
"""

import asyncio
import marshal
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import redis
import structlog

from fleet.model import codec, limits
from fleet.model.events import Event
from fleet.model.layout import Feed
from fleet.store.redis import attempt_stream, keys

log = structlog.get_logger()

_BATCH_BYTES = 256 * limits.KIB
_MEMORY_BYTES = 4 * limits.MIB
_REPLAY_BYTES = 8 * limits.MIB
_REPLAY_S = 120.0
_LINGER_S = 0.02

_DROPPING = (
    '[{"stream": "warning", "lines": ["output is dropped from here until storage is back, since Redis holds '
    f'{limits.size(limits.UNARCHIVED_BYTES)} of this job"], "time": '
)

# ARGV: the batch's number, whether it may follow a gap, then (kind, token, key, job or limit, data) for each write.
_DELIVER = f"""#!lua
local delivered, events, plans, unarchived = unpack(KEYS)
local last, number = tonumber(redis.call('GET', delivered) or 0), tonumber(ARGV[1])
if number <= last or (number > last + 1 and ARGV[2] == '0') then return last end
for at = 4, #ARGV, 5 do
    local kind, token, key, extra, data = unpack(ARGV, at, at + 4)
    if kind == 'event' then
        redis.call('XADD', events, '*', 'e', data)
    elseif redis.call('HEXISTS', plans, token) == 0 then
        -- The attempt is over: nothing more of it is accepted.
    elseif kind == 'post' then
        redis.call('XADD', key, 'MAXLEN', '~', extra, '*', 'd', data)
    elseif kind == 'log' and tonumber(redis.call('HGET', unarchived, extra) or 0) > {limits.UNARCHIVED_BYTES} then
        -- Storage has long been away, and a full Redis would stop every job.
        local last = redis.call('XREVRANGE', key, '+', '-', 'COUNT', 1)[1]
        if not last or string.sub(last[2][2], 1, {len(_DROPPING)}) ~= '{_DROPPING}' then
            redis.call('XADD', key, '0-*', 'd', '{_DROPPING}' .. redis.call('TIME')[1] .. '}}]')
        end
    else
        redis.call('XADD', key, '0-*', 'd', data)
        redis.call('HINCRBY', unarchived, extra, #data)
        redis.call('PUBLISH', ARGV[3] .. extra, '')
    end
end
redis.call('SET', delivered, number, 'EX', 604800)
return number
"""


class Spool:
    """A queue of batches that moves to disk when it grows."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._end = 0
        self._items: deque[bytes | tuple[int, int]] = deque()
        self.size = 0
        self.disk_full = False

    def __bool__(self) -> bool:
        return bool(self._items)

    def push(self, batch: bytes) -> None:
        self.size += len(batch)
        if self.size > _MEMORY_BYTES:
            try:
                self.disk_full = os.pwrite(self._file.fileno(), batch, self._end) < len(batch)
            except OSError:
                self.disk_full = True
            if not self.disk_full:
                self._items.append((self._end, len(batch)))
                self._end += len(batch)
                return
        self._items.append(batch)

    def pop(self) -> bytes:
        item = self._items.popleft()
        batch = item if isinstance(item, bytes) else os.pread(self._file.fileno(), item[1], item[0])
        self.size -= len(batch)
        if self._end and not self._items:
            self._end, self.disk_full = self._file.truncate(0), False
        return batch


class RedisWriter:
    def __init__(self, client: Any, incarnation: str, folder: Path, spool_bytes: int) -> None:
        self._deliver = client.register_script(_DELIVER)
        self._keys = [keys.delivered(incarnation), keys.EVENTS, keys.PLANS, keys.UNARCHIVED]
        self._spool, self._spool_bytes = Spool(folder), spool_bytes
        self._rows: dict[tuple[Feed, str, str], list[bytes]] = {}
        self._writes: list[bytes | str | int] = []
        self._size = 0
        self._sent: deque[tuple[int, float, bytes]] = deque()
        self._sent_bytes = 0
        self._numbered = 0
        self._waiting: list[Callable[[], None]] = []
        self._wakeup = asyncio.Event()
        self._idle = asyncio.Event()
        self.acknowledged = 0
        self.online = True
        self.error: Exception | None = None
        """Why the last batch could not be sent."""

    @property
    def full(self) -> bool:
        """Whether writers should wait. The limit is in memory while Redis answers, and on disk while it does not."""
        room = _MEMORY_BYTES if self.online or self._spool.disk_full else self._spool_bytes
        return self._spool.size >= room

    @property
    def spooled(self) -> int:
        return self._spool.size + self._size

    def when_room(self, callback: Callable[[], None]) -> None:
        """Call back when there is room again, or Redis has come or gone."""
        self._waiting.append(callback)

    def event(self, event: Event) -> None:
        self._add(("event", "", "", "", codec.encode_event(event)))

    def post(self, token: str, world_size: int, topic: str, sender: int, text: str) -> None:
        message = attempt_stream.encode(topic, sender, text)
        self._add(("post", token, keys.attempt_stream(token), attempt_stream.length_limit(world_size), message))

    def row(self, feed: Feed, job_id: str, token: str, row: bytes, *, now: bool = False) -> None:
        """Add a row to a feed. Rows are held briefly so that they can be batched, unless `now` is set."""
        if now:
            self._wakeup.set()
        if not self._size:
            self._idle.clear()
            asyncio.get_running_loop().call_later(_LINGER_S, self._wakeup.set)
        self._rows.setdefault((feed, job_id, token), []).append(row)
        self._grow(len(row))

    def rewind(self, delivered: int) -> None:
        """Send batches again, because Redis has lost some that it had acknowledged."""
        self.acknowledged = delivered
        self._wakeup.set()

    async def drained(self) -> None:
        self._wakeup.set()
        await self._idle.wait()

    async def run(self) -> None:
        while True:
            await self._wakeup.wait()
            self._wakeup.clear()
            while self.acknowledged < self._numbered or self._number_next():
                await self._send()
            self._idle.set()

    def _add(self, write: tuple[str, str, str, str | int, bytes]) -> None:
        self._writes += write
        self._grow(len(write[-1]))
        self._idle.clear()
        self._wakeup.set()

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size >= _BATCH_BYTES:
            self._close_batch()
            self._wakeup.set()

    def _close_batch(self) -> None:
        for (feed, job_id, token), rows in self._rows.items():
            self._writes += (feed, token, keys.feed(feed, job_id), job_id, b"[%b]" % b",".join(rows))
        if self._writes:
            self._spool.push(marshal.dumps(self._writes))
        self._rows, self._writes, self._size = {}, [], 0

    def _number_next(self) -> bool:
        if not self._spool:
            self._close_batch()
        if not self._spool:
            return False
        now = time.monotonic()
        while self._sent and (self._sent_bytes > _REPLAY_BYTES or now - self._sent[0][1] > _REPLAY_S):
            self._sent_bytes -= len(self._sent.popleft()[2])
        self._numbered += 1
        self._sent.append((self._numbered, now, batch := self._spool.pop()))
        self._sent_bytes += len(batch)
        return True

    async def _send(self) -> None:
        position = max(0, self.acknowledged + 1 - self._sent[0][0])
        number, _, batch = self._sent[position]
        online = self.online
        try:
            arguments = [number, int(position == 0), keys.wake(""), *marshal.loads(batch)]
            self.acknowledged = await self._deliver(keys=self._keys, args=arguments)
            self.online = True
        except (redis.RedisError, OSError) as error:
            if online:
                log.warning("Redis is away; spooling", error=str(error))
            self.online, self.error = False, error
        if not self.full or online != self.online:
            waiting, self._waiting = self._waiting, []
            for callback in waiting:
                callback()
        if not self.online:
            await asyncio.sleep(0.2)
