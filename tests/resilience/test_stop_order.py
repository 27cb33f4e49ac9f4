"""A whole fleet is stopped at once, as its manager would do it by the shipped files, and keeps the job's last save."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.harness import log_of, start, until
from tests.harness.deployed import ROOT, unit_values
from tests.harness.secured import PASSWORDS, SHIPPED, SecuredRedis

SAVES_WHEN_ASKED = """
print("training", flush=True)
while not train.should_checkpoint_and_stop():
    train.report({})
    time.sleep(0.05)
time.sleep(float(os.environ["SAVE_S"]))
save({"last": True}, {"weights": 1})
"""


def by_systemd(name, own, stopped):
    """A unit is signalled once all that are ordered after it have stopped."""
    for other, event in stopped.items():
        if f"fleet-{name}.service" in " ".join(unit_values(other, "After")).split():
            event.wait()


def by_kubernetes(name, own, stopped):
    """All pods are deleted together, and a container is signalled once its preStop hook has ended."""
    workload = next(yaml.safe_load_all((ROOT / f"infra/kubernetes/{name}.yaml").read_text()))
    if lifecycle := workload["spec"]["template"]["spec"]["containers"][0].get("lifecycle"):
        place = f"localhost:{own.redis.port}"
        here = {"python": sys.executable, "/opt/fleet": ROOT / "infra", "/etc/fleet/redis": SHIPPED}
        command = lifecycle["preStop"]["exec"]["command"]
        for theirs, ours in {**here, "localhost:6379": place}.items():
            command = [f"{ours}{word.removeprefix(theirs)}" if word.startswith(theirs) else word for word in command]
        env = {f"REDIS_{user.upper()}_PASSWORD": password for user, password in PASSWORDS.items()}
        env |= {"REDIS_SENTINELS": place, "REDIS_FIRST": place, "REDIS_TLS_DIR": str(own.redis.authority.folder)}
        env["FLEET_REDIS_URL"] = own.redis.url_of("coordinator")
        subprocess.run(command, env={**os.environ, **env}, check=True)


# The second save takes longer than the hooks would wait if they saw no worker stopping.
@pytest.mark.parametrize(("manager", "save_s"), [(by_systemd, 1), (by_kubernetes, 12)])
def test_stopping_everything_keeps_the_checkpoint_of_the_drain(manager, save_s, new_cluster, tmp_path):
    own = new_cluster(redis=SecuredRedis(tmp_path / "redis").start(), FLEET_DRAIN_S=90, FLEET_STOP_GRACE_S=90)
    own.start("a")
    job = start(SAVES_WHEN_ASKED, env={"SAVE_S": str(save_s)})
    until(lambda: "training" in log_of(job))
    services = {"redis": own.redis, "coordinator": own.coordinators[0], "worker": own.workers["a"]}
    stopped = {name: threading.Event() for name in services}

    def stop(name):
        try:
            manager(name, own, stopped)
            services[name].popen.terminate()
            services[name].popen.wait(150)
        finally:
            stopped[name].set()

    with ThreadPoolExecutor(len(services)) as threads:
        list(threads.map(stop, services))
    own.redis.start()
    own.add_coordinator()
    until(job.checkpoints, "the checkpoint of the drain", timeout=30)
    assert [each["metrics"] for each in job.checkpoints()] == [{"last": True}]
