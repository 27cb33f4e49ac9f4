"""The fleet under test, and the harm that can be done to it."""

import contextlib
import re
import signal
from unittest import mock

import psutil

from tests.chaos.disks import Disk
from tests.chaos.network import HUB, Host
from tests.harness import S3, Cluster, Redis
from tests.harness.relay import Relay

NODE_TIMEOUT_S = 4
OUTAGES = [
    *((verb, part) for verb in ("kill", "freeze") for part in ("rank", "worker", "coordinator", "Redis", "S3")),
    ("cut off", "worker"),
    ("cut off", "coordinator"),
]
DEGRADATIONS = [
    ("slow down", "S3"),
    ("fail requests to", "S3"),
    ("fill the disk of", "worker"),
    ("unmount storage on", "worker"),
    ("unmount storage on", "coordinator"),
    ("send malformed messages to", "coordinator"),
]
FAULTS = {"all": OUTAGES + DEGRADATIONS, "outages": OUTAGES, "degradations": DEGRADATIONS}


class Victim:
    """Three nodes of one CPU, so that a gang of two spans hosts and has somewhere to go, and two coordinators.

    Its storage is on S3, which services reach through a relay. Every host also mounts `shared_folder`.
    """

    def __init__(self, folder):
        self.s3 = S3(folder / "s3", HUB).start()
        self._relay = Relay(self.s3)
        redis = Redis(folder / "redis", host=HUB).start()
        self.cluster = Cluster(folder, self.s3.prefix(), redis, FLEET_NODE_TIMEOUT_S=NODE_TIMEOUT_S, **self.s3.env_vars)
        self.shared_folder = folder / "shared"
        self.shared_folder.mkdir()
        self._disks = {name: Disk(folder / name) for name in ("a", "b", "c")}
        self._hosts = {}
        for number, name in enumerate((*self._disks, None, None)):
            host = Host(number)
            if name:
                variables = {**self._relay.env_vars, **self._disks[name].variables, "FLEET_HEALTH_EVERY_S": 2}
                self._hosts[self.cluster.add_worker(name, "--cpus", 1, wrapper=host.wrapper, **variables)] = host
            else:
                self._hosts[self.cluster.add_coordinator(host.wrapper, **self._relay.env_vars)] = host
        self.cluster.ready()

    def suffering(self, verb, part, rank):
        """The fault lasts as long as the block. `rank`, from a job's status, picks the process or node."""
        others = {"coordinator": self._leader(), "Redis": self.cluster.redis, "S3": self.s3}
        service = others.get(part) or self.cluster.workers[rank["node"]]
        match verb:
            case "kill" | "freeze" if part == "rank":
                number = signal.SIGKILL if verb == "kill" else signal.SIGSTOP
                return _between(
                    lambda: self._signal_rank(rank, number), lambda: self._signal_rank(rank, signal.SIGCONT)
                )
            case "kill":
                return _between(service.kill, service.start)
            case "freeze":
                return _between(service.freeze, service.thaw)
            case "cut off":
                return _between(self._hosts[service].unplug, self._hosts[service].plug)
            case "slow down":
                return mock.patch.object(self._relay, "delay_s", 0.5)
            case "fail requests to":
                return mock.patch.object(self._relay, "failure_rate", 0.2)
            case "fill the disk of":
                return self._disks[rank["node"]].full()
            case "unmount storage on":
                return self._hosts[service].without_mount(self.shared_folder)
        raise ValueError(f"cannot {verb} {part}")

    def close(self):
        self.cluster.close()
        self.s3.kill()
        for disk in self._disks.values():
            disk.remove()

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


@contextlib.contextmanager
def _between(harm, mend):
    harm()
    yield
    mend()
