"""Saves a model in whichever way it is next told to, and notes how long that held it up."""

import itertools
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import CONFIG, FOLDER, RANK, note, process_group, should_stop
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fleet.train.torch import save_state


def main() -> None:
    with process_group():
        torch.manual_seed(0)
        rows, world_size = CONFIG["mebibytes"] * 256 // CONFIG["tensors"], dist.get_world_size()
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, rows, bias=False) for _ in range(CONFIG["tensors"])))
        if CONFIG["sharded"]:
            fully_shard(model, mesh=init_device_mesh("cpu", (world_size,)))
            share = [each.to_local().detach() for each in model.parameters()]
        else:  # `save_state` shares the writing among the ranks, so they share the copying too.
            share = [each.detach() for each in model.parameters()][RANK::world_size]
        touched = [torch.zeros_like(each) for each in share]
        ways = {
            "copy": lambda _: [target.copy_(source) for target, source in zip(touched, share, strict=True)],
            "ASYNC": lambda _: save_state({}, model=model),
            "MEMORY": lambda _: save_state({}, checkpoint_upload_mode="MEMORY", model=model),
            "async_save": lambda number: dcp.async_save(model.state_dict(), checkpoint_id=FOLDER / f"dcp{number}"),
        }
        for number in itertools.count():
            while not (order := FOLDER / f"order{number}").exists():
                if should_stop():
                    return
                time.sleep(0.02)
            way = order.read_text()
            next(model.parameters()).data.fill_(number)
            dist.barrier()
            began = time.monotonic()
            pending = ways[way](number)
            stall = time.monotonic() - began
            if way == "async_save":
                pending.result()
            dist.barrier()
            note("saved", number=number, stall=stall)


if __name__ == "__main__":
    main()
