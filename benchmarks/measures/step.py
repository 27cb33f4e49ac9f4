"""The time of a DDP step, with torchrun against itself to show the noise."""

import contextlib
import os
import random
import statistics

from benchmarks.bench import Bench
from benchmarks.launchers.command import torchrun
from benchmarks.table import Row, Series, Target, ratios, within
from benchmarks.workload import RANKS, Workload, check


def measure(bench: Bench) -> list[Row]:
    fleet, bursts = bench.fleet(), bench.size(60, 3)

    def all_sides() -> list[float]:
        """The three run at once and take turns, since the machine's speed drifts by more than the target allows."""
        sides = [bench.workload("steps", bursts=bursts, steps=10) for _ in range(3)]
        with contextlib.ExitStack() as stack:
            pipes = [[_pipe(stack, side, rank) for rank in range(RANKS)] for side in sides]
            for running in (fleet.running(sides[0]), torchrun(sides[1]), torchrun(sides[2])):
                stack.enter_context(running)
            for burst in range(bursts + 1):
                for turn in random.sample(range(3), 3):
                    for pipe in pipes[turn]:
                        os.write(pipe, b".")
                    if burst < bursts:
                        sides[turn].wait_for("burst", number=burst, rank=0)
        digests = {entry["digest"] for side in sides for entry in side.from_every_rank("trained")}
        check(len(digests) == 1, "the final weights differ between ranks or runs")
        # The first burst shares the machine with the other sides' starts.
        return [statistics.fmean(entry["each_s"] for entry in side.entries("burst", rank=0)[1:]) for side in sides]

    ours, theirs, again = zip(*bench.rounds(3, all_sides)[0], strict=True)
    peer, control = Series(theirs, label="torchrun"), Series(again, label="torchrun")
    quiet = Target("noise within 3%", least=0.97, most=1.03)
    return [
        within("DDP step time", Series(ours), peer, 1.03),
        Row("DDP step time, A/A control", None, control, ratios(control, peer), quiet),
    ]


def _pipe(stack: contextlib.ExitStack, side: Workload, rank: int) -> int:
    os.mkfifo(path := side.folder / f"turns{rank}")
    stack.callback(os.close, pipe := os.open(path, os.O_RDWR))
    return pipe
