"""Sends and receives messages between the nodes of one attempt, through a Redis stream."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import redis

from fleet.store.redis import attempt_stream, keys
from workers.node.context import Node

Start = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]

_OUTLAST_REPLACEMENTS = ("verdict:", "call:", "answer:", "loader:")
"""Every other topic starts afresh when ranks are replaced, since its senders may be other processes or nodes."""


class PeerMessages:
    def __init__(self, node: Node, token: str, world_size: int, start: Start) -> None:
        self._node, self._token, self._world_size, self._start = node, token, world_size, start
        self.generation = 0
        self._closed = False
        self._posts = attempt_stream.Messages()
        self._gathered: dict[str, int] = {}
        self._changed = asyncio.Event()
        self._reader: asyncio.Task[None] | None = None

    def post(self, topic: str, sender: int, text: str = "") -> None:
        self._node.writer.post(self._token, self._world_size, self._scoped(topic), sender, text)

    async def gather(self, topic: str, senders: int, readers: int = 1) -> list[str]:
        """Wait for `senders` messages, and return them in order of sender.

        The topic is forgotten after `readers` calls, or never if that is 0.
        """
        self._reader, topic = self._reader or self._start(self._read()), self._scoped(topic)
        while len(self._posts.topics[topic]) < senders:
            self._changed.clear()
            await self._changed.wait()
        texts = self._posts.topics[topic]
        self._gathered[topic] = self._gathered.get(topic, 0) + 1
        if self._gathered[topic] == readers:
            del self._gathered[topic], self._posts.topics[topic]
        return [texts[sender] for sender in sorted(texts)]

    def latest(self, topic: str) -> dict[int, str]:
        """Return the last message that has been received from each sender."""
        self._reader = self._reader or self._start(self._read())
        return dict(self._posts.topics[self._scoped(topic)])

    def close(self) -> None:
        self._closed = True
        if self._reader:
            self._reader.cancel()

    def _scoped(self, topic: str) -> str:
        return (
            f"{topic}@{self.generation}" if self.generation and not topic.startswith(_OUTLAST_REPLACEMENTS) else topic
        )

    async def _read(self) -> None:
        key = keys.attempt_stream(self._token)
        while not self._closed:
            try:
                self._posts.add(await self._node.redis.xread({key: self._posts.cursor}, block=5000))
                self._changed.set()
            except (redis.RedisError, OSError):
                await asyncio.sleep(0.2)
