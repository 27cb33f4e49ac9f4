"""One command, from its start to its exit, with nothing running beforehand."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.bench import FLEET, FLOOR, RAY, RAY_TUNED, TORCHRUN, Bench, Launch
from benchmarks.launchers.command import cold_fleet, torchrun
from benchmarks.launchers.floor import Floor
from benchmarks.measures.start import stepped_at
from benchmarks.table import Row, faster, within
from benchmarks.workload import Workload


def measure(bench: Bench) -> list[Row]:
    def sample(launch: Launch, ddp: bool = True) -> float:
        workload, began = bench.workload("first_step", ddp=ddp), time.monotonic()
        with launch(workload):
            pass
        elapsed = time.monotonic() - began
        stepped_at(workload)
        return elapsed

    @contextlib.contextmanager
    def cold_ray(workload: Workload, *, tuned: bool) -> Iterator[None]:
        with contextlib.closing(bench.ray()) as ray, ray.running(workload, tuned=tuned):
            yield

    @contextlib.contextmanager
    def cold_floor(workload: Workload) -> Iterator[None]:
        with Floor() as floor, floor.running(workload):
            yield

    commands: dict[str, Launch] = {FLEET: cold_fleet, TORCHRUN: torchrun}
    rays = {RAY: partial(cold_ray, tuned=False), RAY_TUNED: partial(cold_ray, tuned=True)}
    took = bench.compare(3, sample, {**commands, FLOOR: cold_floor, **rays})
    reduced = bench.compare(5, partial(sample, ddp=False), commands)
    name, ours = "cold `fleet run`, start to exit", took.pop(FLEET)
    return [
        within(name, ours, took.pop(FLOOR)),
        *(faster(name, ours, peer, {TORCHRUN: 1}.get(label)) for label, peer in took.items()),
        faster("the same, with only an all-reduce", reduced[FLEET], reduced[TORCHRUN], 1),
    ]
