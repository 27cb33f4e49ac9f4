"""What lists and pages cost with a long history and a large job, against a tenth of each."""

import contextlib
import http.client
import json
import os
import subprocess
import time
from collections.abc import Callable
from functools import partial

import fleet
from benchmarks.bench import Bench
from benchmarks.table import Row, Series, within
from benchmarks.workload import ROOT, check
from fleet.model import layout, limits
from fleet.store.jobs import catalog, recovery
from fleet.store.jobs.history import FINAL_RECORD
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from tests.harness import Process, until
from tests.harness.cluster import FLEET
from tests.harness.processes import free_port

_LINES_A_GIB = 2**23
_REPEATS = 5


class Site:
    """A fleet with its history, and its dashboard."""

    def __init__(self, bench: Bench, share: float) -> None:
        self.jobs, self.points, self.lines = (int(share * whole) for whole in (10_000, 1_000_000, _LINES_A_GIB))
        self._cluster = cluster = bench.fleet().cluster
        self._add_jobs()
        workload = bench.workload("chatter", bulk={"points": self.points, "lines": self.lines, "mib_per_s": 16})
        with contextlib.chdir(ROOT / "benchmarks/workloads"):
            job = fleet.submit(workload.command("fleet"))
        check(job.wait(1200) == "succeeded" and not job.status()["warnings"], "the large job failed, or lost lines")
        self.id, self._port = job.id, free_port()
        until(lambda: not cluster.redis.client.exists(keys.UNCOMPACTED, keys.feed("log", job.id)), "compaction", 600)
        fleet.shutdown()
        self._token = os.urandom(16).hex()
        variables = {**os.environ, **cluster.env, "FLEET_UI_TOKEN": self._token}
        ui = Process([*FLEET, "ui", "--port", self._port], cluster.folder / "ui.log", variables)
        bench.callback(ui.start().kill)
        ui.wait_until(self._answers, "the dashboard")
        self.old_page = None
        for _ in range(self.jobs * 9 // 10 // 50):
            self.old_page = self.get(f"jobs?before={self.old_page}" if self.old_page else "jobs")["next"]
        self.middle = f"{int(self.get(f'log?id={self.id}')['after'].partition('.')[0]) // 2}.0"

    def get(self, route: str) -> dict:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("GET", f"/api/{route}", headers={"Authorization": f"Bearer {self._token}"})
            reply = connection.getresponse()
            check(reply.status == 200, f"{route} answered {reply.status}")
            return json.load(reply)

    def command(self, *words: str) -> str:
        environment = {**os.environ, **self._cluster.env}
        return subprocess.run([*FLEET, *words], env=environment, check=True, capture_output=True, text=True).stdout

    def _answers(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(self.get("fleet"))
        return False

    def _add_jobs(self) -> None:
        """Copies of one real job's record, a minute apart. Redis has the newest, as it would after running them."""
        with contextlib.chdir(ROOT / "benchmarks/workloads"):
            (job := fleet.submit(["true"])).result()
        model, storage, objects, records = job._record(), open_storage(self._cluster.storage), {}, []
        for number in range(self.jobs - 2, 0, -1):
            times = {key: model[key] - 60 * number for key in ("submitted_at", "finished_at")}
            records.append(record := {**model, **times, "id": f"old-{number}"})
            objects[layout.job(record["id"], FINAL_RECORD)] = json.dumps(record).encode()
            objects[layout.listing(record["id"], record["submitted_at"])] = b""
        storage.put_all(objects)
        catalog.update(storage, audit=True)
        for record in records[-limits.RECENT_JOBS :]:
            recovery.restore(self._cluster.redis.client, storage, record)
        # Or the smaller history's oldest page would come from Redis, and the larger one's from storage.
        self._cluster.redis.client.zremrangebyrank(keys.JOBS, 0, min(self.jobs, limits.RECENT_JOBS) // 5)


def _last_line(site: Site, text: str) -> bool:
    return f"{site.lines - 1} " in text


_VIEWS: dict[str, Callable[[Site], bool]] = {
    "`fleet jobs`": lambda site: site.id in site.command("jobs"),
    "`fleet jobs --search`": lambda site: site.id in site.command("jobs", "--search", site.id),
    "`fleet why`": lambda site: "job succeeded" in site.command("why", site.id),
    "`fleet logs --tail 200`": lambda site: _last_line(site, site.command("logs", site.id, "--tail", "200")),
    "the newest page of jobs": lambda site: site.get("jobs")["jobs"][0]["id"] == site.id,
    "an old page of jobs": lambda site: site.get(f"jobs?before={site.old_page}")["jobs"][0]["id"].startswith("old-"),
    "a job's story": lambda site: site.get(f"story?id={site.id}")["story"][-1]["text"] == "job succeeded",
    "its curves": lambda site: f"[{site.points - 1}," in json.dumps(site.get(f"curves?id={site.id}")),
    "the end of its log": lambda site: _last_line(site, str(site.get(f"log?id={site.id}&rank=0")["lines"][-1])),
    "the middle of its log": lambda site: len(site.get(f"log?id={site.id}&before={site.middle}")["lines"]) == 200,
    "its profile": lambda site: site.get(f"profile?id={site.id}")["ranks"][0]["final"],
}


def measure(bench: Bench) -> list[Row]:
    def sample(name: str, site: Site) -> float:
        began = time.monotonic()
        check(all(_VIEWS[name](site) for _ in range(_REPEATS)), f"{name} showed the wrong thing")
        return (time.monotonic() - began) / _REPEATS

    bench.variables["FLEET_LOG_MIB_PER_S"] = 1000
    sites, rows = [Site(bench, bench.size(1, 0.1) * share) for share in (1, 0.1)], []
    for name in _VIEWS:
        large, small = bench.rounds(5, *(partial(sample, name, site) for site in sites))
        rows.append(within(f"{name}, long history", Series(large), Series(small, label="a tenth:"), 2))
    return rows
