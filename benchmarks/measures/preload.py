"""From killing a rank of a Transformers Trainer to the first step of the next attempt, with its imports kept warm.

The model is a random GPT-2 of 1.3M parameters: the benchmarks have no network, and `preload` changes only the time
spent on imports. Loading a larger model and making its first step adds to both sides, and lowers the ratio.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from benchmarks.bench import Bench
from benchmarks.launchers.command import torchrun
from benchmarks.measures.recovery import check_resumed, kill
from benchmarks.table import Row, Series, faster
from benchmarks.workload import Workload

PRELOAD = ["transformers.Trainer", "transformers.GPT2LMHeadModel", "fleet.train.huggingface.transformers"]


def measure(bench: Bench) -> list[Row]:
    def sample(launch: Callable[[Workload], AbstractContextManager[object]]) -> float:
        workload = bench.workload("finetune")
        with launch(workload):
            # Between two saves: under torchrun, the Trainer would try to resume from a half-written one.
            workload.wait_for("step", attempt=1, step=45)
            killed = kill(workload, attempt=1, rank=1)
            elapsed = workload.wait_for("step", attempt=2)["time"] - killed
            workload.stop()
        check_resumed(workload, kills=1)
        return elapsed

    launchers = (partial(bench.fleet().running, max_failures=1, preload=PRELOAD), partial(torchrun, max_failures=1))
    ours, theirs = bench.rounds(3, *(partial(sample, launch) for launch in launchers))
    return [faster("SIGKILL to first resumed step, Transformers", Series(ours), Series(theirs, label="torchrun"), 5)]
