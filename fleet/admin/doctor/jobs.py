"""Checks that run as real jobs. The jobs use only free resources, and are removed afterwards."""

import json
import os
import threading
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, cast

from fleet.admin.doctor.findings import Finding, failed, ok, unchecked
from fleet.admin.gc import removal
from fleet.admin.gc.catalog import JobCatalog
from fleet.client import views
from fleet.model import limits
from fleet.model.errors import JobNotFoundError
from fleet.model.events import Requested
from fleet.model.records import JobRecord, NodeRecord
from fleet.model.resources import CPU, UNIT
from fleet.model.spec import DOCTOR, parse_spec
from fleet.store.documents import Document
from fleet.store.jobs import admission, job_files, requests
from fleet.store.jobs.history import FINISHED, History
from fleet.store.objects.storage import Storage
from fleet.system.polling import wait_until
from fleet.system.terminal import abbreviate

CLEANUP_S = 45.0
_CPUS = 0.01
MARK = "fleet-doctor:"

_ALL_REDUCE = """
import datetime, json, os, torch, torch.distributed as dist
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds={timeout_s}))
values = torch.arange(1024) + {numbers}[dist.get_rank()]
dist.all_reduce(values)
print({mark!r} + json.dumps({{"node": os.environ["FLEET_NODE"], "sum": values.sum().item()}}), flush=True)
dist.destroy_process_group()
"""

_GPU = """
import json, os, pynvml, torch
seen = {{"node": os.environ["FLEET_NODE"], "nvml": 0, "nvml_error": None, "cuda_error": None}}
try:
    pynvml.nvmlInit()
    seen["nvml"] = pynvml.nvmlDeviceGetCount()
except pynvml.NVMLError as error:
    seen["nvml_error"] = str(error)
try:
    ones = torch.ones(64, 64, device="cuda:0")
    if (ones @ ones).sum().item() != 64**3:
        seen["cuda_error"] = "a product of matrices came out wrong"
except Exception as error:
    seen["cuda_error"] = (str(error) or type(error).__name__).splitlines()[0][:200]
print({mark!r} + json.dumps(seen), flush=True)
"""


@dataclass
class ProbeJobs:
    redis: Any
    storage: Storage
    timeout_s: float
    stop: threading.Event

    def all_reduce(self, pool: str, nodes: list[NodeRecord]) -> Iterator[Finding]:
        name, across = f"all-reduce in {pool}", len(nodes) > 1
        if len([node for node in nodes if has_room(node, ranks=1 if across else 2)]) < min(2, len(nodes)):
            yield unchecked(
                name, f"no {'two nodes have' if across else 'node has'} room, and no job is preempted for it"
            )
            return
        numbers = list(os.urandom(2))
        source = _ALL_REDUCE.format(timeout_s=self.timeout_s, numbers=numbers, mark=MARK)
        fix = "see that nodes reach one another on any TCP port, at the addresses in `fleet nodes` (FLEET_NODE_ADDRESS)"
        rows = yield from self.run(
            name, source, fix, pool=pool, workers=2, placement="STRICT_SPREAD" if across else "PACK"
        )
        where, expected = " and ".join(sorted({row["node"] for row in rows})), 1024 * (1023 + sum(numbers))
        if rows and (sums := [row["sum"] for row in rows]) != [expected] * 2:
            fix = "drain those nodes, and check their memory, their network and their torch"
            yield failed(name, f"the ranks on {where} got {sums}, and not {expected}", fix, "bad-node")
        elif rows:
            alone = "" if across else ", the only node that takes work, so the network is not checked"
            yield ok(name, f"2 ranks got the right sum over gloo on {where}{alone}")

    def gpus(self, pool: str, nodes: list[NodeRecord]) -> Iterator[Finding]:
        name, offered = f"gpus in {pool}", {node["info"]["name"]: node["info"]["gpus"] for node in nodes}
        free = [node["info"]["name"] for node in nodes if has_room(node, ranks=1) and _has_idle_gpu(node)]
        if busy := [node for node in offered if node not in free]:
            yield unchecked(name, f"no GPU is free on {abbreviate(busy)}")
        if not free:
            return
        fix = "check `nvidia-smi` there, that torch is built for CUDA, and the worker's --gpus and CUDA_VISIBLE_DEVICES"
        fields: Document = {"pool": pool, "workers": len(free), "gpus_per_worker": 1, "placement": "STRICT_SPREAD"}
        good = []
        for row in (yield from self.run(name, _GPU.format(mark=MARK), fix, **fields)):
            # NVML counts a card once, however many MIG instances it is cut into.
            cards = sum(not card.startswith("MIG-") for card in offered.get(row["node"], ()))
            problems = []
            if row["nvml"] < cards or row["nvml_error"]:
                cause = f" ({row['nvml_error']})" if row["nvml_error"] else ""
                problems.append(f"it offers {cards}, and NVML sees {row['nvml']}{cause}")
            if row["cuda_error"]:
                problems.append(f"CUDA cannot be used from a rank ({row['cuda_error']})")
            if problems:
                yield failed(name, f"{row['node']}: {'; '.join(problems)}", fix, "bad-node")
            else:
                good.append(f"{row['node']} (offers {len(offered.get(row['node'], ()))}, NVML sees {row['nvml']})")
        if good:
            yield ok(name, f"a rank used CUDA on {abbreviate(good)}; this check has never been tested on real GPUs")

    def run(
        self, name: str, source: str, fix: str, more_s: float = 0, **fields: Any
    ) -> Generator[Finding, None, list[Document]]:
        """Run a job, and return what its ranks printed. If it fails, yield a finding and return no rows.

        `more_s` extends the timeout for as long as the job is running.
        """
        job_id, history = f"doctor-{os.urandom(6).hex()}", History(self.redis, lambda: self.storage)
        job_files.forget(self.redis, job_id)  # A user who may not remove the job finds out before making it.
        # Its own project has no quota, and nothing has a lower priority, so it can displace no job.
        fields |= {"name": DOCTOR, "project": DOCTOR, "priority": -limits.PRIORITY}
        # The id makes each probe a distinct program, so that its failure cannot quarantine a node.
        fields |= {"command": ["python", "-c", source, job_id], "working_dir": "/", "cpus_per_worker": _CPUS}
        spec = parse_spec({**fields, "time_limit_s": 2 * self.timeout_s + more_s})
        try:
            admission.submit(self.redis, self.storage, job_id, spec)
            wait_until(lambda: self.stop.is_set() or history.record(job_id)["state"] in FINISHED, self.timeout_s)
            wait_until(lambda: self.stop.is_set() or history.record(job_id)["state"] != "running", more_s)
            job = views.status(cast(JobRecord, history.record(job_id)))
            lines = [line for row in history.rows(job_id, "log") if row["stream"] == "stdout" for line in row["lines"]]
        finally:
            removed = self._remove(history, job_id)
        rows = [json.loads(line.removeprefix(MARK)) for line in lines if line.startswith(MARK)]
        if not removed:
            again = (
                f"see its nodes' logs and /readyz, since one may be unable to write to Redis; then `fleet rm {job_id}`"
            )
            yield failed(name, f"its job {job_id} has not ended on being cancelled", again, "redis-down")
        if job["state"] == "succeeded" and len(rows) >= (spec.min_workers or spec.workers):
            return rows
        if not job["attempts"] or any(
            (each["yielded"] or {}).get("cause") in ("preempted", "drained") for each in job["attempts"]
        ):
            yield unchecked(name, f"its job got no room in {self.timeout_s:g} s: {job['reason']}")
        else:
            error, where = job["error"] or job["attempts"][-1]["error"], abbreviate(job["attempts"][-1]["nodes"])
            cause = (
                "a rank gave no result" if job["state"] == "succeeded" else f"not done in {self.timeout_s + more_s:g} s"
            )
            if error:
                cause = f"{error['type']} on {error['node']}: {error['message'][:300]}"
            yield failed(name, f"its job on {where} failed: {cause}", fix, "bad-node")
        return []

    def _remove(self, history: History, job_id: str) -> bool:
        try:
            if history.record(job_id)["state"] not in FINISHED:
                requests.send(self.redis, Requested(job_id, "cancel"))
        except JobNotFoundError:
            return True
        if not wait_until(lambda: history.record(job_id)["state"] in FINISHED, CLEANUP_S - 10):
            return False
        removal.discard(JobCatalog(self.redis, self.storage), history.record(job_id))
        return True


def usable_gpus(node: NodeRecord) -> list[int]:
    """The positions of the cards that the node does not withhold."""
    withheld = node["info"].get("withheld_gpus", {})
    return [position for position, card in enumerate(node["info"]["gpus"]) if card not in withheld]


def _has_idle_gpu(node: NodeRecord) -> bool:
    return any(node["gpu_used"][position] == 0 for position in usable_gpus(node))


def has_room(node: NodeRecord, ranks: int) -> bool:
    info = node["info"]
    free = info["resources"].get(CPU, 0) - node["used"].get(CPU, 0)
    return bool(free >= ranks * _CPUS * UNIT and node["tasks"] + ranks <= limits.TASKS_PER_NODE)
