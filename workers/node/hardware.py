"""Detects the node's resources: CPUs and memory within its cgroup's limits, and GPUs through NVML."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import pynvml

from fleet.model import resources
from fleet.model.errors import SpecError

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


@dataclass(frozen=True)
class NodeResources:
    resources: resources.Resources
    gpus: list[str]
    """Each GPU's id, as CUDA_VISIBLE_DEVICES takes it."""
    labels: dict[str, str]
    stretch: bool
    pool: str

    @classmethod
    def detect(
        cls,
        *,
        cpus: float | None,
        gpus: int | None,
        memory: int | None,
        custom: dict[str, float],
        labels: dict[str, str],
        stretch: bool,
        pool: str = "default",
        share: tuple[int, int] = (0, 1),
    ) -> "NodeResources":
        """Use the declared amounts, and detect the rest.

        `share` is (index, count) for the local fleet's nodes, which divide one machine's GPUs.
        """
        cards = find_gpus(gpus and gpus * share[1])[share[0] :: share[1]]
        amounts = {
            resources.CPU: find_cpus() if cpus is None else cpus,
            resources.GPU: len(cards),
            resources.MEMORY: find_memory() if memory is None else memory,
            **custom,
        }
        return cls(resources.to_units(amounts), cards, {**_model_label(cards), **labels}, stretch, pool)


def find_cpus() -> float:
    found = [float(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)]
    for folder in _cgroups("cpu"):
        quota, period = folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"
        words = read_words(folder / "cpu.max") or read_words(quota) + read_words(period)
        if len(words) == 2 and words[0].isdecimal():
            # A quota below one CPU still runs one rank, slowly.
            found.append(max(1.0, int(words[0]) / int(words[1])))
    return min(found)


def find_memory() -> int:
    found = [psutil.virtual_memory().total]
    for folder in _cgroups("memory"):
        words = read_words(folder / "memory.max") or read_words(folder / "memory.limit_in_bytes")
        found += [int(word) for word in words if word.isdecimal()]
    return min(found)


def find_gpus(declared: int | None) -> list[str]:
    inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
    uuids = _nvml_uuids()
    if inherited is None:
        return [str(index) for index in range(len(uuids) if declared is None else declared)]
    cards = []
    for card in dict.fromkeys(name.strip() for name in inherited.split(",")):
        if card.isdecimal():
            present = int(card) < len(uuids)
        else:
            present = card.startswith("MIG-") or (card != "" and any(uuid.startswith(card) for uuid in uuids))
        # CUDA stops at the first entry that names no device. A declared count overrules NVML.
        if not (present or (declared and (card.isdecimal() or card.startswith("GPU-")))):
            break
        cards.append(card)
    if declared is not None and declared > len(cards):
        raise SpecError(f"--gpus {declared} is more than CUDA_VISIBLE_DEVICES={inherited} allows")
    return cards[:declared]


def interface_of(address: str) -> str | None:
    """The network interface that holds an address."""
    with contextlib.suppress(OSError):
        wanted = {info[4][0] for info in socket.getaddrinfo(address, None)}
        for name, held in psutil.net_if_addrs().items():
            if any(entry.address in wanted for entry in held):
                return name
    return None


def oom_kills() -> int:
    """How many processes the kernel has killed for want of memory since it booted."""
    return read_total(Path("/proc/vmstat"), "oom_kill")


def read_total(path: Path, *names: str) -> int:
    """Add up the numbers that follow these names in one of the kernel's tables."""
    words = read_words(path)
    return sum(int(words[words.index(name) + 1]) for name in names if name in words)


def _model_label(cards: list[str]) -> dict[str, str]:
    """Return a label such as `gpu=A100`, if all of the GPUs are of one model."""
    if not cards:
        return {}
    with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        models = {_model(pynvml.nvmlDeviceGetName(handle_of(card))) for card in cards}
        return {"gpu": models.pop()} if len(models) == 1 else {}
    return {}


def handle_of(card: str) -> object:
    return pynvml.nvmlDeviceGetHandleByIndex(int(card)) if card.isdecimal() else pynvml.nvmlDeviceGetHandleByUUID(card)


def _model(name: str) -> str:
    words = re.sub(r"\b(NVIDIA|Tesla|GeForce)\b", "", name).split()
    short = words and re.match(r"[A-Z]{1,2}\d+[A-Z]?\b", words[0])
    return short[0] if short else "-".join(words)


def _nvml_uuids() -> list[str]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
    except pynvml.NVMLError as error:
        raise SpecError(f"NVML cannot list this node's GPUs ({error}); check `nvidia-smi`") from None
    finally:
        pynvml.nvmlShutdown()


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, in v1 or v2. A limit on any of them applies."""
    for line in read_words(MEMBERSHIP, "\n"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            for folder in (relative, *relative.parents):
                yield CGROUPS / (controller if controllers else "") / folder


def read_words(path: Path, separator: str | None = None) -> list[str]:
    """Split one of the kernel's files, which is empty if this system lacks it."""
    try:
        return list(filter(None, path.read_text().split(separator)))
    except OSError:
        return []
