"""Trains until told to stop, saves twice a second, and resumes from its latest checkpoint."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from common import CONFIG, FOLDER, RANK, note, process_group, should_stop, train_module
from learner import Learner

SAVE_EVERY_S = CONFIG.get("every_s", 0.5)
FILE = "state.pt"

train = train_module()


def load() -> dict[str, Any] | None:
    if not train:
        return torch.load(FOLDER / FILE) if (FOLDER / FILE).exists() else None
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            return torch.load(Path(folder, FILE))
    return None


def save(learner: Learner, step: int) -> None:
    if RANK > 0:
        if train:
            train.report({"step": step})
        return
    note("saving", step=step, digest=learner.digest())
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        torch.save({"step": step, "weights": learner.network.state_dict()}, Path(folder, FILE))
        if train:
            train.report({"step": step}, train.Checkpoint.from_directory(folder))
        else:
            Path(folder, FILE).replace(FOLDER / FILE)


def count_start() -> int:
    """Which attempt this is. Not every launcher says."""
    with (FOLDER / f"starts{RANK}").open("ab") as starts:
        starts.write(b".")
        return starts.tell()


def main() -> None:
    with process_group():
        attempt = count_start()
        learner, step = Learner(CONFIG.get("rows", 1024)), 0
        if state := load():
            learner.network.load_state_dict(state["weights"])
            step = state["step"]
        note("started", attempt=attempt, pid=os.getpid(), step=step, digest=learner.digest())
        due, stopping = time.monotonic() + SAVE_EVERY_S, False
        while not stopping:
            step, began = step + 1, time.monotonic()
            learner.step(step)
            # Rank 0 decides, so that the ranks save and stop at the same step.
            orders = torch.tensor([began >= due, should_stop()], dtype=torch.uint8)
            dist.broadcast(orders, 0)
            saving, stopping = orders.tolist()
            if RANK == 0:
                note("step", attempt=attempt, step=step, began=began)
            if saving:
                save(learner, step)
                note("saved")
                due = time.monotonic() + SAVE_EVERY_S


if __name__ == "__main__":
    main()
