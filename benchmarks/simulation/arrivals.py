"""Days of jobs that arrive at a pool, and the fewest node hours in which they could have been run."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from benchmarks.simulation.jobs import GPUS_PER_NODE

HOUR_S, DAY_S = 3600, 86400


@dataclass(frozen=True)
class Arrival:
    at: float
    gpus: int
    run_s: float


def _lognormal(chance: random.Random, median_s: float) -> float:
    return chance.lognormvariate(math.log(median_s), 0.75)


def _times(chance: random.Random, days: int, each_day: int, hours: tuple[int, int] = (0, 24)) -> list[float]:
    return sorted(day * DAY_S + chance.uniform(*hours) * HOUR_S for day in range(days) for _ in range(each_day))


def gangs(chance: random.Random, days: int) -> list[Arrival]:
    sizes = [8, 8, 16, 32, 64]
    return [Arrival(at, chance.choice(sizes), _lognormal(chance, 3 * HOUR_S)) for at in _times(chance, days, 10)]


def team(chance: random.Random, days: int) -> list[Arrival]:
    sizes = [1] * 10 + [2] * 3 + [4] * 2 + [8] * 4 + [32]
    return [Arrival(at, chance.choice(sizes), _lognormal(chance, HOUR_S)) for at in _times(chance, days, 100, (9, 18))]


def sweeps(chance: random.Random, days: int) -> list[Arrival]:
    return [Arrival(at, 1, _lognormal(chance, HOUR_S / 2)) for at in _times(chance, days, 2) for _ in range(200)]


def short(chance: random.Random, days: int) -> list[Arrival]:
    return [Arrival(at, 8, _lognormal(chance, 300)) for at in _times(chance, days, 40)]


WORKLOADS: dict[str, Callable[[random.Random, int], list[Arrival]]] = {
    "gangs of 1 to 8 nodes, for 3 hours": gangs,
    "a team's day, of 1 to 32 GPUs, for 1 hour": team,
    "sweeps of 200 one-GPU trials, for 30 minutes": sweeps,
    "one node now and then, for 5 minutes": short,
}


def whole_nodes(uses: Iterable[tuple[str, Arrival]]) -> list[Arrival]:
    """Take each run with each of its nodes, and give each stretch in which a node had work as one run that fills it."""
    stretches: list[Arrival] = []
    last = None
    for node, run in sorted(uses, key=lambda use: (use[0], use[1].at)):
        if node == last and run.at <= (earlier := stretches[-1]).at + earlier.run_s:
            stretches[-1] = replace(earlier, run_s=max(earlier.run_s, run.at + run.run_s - earlier.at))
        else:
            stretches.append(replace(run, gpus=GPUS_PER_NODE))
        last = node
    return stretches


def least_node_seconds(runs: Iterable[Arrival], boot_s: float) -> float:
    """What an autoscaler would pay that knew the future, and could move running ranks for nothing.

    `runs` say when each job really started. At each moment, it needs the GPUs in use divided by a node's, rounded up.
    Its Nth node boots once, and through each gap in which fewer than N are needed either stays or boots again,
    whichever is cheaper. No autoscaler can run the same jobs at the same times for less.
    """
    changes: Counter[float] = Counter()
    for run in runs:
        changes[run.at] += run.gpus
        changes[run.at + run.run_s] -= run.gpus
    total, gpus, needed_until = 0.0, 0, dict[int, float]()
    for start, end in itertools.pairwise(sorted(changes)):
        gpus += changes[start]
        for node in range(math.ceil(gpus / GPUS_PER_NODE)):
            total += min(boot_s, start - needed_until.get(node, -math.inf)) + end - start
            needed_until[node] = end
    return total
