"""One DDP step of a single weight or, without `ddp`, the all-reduce alone."""

import torch
import torch.distributed as dist
from common import CONFIG, RANK, note, process_group


def main() -> None:
    with process_group():
        value = torch.tensor([RANK + 1.0])
        if CONFIG.get("ddp", True):
            layer = torch.nn.Linear(1, 1, bias=False)
            torch.nn.init.zeros_(layer.weight)
            model = torch.nn.parallel.DistributedDataParallel(layer)
            optimizer = torch.optim.SGD(model.parameters(), lr=1)
            (-model(value)).backward()
            optimizer.step()
            note("stepped", mean=layer.weight.item())
        else:
            dist.all_reduce(value)
            note("stepped", mean=value.item() / dist.get_world_size())


if __name__ == "__main__":
    main()
