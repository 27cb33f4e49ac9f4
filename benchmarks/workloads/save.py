"""Rank 0 reports one checkpoint that is already on disk. Then the ranks idle until they are told to stop."""

import time

import torch.distributed as dist
from common import CONFIG, RANK, note, process_group, should_stop, train_module


def main() -> None:
    train = train_module()
    with process_group():
        checkpoint = train.Checkpoint.from_directory(CONFIG["checkpoint"]) if RANK == 0 else None
        dist.barrier()
        began = time.monotonic()
        train.report({"step": 1}, checkpoint)
        note("saved", began=began)
        while not should_stop():
            time.sleep(0.1)


if __name__ == "__main__":
    main()
