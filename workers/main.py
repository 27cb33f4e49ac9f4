"""The entry point of `fleet worker`, which starts the node's components and stops them in order."""

import asyncio
import gc
import os
import signal
import sys
from typing import NoReturn

from fleet.model import layout
from fleet.model.errors import SpecError
from fleet.system import files, processes, versions
from fleet.system.settings import Settings
from workers.node import cgroups, orphans, run_as
from workers.node.fork_servers import ForkServerPool
from workers.node.hardware import NodeResources
from workers.node.sockets import SocketFolder

__all__ = ["NodeResources", "serve"]


def serve(settings: Settings, name: str, offered: NodeResources) -> None:
    """Run a worker until it is signalled."""
    settings.required_redis_url()
    processes.raise_file_limit()
    orphans.adopt()
    cgroups.adopt()
    settings = run_as.assume(settings)
    folder = settings.home / "nodes" / layout.segment(name)
    files.make_private_folder(folder)
    if files.lock(folder / "lock", wait=False) is None:
        raise SpecError(f"a worker named {name!r} is already running here; choose another --name")
    endpoints = None
    if settings.http:
        from fleet.system.endpoints import Endpoints

        endpoints = Endpoints(settings.http, "worker")
    # Importing torch takes longer than all the rest, so the fork server starts before the imports below.
    fork_servers = ForkServerPool()
    sockets = SocketFolder()

    def clean_up() -> None:
        fork_servers.close()
        sockets.remove()

    async def run() -> NoReturn:
        versions.require_installed()
        stopping = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        from workers.celery.tasks import Consumer
        from workers.node.agent import Agent
        from workers.node.context import Node

        agent = Agent(Node(settings, name, offered, folder, sockets, fork_servers), stopping)

        def stop() -> None:
            agent.forced = stopping.is_set()
            stopping.set()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        if endpoints:
            from workers.telemetry.endpoints import HttpMonitor

            agent.supervise("the monitor", HttpMonitor(endpoints, agent).run())
        await agent.claim_name()
        consumer = Consumer(agent)
        with run_as.own_files():
            consumer.start()
        gc.freeze()
        gc.set_threshold(700)  # Restore Python's default, since each attempt leaves cycles behind.
        code = await agent.run()
        consumer.send_offline_event()
        clean_up()
        sys.stderr.flush()
        # Celery's threads, and uploads that have been given up on, would hold up an orderly exit.
        os._exit(code)

    try:
        asyncio.run(run())
    finally:
        clean_up()
