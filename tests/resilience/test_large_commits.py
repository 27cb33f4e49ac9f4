"""A checkpoint of 1,024 ranks on 128 nodes, through storage that is distant and sometimes fails."""

import contextlib
import hashlib
import itertools
import json
import os
import re
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

import pytest

from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from tests.harness import Gate, log_of, start, until
from tests.harness.processes import Process

NODES, RANKS = 128, 1024


@pytest.mark.timeout(900)
def test_a_checkpoint_of_1024_ranks_commits_with_no_copies_while_another_jobs_commits_land(
    new_cluster, s3, proxy, tmp_path
):
    own = new_cluster(s3.prefix(), FLEET_NODE_TIMEOUT_S=300).start("a")
    source = """
        for n in range(1 << 20):
            wait_for(f"save{n}")
            save({}, {"w": n})
    """
    bystander, saves = start(source), itertools.count()
    requests, writes, records = itertools.count(1), Counter(), []

    def bystander_commits():
        Gate.open(f"save{(number := next(saves))}")
        until(lambda: own.redis.client.hlen(keys.checkpoints(bystander.id)) > number, "the bystander", timeout=300)

    def rule(method, path):
        time.sleep(0.05)
        if next(requests) % 100 == 0:
            return 503
        key = unquote(path)
        if method == "PUT" and "/checkpoint_000001/" in key and bystander.id not in key:
            writes[key.partition("/checkpoint_000001/")[2], "x-amz-copy-source" in proxy.request.headers] += 1
        if key.endswith("/500.files") and method == "GET":  # The large commit is under way.
            records.append(own.redis.client.get(keys.record(job.id)))
            bystander_has_committed.wait()
        return None

    bystander_has_committed = threading.Event()
    proxy.rule = rule
    command = [sys.executable, "-m", "tests.resilience.stand_in_ranks", tmp_path / "nodes", NODES, RANKS // NODES]
    stand_ins = Process(command, tmp_path / "stand-ins.log", dict(os.environ), Path(__file__).parents[2]).start()
    with contextlib.ExitStack() as stack:
        stack.callback(stand_ins.discard)
        stack.callback(bystander_has_committed.set)
        stand_ins.wait_until(lambda: len(own.nodes()) > NODES, "the stand-ins")
        job = start("pass", workers=RANKS, pool="big")
        for stage in (lambda: len(writes) > RANKS / 4, lambda: records):
            until(lambda stage=stage: stage() or not stand_ins.alive, "the large checkpoint", timeout=400)
            assert stand_ins.alive, stand_ins.output()
            bystander_commits()
        bystander_has_committed.set()
        assert job.wait(300) == "succeeded", log_of(job)

    assert proxy.refused >= 50
    proxy.rule = lambda *_: None
    shards = {f"shard{rank}": str(rank) for rank in range(RANKS)}
    expected = {**shards, "config": "0", ".fleet-ranks/1/config": "1"}
    assert writes == {(name, name.startswith(".fleet-ranks")): 1 for name in expected}
    (checkpoint,) = job.checkpoints()
    slot, _, folder = checkpoint["path"].rpartition("/")
    assert open_storage(slot).keys("") == sorted(f"{folder}/{name}" for name in expected)
    manifest = json.loads(open_storage(job.status()["path"]).get(f"manifests/{checkpoint['id']}.json"))
    hashes = {name: hashlib.sha256(content.encode()).hexdigest() for name, content in expected.items()}
    assert {file["path"]: file["sha256"] for file in manifest["files"]} == hashes
    assert set(re.findall(rb"shard\d+", records[0])) == {b"shard0"}
