"""The default process group's key-value store. Unlike a collective, writing to it waits for no other rank."""

import collections
from typing import Any

import torch.distributed as dist

from fleet.system import torch_internals

_uses: collections.Counter[str] = collections.Counter()
accesses = 0


def start_afresh() -> None:
    """The ranks have a new default group, and so a new store."""
    _uses.clear()


def get(prefix: str = "") -> Any:
    global accesses
    accesses += 1
    return torch_internals.default_store(f"fleet/loaders/{prefix}")


def first_answer(question: str, answer: bool) -> bool:
    """The answer of the first rank to be asked. Each rank's n-th asking of a question is paired with the others'."""
    _uses[question] += 1
    return bool(get().compare_set(f"{question}/{_uses[question]}", "", str(answer)) == b"True")


def common_key(kind: str) -> str:
    """A key that is the same on all ranks that are at this point of the program, whatever others did alone before."""
    key = f"{kind}/{torch_internals.collectives_in(dist.group.WORLD)}"
    _uses[key] += 1
    return f"{key}/{_uses[key]}"
