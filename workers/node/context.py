"""Holds what all of a node's attempts share: connections, folders, threads and budgets."""

import asyncio
import contextlib
import functools
import importlib.metadata
import os
import platform
import shutil
import signal
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import psutil
import structlog

from fleet.model import events, features
from fleet.model.nodes import NodeInfo
from fleet.model.version import VERSION
from fleet.store.objects import credentials, storage
from fleet.store.redis import keys
from fleet.store.redis.address import Address
from fleet.system import logs
from fleet.system.settings import Settings
from workers.checkpoints.staging import StagingBudget
from workers.environments.code_cache import CodeCache
from workers.node import hardware, run_as
from workers.node.cache import Cache
from workers.node.fork_servers import Child, ForkServerPool
from workers.node.gpus import Gpus
from workers.node.inventory import Inventory
from workers.node.kept_processes import KeptProcesses
from workers.node.redis_writer import RedisWriter
from workers.node.shared_memory import SharedMemory
from workers.node.sockets import SocketFolder
from workers.node.spare_code import SpareCode

if TYPE_CHECKING:
    from workers.environments.containers import Containers
    from workers.memory_snapshots.holdings import Holdings

log = structlog.get_logger()

T = TypeVar("T")

_MOST_THREADS = 1 << 16
"""Threads are created on demand. With a reachable limit, one job's dead storage could occupy them all."""
_ENVIRONMENTS_EVERY_S = 2.0

# The shebang makes the script count as a write, so a replica, or a primary without replicas, refuses it.
_HAS_ORDER = "#!lua flags=allow-oom\nreturn redis.call('HEXISTS', KEYS[1], ARGV[1])"


class Node:
    snapshots: "Holdings"
    """The agent sets this, since it follows the orders for them."""

    def __init__(
        self,
        settings: Settings,
        name: str,
        offered: hardware.NodeResources,
        folder: Path,
        sockets: SocketFolder,
        fork_servers: ForkServerPool,
    ) -> None:
        self.settings, self.name, self.folder = settings, name, folder
        self.sockets, self.fork_servers = sockets, fork_servers
        with run_as.own_files():
            self.redis_address = Address(settings.required_redis_url())
            client, config = self.redis_address.open()
            self.redis_address.require(client, "run a worker", "HINCRBY", keys.HEARTBEATS, "", "1")
            address = settings.node_address or _own_address(client)
            client.close()
        credentials.read_with(run_as.own_files)
        if url := storage.resolve_url(settings.storage, config.get("storage")):
            storage.check_at_start(storage.open_storage(url))
        logs.configure(service="worker", node=name)
        self.info = NodeInfo(
            name, os.urandom(8).hex(), address, offered.resources, offered.gpus, offered.labels, offered.stretch,
            pid=os.getpid(), pool=offered.pool, features=list(features.ALL), **_versions(),
        )  # fmt: skip
        self.inventory = Inventory(self)
        self.info = self.inventory.added_to(self.info)
        self.interface, self.loopback = hardware.interface_of(address), hardware.interface_of("127.0.0.1")
        self.redis = self.redis_address.connect_async(run_as.own_files)
        self.has_order = self.redis.register_script(_HAS_ORDER)
        self.stopping = False
        with run_as.own_files():  # Otherwise a job could link to /proc/self/fd/N and make the worker reopen the spool.
            self.writer = RedisWriter(self.redis, self.info.incarnation, folder, settings.spool_bytes)
        for leftovers in ("attempts", "cache", "code", "library", "snapshots", "spares"):
            shutil.rmtree(folder / leftovers, ignore_errors=True)
        self.cache = Cache(folder / "cache", settings.cache_bytes, settings.min_free_disk_bytes)
        self.code_cache = CodeCache(folder / "code")
        self.spare_code = SpareCode(folder / "spares", self.cache)
        self.staging = StagingBudget(settings.staging_bytes)
        self.shared_memory = SharedMemory(settings.shared_memory_bytes)
        self.checked_storage: set[str] = set()
        self.gpus = Gpus(offered.gpus, folder)
        self.kept_processes = KeptProcesses(self)
        self.failed_check = ""
        """What the last health check found wrong."""
        self._unkillable: list[psutil.Process] = []
        self.health_check_due = asyncio.Event()
        """Set to have the health check run now."""
        self.loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "io")
        self._tasks: set[asyncio.Task[Any]] = set()
        self.start(self._maintain_environments())

    @functools.cached_property
    def containers(self) -> "Containers":
        from workers.environments.containers import Containers

        return Containers(self)

    async def _maintain_environments(self) -> None:
        while True:
            try:
                await self.inventory.refresh()
                if (self.folder / "images").exists():
                    await self.containers.maintain()
            except Exception:
                log.exception("could not look after the node's images and mounts")
            await asyncio.sleep(_ENVIRONMENTS_EVERY_S)

    def in_thread(self, action: Callable[[], T]) -> "asyncio.Future[T]":
        return self.loop.run_in_executor(self._threads, action)

    def on_loop(self, action: Callable[[], object]) -> None:
        """Run `action` in the event loop's thread. Called from that thread, it runs at once, and so keeps its order."""
        if threading.current_thread() is threading.main_thread():
            action()
        else:
            self.loop.call_soon_threadsafe(action)

    def announce(self, **changes: Any) -> None:
        self.info = replace(self.info, **changes)
        self.writer.event(events.NodeJoined(self.info))

    def announce_health(self) -> None:
        """Tell the coordinator if the node's health, or the cards that it may give out, have changed."""
        self._unkillable = [process for process in self._unkillable if process.is_running()]
        ailment = self.failed_check or next((_unkillable(process.pid) for process in self._unkillable), "")
        withheld = self.gpus.withheld
        if (ailment, withheld) != (self.info.ailment, self.info.withheld_gpus) and not self.stopping:
            log.warning(f"quarantined: {ailment}" if ailment else "healthy", withheld_gpus=withheld)
            self.announce(ailment=ailment, withheld_gpus=withheld)
            if self.gpus.awaits_release:
                self.health_check_due.set()

    def give_up_on(self, child: Child) -> None:
        """SIGKILL has not ended a rank, as when it is stuck in a driver. The node takes no work until it has gone."""
        with contextlib.suppress(psutil.Error):
            self._unkillable.append(psutil.Process(child.pid))
        self.announce_health()
        child.finish(-signal.SIGKILL)

    def unkillable_problem(self, child: Child | None) -> str:
        return next((_unkillable(each.pid) for each in self._unkillable if child and each.pid == child.pid), "")

    def repair(self) -> None:
        """Recreate the node's folder and trim the cache. This blocks."""
        with contextlib.suppress(OSError):  # The health check says what is wrong.
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.cache.trim()

    def start(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Run a background task. asyncio alone would let the task be garbage-collected, and would hide its error."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.remove(task)
        if not task.cancelled() and task.exception():
            log.error("a background task failed", exc_info=task.exception())


def _unkillable(pid: int) -> str:
    return f"SIGKILL has not ended its rank with pid {pid}"


def _versions() -> dict[str, Any]:
    return {"fleet": VERSION, "python": platform.python_version(), "torch": importlib.metadata.version("torch")}


def _own_address(client: Any) -> str:
    """Return the local address of the connection to Redis. Other nodes can most likely reach it too."""
    connection = client.connection_pool.get_connection()
    try:
        return str(connection._sock.getsockname()[0])
    finally:
        client.connection_pool.release(connection)
