"""Trains with `Recoverable` until told to stop. It saves nothing, since a rank's peers have its state."""

import os
import time

import torch
import torch.distributed as dist
from common import CONFIG, RANK, note, process_group, should_stop
from learner import Learner

from fleet.train.torch import Recoverable


def main() -> None:
    with process_group():
        learner = Learner(CONFIG.get("rows", 1024))
        training = Recoverable(model=learner.model, optimizer=learner.optimizer)
        note("started", pid=os.getpid())

        def step(number: int) -> bool:
            began = time.monotonic()
            learner.step(number)
            dist.broadcast(stopping := torch.tensor([should_stop()], dtype=torch.uint8), 0)
            if RANK == 0:
                note("step", step=number, began=began)
            return bool(stopping)

        while not training.run(step, training.step + 1):
            pass
        note("trained", step=training.step, digest=learner.digest())


if __name__ == "__main__":
    main()
