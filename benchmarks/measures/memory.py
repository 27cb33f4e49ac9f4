"""The worker's peak memory while it stores a checkpoint, at two sizes."""

import contextlib
import re
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.payload import Payload
from benchmarks.table import Row, Series, within
from benchmarks.workload import check


def measure(bench: Bench) -> list[Row]:
    sizes = bench.size((256, 2560), (32, 128))
    small, large = (Payload(bench.folder, size) for size in sizes)

    def peak_mib(payload: Payload) -> float:
        # A new worker each time, since the kernel's high-water mark covers the life of a process.
        with contextlib.closing(bench.fleet()) as fleet:
            workload = bench.workload("save", checkpoint=str(payload.folder))
            workload.stop()
            stored = fleet.run(workload).checkpoints()
            peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{fleet.worker.pid}/status").read_text())
        check(peak and len(stored) == 1, f"there should be one checkpoint, not {len(stored)}")
        payload.check_stored(bench.s3, stored[0]["path"])
        return int(peak[1]) / 1024

    smalls, larges = bench.rounds(2, lambda: peak_mib(small), lambda: peak_mib(large))
    name = f"worker's peak memory, {sizes[1]} MiB checkpoint"
    return [within(name, Series(larges, "MiB"), Series(smalls, "MiB", f"with {sizes[0]} MiB:"), 1.1)]
