"""What the server adds to a start, how it bears many followers and a long history, and its memory in a download."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import psutil

import fleet
from benchmarks.bench import Bench
from benchmarks.measures.start import stepped_at
from benchmarks.table import Row, Series, within
from benchmarks.workload import ROOT, check
from fleet.model import layout, limits
from fleet.store.jobs import catalog
from fleet.store.jobs.history import FINAL_RECORD
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from tests.harness import until
from tests.harness.secured import Authority
from tests.harness.team import Server, add_users

_FOLLOWERS = """
import sys, threading, fleet

def follow():
    for _ in fleet.get_job(sys.argv[1]).logs(follow=True):
        pass

for _ in range(int(sys.argv[2])):
    threading.Thread(target=follow).start()
threading.Event().wait()
"""
_TICKING = "while echo tick; do sleep 1; done"


class Team:
    """A warm fleet with a server that has TLS."""

    def __init__(self, bench: Bench, *, on_s3: bool = True) -> None:
        self.fleet = bench.fleet(on_s3=on_s3)
        fleet.shutdown()
        self.cluster = self.fleet.cluster
        self.server = bench.enter_context(Server(self.cluster, authority=Authority(self.cluster.folder / "tls")))
        self._tokens = add_users(self.cluster)

    def variables(self, user: str = "ada") -> dict[str, str]:
        return self.server.variables(self._tokens[user])

    def signed_in(self) -> contextlib.AbstractContextManager[object]:
        return mock.patch.dict(os.environ, self.variables())


def measure(bench: Bench) -> list[Row]:
    team = Team(bench)
    with contextlib.chdir(ROOT / "benchmarks/workloads"):
        return [*_starts(bench, team), _download(bench, team)]


def _starts(bench: Bench, team: Team) -> list[Row]:
    def start(signing_in=team.signed_in) -> float:
        with signing_in():
            workload, began = bench.workload("first_step"), time.monotonic()
            team.fleet.run(workload)
        return stepped_at(workload) - began

    def beside_followers() -> float:
        with _followed(team, ticking.id, count):
            return _median_of_five(start)

    start(), start(contextlib.nullcontext)
    through, direct = bench.rounds(51, start, partial(start, contextlib.nullcontext))
    ticking, count = fleet.submit(["sh", "-c", _TICKING], cpus_per_worker=0), bench.size(200, 5)
    crowded, alone = bench.rounds(7, beside_followers, partial(_median_of_five, start))
    ticking.cancel()
    return [
        within(
            "warm submit to first DDP step, through the server", Series(through), Series(direct, label="direct"), 1.5
        ),
        within(f"the same beside {count} followers of a log", Series(crowded), Series(alone, label="with none"), 2),
    ]


def _median_of_five(sample) -> float:
    """They are spread over a second, since the followers all wake when a line is printed."""
    return sorted((time.sleep(0.13), sample())[1] for _ in range(5))[2]


@contextlib.contextmanager
def _followed(team: Team, job_id: str, count: int) -> Iterator[None]:
    """The followers would be on other machines, so they run at the lowest priority."""

    def subscribers() -> int:
        return team.cluster.redis.client.pubsub_numsub(keys.wake(job_id))[0][1]

    before = subscribers()
    command = ["nice", "-n", "19", sys.executable, "-c", _FOLLOWERS, job_id, str(count)]
    with subprocess.Popen(command, env={**os.environ, **team.variables("vera")}) as followers:
        try:
            until(lambda: subscribers() >= before + count, "the followers")
            yield
            check(followers.poll() is None, "the followers ended")
        finally:
            followers.kill()
    team.server.kill(), team.server.start()
    with team.signed_in():
        fleet.submit(["true"]).result()


def _download(bench: Bench, team: Team) -> Row:
    def peak(size: int) -> float:
        team.server.kill(), team.server.start()
        with team.signed_in():
            (folder,) = fleet.get_job(jobs[size].id).download(bench.folder / "download")
        check(Path(folder, "w").stat().st_size == size, "the file has another size")  # Its hash has been checked.
        Path(folder, "w").unlink()
        status = Path(f"/proc/{psutil.Process(team.server.pid).pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * limits.KIB / limits.MIB

    sizes = bench.size((2 * limits.GIB, 768 * limits.MIB), (32 * limits.MIB, 16 * limits.MIB))
    jobs = {size: fleet.submit(["sh", "-c", f"head -c {size} /dev/urandom >$FLEET_CHECKPOINT_DIR/w"]) for size in sizes}
    for job in jobs.values():
        job.result()
    large, small = bench.rounds(3, *(partial(peak, size) for size in sizes))
    name = f"server's peak memory in a download of {limits.size(sizes[0])}"
    return within(name, Series(large, "MiB"), Series(small, "MiB", f"of {limits.size(sizes[1])}:"), 1.1)


def searches(bench: Bench) -> list[Row]:
    def search(team: Team, query: dict[str, object], wanted: int) -> float:
        with team.signed_in():
            began = time.monotonic()
            check(len(fleet.find_jobs(**query)) == wanted, f"{query} found the wrong jobs")
            return time.monotonic() - began

    sizes = bench.size((100_000, 10_000), (1_000, 100))
    teams, rows = [_with_history(bench, size) for size in sizes], []
    for name, query, wanted in (
        ("a word", {"search": "old-42-"}, 1),
        ("an owner's newest 50", {"owner": "ada", "limit": 50}, 50),
    ):
        for team in teams:
            search(team, query, wanted)
        large, small = bench.rounds(9, *(partial(search, team, query, wanted) for team in teams))
        rows.append(
            within(f"search of {sizes[0]:,} jobs for {name}", Series(large), Series(small, label="a tenth:"), 2)
        )
    return rows


def _with_history(bench: Bench, count: int) -> Team:
    """Copies of one real job's record, a minute apart, in a folder."""
    team = Team(bench, on_s3=False)
    with team.signed_in(), contextlib.chdir(ROOT / "benchmarks/workloads"):
        (job := fleet.submit(["true"])).result()
        model = job._record()
    for number in range(1, count):
        times = {key: model[key] - 60 * number for key in ("submitted_at", "finished_at")}
        record = {**model, **times, "id": f"old-{number}-"}
        for key, text in (
            (layout.job(record["id"], FINAL_RECORD), json.dumps(record)),
            (layout.listing(record["id"], record["submitted_at"]), ""),
        ):
            (path := Path(team.cluster.storage, key)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    catalog.update(open_storage(team.cluster.storage), audit=True)
    return team
