"""Reports, back to back. With no library, each is a line of JSON written to a file."""

import json
import time
from collections.abc import Callable

import torch.distributed as dist
from common import CONFIG, FOLDER, RANK, note, process_group, train_module


def to_file() -> Callable[[dict[str, float]], object]:
    file = (FOLDER / f"reports{RANK}").open("wb", buffering=0)
    return lambda metrics: file.write(f"{json.dumps(metrics)}\n".encode())


def main() -> None:
    report = train.report if (train := train_module()) else to_file()
    with process_group():
        report({"step": 0, "loss": 1.0})  # Untimed, since the first one sets things up.
        dist.barrier()
        began = time.monotonic()
        for step in range(1, CONFIG["count"] + 1):
            report({"step": step, "loss": 1 / (step + 1)})
        note("reported", began=began, each_s=(time.monotonic() - began) / CONFIG["count"])
        dist.barrier()  # One rank's exit would take the other's core.


if __name__ == "__main__":
    main()
