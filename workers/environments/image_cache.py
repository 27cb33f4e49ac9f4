"""Keeps the node's images, unpacked, within a limit.

An unpacked image needs neither FUSE nor a loop device, and its files are read at the disk's own speed.
"""

import asyncio
import contextlib
import hashlib
import os
import shutil
import time
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path

from workers.environments import build_folders
from workers.errors import NodeError
from workers.node.context import Node

_READY = "ready"
"""This file holds the image's size. Its time is that of the image's last use."""
_BETWEEN_ATTEMPTS_S = 120.0
"""An image that was used this lately may be about to be used again, by a job that is backing off."""


class ImageCache:
    def __init__(self, node: Node, stop_containers: Callable[[Path], None]) -> None:
        self._node, self._folder, self._stop_containers = node, node.folder / "images", stop_containers
        self._users: Counter[Path] = Counter()
        self._turns: weakref.WeakValueDictionary[Path, asyncio.Lock] = weakref.WeakValueDictionary()

    def entry(self, origin: str, digest: str) -> Path:
        """The origin counts too: anyone can serve a manifest from a registry of their own without having its layers."""
        return self._folder / hashlib.sha256(f"{origin}@{digest}".encode()).hexdigest()[:32]

    def hold(self, entry: Path, stack: contextlib.ExitStack) -> None:
        """Keep an image from eviction until the stack is closed."""

        def release() -> None:
            self._users -= Counter([entry])
            with contextlib.suppress(OSError):
                os.utime(entry / _READY)

        self._users[entry] += 1
        stack.callback(release)

    def has(self, entry: Path) -> bool:
        return (entry / _READY).exists()

    def is_being_pulled(self, entry: Path) -> bool:
        return entry in self._turns

    async def fill(self, entry: Path, pull: Callable[[], Awaitable[None]]) -> None:
        """Pull an image unless the node has it. A pull goes on if its attempt ends, since the next one needs it too."""

        async def run() -> Exception | None:
            with contextlib.ExitStack() as stack:
                stack.callback(turn.release)
                self.hold(entry, stack)
                try:
                    await self._pull(entry, pull)
                except Exception as error:
                    return error
            return None

        turn = self._turns.setdefault(entry, asyncio.Lock())
        await turn.acquire()
        if self.has(entry):
            turn.release()
        elif error := await asyncio.shield(self._node.start(run())):
            raise error

    async def trim(self, *, spare_s: float = _BETWEEN_ATTEMPTS_S, limit_bytes: int | None = None) -> None:
        """Evict unused images, least recently used first, until the cache is within its limit and the disk has room."""
        node = self._node
        limit_bytes = node.settings.image_cache_bytes if limit_bytes is None else limit_bytes
        found = await node.in_thread(self._list)
        total = sum(size for _, size, _ in found)
        for _, size, entry in found:
            is_tight = (
                total > limit_bytes or shutil.disk_usage(node.folder).free < 2 * node.settings.min_free_disk_bytes
            )
            used_at = _used_at(entry)
            if entry in self._users or (used_at and not (is_tight and time.time() - used_at >= spare_s)):
                continue
            self._stop_containers(entry)
            with contextlib.suppress(FileNotFoundError):  # Another call has evicted it.
                (entry / _READY).unlink(missing_ok=True)
                gone = entry.rename(self._folder / f"evicted-{os.urandom(8).hex()}")
                await node.in_thread(lambda: build_folders.remove(gone))  # noqa: B023
            total -= size

    async def _pull(self, entry: Path, pull: Callable[[], Awaitable[None]]) -> None:
        node = self._node
        try:
            await node.in_thread(lambda: build_folders.remove(entry))  # A killed worker may have left files.
            entry.mkdir(parents=True)
            await pull()
            await node.in_thread(lambda: build_folders.mark_whole(entry / _READY, str(_size(entry))))
        except Exception as error:
            await node.in_thread(lambda: build_folders.remove(entry))
            if isinstance(error, NodeError):  # The disk is full, and the job may be tried here again.
                await self.trim(spare_s=0, limit_bytes=0)
            raise
        await self.trim(spare_s=0)

    def _list(self) -> list[tuple[float, int, Path]]:
        found = []
        for entry in self._folder.glob("*"):
            try:
                found.append((_used_at(entry), int((entry / _READY).read_text()), entry))
            except (OSError, ValueError):
                found.append((0.0, 0, entry))
        return sorted(found)


def _used_at(entry: Path) -> float:
    """0 for what is not a whole image."""
    try:
        return (entry / _READY).stat().st_mtime
    except OSError:
        return 0.0


def _size(folder: Path) -> int:
    statuses = (os.lstat(f"{above}/{name}") for above, _, names in os.walk(folder) for name in names)
    return sum(512 * status.st_blocks // status.st_nlink for status in statuses)
