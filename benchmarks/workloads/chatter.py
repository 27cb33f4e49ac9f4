"""A job that prints and reports: so much of each, or in some manner until it is told to stop. It needs no torch."""

import json
import os
import sys
import time
from pathlib import Path

from fleet import train

CONFIG = json.loads(sys.argv[1])
_LINE_BYTES = 128


def in_bulk(points: int, lines: int, mib_per_s: float) -> None:
    began, rounds = time.monotonic(), 100
    for turn in range(rounds):
        for step in range(turn * points // rounds, (turn + 1) * points // rounds):
            train.report({"step": step, "loss": 1 / (step + 1)})
        numbers = range(turn * lines // rounds, (turn + 1) * lines // rounds)
        sys.stdout.write("".join(f"{number:<{_LINE_BYTES - 2}}.\n" for number in numbers))
        time.sleep(max(0, began + numbers.stop * _LINE_BYTES / (mib_per_s * 2**20) - time.monotonic()))


def until_stopped(manner: str) -> None:
    if manner == "null":
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    step, stop = 0, Path(CONFIG["folder"], "stop")
    while not stop.exists():
        step += 1
        for number in range({"silent": 0, "steady": 10}.get(manner, 1000)):
            print(f"step {step}, item {number}: all is well")
        if manner in ("silent", "steady"):
            time.sleep(0.05)
        if manner == "steady":
            train.report({"step": step, "loss": 1 / step})


if __name__ == "__main__":
    until_stopped(CONFIG["manner"]) if "manner" in CONFIG else in_bulk(**CONFIG["bulk"])
