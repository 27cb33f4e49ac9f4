"""The task that `fleet up --slurm` runs on each node: a worker and, on the first node, Redis and the coordinator."""

import contextlib
import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from redis import RedisError

from fleet.local import services
from fleet.local.allocations import BEAT_S, Allocation
from fleet.local.local_fleet import LocalFleet, LocalFleetInfo, Shape
from fleet.local.services import POLL_S, Service, StartError
from fleet.model import events
from fleet.model.errors import FleetError
from fleet.store.jobs import inbox
from fleet.store.redis import keys
from fleet.store.redis.address import Address
from fleet.system import files, network, processes, slurm
from fleet.system.settings import Settings

_ASK_SLURM_EVERY_S = 30.0
_SIGNALS_WITHIN_S = 0.5
"""How long Slurm may take to signal one process of a step after another."""


class _Task:
    def __init__(self, allocation: Allocation) -> None:
        self._allocation, self._launch, self._fleet = allocation, allocation.launch, LocalFleet(Settings.load())
        self._name = os.environ["SLURMD_NODENAME"]
        self._is_first = self._name == next(iter(self._launch["shares"]))
        self._shared: list[Service] = []
        """Redis and the coordinator, if they run here."""
        self._redis: Any = None
        self._why_stopping = ""
        self._is_signalled = False
        # Depending on its settings, Slurm signals only a step's tasks, or all of their descendants. This shows which.
        self._bystander = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)

    def run(self) -> None:
        try:
            if url := self._start_shared() if self._is_first else self._await_address():
                os.environ.update(FLEET_REDIS_URL=url, FLEET_STORAGE=self._launch["storage"])
                self._redis = Address(url).connect()
                with self._scratch_folder():
                    self._serve()
        except (StartError, FleetError, RedisError, OSError) as error:
            self._report(error)
            self._why_stopping = self._why_stopping or str(error)
        finally:
            while self._shared:
                last = self._shared.pop()
                services.stop(self._fleet, [last], self._shared, self._redis)
            if self._is_first:
                self._allocation.end(self._why_stopping)

    def _on_signal(self, *_: object) -> None:
        self._is_signalled, self._why_stopping = True, self._why_stopping or "Slurm has ended its allocation"

    def _report(self, error: Exception) -> None:
        print(error, file=sys.stderr)
        files.write_private(self._allocation.folder / f"{self._name}.failure", f"on {self._name}, {error}")

    def _start_shared(self) -> str:
        launch, logs, started_at = self._launch, self._allocation.folder, time.time()
        threading.Thread(target=self._beat, daemon=True).start()
        threading.Thread(target=self._watch_time_limit, daemon=True).start()
        server = Service(services.redis_command(self._fleet, launch), logs / "redis.log", is_shielded=True)
        self._shared.append(server)
        url = services.start_redis(self._fleet, server, self._own_address(), launch)
        os.environ.update(FLEET_REDIS_URL=url, FLEET_STORAGE=launch["storage"])
        _dismiss_earlier_nodes(url)
        command = processes.python_module("fleet", "coordinator")
        self._shared.append(Service(command, logs / "coordinator.log", is_shielded=True))
        self._shared[-1].start()
        shape = Shape(len(launch["shares"]), resources=tuple(launch["resources"]))
        info = LocalFleetInfo(url, launch["storage"], os.getpid(), started_at, shape)
        files.write_private(self._fleet.info_file, json.dumps(asdict(info)))
        self._allocation.mark_up()
        return url

    def _own_address(self) -> str:
        """The address by which Slurm reaches this node. Its own name may mean loopback to it, and to no other node."""
        own = str(socket.getaddrinfo(slurm.address_of(self._name), None, type=socket.SOCK_STREAM)[0][4][0])
        peer = next((name for name in self._launch["shares"] if name != self._name), None)
        if peer and network.is_loopback(own):
            family, kind, _, _, address = socket.getaddrinfo(slurm.address_of(peer), 9, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # This only chooses a route, and sends nothing.
                return str(probe.getsockname()[0])
        return own

    def _await_address(self) -> str | None:
        while not self._why_stopping and self._allocation.ending is None:
            if self._allocation.is_up and (info := self._fleet.info):
                return info.redis_url
            time.sleep(POLL_S / 2)
        return None

    def _beat(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                if not self._fleet.allocations.is_last(self._allocation):  # Redis's files are another's now.
                    for process in filter(None, (service.process for service in self._shared)):
                        process.kill()
                    os._exit(1)
            self._allocation.beat()
            time.sleep(BEAT_S)

    def _watch_time_limit(self) -> None:
        """Slurm is asked again and again, since an operator can change the limit."""
        drain_at = math.inf
        while True:
            with contextlib.suppress(FleetError):
                left_s = slurm.seconds_left(self._allocation.job_id)
                drain_at = math.inf if left_s is None else time.monotonic() + left_s - self._launch["drain_before_s"]
            wait_s = drain_at - time.monotonic()
            time.sleep(max(0, min(wait_s, _ASK_SLURM_EVERY_S)))
            if wait_s <= _ASK_SLURM_EVERY_S:
                self._why_stopping = self._why_stopping or "its allocation was about to reach its time limit"
                return

    @contextlib.contextmanager
    def _scratch_folder(self) -> Iterator[None]:
        """Keep the worker's staged checkpoints and caches on the node's own disk, if that has room."""
        settings = self._fleet.settings
        link, disk = settings.home / "nodes" / self._name, os.environ.get("SLURM_TMPDIR") or tempfile.gettempdir()
        files.make_private_folder(link.parent)
        if link.is_symlink():
            link.unlink()
        if link.exists() or not os.path.isdir(disk) or shutil.disk_usage(disk).free < 2 * settings.staging_bytes:
            yield
            return
        with tempfile.TemporaryDirectory(prefix="fleet-", dir=disk, ignore_cleanup_errors=True) as scratch:
            link.symlink_to(scratch)
            try:
                yield
            finally:
                link.unlink(missing_ok=True)

    def _serve(self) -> None:
        worker = Service(self._worker_command(), self._allocation.folder / f"worker-{self._name}.log")
        for name in slurm.TASK_VARIABLES:
            os.environ.pop(name, None)
        worker.start()
        try:
            self._supervise(worker)
        finally:
            if self._is_first:
                with contextlib.suppress(RedisError):
                    self._redis.set(keys.stop_request(self._allocation.step), 1, ex=24 * 3600)
            # To a worker, a second signal means that there is no time to save.
            if not self._has_slurm_signalled_all():
                worker.terminate()
            services.await_exit(self._fleet, [worker], self._shared, self._redis)
        if self._is_first:
            self._await_other_workers()

    def _worker_command(self) -> list[str]:
        share = self._launch["shares"][self._name]
        visible = len([card for card in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if card])
        if visible < share["gpus"]:
            raise StartError(f"Slurm gave the job {share['gpus']} GPUs, but CUDA_VISIBLE_DEVICES names {visible}")
        return [
            *processes.python_module("fleet", "worker", f"--name={self._name}"),
            *(f"--cpus={os.environ['SLURM_CPUS_ON_NODE']}", f"--gpus={share['gpus']}"),
            *([f"--memory={share['memory_bytes']}"] if share["memory_bytes"] else []),
            *(f"--resource={resource}" for resource in self._launch["resources"]),
            *services.http_option(1),
        ]

    def _supervise(self, worker: Service) -> None:
        while True:
            time.sleep(POLL_S)
            try:
                if self._redis.exists(keys.stop_request(self._allocation.step)):
                    self._why_stopping = self._why_stopping or "`fleet down` was run"
            except RedisError:
                if not (self._is_first or self._allocation.is_running):
                    return
            if self._why_stopping:
                return
            for service in self._shared:
                service.restart_if_dead()
            try:
                worker.restart_if_dead()
            except StartError as error:  # The fleet goes on without this node.
                self._report(error)
                worker.process = None
            if self._is_first:
                services.forget_environments(self._fleet, self._redis)

    def _has_slurm_signalled_all(self) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._bystander.wait(_SIGNALS_WITHIN_S if self._is_signalled else 0)
        return self._bystander.returncode is not None

    def _await_other_workers(self) -> None:
        """Each leaves once its uploads have landed or fallen silent. The coordinator dismisses one that has died."""
        while True:
            for service in self._shared:
                service.restart_if_dead()
            with contextlib.suppress(RedisError):
                if not any(self._redis.hmget(keys.MEMBERS, list(self._launch["shares"]))):
                    services.forget_environments(self._fleet, self._redis)
                    return
            time.sleep(POLL_S / 5)


def _dismiss_earlier_nodes(url: str) -> None:
    """The nodes of an allocation that was killed are still listed. Their jobs need not wait for them to time out."""
    redis, _ = Address(url).open()
    for name, data in redis.hgetall(keys.NODES).items():
        node = json.loads(data)
        if node["state"] == "ready":
            gone = events.NodeGone(name.decode(), node["info"]["incarnation"], "left", "its allocation has ended")
            inbox.send(redis, gone)
        elif not node["closure"]:
            inbox.send(redis, events.NodeForgotten(name.decode()))
    redis.close()


if __name__ == "__main__":
    _Task(Allocation.at(Path(sys.argv[1]))).run()
