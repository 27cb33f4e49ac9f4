"""From killing a rank to the first step of the next attempt."""

import os
import random
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from benchmarks.bench import Bench
from benchmarks.launchers.command import torchrun
from benchmarks.table import Row, Series, faster
from benchmarks.workload import RANKS, Workload, check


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


def measure(bench: Bench) -> list[Row]:
    def sample(launch: Callable[[Workload], AbstractContextManager[object]]) -> float:
        workload = bench.workload("resumable")
        with launch(workload):
            workload.wait_for("saving")
            time.sleep(random.uniform(1, 1.5))  # Anywhere between two saves, so an upload may be under way.
            killed = kill(workload, attempt=1, rank=1)
            elapsed = workload.wait_for("step", attempt=2)["time"] - killed
            workload.stop()
        check_resumed(workload, kills=1)
        return elapsed

    launchers = (partial(bench.fleet().running, max_failures=1), partial(torchrun, restarts=1))
    ours, theirs = bench.rounds(3, *(partial(sample, launch) for launch in launchers))
    return [faster("SIGKILL to first resumed step", Series(ours), Series(theirs, label="torchrun"), 8)]
