"""A shared fleet's stored data: pools, a project, a drained node, jobs that wait, and a job with compacted feeds.

`python -m tests.formats.team FOLDER` records today's format. As with the snapshots, a recording is never made again.
"""

import os
import sys
import tempfile
from pathlib import Path

import fleet
from fleet.store.feeds import compaction
from fleet.store.objects.storage import open_storage
from tests.formats import snapshot
from tests.harness import Cluster, cli, script, until

JOB = """
    import time
    from fleet import train
    for step in range(3):
        print("step", step)
        train.report({"step": step})
        time.sleep(1)
"""


def record(target):
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder, "fleet")) as cluster:
        os.environ.update(cluster.env)
        cluster.add_coordinator()
        cluster.add_worker("a", "--pool", "big")
        cluster.ready()
        os.chdir(tempfile.mkdtemp(dir=folder))
        cli("pools", "--add", "spare")
        cli("project", "vision", "--pool", "big", "--weight", 2, "--quota", "CPU=1")
        terms = {"pool": "big", "project": "vision"}
        finished = fleet.submit(script(JOB), name="finished", **terms)
        finished.result()
        until(lambda: list(Path(cluster.storage).glob(f"history/**/*{finished.id}")))
        for feed in ("log", "results", "profile"):
            compaction.compact(open_storage(cluster.storage), finished.id, feed)
        cli("drain", "a", "--reason", "new driver", "--wait")
        first = fleet.submit("train.py", name="first", priority=5, time_limit_s=3600, preemptible=False, **terms)
        second = fleet.submit("train.py", name="second", priority=9, after=[first.id], **terms)
        until(lambda: first.id in second.status()["reason"])
        snapshot.save(cluster, target)


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
