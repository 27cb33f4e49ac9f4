"""What a profile shows, in plain words. docs/profiles.md states each threshold."""

import math
import statistics
from collections.abc import Iterator

from fleet.model import limits
from fleet.store.documents import Document
from fleet.system import terminal

_ENOUGH_STEPS = 10
_ENOUGH_LOST_S = 0.5
_STRAGGLERS_NAMED = 8


def findings(ranks: list[Document]) -> list[Document]:
    timed = [rank for rank in ranks if rank["step"] and rank["steps"] >= _ENOUGH_STEPS and not rank["helper"]]
    return [*_stragglers(timed), *_data_wait(timed), *_memory(ranks), *_idle_gpus(ranks)]


def _stragglers(ranks: list[Document]) -> Iterator[Document]:
    """Synchronised ranks all have the same step time, so this compares the time that each spends on its own work."""
    by_own = sorted(ranks, key=lambda rank: rank["step"]["own_s"])
    if len(by_own) < 2:
        return
    typical = by_own[(len(by_own) - 1) // 2]
    usual = typical["step"]
    for rank in [rank for rank in reversed(by_own) if _holds_up(rank, typical)][:_STRAGGLERS_NAMED]:
        step = rank["step"]
        in_data = step["data_wait_s"] - usual["data_wait_s"] >= (step["own_s"] - usual["own_s"]) / 2
        yield _finding(
            "straggler",
            [rank],
            f"rank {rank['rank']} is a straggler: on {rank['node']}, its own part of a step takes "
            f"{terminal.short_duration(step['own_s'])} against the others' {terminal.short_duration(usual['own_s'])}, "
            "and they wait for it" + ("; most of the difference is its wait for data" if in_data else ""),
        )


def _holds_up(rank: Document, typical: Document) -> bool:
    step, usual, count = rank["step"], typical["step"], rank["steps"] - 1
    excess = step["own_s"] - usual["own_s"]
    large = excess >= max(0.002, 0.25 * usual["own_s"], 0.1 * step["mean_s"], _ENOUGH_LOST_S / count)
    # One long step, such as a save on rank 0, widens the error as much as it moves the mean.
    steady = excess >= 4 * math.hypot(step["own_deviation_s"], usual["own_deviation_s"]) / math.sqrt(count)
    waited = (usual["mean_s"] - usual["own_s"]) - (step["mean_s"] - step["own_s"])
    return bool(large and steady and waited >= excess / 2)


def _data_wait(ranks: list[Document]) -> Iterator[Document]:
    def share(rank: Document) -> float:
        return float(rank["step"]["data_wait_s"] / rank["step"]["mean_s"])

    lost = [rank for rank in ranks if rank["step"]["data_wait_s"] * (rank["steps"] - 1) >= _ENOUGH_LOST_S]
    if starved := [rank for rank in lost if share(rank) >= 0.2]:
        verb = "waits" if len(starved) == 1 else "wait"
        yield _finding(
            "data_wait",
            starved,
            f"{_who(starved)} {verb} for data {statistics.fmean(map(share, starved)):.0%} of each step; "
            "load in more processes, or make each sample cheaper",
        )


def _memory(ranks: list[Document]) -> Iterator[Document]:
    if full := [rank for rank in ranks if 0 < 0.9 * rank["reserved"]["memory"] <= (rank["peak_memory"] or 0)]:
        worst = max(full, key=lambda rank: rank["peak_memory"] / rank["reserved"]["memory"])
        peak, reserved = worst["peak_memory"], worst["reserved"]["memory"]
        yield _finding(
            "memory",
            full,
            f"{_who(full)} used up to {limits.size(peak)} of memory, {'over' if peak > reserved else 'close to'} the "
            f"{limits.size(reserved)} reserved; raise memory_per_worker, or the node may be overbooked",
        )


def _idle_gpus(ranks: list[Document]) -> Iterator[Document]:
    def busiest(rank: Document) -> float:
        return float(max((gpu["utilization"] for gpu in rank["gpus"] if gpu["utilization"] is not None), default=1))

    # A shorter job is mostly its start-up.
    if idle := [rank for rank in ranks if (rank["wall_s"] or 0) >= 60 and busiest(rank) < 0.3]:
        busy = statistics.fmean(map(busiest, idle))
        yield _finding("idle_gpu", idle, f"the GPUs of {_who(idle)} were busy only {busy:.0%} of the time")


def _who(ranks: list[Document]) -> str:
    numbers = terminal.abbreviate([str(rank["rank"]) for rank in ranks])
    return f"ranks {numbers}" if len(ranks) > 1 else f"rank {numbers}"


def _finding(kind: str, ranks: list[Document], message: str) -> Document:
    return {"kind": kind, "ranks": [rank["rank"] for rank in ranks], "message": message}
