"""The fleet under test, and the harm that can be done to it."""

import contextlib
import re
import signal

import psutil

from tests.chaos.network import HUB, Host
from tests.harness import S3, Cluster, Redis

NODE_TIMEOUT_S = 4
FAULTS = [
    *((verb, part) for verb in ("kill", "freeze") for part in ("rank", "worker", "coordinator", "Redis", "S3")),
    ("cut off", "worker"),
    ("cut off", "coordinator"),
]


class Victim:
    """Three nodes of one CPU, so that a gang of two spans hosts and has somewhere to go, and two coordinators."""

    def __init__(self, folder):
        self.s3 = S3(folder / "s3", HUB).start()
        redis = Redis(folder / "redis", host=HUB).start()
        self.cluster = Cluster(folder, self.s3.prefix(), redis, FLEET_NODE_TIMEOUT_S=NODE_TIMEOUT_S, **self.s3.env_vars)
        self._hosts = {}
        for number, name in enumerate(("a", "b", "c", None, None)):
            host = Host(number)
            if name:
                self._hosts[self.cluster.add_worker(name, "--cpus", 1, wrapper=host.wrapper)] = host
            else:
                self._hosts[self.cluster.add_coordinator(host.wrapper)] = host
        self.cluster.ready()

    @contextlib.contextmanager
    def suffering(self, verb, part, rank):
        """The fault lasts as long as the block. `rank`, from the job's status, picks the process or node."""
        if part == "rank":
            self._signal_rank(rank, signal.SIGKILL if verb == "kill" else signal.SIGSTOP)
            yield
            self._signal_rank(rank, signal.SIGCONT)
            return
        others = {"coordinator": self._leader(), "Redis": self.cluster.redis, "S3": self.s3}
        service = others.get(part) or self.cluster.workers[rank["node"]]
        if verb == "cut off":
            harm, mend = self._hosts[service].unplug, self._hosts[service].plug
        else:
            harm, mend = (service.kill, service.start) if verb == "kill" else (service.freeze, service.thaw)
        harm()
        yield
        mend()

    def supervise(self):
        """As systemd would: a service refuses to start while Redis or S3 is away, and is started again.

        Says whether every node is ready.
        """
        for service in self._hosts:
            if not service.alive:
                assert service.output().splitlines()[-1].startswith("fleet: cannot "), service.output()[-3000:]
                service.start()
        return all(node["state"] == "ready" for node in self.cluster.nodes().values())

    def _leader(self):
        def took_over_at(coordinator):
            return max(re.findall(r'"leading".*"timestamp": "(.*)"', coordinator.output()), default="")

        return max(self.cluster.coordinators, key=took_over_at)

    def _signal_rank(self, rank, number):
        for process in self.cluster.workers[rank["node"]].family():
            if process.pid == rank["pid"]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
