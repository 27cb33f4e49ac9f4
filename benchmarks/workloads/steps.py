"""DDP steps in short bursts, each when the benchmark gives the word."""

import functools
import time

import torch.distributed as dist
from common import CONFIG, FOLDER, RANK, note, process_group
from learner import Learner


def main() -> None:
    with process_group(), (FOLDER / f"turns{RANK}").open("rb", buffering=0) as turns:
        learner = Learner(CONFIG.get("rows", 1024))
        step = learner.step
        if CONFIG.get("recoverable"):
            from fleet.train.torch import Recoverable

            step = functools.partial(Recoverable(model=learner.model, optimizer=learner.optimizer).run, learner.step)
        for burst in range(CONFIG["bursts"]):
            turns.read(1)
            step(0)  # Untimed: the caches are cold after the other sides' turns. It also lines the ranks up.
            if not CONFIG.get("recoverable"):
                dist.barrier()
            began = time.monotonic()
            for number in range(CONFIG["steps"]):
                step(number)
            note("burst", number=burst, each_s=(time.monotonic() - began) / CONFIG["steps"])
        turns.read(1)  # So that no side's exit disturbs another's last burst.
        note("trained", digest=learner.digest())


if __name__ == "__main__":
    main()
