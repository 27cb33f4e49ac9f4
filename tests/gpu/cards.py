"""What the tests need to know of the node's cards, whether they are real or only declared."""

import contextlib

import psutil
import pynvml
import torch

from tests.harness.stand_in_gpus import gloo_for_nccl
from workers.node import nvml


class RealCards:
    device, backend = "cuda", "nccl"
    worker_options = ()
    compiler = "inductor"
    preload = "import torch; torch.cuda.is_available()"
    """A module that cannot be forked, as bitsandbytes cannot."""

    def __init__(self):
        found = nvml.find_cards(None)
        assert found, "NVML finds no GPU here; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        assert torch.version.cuda, f"torch {torch.__version__} was built without CUDA"
        pynvml.nvmlInit()
        self._handles = [nvml.handle_of(card) for card in found]
        self.count = len(found)

    def identity(self, position):
        """Of the card at that position in the worker's offer."""
        return pynvml.nvmlDeviceGetUUID(self._handles[position])

    def as_nodes(self, folder):
        """Workers' options and variables that divide the cards among up to four equal nodes."""
        nodes = min(self.count, 4)
        shares = [range(node, self.count - self.count % nodes, nodes) for node in range(nodes)]
        return [((), {"CUDA_VISIBLE_DEVICES": ",".join(map(self.identity, share))}) for share in shares]

    def used_bytes(self, worker):
        return sum(pynvml.nvmlDeviceGetMemoryInfo(handle).used for handle in self._handles)


class DeclaredCards:
    """For --cpu-ranks. Fleet reserves and assigns two cards that need not exist, and the ranks compute on CPUs."""

    device, backend = "cpu", "gloo"
    count = 2
    worker_options = ("--gpus", count)
    compiler = "aot_eager"
    preload = "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"

    def identity(self, position):
        return nvml.find_cards(self.count)[position]

    def as_nodes(self, folder):
        return [(("--gpus", 1), gloo_for_nccl(folder))] * self.count

    def used_bytes(self, worker):
        total = 0
        for process in worker.family():
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().uss
        return total
