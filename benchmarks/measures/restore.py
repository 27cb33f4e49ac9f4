"""Reading a checkpoint from S3: how long one file takes, and how much several nodes read of a sharded state."""

import contextlib
import filecmp
import re
import shutil
import time
from collections.abc import Callable

from boto3.s3.transfer import TransferConfig

import fleet
from benchmarks.bench import Bench
from benchmarks.payload import MIB, Payload
from benchmarks.table import Row, Series, within
from benchmarks.workload import TIMEOUT_S, check
from fleet.store.checkpoints import restoring
from tests.harness import until
from tests.harness.proxy import Proxy

_NODES = 4


def measure(bench: Bench) -> list[Row]:
    proxy = bench.enter_context(contextlib.closing(Proxy(bench.s3)))
    bench.variables["FLEET_CACHE_MIB"] = 1  # So that every node is cold.
    ours = bench.fleet()
    rows = [_one_file(bench, ours.running)]
    for number in range(_NODES):
        ours.cluster.add_worker(f"cold{number}", "--label", "kind=cold", **proxy.env_vars)
    ours.cluster.ready()
    return [*rows, _sharded(bench, proxy)]


def _one_file(bench: Bench, running: Callable) -> Row:
    size = bench.size(1024, 32)
    payload, s3, target = Payload(bench.folder, size), bench.s3, bench.folder / "restored"
    workload = bench.workload("save", checkpoint=str(payload.folder))
    workload.stop()
    with running(workload) as job:
        pass
    path = job.checkpoint().path
    key = f"{path.removeprefix(f's3://{s3.bucket}/')}/{payload.file.name}"

    def timed(fetch: Callable[[], object]) -> float:
        target.mkdir()
        began = time.monotonic()
        fetch()
        elapsed = time.monotonic() - began
        check(filecmp.cmp(payload.file, target / payload.file.name, shallow=False), "the restored file differs")
        shutil.rmtree(target)
        return elapsed

    def as_a_worker_does() -> None:
        restoring.fetch(path, target, committed=True)

    def bare() -> None:
        config = TransferConfig(preferred_transfer_client="classic")  # The CRT client would ignore our endpoint.
        s3.client.download_file(s3.bucket, key, str(target / payload.file.name), Config=config)

    timed(as_a_worker_does)  # Untimed: this builds the client.
    took, floor = bench.rounds(5, lambda: timed(as_a_worker_does), lambda: timed(bare))
    return within(f"{size} MiB checkpoint, restored and checked", Series(took), Series(floor, label="boto3"), 1.2)


def _sharded(bench: Bench, proxy: Proxy) -> Row:
    size, read = bench.size(256, 32), []

    def count(method: str, path: str) -> None:
        if method == "GET" and "/checkpoints/" in path:
            read.append((path, [*map(int, re.findall(r"\d+", proxy.request.headers.get("Range", "")))]))

    workload = bench.workload("sharded", mebibytes=size)
    options = {"workers": _NODES, "workers_per_node": 1, "label_selector": {"kind": "cold"}, "max_failures": 1}
    job = fleet.submit(workload.command("fleet"), **options)
    until(job.checkpoints, "a checkpoint", TIMEOUT_S)
    proxy.rule = count
    workload.stop()
    check(job.wait(TIMEOUT_S) == "succeeded", "the job did not succeed")
    sums = [{each["rank"]: each["sum"] for each in workload.entries("weights", resumed=was)} for was in (False, True)]
    check(len(sums[0]) == _NODES and sums[0] == sums[1], "the ranks did not get their weights back")
    slot = job.checkpoint().path.removeprefix(f"s3://{bench.s3.bucket}/").rpartition("/")[0]
    listed = bench.s3.client.list_objects_v2(Bucket=bench.s3.bucket, Prefix=slot)["Contents"]
    sizes = {f"/{bench.s3.bucket}/{each['Key']}": each["Size"] for each in listed}
    wanted = [(sizes[path], span or [0, sizes[path]]) for path, span in read if path in sizes]
    moved = sum(min(last + 1, whole) - first for whole, (first, last) in wanted)
    name = f"bytes that {_NODES} cold nodes read to resume sharded state"
    return within(name, Series([moved / MIB], "MiB"), Series([sum(sizes.values()) / MIB], "MiB", "its size"), 1.3)
