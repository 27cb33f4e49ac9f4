"""Samples the resource usage of an attempt's ranks on this node, and reports each rank's totals at its exit."""

import json
import time
from typing import Any

from fleet.model.layout import Feed
from fleet.system.shared_counters import SharedCounters
from workers.attempt.context import AttemptContext
from workers.node.fork_servers import Child
from workers.telemetry import usage

_FIRST_S = 1.0
_COUNTERS = ("cpu_s", "disk_read", "disk_written")


def interval_s(age_s: float, ranks: int) -> float:
    """The interval grows with the attempt's age, so the number of samples grows only logarithmically."""
    return max(_FIRST_S, age_s / min(120, max(8, 16_384 // ranks)))


class RankMeter:
    """Measures one rank. Each row holds running totals, so any row may be lost, and the last is a summary."""

    def __init__(self, child: Child, counters: SharedCounters, cards: list[str]) -> None:
        self.child, self._counters, self._cards = child, counters, cards
        self._began = time.monotonic()
        self._tree = usage.ProcessTree(child.pid)
        self._maxima: dict[str, float] = {}

    def sample(self) -> dict[str, Any] | None:
        """Return a sample, or None if the rank has exited. This blocks."""
        if not (used := self._tree.read()):
            return None
        self._record_maxima({**used, "peak_memory": used["memory"]})
        gpus = {"gpus": usage.gpus(self._cards)} if self._cards else {}
        return {**self._so_far(), "memory": used["memory"], **gpus}

    def totals(self) -> dict[str, Any]:
        used = self.child.usage
        if "peak_memory" in self._maxima and used:  # The kernel has seen any peak between two samples.
            used = {**used, "peak_memory": used["peak_rss"] - self._tree.shared}
        self._record_maxima(used)
        return {**self._so_far(), "peak_rss": used.get("peak_rss")}

    def _record_maxima(self, used: dict[str, float]) -> None:
        """Keep each counter's maximum, since a process that nobody waits for loses its counts at exit."""
        before = self.child.used_before
        used = used | {name: used[name] - before[name] for name in _COUNTERS if name in used and name in before}
        names = used.keys() & {*_COUNTERS, "peak_memory"}
        self._maxima = self._maxima | {name: max(used[name], self._maxima.get(name, 0)) for name in names}

    def _so_far(self) -> dict[str, Any]:
        figures = {name: value for name, value in self._counters.timings().items() if value}
        if "first_step_at" in figures:
            figures["first_step_s"] = figures.pop("first_step_at") - self._began
        figures |= {"wall_s": time.monotonic() - self._began, **self._maxima}
        return {name: float(f"{value:.8g}") if isinstance(value, float) else value for name, value in figures.items()}


class Profile:
    def __init__(self, ctx: AttemptContext) -> None:
        self._ctx = ctx
        self._meters: dict[int, RankMeter] = {}
        self._began, self._due_s = time.monotonic(), _FIRST_S
        self._sampling = False

    def add(self, rank: int, child: Child, counters: SharedCounters) -> None:
        ctx = self._ctx
        if not ctx.is_driver:  # A sweep's results are its journal, which has no place for this.
            cards = [ctx.node.info.gpus[position] for position in ctx.plan.attempt.ranks[rank].gpus]
            self._meters[rank] = RankMeter(child, counters, cards)

    def end(self, rank: int) -> None:
        """Send the totals to the results feed, which every job has, so a short job needs no further object."""
        if meter := self._meters.pop(rank, None):
            self._send("results", {"kind": "usage", "rank": rank, **meter.totals()})

    def tick(self) -> None:
        """Take a sample if one is due. All nodes keep the same times, so their samples share a segment in storage."""
        age_s = time.monotonic() - self._began
        if age_s >= self._due_s and self._meters and not self._sampling:
            while self._due_s <= age_s:
                self._due_s += interval_s(self._due_s, len(self._ctx.plan.attempt.ranks))
            self._sampling = True
            self._ctx.node.start(self._sample())

    async def _sample(self) -> None:
        node, meters = self._ctx.node, dict(self._meters)
        try:
            samples, network = await node.in_thread(
                lambda: ({rank: meter.sample() for rank, meter in meters.items()}, usage.network())
            )
        finally:
            self._sampling = False
        live = {rank: sample for rank, sample in samples.items() if sample and not meters[rank].child.exited.done()}
        for rank, sample in live.items():
            self._send("profile", {"kind": "sample", "rank": rank, **sample})
        if live:
            self._send("profile", {"kind": "network", "node": node.name, **network})

    def _send(self, feed: Feed, row: dict[str, Any]) -> None:
        ctx = self._ctx
        data = json.dumps({**row, "attempt": ctx.number, "time": round(time.time(), 3)}, separators=(",", ":"))
        ctx.node.writer.row(feed, ctx.job_id, ctx.token, data.encode())
