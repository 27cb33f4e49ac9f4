"""Asks NVML which GPUs the node has and what is wrong with them. Every call blocks, and may do so for ever.

A card is named as CUDA_VISIBLE_DEVICES takes it: by its index, by the start of its UUID, or as a MIG slice.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pynvml

from fleet.model.errors import SpecError

PCI_DEVICES = Path("/sys/bus/pci/devices")

_HARDWARE_XIDS = {
    46: "it stopped processing",
    48: "a double-bit memory error",
    62: "its micro-controller halted",
    63: "a memory row must be remapped",
    64: "a memory row could not be remapped",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    **dict.fromkeys((94, 95, 140), "an uncorrectable memory error"),
    **dict.fromkeys((119, 120), "its system processor failed"),
    143: "it failed to initialise",
    **dict.fromkeys((136, 155, 156), "an NVLink failure"),
}
"""From NVIDIA's Xid catalogue. A program's own bug can cause others, such as 13, 31, 43 and 45, so they never count."""


class GpuLostError(Exception):
    """A GPU or its driver is gone. The others' indexes may have changed, so none can be trusted."""


def is_slice(card: str) -> bool:
    return card.startswith("MIG-")


def find_cards(declared: int | None) -> list[str]:
    """The cards to offer. `declared` is the operator's count, which overrules NVML."""
    inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
    uuids, slices = _list_gpus(must_answer=declared is None and inherited != "") if declared != 0 else ([], {})
    if inherited is None and slices:  # With MIG on, CUDA's indexes are not NVML's.
        cards = [card for uuid in uuids for card in slices.get(uuid, [uuid])]
    elif inherited is None:
        return [str(index) for index in range(len(uuids) if declared is None else declared)]
    else:
        cards = list(_visible(inherited, uuids, is_declared=bool(declared)))
    if declared is not None and declared > len(cards):
        limit = "this node's MIG slices allow" if inherited is None else f"CUDA_VISIBLE_DEVICES={inherited} allows"
        raise SpecError(f"--gpus {declared} is more than {limit}")
    return cards[:declared]


def model_label(cards: list[str]) -> dict[str, str]:
    """Return a label such as `gpu=A100`, or `gpu=A100-1g.5gb` for slices, if all of the cards are of one model."""
    with contextlib.suppress(pynvml.NVMLError):
        models = {_model(pynvml.nvmlDeviceGetName(handle_of(card))) for card in cards}
        return {"gpu": models.pop()} if len(models) == 1 else {}
    return {}


@functools.cache
def handle_of(card: str) -> Any:
    """NVML then stays initialised, and so the handle valid, for the life of the process."""
    pynvml.nvmlInit()
    if card.isdecimal():
        return pynvml.nvmlDeviceGetHandleByIndex(int(card))
    if is_slice(card):
        return pynvml.nvmlDeviceGetHandleByUUID(card)
    for handle in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
        if pynvml.nvmlDeviceGetUUID(handle).startswith(card):
            return handle
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)


class Card:
    """A card that NVML knows. A MIG slice has the faults of the GPU that it is part of."""

    def __init__(self, name: str) -> None:
        self._name, self._own = name, handle_of(name)
        self._gpu = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self._own) if is_slice(name) else self._own
        self.uuid: str = pynvml.nvmlDeviceGetUUID(self._gpu)
        self._links = [link for link in range(pynvml.NVML_NVLINK_MAX_LINKS) if self._is_up(link)]
        self._xids = None
        with contextlib.suppress(pynvml.NVMLError):  # The driver keeps events from now on, until they are read.
            events = pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(self._gpu, pynvml.nvmlEventTypeXidCriticalError, events)
            self._xids = events

    def processes(self) -> set[int]:
        """The processes that compute on the card, by their ids on the host, which a container may not see."""
        return {each.pid for each in self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses, self._own) or ()}

    def new_fault(self) -> str:
        """A fault that NVML tells of only once, so the caller must remember it."""
        found = []
        with contextlib.suppress(pynvml.NVMLError):  # The wait times out when no event is left.
            while self._xids is not None:
                if (xid := pynvml.nvmlEventSetWait(self._xids, 0).eventData) in _HARDWARE_XIDS:
                    found.append(f"Xid {xid}, {_HARDWARE_XIDS[xid]}")
        down = [link for link in self._links if self._is_up(link) is False]
        self._links = [link for link in self._links if link not in down]
        return next(iter(found), f"its NVLink {down[0]} has gone down" if down else "")

    def lasting_fault(self) -> str:
        """A fault that NVML reports until the GPU is reset. Raises `GpuLostError`."""
        kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        try:
            if pynvml.nvmlDeviceGetTotalEccErrors(self._gpu, *kind):
                return "uncorrectable memory errors since its last reset"
        except pynvml.NVMLError as error:
            _raise_if_lost(self._name, error)
        *_, pending, failed = self._ask(pynvml.nvmlDeviceGetRemappedRows, self._gpu) or (False, False)
        if failed:
            return "a memory row could not be remapped"
        if pending or self._ask(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, self._gpu):
            return "bad memory that only a reset takes out of use"
        return ""

    def _is_up(self, link: int) -> bool | None:
        state = self._ask(pynvml.nvmlDeviceGetNvLinkState, self._gpu, link)
        return None if state is None else bool(state)

    def _ask(self, query: Callable[..., Any], *arguments: object) -> Any:
        """Return None for what this card or driver cannot tell. Many have no ECC, row remapping or NVLink."""
        with contextlib.suppress(pynvml.NVMLError):
            return query(*arguments)
        return None


def open_card(name: str) -> Card | None:
    """Returns None for a card that was declared by hand, and that NVML does not know."""
    try:
        return Card(name)
    except pynvml.NVMLError as error:
        _raise_if_lost(name, error)
        return None


def _raise_if_lost(name: str, error: Any) -> None:
    if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED, pynvml.NVML_ERROR_UNKNOWN):
        raise GpuLostError(f"NVML reports of GPU {name}: {error}") from None


def _visible(inherited: str, uuids: list[str], *, is_declared: bool) -> Iterator[str]:
    for card in dict.fromkeys(name.strip() for name in inherited.split(",")):
        if card.isdecimal():
            present = int(card) < len(uuids)
        else:
            present = is_slice(card) or (card != "" and any(uuid.startswith(card) for uuid in uuids))
        if not (present or (is_declared and (card.isdecimal() or card.startswith("GPU-")))):
            return  # CUDA too stops at the first entry that names no device.
        yield card


def _list_gpus(*, must_answer: bool) -> tuple[list[str], dict[str, list[str]]]:
    """Every GPU's UUID, and the slices of those that have MIG on."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        # A node without GPUs may share an image, and so the library, with those that have some.
        if must_answer and error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND and _has_nvidia_gpu():
            advice = "check `nvidia-smi`, or give --gpus 0 to run without them"
            raise SpecError(f"this node has GPUs, but NVML does not start ({error}); {advice}") from None
        return [], {}
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        gpus = {pynvml.nvmlDeviceGetUUID(handle): handle for handle in handles}
        return list(gpus), {uuid: list(_slices(handle)) for uuid, handle in gpus.items() if _has_mig_on(handle)}
    except pynvml.NVMLError as error:
        raise SpecError(f"NVML cannot list this node's GPUs ({error}); check `nvidia-smi`") from None
    finally:
        pynvml.nvmlShutdown()


def _has_nvidia_gpu() -> bool:
    vendors = (path for path in PCI_DEVICES.glob("*/vendor") if path.read_text().strip() == "0x10de")
    return any(path.with_name("class").read_text().startswith("0x03") for path in vendors)


def _has_mig_on(handle: Any) -> bool:
    with contextlib.suppress(pynvml.NVMLError):
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0])
    return False


def _slices(handle: Any) -> Iterator[str]:
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with contextlib.suppress(pynvml.NVMLError):  # No slice has this index.
            yield pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index))


def _model(name: str) -> str:
    name, _, profile = name.partition(" MIG ")
    words = re.sub(r"\b(NVIDIA|Tesla|GeForce)\b", "", name).split()
    short = words and re.match(r"[A-Z]{1,2}\d+[A-Z]?\b", words[0])
    return "-".join(filter(None, (short[0] if short else "-".join(words), profile)))
