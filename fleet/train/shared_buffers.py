"""A rank's mappings of the shared memory that its worker lends it. `workers.node.shared_memory` owns that memory."""

import mmap
import os
from pathlib import Path

from fleet.model import limits
from fleet.train.link import Link


class Mapping:
    """It is kept from one save to the next, since mapping a buffer's pages takes half as long as filling them."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.memory = mmap.mmap(descriptor, size, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
        self.is_pinned: bool | None = None
        """None until a GPU's tensors are first copied into it."""


_mappings: dict[int, Mapping] = {}


def borrow(link: Link, path: Path, size: int) -> Mapping | None:
    """Memory that takes the place of the staged file at `path`. With None, the caller writes that file itself.

    The caller must fill all of it, since it may hold an earlier checkpoint.
    """
    if size < limits.SMALLEST_IN_MEMORY or not link.greeting.get("buffers"):
        return None
    answer, descriptor = link.ask_for_file("buffer", path=str(path), size=size)
    if descriptor is None:
        return None
    try:
        for freed in _mappings.keys() - answer["known"]:
            del _mappings[freed]
        if answer["id"] not in _mappings:
            _mappings[answer["id"]] = Mapping(descriptor, size)
    finally:
        os.close(descriptor)
    path.touch()
    return _mappings[answer["id"]]


def unmap_all() -> None:
    _mappings.clear()
