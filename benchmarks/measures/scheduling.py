"""How well the core fills a large fleet, and what a decision costs it. Only its CPU time is real."""

import gc
import itertools
import statistics

from benchmarks.bench import Bench
from benchmarks.simulation import fifo
from benchmarks.simulation.core import Simulation
from benchmarks.simulation.jobs import GANG, Work, busy_share, draw
from benchmarks.table import Row, Series, Target, within

_NODES, _JOBS = 100, 1000
"""Of a small fleet. The large one has the nodes and the jobs of all the small ones together."""


def measure(bench: Bench) -> list[Row]:
    parts, seeds = bench.size(10, 2), itertools.count()
    nodes = parts * _NODES

    def sample() -> tuple[dict[str, float], dict[str, float]]:
        """The machine's speed drifts, so half of the small fleets run before the large one, and half after."""
        queues = [draw(_JOBS, next(seeds)) for _ in range(parts)]
        work = [job for queue in queues for job in queue]
        small = [_simulate(queue, _NODES)[1:] for queue in queues[::2]]
        starts, cpu_s, completions = _simulate(work, nodes)
        small += [_simulate(queue, _NODES)[1:] for queue in queues[1::2]]
        plain = fifo.schedule(work, nodes)
        delay_s = max(ours - theirs for ours, theirs in zip(starts, plain, strict=True))
        return (
            {**_figures(work, starts, nodes), "delay": delay_s / 3600, "cost": cpu_s / completions},
            {**_figures(work, plain, nodes), "cost": sum(s for s, _ in small) / sum(count for _, count in small)},
        )

    (samples,) = bench.rounds(1, sample)

    def sides(name: str, unit: str, label: str = "FIFO") -> tuple[Series, Series]:
        ours, theirs = ([side[name] for side in each] for each in zip(*samples, strict=True))
        return Series(ours, unit), Series(theirs, unit, label)

    busy = f"GPUs busy while work waits, {nodes:,} simulated nodes and {parts * _JOBS:,} jobs"
    return [
        Row(busy, *sides("busy", "%"), target=Target("at least 95%", least=95)),
        Row("mean wait", *sides("mean", "h")),
        Row(f"mean wait of a {GANG}-GPU gang", *sides("gangs", "h")),
        Row("longest wait", *sides("longest", "h")),
        Row("worst delay of any job against FIFO", Series([ours["delay"] for ours, _ in samples], "h")),
        within(f"core's CPU a completion, {nodes:,} nodes", *sides("cost", "s", f"{_NODES} nodes:"), 2),
    ]


def _simulate(work: list[Work], nodes: int) -> tuple[list[float], float, int]:
    gc.collect()  # So that no fleet pays for the last one's garbage.
    simulation = Simulation(work, nodes)
    return simulation.run(), simulation.cpu_s, simulation.completions


def _figures(work: list[Work], starts: list[float], nodes: int) -> dict[str, float]:
    hours = [start / 3600 for start in starts]
    return {
        "busy": busy_share(work, starts, nodes),
        "mean": statistics.mean(hours),
        "gangs": statistics.mean(wait for job, wait in zip(work, hours, strict=True) if job.gpus == GANG),
        "longest": max(hours),
    }
