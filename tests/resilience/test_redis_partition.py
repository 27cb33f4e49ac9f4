"""Three hosts run Redis and Sentinel as infra/redis ships them, and the primary's cable is pulled."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import redis

import fleet
from fleet.store.redis import keys
from fleet.store.redis.address import Address
from tests.chaos import network
from tests.harness import Cluster, Gate, Process, reported, start, until
from tests.harness.deployed import ROOT
from tests.harness.secured import PASSWORDS, SHIPPED, Authority

NAMES = [f"10.77.0.{number + 2}" for number in range(3)]

TRAIN = """
step = int(load("step", 0))
while not is_open("end"):
    step += 1
    save({"step": step}, {"step": step})
    time.sleep(0.25)
"""


def test_a_primary_that_is_cut_off_stops_taking_writes_before_another_starts(tmp_path):
    command = [sys.executable, "-m", __name__, tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, timeout=400)


class Member:
    """A host with a server and a Sentinel."""

    def __init__(self, number, folder, authority):
        self.host, self.name, self._authority = network.Host(number), NAMES[number], authority
        env = {f"REDIS_{user.upper()}_PASSWORD": password for user, password in PASSWORDS.items()}
        env |= {"PATH": os.environ["PATH"], "REDIS_TLS_DIR": str(authority.folder), "REDIS_FIRST": f"{NAMES[0]}:6379"}
        env["REDIS_SENTINELS"] = " ".join(f"{name}:26379" for name in NAMES)
        self._processes = []
        for role, port, *lines in (("sentinel", 26379), ("server", 6379, "repl-diskless-sync-delay 0")):
            (data := folder / f"{role}{number}").mkdir()
            command = [
                *self.host.wrapper,
                "env",
                "-C",
                data,
                "sh",
                SHIPPED / "member.sh",
                role,
                f"{self.name}:{port}",
                *lines,
            ]
            self._processes.append(Process(command, data.with_suffix(".log"), env, data).start())
        self.url = url("rediss", "admin", f"{self.name}:6379/0", authority)
        self.client = Address(self.url).connect()
        self.sentinel = Address(self.url.replace(":6379", ":26379")).connect()

    def discard(self):
        for process in self._processes:
            process.kill()

    def knows_the_others(self):
        with contextlib.suppress(redis.RedisError):
            replicas = [each for each in self.sentinel.sentinel_slaves("fleet") if each["master-link-status"] == "ok"]
            return len(replicas) == 2 == self.sentinel.sentinel_master("fleet")["num-other-sentinels"]
        return False

    def has_role(self, role):
        with contextlib.suppress(redis.RedisError):
            return self.client.info("replication")["role"] == role
        return False

    def try_a_write(self):
        """From its own host, which the partition does not cut off from it. Returns Redis's reply."""
        tls = ["--tls", "--cacert", self._authority.ca, "--user", "admin"]
        command = [*self.host.wrapper, "redis-cli", *tls, "set", "fleet:probe", self.name]
        env = {**os.environ, "REDISCLI_AUTH": PASSWORDS["admin"]}
        return subprocess.run(command, env=env, capture_output=True, text=True).stdout.strip()


def url(scheme, user, place, authority):
    """The test's certificate has no numeric addresses."""
    login = f"{user}:{quote(PASSWORDS[user], safe='')}"
    return f"{scheme}://{login}@{place}?ssl_ca_certs={authority.ca}&ssl_check_hostname=false"


def partition(folder):
    authority = Authority(folder / "tls")
    first, *others = members = [Member(number, folder, authority) for number in range(3)]
    os.chdir(folder / "work")
    until(lambda: all(member.knows_the_others() for member in members), "replication")
    sentinels = ",".join(f"{name}:26379" for name in NAMES)
    urls = {user: url("rediss+sentinel", user, f"{sentinels}/fleet/0", authority) for user in PASSWORDS}
    own = Cluster(folder / "fleet", redis=first, FLEET_REDIS_URL=urls["operator"])
    try:
        cut_off = own.add_coordinator(first.host.wrapper, FLEET_REDIS_URL=urls["coordinator"])
        until(lambda: "leading" in cut_off.output(), "the coordinator beside the primary to lead")
        standby = own.add_coordinator(FLEET_REDIS_URL=urls["coordinator"])
        own.add_worker("a", FLEET_REDIS_URL=urls["worker"])
        own.ready()
        os.environ.update(own.env)
        job = start(TRAIN, keep_checkpoints=2)
        until(job.checkpoints, "a checkpoint")

        first.host.unplug()
        new = until(lambda: next((each for each in others if each.has_role("master")), None), "a failover")
        assert first.try_a_write().startswith("NOREPLICAS"), "two primaries take writes"
        until(lambda: new.try_a_write() == "OK", "the new primary to take writes")
        until(lambda: "leading" in standby.output() and new.client.exists(keys.LEADER), "a new leader")
        until(lambda: "too few replicas are in touch" in cut_off.output(), "the old leader to say what is wrong")

        first.host.plug()
        until(lambda: first.has_role("slave"), "the old primary to follow the new")
        Gate.open("end")
        assert job.wait(120) == "succeeded"
        steps = [row["step"] for row in reported(job)]
        assert (steps, job.status()["failures"]) == (list(range(1, len(steps) + 1)), 0)
        assert job.checkpoints()[-1]["metrics"] == {"step": steps[-1]}
        fleet.shutdown()
    finally:
        print(own.logs())
        own.close()


if __name__ == "__main__":
    network.enter()
    partition(Path(sys.argv[1]))
