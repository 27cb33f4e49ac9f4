"""Saves a sharded model and waits to lose a node. Its next attempt loads the model, and says when and what it got."""

import os
import time

import torch
from common import CONFIG, RANK, note, process_group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fleet.train.torch import load_state, save_state


def main() -> None:
    with process_group():
        with torch.device("meta"):
            model = torch.nn.Sequential(*(torch.nn.Linear(4096, 1024) for _ in range(CONFIG["mebibytes"] // 16)))
        fully_shard(model, mesh=init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),)))
        model.to_empty(device="cpu")
        resumed = load_state(model=model, resumed=False)["resumed"]
        loaded_at, pieces = time.time(), [each.to_local().detach() for each in model.parameters()]
        for number, piece in enumerate(() if resumed else pieces):
            piece.uniform_(generator=torch.Generator().manual_seed(2 * number + RANK))
        note("weights", resumed=resumed, at=loaded_at, sum=sum(each.double().sum().item() for each in pieces))
        if not resumed:
            save_state({}, checkpoint_upload_mode=CONFIG["mode"], model=model, resumed=True)
            time.sleep(3600)


if __name__ == "__main__":
    main()
