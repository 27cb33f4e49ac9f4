"""Lets a spare fork take, while it waits, the page faults that every rank would otherwise take in its first step.

A fork shares its parent's memory, and faults on each page that it first writes and each page of a library that it first
runs. That is about half of the time of a small model's first step. A throwaway fork takes such a step once, and Linux
says which pages it touched. Nothing but the list of pages comes back, so no rank inherits any of that fork's state.
"""

import ctypes
import json
import mmap
import os
import signal
import socket
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist

from fleet.system import processes
from workers.child import forks

_POPULATE_READ, _POPULATE_WRITE = 22, 23
_PRESENT, _FROM_FILE, _EXCLUSIVE = (np.uint64(1 << bit) for bit in (63, 61, 56))
"""The flags of a page in /proc/self/pagemap."""
_TIMEOUT_S = 2

Pages = list[tuple[int, int, int]]
"""The address, the length and the advice for `madvise` of each run of pages."""


def measure() -> Pages:
    """The pages that a first step touches. There are none if the step fails, which then only costs ranks time."""
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe:
        with open(writing, "w") as answer:
            if (pid := os.fork()) == 0:
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # A preloaded module may have taken it.
                    signal.alarm(_TIMEOUT_S)
                    mappings = list(_private_mappings())
                    _first_step()
                    answer.write(json.dumps([run for each in mappings for run in _touched(*each)]))
                    answer.flush()
                    os._exit(0)
                finally:
                    os._exit(1)
        text = pipe.read()
    return [] if os.waitpid(pid, 0)[1] else list(map(tuple, json.loads(text)))


def populate(pages: Pages) -> None:
    """This changes no byte of memory. Linux before 5.14 refuses the advice, and then it does nothing."""
    advise = processes.libc().madvise
    for address, length, advice in pages:
        advise(ctypes.c_void_p(address), ctypes.c_size_t(length), advice)


def _first_step() -> None:
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    forks.look_new(threads=1)
    listener = socket.create_server(("127.0.0.1", 0))
    store = forks.open_store(listener.getsockname()[1], listener.detach())
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(8, 8)).mean().backward()
    optimizer.step()


def _private_mappings() -> Iterator[tuple[int, int]]:
    with open("/proc/self/maps", "rb") as maps:
        for addresses, permissions, *_ in map(bytes.split, maps):
            if permissions.startswith(b"r") and permissions.endswith(b"p"):
                start, stop = addresses.split(b"-")
                yield int(start, 16), int(stop, 16)


def _touched(start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    with open("/proc/self/pagemap", "rb") as pagemap:
        size, offset = (8 * each // mmap.PAGESIZE for each in (stop - start, start))
        flags = np.frombuffer(os.pread(pagemap.fileno(), size, offset), np.uint64)
    present, from_file, exclusive = ((flags & bit) != 0 for bit in (_PRESENT, _FROM_FILE, _EXCLUSIVE))
    for advice, chosen in ((_POPULATE_READ, from_file), (_POPULATE_WRITE, exclusive & ~from_file)):
        edges = np.flatnonzero(np.diff(present & chosen, prepend=False, append=False))
        for first, end in edges.reshape(-1, 2).tolist():
            yield start + first * mmap.PAGESIZE, (end - first) * mmap.PAGESIZE, advice
