"""The step time of a Trial class against the same loop written by hand, and that against itself to show the noise."""

import functools

from benchmarks.bench import Bench
from benchmarks.measures.step import QUIET, in_turns
from benchmarks.table import Row, Series, ratios, within


def measure(bench: Bench) -> list[Row]:
    running, bursts = functools.partial(bench.fleet().running, cpus_per_worker=0.25), bench.size(150, 3)

    def all_sides() -> list[float]:
        sides = [bench.workload("loops", bursts=bursts, steps=20, trial=trial) for trial in (True, False, False)]
        return in_turns(sides, [running] * 3, bursts)

    ours, theirs, again = zip(*bench.rounds(3, all_sides)[0], strict=True)
    peer, control = Series(theirs, label="by hand"), Series(again, label="by hand")
    return [
        within("a Trial's step time", Series(ours), peer, 1.03),
        Row("a Trial's step time, A/A control", None, control, ratios(control, peer), QUIET),
    ]
