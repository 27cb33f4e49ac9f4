"""From submitting a job to its first DDP step."""

import contextlib
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.bench import FLEET, FLOOR, RAY, TORCHRUN, Bench, Launch
from benchmarks.table import Row, faster, within
from benchmarks.workload import RANKS, ROOT, Workload, check


def stepped_at(workload: Workload) -> float:
    """When the last rank had made its step."""
    entries = workload.from_every_rank("stepped")
    check(all(entry["mean"] == (RANKS + 1) / 2 for entry in entries), f"wrong results: {entries}")
    return max(entry["time"] for entry in entries)


def measure(bench: Bench) -> list[Row]:
    def sample(launch: Launch) -> float:
        workload, began = bench.workload("first_step"), time.monotonic()
        with launch(workload):
            pass
        return stepped_at(workload) - began

    @contextlib.contextmanager
    def sending(folder: Path, workload: Workload) -> Iterator[None]:
        with contextlib.chdir(folder), fleet(workload):
            yield

    @contextlib.contextmanager
    def after_an_edit(workload: Workload) -> Iterator[None]:
        workload.script = edited / workload.script.name
        (edited / "edit.py").write_text(f"# {workload.folder}")
        with sending(edited, workload):
            yield

    edited = Path(shutil.copytree(ROOT / "benchmarks/workloads", bench.folder / "edited"))
    sides = bench.launchers()
    fleet = sides[FLEET]
    sides |= {FLEET: partial(sending, ROOT / "benchmarks/workloads"), "edited": after_an_edit}
    sides["large"] = partial(sending, ROOT)
    for warm_up in () if bench.quick else sides.values():
        sample(warm_up)
    took = bench.compare(5, sample, sides)
    name, floor = "warm submit to first DDP step", took.pop(FLOOR)
    ours, changed, large = (took.pop(side).named("") for side in (FLEET, "edited", "large"))
    return [
        within(name, ours, floor, 2.5),
        *(faster(name, ours, peer, {RAY: 100, TORCHRUN: 15}.get(label)) for label, peer in took.items()),
        within("the same, with code that storage and the node lack", changed, floor),
        within("the same, sending this whole repository", large, floor),
    ]
