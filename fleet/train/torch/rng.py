"""A process's global random streams: torch's, numpy's and Python's."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch


def seed_host(seed: int) -> None:
    """Seed every global random generator except the GPUs'."""
    torch.default_generator.manual_seed(seed)
    numpy.random.seed(seed % 2**32)
    random.seed(seed)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw from known streams for a while, and leave the process's own as they were."""
    before = capture(torch.device("cpu"))
    seed_host(seed)
    try:
        yield
    finally:
        restore(before, torch.device("cpu"))


def capture(device: torch.device) -> dict[str, Any]:
    name, words, *rest = numpy.random.get_state()
    return {
        "seed": torch.initial_seed(),
        "torch": torch.get_rng_state(),
        # Asking would start CUDA in a process that has not used it.
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" and torch.cuda.is_initialized() else None,
        "numpy": (name, numpy.asarray(words).tolist(), *rest),  # A list loads under any version of numpy.
        "python": random.getstate(),
    }


def restore(streams: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(streams["torch"])
    if device.type == "cuda" and streams["cuda"] is not None:
        torch.cuda.set_rng_state(streams["cuda"], device)
    numpy.random.set_state(streams["numpy"])
    random.setstate(streams["python"])


def join(first: dict[str, Any], rank: int, device: torch.device) -> None:
    """Start a rank that has no saved streams, given rank 0's."""
    if torch.initial_seed() == first["seed"]:
        restore(first, device)  # Ranks that were seeded alike may count on drawing alike.
    else:
        # From the saved position, so that a rank that joins twice does not repeat itself.
        position = hashlib.sha256(first["torch"].numpy().tobytes() + repr((first["python"], rank)).encode())
        seed = int.from_bytes(position.digest()[:7])
        torch.manual_seed(seed)
        seed_host(seed)
