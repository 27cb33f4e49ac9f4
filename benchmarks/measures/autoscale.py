"""The autoscaler's node hours against the least possible, and how long jobs wait. All of it is simulated."""

import itertools
import random
import statistics
from dataclasses import replace

from benchmarks.bench import Bench
from benchmarks.simulation.arrivals import HOUR_S, WORKLOADS, Arrival, least_node_seconds, sweeps, whole_nodes
from benchmarks.simulation.jobs import GPUS_PER_NODE
from benchmarks.table import Row, Series, within
from benchmarks.workload import check
from tests.capacity.simulator import World

_BOOT_S, _MOST_NODES = 120.0, 16


def measure(bench: Bench) -> list[Row]:
    rows = []
    cases = [(name, draw, None) for name, draw in WORKLOADS.items()]
    after_sweeps = 1 + list(WORKLOADS.values()).index(sweeps)
    cases.insert(after_sweeps, ("the same sweeps, saving every 3 minutes, with `consolidate`", sweeps, 180.0))
    for name, draw, saves_every_s in cases:
        draws = (draw(random.Random(seed), bench.size(5, 1)) for seed in itertools.count())
        (samples,) = bench.rounds(3, lambda draws=draws, every=saves_every_s: _simulate(next(draws), every))
        figures = {key: [sample[key] for sample in samples] for key in samples[0]}
        hours = Series(figures["hours"], "node hours")
        title, least = f"autoscaling {name}", Series(figures["least"], "node hours", "the least possible")
        fixed = Series(figures["fixed"], "node hours", "the same, with no rank moved")
        rows += [
            within(title, hours, least, 1.1),
            *([] if saves_every_s else [within(title, hours, fixed)]),
            within(title, hours, Series(figures["work"], "node hours", "the jobs' GPU hours / 8")),
            *([Row("moves for each job", Series(figures["moves"], ""))] if saves_every_s else []),
            Row("a job's wait, median", Series(figures["median"], "min")),
            Row("a job's wait, 95th percentile", Series(figures["tail"], "min")),
        ]
    return rows


def _simulate(arrivals: list[Arrival], saves_every_s: float | None) -> dict[str, float]:
    world = World(_BOOT_S, max_nodes=_MOST_NODES, consolidate=bool(saves_every_s))
    runs = [world.runs[world.submit(each.run_s, each.at, saves_every_s, workers=each.gpus).id] for each in arrivals]
    world.finish()
    moves = statistics.fmean(len(run.starts) - 1 for run in runs)
    check(all(run.job.state == "succeeded" for run in runs), "a job did not succeed")
    check(bool(moves) == bool(saves_every_s), "jobs were to move with `consolidate`, and only then")
    started = [replace(each, at=run.starts[0]) for each, run in zip(arrivals, runs, strict=True)]
    waits = [(run.at - each.at) / 60 for each, run in zip(arrivals, started, strict=True)]
    uses = [(rank.node, each) for each, run in zip(started, runs, strict=True) for rank in run.job.attempts[0].ranks]
    return {
        "hours": world.node_seconds / HOUR_S,
        "least": least_node_seconds(started, _BOOT_S) / HOUR_S,
        "fixed": least_node_seconds(whole_nodes(uses), _BOOT_S) / HOUR_S,
        "work": sum(each.gpus * each.run_s for each in arrivals) / GPUS_PER_NODE / HOUR_S,
        "moves": moves,
        "median": statistics.median(waits),
        "tail": statistics.quantiles(waits, n=20, method="inclusive")[-1],
    }
