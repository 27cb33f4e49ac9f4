"""Jobs as Celery tasks: the time from sending one to its result, and how fast they are accepted on S3."""

import os
import time
import uuid

import psutil
from celery import Celery

import fleet
from benchmarks.bench import Bench
from benchmarks.launchers.crowd import Crowd
from benchmarks.table import Row, Series, Target, ratios, within
from benchmarks.workload import check
from fleet.store.objects.storage import open_storage
from fleet.store.objects.transfers import in_parallel
from fleet.store.redis import keys
from tests.harness import Cluster, until

_RECORD = bytes(2048)
"""About the size of a new job's record."""


def measure(bench: Bench) -> list[Row]:
    return [_latency(bench), *_intake(bench)]


def _latency(bench: Bench) -> Row:
    (folder := bench.folder / "empty").mkdir()
    with Cluster(bench.folder / "one", bench.s3.prefix(), **bench.s3.env_vars) as cluster:
        os.environ.update(cluster.start("node").env)
        app = Celery(broker=cluster.redis.url, backend=cluster.redis.url, set_as_current=False)

        def by_celery() -> str:
            return app.send_task(keys.SUBMIT_TASK, [{"command": "true"}], queue=keys.SUBMIT_QUEUE).get()["state"]

        def timed(run) -> float:
            until(lambda: not cluster.redis.client.exists(keys.UNARCHIVED, keys.OUTBOX), "the last job to be stored")
            began = time.monotonic()
            check(run() == "succeeded", "the job did not succeed")
            return time.monotonic() - began

        sides = {"": by_celery, "`fleet.submit` and `wait`": lambda: fleet.submit("true", working_dir=folder).wait()}
        for run in sides.values():
            timed(run)
        took = bench.compare(21, timed, sides)
        fleet.shutdown()
    return within("an empty job, from sending to its result", *took.values(), 2)


def _intake(bench: Bench) -> list[Row]:
    count, shares = bench.size(1000, 20), []
    with Crowd(bench.folder / "crowd", 1, bench.s3) as crowd:
        crowd.occupy()
        storage = open_storage(bench.s3.prefix())
        processes = [psutil.Process(bench.s3.pid), psutil.Process(crowd.leader.pid)]

        def accepted() -> float:
            before = [sum(each.cpu_times()[:2]) for each in processes]
            rate = crowd.submit(count)
            shares.append(
                [(sum(each.cpu_times()[:2]) - was) / count for each, was in zip(processes, before, strict=True)]
            )
            return rate

        def bare() -> float:
            ids, began = [uuid.uuid4() for _ in range(count)], time.monotonic()
            check(not any(in_parallel(storage.exists, [f"jobs/{each}/record.json" for each in ids])), "an id is in use")
            storage.put_all(
                {f"jobs/{each}/submitted.json": _RECORD for each in ids} | {f"marks/{each}": b"" for each in ids}
            )
            return count / (time.monotonic() - began)

        rates = bench.rounds(3, accepted, bare)
        crowd.check_health()
    ours, floor = Series(rates[0], "a second"), Series(rates[1], "a second", "their requests alone")
    server, coordinator = map(list, zip(*shares, strict=True))
    return [
        Row("submissions accepted, on S3", ours, target=Target("at least 500", 500)),
        Row("the same, against the floor", ours, floor, ratios(ours, floor, "x as many")),
        Row("the S3 server's CPU time a submission", Series(server)),
        Row("the coordinator's CPU time a submission", Series(coordinator)),
    ]
