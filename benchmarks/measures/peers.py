"""How soon a job has its state back after the loss of a node: from a peer's memory, and from slow storage."""

import contextlib
import json

from benchmarks.bench import Bench
from benchmarks.table import Row, faster
from benchmarks.workload import RANKS, TIMEOUT_S, check
from fleet.store.redis import keys
from tests.harness import until
from tests.harness.relay import Relay

_STORAGE_BYTES_PER_S = 100e6


def measure(bench: Bench) -> list[Row]:
    relay = bench.enter_context(contextlib.closing(Relay(bench.s3)))
    relay.reply_bytes_per_s, size = _STORAGE_BYTES_PER_S, bench.size(1024, 32)
    bench.variables["FLEET_NODE_TIMEOUT_S"] = 3
    ours = bench.fleet()
    cluster, options = ours.cluster, {"workers_per_node": 1, "label_selector": {"kind": "slow"}}

    def add_node(name: str) -> None:
        cluster.add_worker(name, "--label", "kind=slow", **relay.env_vars)

    def is_copied(job_id: str) -> bool:
        snapshots = json.loads(cluster.redis.client.get(keys.record(job_id))).get("snapshots")
        return bool(snapshots) and all(len(share["holders"]) == 2 for share in snapshots["kept"][0]["shares"])

    def sample(mode: str) -> float:
        cluster.ready()
        workload = bench.workload("bereaved", mebibytes=size, mode=mode)
        with ours.running(workload, **options) as job:
            until(lambda: is_copied(job.id) or ours.has_committed(job), "the save", TIMEOUT_S)
            bench.settle()
            cluster.workers[lost := job.status()["attempts"][0]["nodes"][1]].kill()
        add_node(lost)
        saved, loaded = (
            {each["rank"]: each for each in workload.entries("weights", resumed=it)} for it in (False, True)
        )
        check(
            all(saved[rank]["sum"] == loaded[rank]["sum"] for rank in range(RANKS)), "the weights are not those saved"
        )
        second = job.status()["attempts"][1]
        check(bool(second["snapshot"]) == (mode == "MEMORY"), "it resumed from elsewhere")
        return max(each["at"] for each in loaded.values()) - second["started_at"]

    for name in ("one", "two", "spare"):
        add_node(name)
    took = bench.compare(3, sample, {"": "MEMORY", "from storage at 100 MB/s": "ASYNC"})
    return [faster(f"{size} MiB resumed from a peer after a node's loss", took.pop(""), *took.values(), 5)]
