"""From killing a rank to the first step of the next attempt."""

import os
import random
import signal
import time
from functools import partial

from benchmarks.bench import FLEET, FLOOR, TORCHRUN, Bench, Launch
from benchmarks.table import Row, faster, within
from benchmarks.workload import RANKS, Workload, check


def wait_for_a_checkpoint(workload: Workload) -> None:
    """Ray counts one only at its next poll, which has come for the first by the time of the third."""
    moment = 0.0
    for _ in range(3):
        moment = workload.wait_for("saved", after=moment, rank=0)["time"]


def kill(workload: Workload, attempt: int, rank: int) -> float:
    """Returns the time of the kill."""
    pid = workload.wait_for("started", attempt=attempt, rank=rank)["pid"]
    moment = time.monotonic()
    os.kill(pid, signal.SIGKILL)
    return moment


def check_resumed(workload: Workload, kills: int) -> None:
    """Each kill cost one attempt, and every rank came back with weights that had been saved."""
    saved = {(entry["step"], entry["digest"]) for entry in workload.entries("saving")}
    resumed = [entry for entry in workload.entries("started") if entry["attempt"] > 1]
    check(len(resumed) == kills * RANKS, f"{kills} kills led to {len(resumed)} restarted ranks")
    for entry in resumed:
        check((entry["step"], entry["digest"]) in saved, f"a rank did not resume from a checkpoint: {entry}")


def time_to_resume(bench: Bench, launch: Launch) -> float:
    workload = bench.workload("resumable")
    with launch(workload, max_failures=1):
        wait_for_a_checkpoint(workload)
        time.sleep(random.uniform(1, 1.5))  # Anywhere between two saves, so an upload may be under way.
        killed = kill(workload, attempt=1, rank=1)
        elapsed = workload.wait_for("step", attempt=2)["time"] - killed
        workload.stop()
    check_resumed(workload, kills=1)
    return elapsed


def measure(bench: Bench) -> list[Row]:
    took = bench.compare(5, partial(time_to_resume, bench), bench.launchers())
    name, ours = "SIGKILL to first resumed step", took.pop(FLEET)
    return [
        within(name, ours, took.pop(FLOOR), 1.4),
        *(faster(name, ours, peer, {TORCHRUN: 20}.get(label)) for label, peer in took.items()),
    ]
