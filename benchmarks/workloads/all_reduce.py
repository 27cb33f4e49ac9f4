"""One all-reduce."""

import torch
import torch.distributed as dist
from common import RANK, note, process_group


def main() -> None:
    with process_group():
        total = torch.tensor(RANK + 1)
        dist.all_reduce(total)
        note("reduced", total=int(total))


if __name__ == "__main__":
    main()
