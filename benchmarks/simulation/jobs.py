"""The jobs that are queued at time zero, and what can be said of a schedule for them."""

import math
import random
from dataclasses import dataclass

from benchmarks.workload import check

GPUS_PER_NODE = 8
GANG = 512
_MIX = [1] * 70 + [8] * 20 + [64] * 9 + [GANG]
_MEDIAN_S, _SIGMA = 3600, 0.75


@dataclass(frozen=True)
class Work:
    gpus: int
    run_s: float
    limit_s: float | None


def draw(count: int, seed: int) -> list[Work]:
    """Exactly the mix, in a random order."""
    chance, jobs = random.Random(seed), []
    for gpus in chance.sample(_MIX * (count // len(_MIX)), count):
        run_s = chance.lognormvariate(math.log(_MEDIAN_S), _SIGMA)
        jobs.append(Work(gpus, run_s, run_s * chance.uniform(1.2, 3) if chance.random() < 0.5 else None))
    return jobs


def busy_share(jobs: list[Work], starts: list[float], nodes: int) -> float:
    """In percent, until the last job starts: that is, while work waits."""
    end = max(starts)
    check(end > 0, "no job had to wait")
    used = sum(job.gpus * min(job.run_s, end - start) for job, start in zip(jobs, starts, strict=True))
    return 100 * used / (end * nodes * GPUS_PER_NODE)
