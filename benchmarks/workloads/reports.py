"""Reports, back to back."""

import time

import torch.distributed as dist
from common import CONFIG, note, process_group, train_module


def main() -> None:
    train = train_module()
    with process_group():
        train.report({"step": 0, "loss": 1.0})  # Untimed, since the first one sets things up.
        dist.barrier()
        began = time.monotonic()
        for step in range(1, CONFIG["count"] + 1):
            train.report({"step": step, "loss": 1 / (step + 1)})
        note("reported", each_s=(time.monotonic() - began) / CONFIG["count"])


if __name__ == "__main__":
    main()
