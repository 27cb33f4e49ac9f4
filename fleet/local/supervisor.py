"""The process that runs the local fleet on one machine."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from dataclasses import asdict
from typing import Any

from fleet.local import services
from fleet.local.local_fleet import LocalFleet, LocalFleetInfo, Shape
from fleet.local.services import POLL_S, Service, StartError
from fleet.model.errors import FleetError
from fleet.system import files, processes
from fleet.system.settings import Settings


def main() -> None:
    if os.fork():
        return  # The client reaps this parent, so the supervisor is not its child and can outlive it.
    os.setsid()
    launch = json.loads(sys.argv[1])
    fleet, stopping = LocalFleet(Settings.load()), threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    tiers: list[list[Service]] = []
    redis = None
    try:
        url = _start(fleet, launch, tiers)
        print("ready", flush=True)
        os.dup2(2, 1)
        from fleet.store.redis.address import Address

        redis = Address(url).connect()
        _supervise(fleet, redis, tiers, stopping)
    except (StartError, FleetError) as error:
        fleet.failure.write_text(str(error))
    finally:
        while tiers:  # The workers, then the coordinator, and then Redis.
            last = tiers.pop()
            services.stop(fleet, last, [service for tier in tiers for service in tier], redis)
        fleet.alive.unlink(missing_ok=True)
    os._exit(0)  # The interpreter's orderly exit would keep the client waiting.


def _start(fleet: LocalFleet, launch: dict[str, Any], tiers: list[list[Service]]) -> str:
    def service(name: str, *command: str) -> Service:
        return Service(list(command), fleet.folder / f"{name}.log", launch["lock"])

    http_options = [services.http_option(number + 1) for number in range(launch["shape"]["nodes"])]
    started_at = time.time()
    server = service("redis", *services.redis_command(fleet, launch))
    tiers.append([server])
    url = services.start_redis(fleet, server, "127.0.0.1", launch)
    os.environ.update(FLEET_REDIS_URL=url, FLEET_STORAGE=launch["storage"])
    shape = Shape(**launch["shape"])
    options = [f"--{name}={value}" for name, value in (("cpus", shape.cpus), ("gpus", shape.gpus)) if value is not None]
    options += [f"--resource={resource}" for resource in shape.resources]
    if shape.stretch:
        options.append("--stretch")
    names = ["local"] if shape.nodes == 1 else [f"local-{number + 1}" for number in range(shape.nodes)]
    workers = [
        service(
            f"worker-{name}",
            *processes.python_module("fleet", "worker", f"--name={name}", f"--share={number}/{shape.nodes}", *options),
            *http_options[number],
        )
        for number, name in enumerate(names)
    ]
    coordinator = service("coordinator", *processes.python_module("fleet", "coordinator"))
    tiers += [[coordinator], workers]
    for member in (*workers, coordinator):
        member.start()
    files.write_private(
        fleet.info_file, json.dumps(asdict(LocalFleetInfo(url, launch["storage"], os.getpid(), started_at, shape)))
    )
    return url


def _supervise(fleet: LocalFleet, redis: Any, tiers: list[list[Service]], stopping: threading.Event) -> None:
    while not stopping.wait(POLL_S):
        for service in (service for tier in tiers for service in tier):
            service.restart_if_dead()
        services.forget_environments(fleet, redis)
        if not fleet.info_file.exists():
            return  # FLEET_HOME has been deleted, so nobody could ever stop us.
        with contextlib.suppress(OSError):
            fleet.alive.touch()
        lock = files.lock(fleet.folder / "clients", wait=False)
        if lock is not None:
            if fleet.is_idle(redis):
                break  # With the lock held, so that a new client waits and then starts a new fleet.
            os.close(lock)
    services.forget_environments(fleet, redis)


if __name__ == "__main__":
    main()
