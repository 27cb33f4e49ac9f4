"""Starts, restarts and stops the local fleet's services: a private Redis, the coordinator and the workers."""

import contextlib
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from fleet.local.local_fleet import LocalFleet
from fleet.store.redis import keys
from fleet.system import files, processes
from fleet.system.settings import Settings, listening_address

POLL_S = 0.5
_LOG_BYTES = 16 << 20
_CRASHES_ALLOWED = 3
_SILENCE_S = 25.0


class StartError(Exception):
    pass


@dataclass
class Service:
    command: list[str]
    log: Path
    lock: int | None = None
    is_shielded: bool = False
    """It outlasts a SIGTERM to all of the fleet's processes, since the workers need it as they stop. SIGINT ends it."""
    process: "subprocess.Popen[bytes] | None" = None
    crashes: list[float] = field(default_factory=list)

    def start(self) -> None:
        if self.log.exists() and self.log.stat().st_size > _LOG_BYTES:
            self.log.replace(self.log.with_suffix(".old.log"))
        with self.log.open("ab") as log:
            # Each holds the `running` lock, so no second fleet can start while any of them lives.
            self.process = subprocess.Popen(
                self.command,
                stdout=log,
                stderr=log,
                pass_fds=[] if self.lock is None else [self.lock],
                preexec_fn=self._prepare_process,
            )

    def terminate(self) -> None:
        if self.process:
            self.process.send_signal(self._stop_signal)
            self.process.send_signal(signal.SIGCONT)

    @property
    def _stop_signal(self) -> int:
        return signal.SIGINT if self.is_shielded else signal.SIGTERM

    def _prepare_process(self) -> None:
        processes.signal_on_parent_death(self._stop_signal)
        if self.is_shielded:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    @property
    def alive(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def restart_if_dead(self) -> None:
        if self.process and not self.alive:
            # On a busy machine, a service that can never start may take a long time to exit.
            window_s = 10 if self.process.returncode <= 0 else 180
            self.crashes = [at for at in (*self.crashes, time.monotonic()) if time.monotonic() - at < window_s]
            if len(self.crashes) >= _CRASHES_ALLOWED:
                raise self.failure()
            self.start()

    def failure(self) -> StartError:
        last = self.log.read_text(errors="replace").strip().rpartition("\n")[2][-1000:]
        return StartError(f"{self.log.stem} exited, saying {last!r}; see {self.log}")


def http_option(offset: int) -> list[str]:
    """The coordinator has FLEET_HTTP's port, and the workers have those that follow."""
    if (text := Settings.load().http) is None:
        return []
    host, first = listening_address(text)
    return [f"--http={_with_port(host, first + offset)}"]


def redis_command(fleet: LocalFleet, launch: dict[str, Any]) -> list[str]:
    return [launch["server"], str(fleet.folder / "redis.conf")]


def start_redis(fleet: LocalFleet, server: Service, host: str, launch: dict[str, Any]) -> str:
    """Start Redis with a new password, which is only ever in private files and variables. Returns its URL."""
    password = secrets.token_hex(24)
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        port = probe.getsockname()[1]
    data = fleet.folder / "redis"
    data.mkdir(exist_ok=True)
    quoted = "".join(f"\\x{byte:02x}" for byte in os.fsencode(data))
    files.write_private(
        fleet.folder / "redis.conf",
        f'bind {host}\nport {port}\nrequirepass {password}\ndir "{quoted}"\n'
        'appendonly yes\nappendfsync everysec\nauto-aof-rewrite-min-size 16mb\nsave ""\nmaxmemory-policy noeviction\n',
    )
    server.start()
    while b"+PONG" not in _send_commands((host, port), password, "PING"):
        if not server.alive:
            raise server.failure()
        time.sleep(0.005)
    _claim((host, port), password, launch["storage"], take_over=launch["take_over"])
    return f"redis://:{password}@{_with_port(host, port)}/0"


def _with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def forget_environments(fleet: LocalFleet, redis: Any) -> None:
    """Delete the saved variables of finished jobs, since they can hold credentials."""
    from redis import RedisError

    with contextlib.suppress(OSError, RedisError):
        for path in fleet.environments.glob("*.json"):
            job_id = unquote(path.stem)
            record, active, live = (
                redis.pipeline().get(keys.record(job_id)).sismember(keys.ACTIVE, job_id).sismember(keys.LIVE, job_id)
            ).execute()
            if not (active or live) and (record or time.time() - path.stat().st_mtime > 3600):
                spec = record and json.loads(record)["spec"]
                if spec and not (spec.get("code") or spec.get("sweep")):
                    with contextlib.suppress(OSError):  # The variables must go even if the disk is full.
                        fleet.keep_source(job_id)
                fleet.forget_environment(path)


def _send_commands(address: tuple[str, int], password: str, *commands: str) -> bytes:
    """Talk to Redis without its library, whose import would delay the workers' start."""
    with contextlib.suppress(OSError), socket.create_connection(address, 1) as connection:
        connection.sendall("\r\n".join((f"AUTH {password}", *commands, "QUIT", "")).encode())
        return connection.makefile("rb").read()
    return b""


def _claim(address: tuple[str, int], password: str, url: str, *, take_over: bool) -> None:
    """Claim the storage for this fleet, before anything starts that could run a job."""
    from fleet.store import ownership
    from fleet.store.objects.storage import open_storage

    settings, storage = Settings.load(), open_storage(url)
    commands = f"SETNX {keys.IDENTITY} {secrets.token_hex(8)}", f"GET {keys.IDENTITY}", f"HGET {keys.CONFIG} storage"
    answer = _send_commands(address, password, *commands)
    reply = re.search(rb":[01]\r\n\$\d+\r\n(\w+)\r\n\$-?\d+\r\n(.*)\r\n", answer)
    if reply is None:
        raise StartError("its Redis takes no writes; is the disk full?")
    home, established = str(settings.home), reply[2] == os.fsencode(url)
    me = ownership.Claimant(reply[1].decode(), f"redis://{_with_port(*address)}/0", home=home, established=established)
    owner = ownership.owner(storage)
    # A copy of FLEET_HOME has its original's id, so only the original's lock tells whether both would be running.
    if owner and owner["home"] and (owner["fleet"], owner["host"], owner["storage"]) == (me.fleet, me.host, url):
        original = LocalFleet(replace(settings, home=Path(owner["home"])))
        with contextlib.suppress(OSError):
            if not os.path.samefile(owner["home"], home) and original.running:
                raise ownership.owned_error(storage, owner)
    ownership.claim(storage, me, renew=True, take_over=take_over)


def stop(fleet: LocalFleet, tier: list[Service], beneath: list[Service], redis: Any) -> None:
    for service in tier:
        service.terminate()
    await_exit(fleet, tier, beneath, redis)


def await_exit(fleet: LocalFleet, tier: list[Service], beneath: list[Service], redis: Any) -> None:
    """Wait for a tier of services, keeping those beneath it running. Kill one only if it stops making progress."""
    silence_s = Settings.load().drain_s + _SILENCE_S
    last_progress = {service.log: (None, time.monotonic()) for service in tier}
    for process in (service.process for service in tier if service.process):
        # A wait with a timeout polls, and `fleet run` is waiting for us.
        (waiter := threading.Thread(target=process.wait)).start()
        while True:
            waiter.join(POLL_S)
            if not waiter.is_alive():
                break
            with contextlib.suppress(OSError):
                fleet.stopping.touch()
            for service in beneath:
                with contextlib.suppress(StartError, OSError):
                    service.restart_if_dead()
            for service in tier:
                if (marker := _progress_marker(service, redis)) not in (None, last_progress[service.log][0]):
                    last_progress[service.log] = marker, time.monotonic()
                elif service.process and time.monotonic() - last_progress[service.log][1] > silence_s:
                    service.process.kill()


def _progress_marker(service: Service, redis: Any) -> Any:
    """Something that keeps changing while a worker has attempts, or while the coordinator leads.

    Both end by themselves once their uploads and commits are done, or storage has been silent for too long.
    """
    from redis import RedisError

    with contextlib.suppress(RedisError):
        if redis and service.log.stem == "coordinator":
            return time.monotonic() if redis.exists(keys.LEADER) else None
        incarnation = redis and redis.hget(keys.MEMBERS, service.log.stem.removeprefix("worker-"))
        if incarnation and redis.exists(keys.orders(incarnation.decode())):
            return redis.hget(keys.HEARTBEATS, incarnation)
    return None
