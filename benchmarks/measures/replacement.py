"""Replacing a rank while its peer lives, beside a bare regrouping, torchft and Fleet's own restart."""

import contextlib
import os
import random
import signal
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
        shares, lost = (
            {
                label: Series([each[at] for each in samples], unit, label)
                for label, samples in zip(sides, found, strict=True)
            }
            for at, unit in enumerate(("%", "batches"))
        )
        name, goal = f"goodput, a rank killed every {period_s} s", Target(f"at least {least}%", least=least)
        ours = shares.pop(FLEET)
        rows += [Row(name, ours, peer, target=None if at else goal) for at, peer in enumerate(shares.values())]
        ours = lost.pop(FLEET)
        rows += [Row(f"batches lost or run again in {kills} kills", ours, peer) for peer in lost.values()]
    return rows


def _churn(bench: Bench, side: Side, period_s: float, kills: int) -> tuple[float, float]:
    """The share of the ranks' time that goes into steps which are kept, and how many finished batches are not kept.

    The clock starts at the first step, since only Fleet's sides start warm. It does not count a step's commit.
    """
    with _training(bench, side, kills, _LONG // 4) as workload:
        began = workload.entries("step")[0]["began"]
        for number in range(kills):
            time.sleep(max(0, began + (number + 0.5) * period_s - time.monotonic()))
            _kill(workload, number % RANKS)
        time.sleep(max(0, began + kills * period_s - time.monotonic()))
    steps = workload.entries("step")
    wall_s = steps[-1]["time"] - began
    if side.config.get("side") == "torchft":  # Every rank that takes part in a step notes it.
        worked_s = sum(entry["time"] - entry["began"] for entry in steps) / RANKS
        return 100 * worked_s / wall_s, sum(RANKS - ranks for ranks in {e["step"]: e["ranks"] for e in steps}.values())
    kept: list[float] = []
    undone = 0
    for entry in steps:
        check(entry["step"] <= len(kept) + 1, f"step {len(kept) + 1} was skipped")
        # A step that runs again replaces its earlier run, and undoes all that came after that.
        undone += len(kept) + 1 - entry["step"]
        kept[entry["step"] - 1 :] = [entry["time"] - entry["began"]]
    return 100 * sum(kept) / wall_s, RANKS * undone
