"""Strict first come, first served. It shares no code with Fleet."""

import heapq

from benchmarks.simulation.jobs import GPUS_PER_NODE, Work


def schedule(jobs: list[Work], nodes: int) -> list[float]:
    """When each job starts. Any free GPUs will do, wherever they are, so it loses nothing to fragmentation."""
    free, now, starts = nodes * GPUS_PER_NODE, 0.0, []
    running: list[tuple[float, int]] = []
    for job in jobs:
        while free < job.gpus:
            now, gpus = heapq.heappop(running)
            free += gpus
        free -= job.gpus
        starts.append(now)
        heapq.heappush(running, (now + job.run_s, job.gpus))
    return starts
