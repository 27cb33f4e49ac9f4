"""How long saving a model holds up its training."""

import hashlib
import statistics
import time

from benchmarks.bench import FLEET, FLOOR, Bench
from benchmarks.table import Row, faster
from benchmarks.workload import RANKS, TIMEOUT_S, check
from fleet.client.job import Job

_SAVES = 3
_APART_S = 3.0
"""Getting new memory is quicker just after some was freed, so all sides wait alike."""


def measure(bench: Bench) -> list[Row]:
    launchers, size = bench.launchers(), bench.size(256, 16)

    def sample(label: str) -> float:
        workload = bench.workload("state", mebibytes=size, saves=_SAVES)
        with launchers[label](workload) as job:
            for number in range(_SAVES):
                saved = workload.wait_for("weights", number=number)
                deadline = time.monotonic() + TIMEOUT_S
                while label == FLEET and len(job.checkpoints()) <= number:
                    check(time.monotonic() < deadline, "a checkpoint was never committed")
                    time.sleep(0.1)
                time.sleep(max(0.0, saved["time"] + bench.size(_APART_S, 0) - time.monotonic()))
                bench.settle()
                (workload.folder / f"go{number}").touch()
        check(label != FLEET or _digest(job, size) == saved["digest"], "the stored weights are not those saved")
        stalls = [[each["time"] - each["began"] for each in workload.entries("saved", number=n)] for n in range(_SAVES)]
        check(all(len(ranks) == RANKS for ranks in stalls), "a rank missed a save")
        return statistics.median(map(max, stalls))

    took = bench.compare(3, sample, {label: label for label in launchers if label != FLOOR})
    name, ours = f"`save_state` stall, {size} MiB", took.pop(FLEET)
    return [faster(name, ours, peer, 1) for peer in took.values()]


def _digest(job: Job, mebibytes: int) -> str:
    import torch

    from fleet.train.torch import load_state

    model = torch.nn.ParameterList(torch.empty(mebibytes * 2**18 // 16) for _ in range(16))
    load_state(job.checkpoint(), model=model)
    return hashlib.sha256(b"".join(tensor.detach().numpy().tobytes() for tensor in model)).hexdigest()
