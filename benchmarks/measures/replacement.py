"""Replacing a rank while its peer lives, beside a bare regrouping, torchft and Fleet's own restart."""

import contextlib
import itertools
import os
import random
import signal
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.bench import FLEET, Bench, Launch
from benchmarks.launchers.command import standalone
from benchmarks.measures.step import QUIET, in_turns
from benchmarks.table import Row, Series, Target, faster, ratios, within
from benchmarks.workload import RANKS, ROOT, Workload, check

BARE, TORCHFT, RESTART = "bare regrouping", "torchft", "Fleet's restart"

_SHORT, _LONG = 1024, 16384
"""The rows in a rank's batch, for steps of about 10 ms and of about 150 ms."""


@dataclass(frozen=True)
class Side:
    launch: Launch
    name: str
    config: dict[str, object]


def _sides(bench: Bench) -> dict[str, Side]:
    fleet = bench.fleet()
    return {
        FLEET: Side(fleet.running, "recoverable", {}),
        BARE: Side(standalone, "regrouping", {"side": "bare"}),
        TORCHFT: Side(standalone, "regrouping", {"side": "torchft"}),
        RESTART: Side(partial(fleet.running, keep_checkpoints=3), "resumable", {}),
    }


@contextlib.contextmanager
def _training(bench: Bench, side: Side, kills: int, rows: int) -> Iterator[Workload]:
    workload = bench.workload(side.name, rows=rows, **side.config)
    # Fleet sends the current folder.
    with contextlib.chdir(ROOT / "benchmarks/workloads"), side.launch(workload, max_failures=kills):
        _next_whole_step(workload, 0)
        yield workload
        workload.stop()
    if side.name == "recoverable":
        check(len(workload.entries("started")) == RANKS + kills, "a rank that was not killed has been started again")
        check(len({entry["digest"] for entry in workload.from_every_rank("trained")}) == 1, "the weights differ")


def _kill(workload: Workload, rank: int) -> tuple[float, dict[str, Any]]:
    """Returns the time of the kill, and the first step that all ranks take after it."""
    pid, killed = workload.entries("started", rank=rank)[-1]["pid"], time.monotonic()
    os.kill(pid, signal.SIGKILL)
    return killed, _next_whole_step(workload, workload.wait_for("started", after=killed, rank=rank)["time"])


def _next_whole_step(workload: Workload, after: float) -> dict[str, Any]:
    while (entry := workload.wait_for("step", after=after)).get("ranks", RANKS) < RANKS:
        after = entry["time"]
    return entry


def pause(bench: Bench) -> list[Row]:
    def sample(side: Side) -> float:
        pauses = []
        with _training(bench, side, RANKS * 2, _SHORT) as workload:
            for rank in [*range(RANKS)] * 2:
                time.sleep(random.uniform(1.5, 2))
                killed, step = _kill(workload, rank)
                pauses.append(step["time"] - killed)
        return sum(pauses) / len(pauses)

    took = bench.compare(5, sample, _sides(bench))
    name, ours = "SIGKILL to the next step of all ranks", took.pop(FLEET)
    return [within(name, ours, took.pop(BARE), 2), *(faster(name, ours, peer) for peer in took.values())]


def step_time(bench: Bench) -> list[Row]:
    fleet, rows = bench.fleet(), []
    for size, bursts, steps in ((_LONG, bench.size(40, 2), 3), (_SHORT, bench.size(60, 2), 10)):

        def all_sides(size: int = size, bursts: int = bursts, steps: int = steps) -> list[float]:
            options = {"bursts": bursts, "steps": steps, "rows": size}
            sides = [bench.workload("steps", **options, recoverable=number == 0) for number in range(3)]
            return in_turns(sides, [partial(fleet.running, cpus_per_worker=0)] * 3, bursts)

        ours, plain, again = zip(*bench.rounds(3, all_sides)[0], strict=True)
        peer, control = Series(plain, label="plain DDP"), Series(again, label="plain DDP")
        name = f"a healthy step of {size} rows"
        rows += [
            within(name, Series(ours), peer, 1.02),
            Row(f"{name}, A/A control", None, control, ratios(control, peer), QUIET),
        ]
    return rows


def goodput(bench: Bench) -> list[Row]:
    sides, rows = _sides(bench), []
    del sides[BARE]
    for period_s, kills, least in ((bench.size(30, 4), 3, 98.5), (bench.size(15, 3), 4, 97)):
        found = bench.rounds(1, *(partial(_churn, bench, side, period_s, kills) for side in sides.values()))
        kinds = (
            (f"goodput, a rank killed every {period_s} s", "%", Target(f"at least {least}%", least=least)),
            ("the same, with each side's work between steps counted as part of them", "%", None),
            (f"batches lost or run again in those {kills} kills", "batches", None),
        )
        for at, (name, unit, goal) in enumerate(kinds):
            ours, *peers = (
                Series([each[at] for each in of], unit, label) for label, of in zip(sides, found, strict=True)
            )
            rows += [Row(name, ours, peer, target=None if number else goal) for number, peer in enumerate(peers)]
    return rows


def _churn(bench: Bench, side: Side, period_s: float, kills: int) -> tuple[float, float, float]:
    """The share of the time in steps that are kept, without and with the usual gap; and the batches that are not.

    The clock starts at the first step, since only Fleet's sides start warm.
    """
    with _training(bench, side, kills, _LONG) as workload:
        began = workload.entries("step")[0]["began"]
        for number in range(kills):
            time.sleep(max(0, began + (number + 0.5) * period_s - time.monotonic()))
            _kill(workload, number % RANKS)
        time.sleep(max(0, began + kills * period_s - time.monotonic()))
    steps = workload.entries("step")
    wall_s = steps[-1]["time"] - began
    if side.config.get("side") == "torchft":  # Every rank that takes part in a step notes it, with its commit.
        share = 100 * sum(entry["time"] - entry["began"] for entry in steps) / RANKS / wall_s
        return share, share, sum(RANKS - ranks for ranks in {e["step"]: e["ranks"] for e in steps}.values())
    kept: list[float] = []
    undone = 0
    for entry in steps:
        check(entry["step"] <= len(kept) + 1, f"step {len(kept) + 1} was skipped")
        # A step that runs again replaces its earlier run, and undoes all that came after that.
        undone += len(kept) + 1 - entry["step"]
        kept[entry["step"] - 1 :] = [entry["time"] - entry["began"]]
    gap_s = statistics.median(after["began"] - before["time"] for before, after in itertools.pairwise(steps))
    return 100 * sum(kept) / wall_s, 100 * (sum(kept) + gap_s * (len(kept) - 1)) / wall_s, RANKS * undone
