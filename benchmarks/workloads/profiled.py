"""DDP steps fed by a DataLoader, in bursts with Fleet's hooks on and off. It runs only under Fleet."""

import random
import time

import torch
from common import CONFIG, note, process_group
from learner import Learner
from torch.optim.optimizer import _global_optimizer_post_hooks as optimizer_hooks

from fleet.train import step_hooks

_TIMED = [(owner, name, getattr(owner, name)) for owner, name, _ in step_hooks._waits(torch)]
_COUNTING = dict(optimizer_hooks)


def switch(on: bool) -> None:
    for owner, name, timed in _TIMED:
        setattr(owner, name, timed if on else timed.__wrapped__)
    optimizer_hooks.clear()
    optimizer_hooks.update(_COUNTING if on else {})


def main() -> None:
    with process_group():
        learner, turns = Learner(), random.Random(0)
        loader = torch.utils.data.DataLoader(list(range(CONFIG["steps"])), batch_size=None)
        times: dict[str, list[float]] = {"on": [], "off": [], "again": []}
        learner.step(0)
        note("warm")
        for _ in range(CONFIG["bursts"]):
            for side in turns.sample(list(times), 3):
                switch(side == "on")
                began = time.monotonic()
                for number in loader:
                    learner.step(number)
                times[side].append((time.monotonic() - began) / CONFIG["steps"])
        note("timed", **times)


if __name__ == "__main__":
    main()
