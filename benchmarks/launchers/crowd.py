"""A real coordinator and a real Redis, with a crowd of stand-in nodes."""

import contextlib
import os
import resource
import shutil
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Self

from benchmarks.simulation.core import node_info, spec_of
from benchmarks.simulation.jobs import GPUS_PER_NODE
from benchmarks.workload import ROOT, check
from fleet.model import codec, events, layout
from fleet.model.jobs import Job, Plan
from fleet.model.spec import JobSpec, parse_spec
from fleet.model.state import Project
from fleet.store.jobs import admission, inbox
from fleet.store.objects.storage import open_storage
from fleet.store.redis import broker, keys
from fleet.store.redis.address import Address
from tests.harness import S3, Cluster, Process, until

_SPEC = {"command": ["train"], "gpus_per_worker": 1}


class Crowd(contextlib.ExitStack):
    def __init__(self, folder: Path, nodes: int, s3: S3 | None = None) -> None:
        super().__init__()
        self._folder, self._nodes, self._s3 = folder, nodes, s3

    def __enter__(self) -> Self:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # A connection for each node.
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            storage, variables = (self._s3.prefix(), self._s3.env_vars) if self._s3 else (None, {})
            self.cluster = stack.enter_context(Cluster(self._folder, storage, **variables)).start()
            os.environ.update(self.cluster.env)  # This process submits too, and must find the same S3 server.
            self.redis, self.leader = self.cluster.redis.client, self.cluster.coordinators[0]
            self._celery = stack.enter_context(broker.celery_app(Address(self.cluster.redis.url)))
            command = [sys.executable, "-m", "benchmarks.stand_ins", self._nodes]
            stand_ins = Process(command, self._folder / "nodes.log", cwd=ROOT).start()
            stack.callback(stand_ins.kill)
            stand_ins.wait_until(lambda: self.redis.hlen(keys.MEMBERS) == self._nodes, "the stand-ins to join")
            self.push(stack.pop_all())
        return self

    def check_health(self) -> None:
        logs = "".join(coordinator.output() for coordinator in self.cluster.coordinators)
        check("node lost" not in logs and self.redis.hlen(keys.MEMBERS) == self._nodes, "a node was taken for lost")
        check("lost the lease" not in logs, "a leader lost its lease")

    def unfinished(self) -> int:
        return self.redis.scard(keys.ACTIVE)

    def dispatch(self, ranks: int) -> float:
        """From a gang's submission until all its tasks are on their nodes' queues. It then ends."""
        took_s, plan = self._start(spec_of(ranks))
        self._answer(plan, events.RankExited, 0, 0)
        until(lambda: not self.redis.exists(keys.ACTIVE, keys.UNARCHIVED), "the gang to end")
        self._clear_queues()
        return took_s

    def send_bare(self, ranks: int) -> float:
        """The same tasks, from plain `send_task` calls."""
        names, token = [node_info(rank // GPUS_PER_NODE).name for rank in range(ranks)], os.urandom(8).hex()
        began = time.monotonic()
        for rank, name in enumerate(names):
            fields = {"job": token, "attempt": 1, "rank": rank, "token": token}
            self._celery.send_task(broker.RANK_TASK, kwargs=fields, queue=layout.node_queue(name), ignore_result=True)
        took_s = time.monotonic() - began
        check(self._queued(set(names)) == ranks, "some bare tasks did not arrive")
        self._clear_queues()
        return took_s

    def occupy(self) -> None:
        """Give every GPU to one job that never ends, so that later ones queue."""
        _, plan = self._start(parse_spec({**_SPEC, "workers": self._nodes, "gpus_per_worker": GPUS_PER_NODE}))
        self._answer(plan, events.RankClaimed)
        self._clear_queues()

    def submit(self, count: int) -> float:
        """Jobs a second, from when that many messages appear on the queue until the coordinator has them all."""
        with self._celery.producer_or_acquire() as producer, producer.batch():
            ids = [
                self._celery.send_task(keys.SUBMIT_TASK, [_SPEC], queue="staged", producer=producer).id
                for _ in range(count)
            ]
        total, began = self.redis.scard(keys.LIVE) + count, time.monotonic()
        self.redis.rename("staged", keys.SUBMIT_QUEUE)
        rate = count / (_when(lambda: self.redis.scard(keys.LIVE) == total, 0.01) - began)
        order = [codec.decode(Job, data).sequence for data in self.redis.mget(map(keys.record, ids))]
        check(order == list(range(order[0], order[0] + count)), "the jobs are not in the order of their messages")
        return rate

    def fill(self, total: int) -> None:
        """Make up that many unfinished jobs. To save time these skip storage, which a takeover does not read."""
        spec, url = parse_spec(_SPEC), self.cluster.storage
        while missing := total - self.unfinished():
            ids = [str(uuid.uuid4()) for _ in range(min(missing, 500))]
            jobs = [Job(each, spec, url, url, layout.join(url, layout.job(each)), time.time()) for each in ids]
            inbox.add_jobs(self.redis, jobs)
        until(lambda: self.redis.scard(keys.LIVE) == total, "the queue to be taken in")

    def take_over(self) -> float:
        """Kill the leader. From when a standby has the lease until it has planned and answered a request."""
        standby, project = self.cluster.add_coordinator(), Project(f"p{len(self.cluster.coordinators)}")
        standby.wait_until(lambda: "standing by" in standby.output(), "a standby")
        former = self.redis.get(keys.LEADER)
        self.leader.kill()
        self.leader = standby
        began = _when(lambda: self.redis.get(keys.LEADER) not in (former, None), 0.005)
        inbox.send(self.redis, events.ProjectConfigured(project))
        return _when(lambda: self.redis.hexists(keys.PROJECTS, project.key), 0.005) - began

    def _start(self, spec: JobSpec) -> tuple[float, Plan]:
        storage, began = open_storage(self.cluster.storage), time.monotonic()
        admission.submit(self.redis, storage, str(uuid.uuid4()), spec)
        _when(lambda: self.redis.exists(keys.PLANS))
        plan = codec.decode(Plan, self.redis.hvals(keys.PLANS)[0])
        names = [rank.node for rank in plan.attempt.ranks]
        _when(lambda: self._queued({names[-1]}) >= names.count(names[-1]))  # Cheaper to ask often than the whole sum.
        return _when(lambda: self._queued(set(names)) >= spec.workers) - began, plan

    def _answer(self, plan: Plan, kind: type[events.RankEvent], *fields: int) -> None:
        pipeline = self.redis.pipeline()
        for rank in range(len(plan.attempt.ranks)):
            inbox.send(pipeline, kind(plan.job_id, plan.attempt.token, rank, *fields))
        pipeline.execute()

    def _queued(self, names: set[str]) -> int:
        pipeline = self.redis.pipeline(transaction=False)
        for name in names:
            pipeline.llen(layout.node_queue(name))
        return sum(pipeline.execute())

    def _clear_queues(self) -> None:
        self.redis.delete(*(layout.node_queue(node_info(number).name) for number in range(self._nodes)))


def _when(condition: Callable[[], object], every_s: float = 0.002) -> float:
    deadline = time.monotonic() + 120
    while not condition():
        check(time.monotonic() < deadline, "the coordinator did not get there in two minutes")
        time.sleep(every_s)
    return time.monotonic()
