"""From a restart of Redis to the start of a new job, while many jobs are unfinished and storage is far away."""

import contextlib
import json
import time
import uuid
from pathlib import Path

from benchmarks.bench import FLEET, Bench
from benchmarks.launchers.versioned import VersionedFleet
from benchmarks.measures.release import PREVIOUS
from benchmarks.table import Row, Target, faster
from benchmarks.workload import ROOT, check
from fleet.store.redis import broker, keys
from fleet.store.redis.address import Address
from tests.harness import Cluster, until
from tests.harness.relay import Relay

_DELAY_S = 0.03
_WAITING = {"command": ["true"], "gpus_per_worker": 1, "if_unplaceable": "wait"}


def measure(bench: Bench) -> list[Row]:
    count = bench.size(1000, 20)
    relay = bench.enter_context(contextlib.closing(Relay(bench.s3)))

    def started(name: str, code: Path | None) -> VersionedFleet:
        made = VersionedFleet(bench.folder / name, bench.s3.prefix(), relay.env_vars, code=code)
        side = bench.enter_context(made)
        _fill(side.cluster, count)
        time_to_start(side)
        return side

    def time_to_start(side: VersionedFleet) -> float:
        """Returns the time at which the job's first rank was running."""
        workload = bench.workload("first_line")
        with side.running(workload):
            pass
        return min(entry["time"] for entry in workload.from_every_rank("running"))

    def sample(side: VersionedFleet) -> float:
        redis = side.cluster.redis
        redis.kill()
        redis.start()  # It returns once Redis has loaded its data and answers.
        began = time.monotonic()
        elapsed = time_to_start(side) - began
        # The next sample must not share the machine with the rest of this check against storage.
        server = str(redis.client.info("server")["run_id"]).encode()
        until(lambda: redis.client.hget(keys.POSITION, "server") == server, "every job to be checked", 200)
        check(redis.client.scard(keys.LIVE) >= count, "an unfinished job was lost")
        return elapsed

    sides = {FLEET: started("current", ROOT), PREVIOUS: started("previous", None)}
    relay.delay_s = _DELAY_S
    took = bench.compare(2, sample, sides)
    name = f"Redis's restart to a new job's start, with {count:,} unfinished jobs and {_DELAY_S * 1000:g} ms to storage"
    return [
        Row(name, took[FLEET], target=Target("within 3 s", most=3)),
        faster(name, took[FLEET], took[PREVIOUS]),
    ]


def _fill(cluster: Cluster, count: int) -> None:
    """Through the queue, so that each fleet's own coordinator stores the jobs. They wait for a GPU."""
    with broker.celery_app(Address(cluster.redis.url)) as celery:
        ids = [str(uuid.uuid4()) for _ in range(count)]
        for job_id in ids:
            celery.send_task(keys.SUBMIT_TASK, [_WAITING], task_id=job_id, queue=keys.SUBMIT_QUEUE)
    redis = cluster.redis.client
    until(lambda: redis.scard(keys.LIVE) == count, "the jobs to be accepted", 200)
    states = {json.loads(record)["state"] for record in redis.mget(map(keys.record, ids))}
    check(states == {"queued"}, f"the jobs are {states}")
