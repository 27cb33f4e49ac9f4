"""The program that `fleet doctor --gpus` runs on the nodes, with one rank on each.

A rank never touches CUDA. In each round it forks a process for each GPU, and those join its partner's in an NCCL group.
So a crash or a hang spoils one measurement and not the job. The ranks share their results through the job's store,
and each works out the same next round from them.
"""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Iterator
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, TCPStore, rendezvous  # type: ignore[attr-defined]

from fleet.admin.doctor import pairing
from fleet.admin.doctor.pairing import Measurement

_BACKEND, _DEVICE = "nccl", "cuda"
_ELEMENTS = 2**26
"""256 MiB of floats, so that the time depends on bandwidth and not on latency."""
_CHECKED_SUMS, _TIMINGS, _SUMS_PER_TIMING = 3, 3, 4


def main(wanted: list[str], gpus: int, round_s: float, mark: str) -> None:
    """Ranks on nodes that are not `wanted` take no part."""
    # A rank that cannot reach the store gives up before those that wait for it, so the job's error names its node.
    store, rank, size = next(rendezvous("env://", timeout=timedelta(seconds=round_s / 4)))
    store.set_timeout(timedelta(seconds=2 * round_s))
    node = os.environ["FLEET_NODE"]
    store.set(f"node/{rank}", node)
    present = {name.decode() for name in store.multi_get([f"node/{each}" for each in range(size)])}
    nodes = [name for name in wanted if name in present]
    measurements: list[Measurement] = []
    for number in range(pairing.ROUNDS):
        if not (pairs := pairing.next_round(nodes, measurements)):
            break
        results = PrefixStore(f"round{number}", store)
        with contextlib.ExitStack() as stack:
            for pair in pairs:
                if node in pair:
                    pipes = stack.enter_context(_processes(f"group{number}/{pair[0]}", pair, node, gpus, round_s))
                    own = _collect(pipes, results, pair, node, round_s)
                    results.set(node, json.dumps([own.bandwidth, own.problem]))
            measurements += [_of_pair(results, pair) for pair in pairs]
    store.set(f"done/{rank}", "")
    if rank == 0:
        store.wait([f"done/{each}" for each in range(size)])  # This process may be the one that serves the store.
        for row in ({"present": nodes}, *map(dataclasses.asdict, measurements)):
            print(mark + json.dumps(row), flush=True)


def _of_pair(results: Any, pair: list[str]) -> Measurement:
    bandwidths, problems = zip(*(json.loads(results.get(node)) for node in pair), strict=True)
    return Measurement(pair, min(bandwidths), "; ".join(dict.fromkeys(filter(None, problems))))


@contextlib.contextmanager
def _processes(group: str, pair: list[str], node: str, gpus: int, round_s: float) -> Iterator[list[Connection]]:
    """Start a process on each GPU, and give the pipes on which they answer."""
    context, children, pipes = multiprocessing.get_context("fork"), [], []
    try:
        for gpu in range(gpus):
            ours, theirs = context.Pipe(duplex=False)
            arguments = (theirs, group, gpu, pair.index(node) * gpus + gpu, len(pair) * gpus, round_s)
            with theirs:
                child = context.Process(target=_serve, args=arguments)
                child.start()
            children.append(child)
            pipes.append(ours)
        yield pipes
    finally:
        for child in children:
            child.kill()
        for child in children:
            child.join(round_s / 2 / gpus)  # One that is stuck in the driver may never end.


def _collect(pipes: list[Connection], results: Any, pair: list[str], node: str, round_s: float) -> Measurement:
    """Wait for this node's processes, until one of them or the partner has a problem."""
    waiting, bandwidths, deadline = list(pipes), [], time.monotonic() + round_s
    while waiting:
        wait(waiting, 0.1)
        for pipe in [pipe for pipe in waiting if pipe.poll()]:
            try:
                answer = pipe.recv()
            except EOFError:
                answer = "the process crashed"
            if isinstance(answer, str):
                card = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[pipes.index(pipe)]  # As `fleet nodes` names it.
                return Measurement(pair, problem=f"on GPU {card} of {node}, {answer}")
            bandwidths.append(answer)
            waiting.remove(pipe)
        if any(results.check([other]) and json.loads(results.get(other))[1] for other in pair):
            return Measurement(pair)
        if waiting and time.monotonic() > deadline:
            return Measurement(pair, problem=f"the all-reduce did not finish in {round_s:g} s")
    return Measurement(pair, min(bandwidths))


def _serve(pipe: Connection, group: str, gpu: int, rank: int, size: int, round_s: float) -> None:
    try:
        timeout = timedelta(seconds=2 * round_s)
        store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timeout)
        torch.get_device_module(_DEVICE).set_device(gpu)
        dist.init_process_group(_BACKEND, store=PrefixStore(group, store), rank=rank, world_size=size, timeout=timeout)
        pipe.send(_bandwidth(size) if _sums_are_right(rank, size) else "a sum came out wrong")
    except Exception as error:
        # NCCL gives its cause on the last of several lines.
        text = " ".join(f"{type(error).__name__}: {error}".split())
        pipe.send(text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}")
    signal.pause()  # Its peers may still be reading from it. It is killed when the round ends.


def _sums_are_right(rank: int, size: int) -> bool:
    # Floats hold whole numbers this small exactly, so the order of the additions does not matter.
    pattern = (torch.arange(_ELEMENTS, dtype=torch.int32, device=_DEVICE) % 65521).float()
    for step in range(_CHECKED_SUMS):
        values = pattern + (rank + step)
        dist.all_reduce(values)
        if not torch.equal(values, (pattern + step) * size + sum(range(size))):
            return False
    return True


def _bandwidth(size: int) -> float:
    """Return the bus bandwidth as nccl-tests defines it, in bytes a second."""
    values, durations = torch.zeros(_ELEMENTS, device=_DEVICE), []
    for _ in range(_TIMINGS):
        began = time.perf_counter()
        for _ in range(_SUMS_PER_TIMING):
            dist.all_reduce(values)
        torch.get_device_module(_DEVICE).synchronize()
        durations.append((time.perf_counter() - began) / _SUMS_PER_TIMING)
    return values.nbytes / statistics.median(durations) * 2 * (size - 1) / size
