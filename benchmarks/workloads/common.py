"""What the workloads share. Each is an ordinary script, which every launcher runs unchanged."""

import atexit
import contextlib
import importlib
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

CONFIG = json.loads(sys.argv[1])
FOLDER = Path(CONFIG["folder"])
RANK = int(os.environ["RANK"])

_journal = os.open(FOLDER / "journal", os.O_WRONLY | os.O_APPEND)


def note(kind: str, **fields: object) -> None:
    """One write, so that it survives SIGKILL and never mixes with another rank's. All processes share this clock."""
    os.write(_journal, f"{json.dumps({'kind': kind, 'rank': RANK, 'time': time.monotonic(), **fields})}\n".encode())


def should_stop() -> bool:
    return (FOLDER / "stop").exists()


def train_module() -> Any:
    """`fleet.train` or `ray.train`; None under torchrun."""
    return CONFIG["library"] and importlib.import_module(f"{CONFIG['library']}.train")


@contextlib.contextmanager
def process_group() -> Iterator[None]:
    if dist.is_initialized():  # Ray has made one, and will destroy it.
        yield
        return
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()
    if not CONFIG["library"]:
        # Under torchrun, a gloo thread that wants the GIL during Python's shutdown can abort the rank.
        atexit.register(os._exit, 0)
