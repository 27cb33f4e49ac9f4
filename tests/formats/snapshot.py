"""A whole fleet's stored data as files: its storage folder, and its Redis keys as JSON.

`python -m tests.formats.snapshot FOLDER` records today's format. A recording is never made again: when the format
changes, add another beside it.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import fleet
from fleet.store.redis import keys
from tests.harness import Cluster, script, until

ROOT = "@ROOT@"
JOB = """
    import os, pathlib, sys, time
    from fleet import train
    checkpoint = train.get_checkpoint()
    step = int(pathlib.Path(checkpoint.path, "shard0").read_text()) + 1 if checkpoint else 1
    folder = pathlib.Path(os.environ["FLEET_CHECKPOINT_DIR"]).with_name(f"part{os.environ['RANK']}")
    folder.mkdir()
    (folder / f"shard{os.environ['RANK']}").write_text(str(step))
    pathlib.Path("output.txt").write_text("é")
    print("step", step)
    train.report({"step": step, "odd": float("inf")}, train.Checkpoint(folder))
    if sys.argv[1] == "fail":
        sys.exit(3)
    while sys.argv[1] == "stay" and step == 1:
        time.sleep(0.01)
"""


def record(target):
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder, "fleet")) as cluster:
        os.environ.update(cluster.start("a").env)
        os.chdir(tempfile.mkdtemp(dir=folder))
        script(JOB)
        fleet.submit(["train.py", "end"], name="finished", workers=2).result()
        fleet.submit(["train.py", "fail"], name="failed").result(raise_on_error=False)
        jobs = {}
        for name in ("paused", "running"):
            jobs[name] = fleet.submit(["train.py", "stay"], name=name, workers=2)
            until(lambda name=name: cluster.redis.client.exists(keys.checkpoints(jobs[name].id)))
            if name == "paused":
                jobs[name].pause()
        queued = fleet.submit(["train.py", "end"], name="queued")
        until(lambda: "waiting for 1" in queued.status()["reason"])
        save(cluster, target)


def save(cluster, target):
    cluster.coordinators[0].stop()
    cluster.workers["a"].kill()
    target.mkdir()
    dumped = json.dumps(_dump(cluster.redis.client), indent=1)
    (target / "redis.json").write_text(dumped.replace(str(cluster.folder), ROOT))
    copy(Path(cluster.storage), target / "storage", str(cluster.folder), ROOT)


def restore(source, cluster, *, redis=True):
    copy(source / "storage", Path(cluster.storage), ROOT, str(cluster.folder))
    dumped = json.loads((source / "redis.json").read_text().replace(ROOT, str(cluster.folder)))
    for command in dumped if redis else ():
        cluster.redis.client.execute_command(*command)


def _dump(client):
    commands = []
    for key in sorted(client.scan_iter("fleet:*")):
        match client.type(key):
            case b"string" if key != keys.LEADER.encode():
                commands.append(["SET", key, client.get(key)])
            case b"hash":
                commands += [["HSET", key, *pair] for pair in client.hgetall(key).items()]
            case b"set":
                commands.append(["SADD", key, *client.smembers(key)])
            case b"zset":
                commands += [["ZADD", key, score, name] for name, score in client.zrange(key, 0, -1, withscores=True)]
            case b"stream":
                commands += [["XADD", key, number, *fields.popitem()] for number, fields in client.xrange(key)]
    return [[word.decode() if isinstance(word, bytes) else word for word in command] for command in commands]


def copy(source, target, old, new):
    shutil.copytree(source, target)
    for path in (*target.rglob("*.json"), *target.rglob("*.jsonl")):
        path.write_text(path.read_text().replace(old, new))


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
