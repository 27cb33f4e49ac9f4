"""Keeps the shared tensors as they were before a step, so that a step which only some ranks finish can be undone.

The tensors are cut into as many slices as there are ranks. A rank copies its own slice and those of its wards, so the
copy outlives whatever the ranks' own state outlives, and takes about 2/N of the memory of a whole one.
"""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from fleet.system import torch_internals
from fleet.train.torch.recovery.packing import Key
from fleet.train.torch.recovery.state import Capture

_HEADROOM = 2
"""A GPU keeps the copy only if it has this many times its size free. Otherwise it goes to pinned memory."""


def slices(capture: Capture, world_size: int) -> dict[Key, int]:
    """The slice of each shared tensor that changes. It is the same on every rank."""
    sharing = capture.own.sharing
    sizes = {key: each.nbytes for key, each in capture.shared.items() if sharing.get(key) != "constant"}
    total, before, found = sum(sizes.values()) + 1, 0, {}
    for key, size in sizes.items():
        found[key], before = (before + size // 2) * world_size // total, before + size
    return found


class UndoCopy:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self.held: frozenset[int] = frozenset()
        """The slices that it has."""
        self._layout: object = None
        self._groups: list[tuple[list[Key], list[Tensor]]] = []

    def take(self, capture: Capture, wanted: Collection[int]) -> None:
        shared = capture.shared
        layout = sorted(wanted), capture.own.sharing, list(shared), [each.shape for each in shared.values()]
        if layout != self._layout:
            self._groups = []  # Frees the old copy first.
            keys = [key for key, number in slices(capture, self._world_size).items() if number in wanted]
            self._groups, self._layout = _allocate({key: shared[key] for key in keys}), layout
        for keys, copies in self._groups:
            torch_internals.copy_each(copies, [shared[key] for key in keys])
        self.held = frozenset(wanted)

    def put_back(self, capture: Capture) -> None:
        for keys, copies in self._groups:
            torch_internals.copy_each([capture.shared[key] for key in keys], copies)


def _allocate(tensors: Mapping[Key, Tensor]) -> list[tuple[list[Key], list[Tensor]]]:
    by_kind: dict[tuple[torch.device, torch.dtype], list[Key]] = {}
    for key, tensor in tensors.items():
        by_kind.setdefault((tensor.device, tensor.dtype), []).append(key)
    groups = []
    for (device, _), keys in by_kind.items():
        size = sum(tensors[key].nbytes for key in keys)
        if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < _HEADROOM * size:
            copies = [torch.empty_like(tensors[key], device="cpu", pin_memory=True) for key in keys]
        else:
            copies = [torch.empty_like(tensors[key]) for key in keys]
        groups.append((keys, copies))
    return groups
