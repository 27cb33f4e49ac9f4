"""The time of a DDP step, with torchrun against itself to show the noise."""

import contextlib
import os
import random
import statistics
from collections.abc import Callable

from benchmarks.bench import Bench
from benchmarks.launchers.command import torchrun
from benchmarks.table import Row, Series, Target, ratios, within
from benchmarks.workload import RANKS, Workload, check

QUIET = Target("noise within 3%", least=0.97, most=1.03)


def measure(bench: Bench) -> list[Row]:
    fleet, bursts = bench.fleet(), bench.size(60, 3)

    def all_sides() -> list[float]:
        sides = [bench.workload("steps", bursts=bursts, steps=10) for _ in range(3)]
        return in_turns(sides, [fleet.running, torchrun, torchrun], bursts)

    ours, theirs, again = zip(*bench.rounds(3, all_sides)[0], strict=True)
    peer, control = Series(theirs, label="torchrun"), Series(again, label="torchrun")
    return [
        within("DDP step time", Series(ours), peer, 1.03),
        Row("DDP step time, A/A control", None, control, ratios(control, peer), QUIET),
    ]


def in_turns(sides: list[Workload], launchers: list[Callable], bursts: int) -> list[float]:
    """Each side's step time. They run at once and take turns, since the machine's speed drifts by more than 3%."""
    with contextlib.ExitStack() as stack:
        pipes = [[_pipe(stack, side, rank) for rank in range(RANKS)] for side in sides]
        for side, launch in zip(sides, launchers, strict=True):
            stack.enter_context(launch(side))
        for burst in range(bursts + 1):
            for turn in random.sample(range(len(sides)), len(sides)):
                for pipe in pipes[turn]:
                    os.write(pipe, b".")
                if burst < bursts:
                    sides[turn].wait_for("burst", number=burst, rank=0)
    digests = {entry["digest"] for side in sides for entry in side.from_every_rank("trained")}
    check(len(digests) == 1, "the final weights differ between ranks or runs")
    # The first burst shares the machine with the other sides' starts.
    return [statistics.fmean(entry["each_s"] for entry in side.entries("burst", rank=0)[1:]) for side in sides]


def _pipe(stack: contextlib.ExitStack, side: Workload, rank: int) -> int:
    os.mkfifo(path := side.folder / f"turns{rank}")
    stack.callback(os.close, pipe := os.open(path, os.O_RDWR))
    return pipe
