"""The autoscaler's node hours against the least possible, and how long jobs wait. All of it is simulated."""

import itertools
import random
import statistics
from dataclasses import replace

from benchmarks.bench import Bench
from benchmarks.simulation.arrivals import HOUR_S, WORKLOADS, Arrival, least_node_seconds, whole_nodes
from benchmarks.simulation.jobs import GPUS_PER_NODE
from benchmarks.table import Row, Series, within
from benchmarks.workload import check
from tests.capacity.simulator import World

_BOOT_S, _MOST_NODES = 120.0, 16


def measure(bench: Bench) -> list[Row]:
    rows = []
    for name, draw in WORKLOADS.items():
        draws = (draw(random.Random(seed), bench.size(5, 1)) for seed in itertools.count())
        (samples,) = bench.rounds(3, lambda draws=draws: _simulate(next(draws)))
        figures = {key: [sample[key] for sample in samples] for key in samples[0]}
        hours = Series(figures["hours"], "node hours")
        rows += [
            within(f"autoscaling {name}", hours, Series(figures["least"], "node hours", "the least possible"), 1.1),
            within(
                f"autoscaling {name}", hours, Series(figures["fixed"], "node hours", "the same, with no rank moved")
            ),
            within(f"autoscaling {name}", hours, Series(figures["work"], "node hours", "the jobs' GPU hours / 8")),
            Row("a job's wait, median", Series(figures["median"], "min")),
            Row("a job's wait, 95th percentile", Series(figures["tail"], "min")),
        ]
    return rows


def _simulate(arrivals: list[Arrival]) -> dict[str, float]:
    world = World(_BOOT_S, max_nodes=_MOST_NODES)
    runs = [world.runs[world.submit(each.run_s, each.at, workers=each.gpus).id] for each in arrivals]
    world.finish()
    check(all(run.job.state == "succeeded" and len(run.starts) == 1 for run in runs), "a job did not run exactly once")
    started = [replace(each, at=run.starts[0]) for each, run in zip(arrivals, runs, strict=True)]
    waits = [(run.at - each.at) / 60 for each, run in zip(arrivals, started, strict=True)]
    uses = [(rank.node, each) for each, run in zip(started, runs, strict=True) for rank in run.job.attempts[0].ranks]
    return {
        "hours": world.node_seconds / HOUR_S,
        "least": least_node_seconds(started, _BOOT_S) / HOUR_S,
        "fixed": least_node_seconds(whole_nodes(uses), _BOOT_S) / HOUR_S,
        "work": sum(each.gpus * each.run_s for each in arrivals) / GPUS_PER_NODE / HOUR_S,
        "median": statistics.median(waits),
        "tail": statistics.quantiles(waits, n=20, method="inclusive")[-1],
    }
