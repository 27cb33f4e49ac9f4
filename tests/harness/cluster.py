"""A fleet as an operator would run it: a Redis, `fleet coordinator` and `fleet worker`, each a process."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections import Counter
from pathlib import Path

import psutil

from fleet.store.redis import keys
from tests.harness.processes import Process, until
from tests.harness.servers import Redis

FLEET = [sys.executable, "-P", "-m", "fleet"]


def cli(*arguments, code=0, **options):
    """Run the `fleet` command, and insist on its exit code unless `code` is None."""
    done = subprocess.run(
        [*FLEET, *map(str, arguments)], capture_output=True, text=True, errors="replace", timeout=200, **options
    )
    assert code in (None, done.returncode), f"exit code {done.returncode}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done


def script(source, name="train.py"):
    """Write a file in the current folder, and return its name."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(source))
    return name


def _has_only_servers(worker):
    """One of each kind, and the forks that the warm one keeps ready."""
    with contextlib.suppress(psutil.Error, IndexError, ProcessLookupError):
        # A fork that has been given work leads a session of its own.
        leaders = [member for member in worker.family()[1:] if os.getsid(member.pid) == member.pid]
        spares = [member for member in worker.family()[1:] if member not in leaders]
        servers = Counter(member.cmdline()[-1] for member in leaders)
        waiting = all(member.cmdline()[-1] == "warm" and member.parent() in leaders for member in spares)
        return waiting and servers <= Counter(["plain", "lean", "warm"])
    return False


class Cluster:
    """`variables` go to every service, and to clients through `env`. The storage is a folder unless given."""

    def __init__(self, folder, storage=None, redis=None, **variables):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.redis = redis or Redis(folder / "redis").start()
        self.storage = storage or str(folder / "storage")
        self.env = {
            "FLEET_REDIS_URL": self.redis.url,
            "FLEET_STORAGE": self.storage,
            "FLEET_HOME": str(folder / "home"),
            **{name: str(value) for name, value in variables.items()},
        }
        self.coordinators, self.workers = [], {}
        self._services = []
        # Killed workers leave temporary files. The path is short, since ranks put sockets there.
        self._temporary = tempfile.mkdtemp(prefix="fleet-")

    def export(self, monkeypatch):
        """Point this process and its children at the fleet."""
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)

    def add_coordinator(self, wrapper=(), **variables):
        self.coordinators.append(
            self._service(f"coordinator{len(self.coordinators)}", wrapper, variables, "coordinator")
        )
        return self.coordinators[-1]

    def add_worker(self, name, *options, wrapper=(), **variables):
        """Two CPUs, unless `options` say otherwise. `wrapper` is a command to run it under."""
        self.workers[name] = self._service(name, wrapper, variables, "worker", "--name", name, "--cpus", 2, *options)
        return self.workers[name]

    def start(self, *names):
        """One coordinator, and a warm worker of each name."""
        self.add_coordinator()
        for name in names:
            self.add_worker(name)
        return self.ready()

    def ready(self):
        until(lambda: self.redis.client.exists(keys.CONFIG), "a coordinator")
        for name, worker in self.workers.items():
            if worker.alive:
                worker.wait_until(lambda name=name, worker=worker: self._is_warm(name, worker), f"node {name}")
        return self

    def nodes(self):
        return {name.decode(): json.loads(data) for name, data in self.redis.client.hgetall(keys.NODES).items()}

    def is_idle(self):
        """No job is unfinished, nothing is reserved, and each worker has only its fork servers and spares."""
        return (
            not self.redis.client.exists(keys.ACTIVE, keys.PLANS)
            and not any(node["used"] or node["tasks"] or any(node["gpu_used"]) for node in self.nodes().values())
            and all(_has_only_servers(worker) for worker in self.workers.values() if worker.alive)
        )

    def logs(self):
        return "\n".join(f"--- {service.log.name}\n{service.output()[-6000:]}" for service in self._services)

    def close(self):
        for service in (*self._services, self.redis):
            service.discard()
        shutil.rmtree(self._temporary, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _service(self, name, wrapper, variables, *arguments):
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("FLEET_", "PYTEST_"))}
        env = {**inherited, **self.env, "TMPDIR": self._temporary, **{k: str(v) for k, v in variables.items()}}
        self._services.append(Process([*wrapper, *FLEET, *arguments], self.folder / f"{name}.log", env, self.folder))
        return self._services[-1].start()

    def _is_warm(self, name, worker):
        node = self.nodes().get(name)
        return node and node["state"] == "ready" and node["info"]["warm"] and node["info"]["pid"] == worker.pid
