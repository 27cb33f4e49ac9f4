"""Saves a sharded model and, once it is told to, fails. Its next attempt loads the model and says what it got."""

import os
import sys
import time

import torch
from common import CONFIG, FOLDER, note, process_group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fleet.train.torch import load_state, save_state


def main() -> None:
    with process_group():
        torch.manual_seed(int(os.environ["FLEET_ATTEMPT"]))
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(CONFIG["mebibytes"] // 4)))
        fully_shard(model, mesh=init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),)))
        resumed = load_state(model=model, resumed=False)["resumed"]
        note("weights", resumed=resumed, sum=sum(each.to_local().double().sum().item() for each in model.parameters()))
        if not resumed:
            save_state({}, model=model, resumed=True)
            while not (FOLDER / "stop").exists():
                time.sleep(0.05)
            sys.exit(1)


if __name__ == "__main__":
    main()
