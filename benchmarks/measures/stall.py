"""How long `save_state` holds training up, against the one copy that it must make, and against torch's `async_save`."""

import itertools
import shutil

from benchmarks.bench import Bench
from benchmarks.launchers.fleet import Fleet
from benchmarks.table import Row, Series, within
from benchmarks.workload import RANKS, TIMEOUT_S, check
from fleet.client.job import Job
from fleet.system import files
from tests.harness import until


def measure(bench: Bench) -> list[Row]:
    ours = bench.fleet()
    small, large = bench.size(256, 16), bench.size(2560, 64)
    return [
        *_stalls(bench, ours, small, ranks=1, sharded=False),
        *_stalls(bench, ours, large, ranks=RANKS, sharded=True),
        *_stalls(bench, ours, small, ranks=RANKS, sharded=True),
        *_stalls(bench, ours, small, ranks=RANKS, sharded=False),
    ]


def _stalls(bench: Bench, ours: Fleet, size: int, *, ranks: int, sharded: bool) -> list[Row]:
    tensors = 32 if size <= 256 else 160
    workload = bench.workload("stall", mebibytes=size, tensors=tensors, sharded=sharded)
    numbers, committed = itertools.count(), []

    def sample(way: str) -> float:
        with files.replacing(workload.folder / f"order{(number := next(numbers))}") as order:
            order.write_text(way)
        stalls = [workload.wait_for("saved", number=number, rank=rank)["stall"] for rank in range(ranks)]
        shutil.rmtree(workload.folder / f"dcp{number}", ignore_errors=True)
        if way == "ASYNC":
            before = committed[-1][0] if committed else None
            until(lambda: (found := job.checkpoints()) and found[-1]["id"] != before, "the commit", TIMEOUT_S)
            committed.append((job.checkpoints()[-1]["id"], number))
        return max(stalls)

    ways = {"": "ASYNC", "a copy into touched memory": "copy", "`async_save`": "async_save", "snapshot": "MEMORY"}
    with ours.running(workload, workers=ranks, keep_checkpoints=1) as job:
        first = sample("ASYNC")
        for way in ("copy", "async_save", "MEMORY", "MEMORY"):  # Untimed: each gets its memory.
            bench.settle(), sample(way)
        took = bench.compare(9 if size <= 256 else 3, sample, ways)
        workload.stop()
    check(_first_weight(job, size, tensors) == {committed[-1][1]}, "the stored weights are not those saved")
    held = "on one rank" if ranks == 1 else f"{'sharded over' if sharded else 'replicated on'} {ranks} ranks"
    name, floor = f"{size} MiB {held}", took["a copy into touched memory"]
    return [
        within(f"`save_state` stall, {name}", took[""], floor, 1.5),
        within(f"`save_state` stall, {name}", took[""], took["`async_save`"], 1),
        within("the same as a snapshot", took["snapshot"].named(""), floor, 1.5),
        within("the same in a job's first save", Series([first]), Series([floor.median], label=floor.label)),
    ]


def _first_weight(job: Job, size: int, tensors: int) -> set[float]:
    import torch

    from fleet.train.torch import load_state

    model = torch.nn.Sequential(*(torch.nn.Linear(1024, size * 256 // tensors, bias=False) for _ in range(tensors)))
    load_state(job.checkpoint(), model=model)
    return set(model[0].weight.unique().tolist())
