"""A process's global random streams: torch's, numpy's and Python's."""

import array
import hashlib
import pickle
import random
from collections.abc import Sequence
from typing import Any

import numpy
import torch


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    seed_host(seed)


def seed_host(seed: int) -> None:
    """Seed every global random generator except the GPUs'."""
    torch.default_generator.manual_seed(seed)
    numpy.random.seed(seed % 2**32)
    random.seed(seed)


class SeparateStreams:
    """Random streams that stand in for the host's, and for those of `generators`, inside each `with` block.

    They go on from one block to the next, and the process's own are left as they were.
    """

    def __init__(self, seeds: Sequence[int], generators: Sequence[torch.Generator] = ()) -> None:
        """`seeds` are torch's, numpy's and Python's."""
        self._generators = generators
        self._other = self._current()
        with self:
            for generator in (torch.default_generator, *generators):
                generator.manual_seed(seeds[0])
            numpy.random.seed(seeds[1] % 2**32)
            random.seed(seeds[2])

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        (torchs, numpys, pythons), self._other = self._other, self._current()
        for generator, state in zip((torch.default_generator, *self._generators), torchs, strict=True):
            generator.set_state(state)
        numpy.random.set_state(numpys)
        random.setstate(pythons)

    def _current(self) -> tuple[Any, Any, Any]:
        """Cheaper than `capture`, which makes a state fit to be stored. This may run twice for each batch."""
        torchs = [generator.get_state() for generator in (torch.default_generator, *self._generators)]
        return torchs, numpy.random.get_state(), random.getstate()


def seeded(seed: int) -> SeparateStreams:
    return SeparateStreams([seed] * 3)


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


def capture_bytes(device: torch.device) -> bytes:
    """Quicker than `capture`, for a process with the same libraries. Equal streams give equal bytes."""
    name, words, *rest = numpy.random.get_state()
    version, pythons, gauss = random.getstate()
    on_gpu = device.type == "cuda" and torch.cuda.is_initialized()
    torchs = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if on_gpu else [])]
    as_bytes = [each.numpy().tobytes() for each in torchs], numpy.asarray(words).tobytes()
    return pickle.dumps((*as_bytes, name, rest, version, array.array("I", pythons).tobytes(), gauss))


def restore_bytes(data: bytes, device: torch.device) -> None:
    torchs, words, name, rest, version, pythons, gauss = pickle.loads(data)
    host, *on_gpu = (torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in torchs)
    numpys, own = (
        (name, numpy.frombuffer(words, numpy.uint32), *rest),
        (version, tuple(array.array("I", pythons)), gauss),
    )
    restore({"torch": host, "cuda": on_gpu[0] if on_gpu else None, "numpy": numpys, "python": own}, device)


def join(first: dict[str, Any], rank: int, device: torch.device) -> None:
    """Start a rank that has no saved streams, given rank 0's."""
    if torch.initial_seed() == first["seed"]:
        restore(first, device)  # Ranks that were seeded alike may count on drawing alike.
    else:
        # From the saved position, so that a rank that joins twice does not repeat itself.
        position = hashlib.sha256(first["torch"].numpy().tobytes() + repr((first["python"], rank)).encode())
        seed_all(int.from_bytes(position.digest()[:7]))
