"""Fetching the rows at given positions of an epoch: read, shuffle, transform."""

import functools
import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy

from fleet.data import batching, columns, derived, pool, steps
from fleet.data.blocks import Columns
from fleet.data.plan import Order, Plan
from fleet.data.position import Spans
from fleet.model import limits

_PIECE_BYTES = 4 * limits.MIB
_GAP_ROWS = 4096
"""Reading past a gap this short is cheaper than opening the block again."""


@dataclass(frozen=True)
class Request:
    seed: int
    epoch: int
    wanted: Spans
    counted: bool = True
    """Without it, every row is wanted, and a transform may return any number of them."""
    ordered: bool = True


class Reader:
    """One pass at a time. Its processes last from one whole pass to the next, with whatever their functions hold."""

    def __init__(self, plan: Plan, processes: int) -> None:
        self._plan = plan
        computed = [block for block in plan.every_block() if isinstance(block, derived.Computed)]
        inner = [step for block in computed for step in block.transforms]
        wanted = [_processes(inner), _processes(plan.transforms)]
        if sum(wanted) > processes:
            wanted = [min(count, max(1, processes // 2 if all(wanted) else processes)) for count in wanted]
        self._sizes = wanted
        self._pools: list[pool.Pool] = []
        self._whole: Columns | None = None

    @property
    def parallel(self) -> bool:
        return self._sizes[1] > 1

    def open(self, request: Request, stopped: threading.Event) -> Iterator[Columns]:
        """Call this from the consumer's thread, so that the fork comes before our own thread starts."""
        if not self._pools:
            work = functools.partial(_read, self._plan), functools.partial(_transform, self._plan)
            self._pools = [pool.Pool(work[0], self._sizes[0]), pool.Pool(work[1], self._sizes[1])]
        return self._rows(request, stopped, *self._pools)

    def close(self) -> None:
        pools, self._pools = self._pools, []
        for each in pools:
            each.close()

    def __del__(self) -> None:
        self.close()

    def _rows(
        self, request: Request, stopped: threading.Event, reading: pool.Pool, transforming: pool.Pool
    ) -> Iterator[Columns]:
        plan, order = self._plan, Order(self._plan, request.seed, request.epoch)
        step = steps.chunk_rows(plan.transforms) if plan.transforms else _GAP_ROWS
        cover = request.wanted
        if plan.transforms or len(cover.starts) > 2:
            cover = cover.widened(step, plan.rows)
        source = self._shuffled if plan.window_bytes else self._straight
        placed = source(order, cover, reading, stopped)
        if plan.transforms:
            # Every run of the cover starts on a chunk's edge, and only the last can end off one.
            starts = (at for start, stop in cover.within(0, plan.rows) for at in range(start, stop, step))
            chunks = zip(starts, batching.rebatch((piece for _, piece in placed), step), strict=False)
            key = request.seed, request.epoch
            tasks = ((key, at, columns.compact(chunk), request.counted) for at, chunk in chunks)
            placed = transforming.map(tasks, ordered=request.ordered)
        for at, piece in placed:
            yield _keep(piece, at, request.wanted) if request.counted else piece

    def _straight(
        self, order: Order, cover: Spans, reading: pool.Pool, stopped: threading.Event
    ) -> Iterator[tuple[int, Columns]]:
        parts = [
            (start, number, start - first, stop - first)
            for number, (first, last) in zip(order.blocks, itertools.pairwise(order.starts.tolist()), strict=True)
            for start, stop in (cover.within(first, last) if first < cover.stops[-1] and last > cover.starts[0] else ())
        ]
        for (at, *_), pieces in zip(parts, self._fetch([part[1:] for part in parts], reading), strict=True):
            for piece in pieces:
                if stopped.is_set():
                    return
                yield at, piece
                at += columns.length(piece)

    def _shuffled(
        self, order: Order, cover: Spans, reading: pool.Pool, stopped: threading.Event
    ) -> Iterator[tuple[int, Columns]]:
        for window, (begin, end) in enumerate(itertools.pairwise(order.windows)):
            first, last = int(order.starts[begin]), int(order.starts[end])
            if not (runs := cover.within(first, last)):
                continue
            rows = self._whole or self._window(sorted(order.blocks[begin:end]), reading, stopped)
            if stopped.is_set():
                return
            self._whole = rows if len(order.windows) == 2 else None
            shuffle = order.within(window, last - first)
            step = max(1, (last - first) * _PIECE_BYTES // max(1, columns.size(rows)))
            for start, stop in runs:
                for at in range(start, stop, step):
                    yield at, columns.take(rows, shuffle[at - first : min(stop, at + step) - first])
            del rows

    def _window(self, numbers: list[int], reading: pool.Pool, stopped: threading.Event) -> Columns:
        fetched = self._fetch([(number, 0, self._plan.blocks[number].rows) for number in numbers], reading)
        pieces = itertools.takewhile(lambda _: not stopped.is_set(), itertools.chain.from_iterable(fetched))
        return columns.concat(list(pieces))

    def _fetch(self, parts: list[tuple[int, int, int]], reading: pool.Pool) -> Iterator[Any]:
        """Each part's pieces. Only blocks that run users' code are worth a process."""
        return reading.map(parts) if self._sizes[0] else (_stream(self._plan, *part) for part in parts)


def _processes(transforms: Any) -> int:
    """A function that asks for none must stay in this process, and its fellows with it."""
    counts = [step.processes for step in transforms]
    return max(counts) if counts and min(counts) else 0


def _stream(plan: Plan, number: int, start: int, stop: int) -> Iterator[Columns]:
    return map(columns.from_arrow, plan.blocks[number].read(start, stop, plan.names))


def _read(plan: Plan, part: tuple[int, int, int]) -> list[Columns]:
    return [columns.compact(piece) for piece in _stream(plan, *part)]


def _transform(plan: Plan, task: tuple[tuple[int, int], int, Columns, bool]) -> tuple[int, Columns]:
    key, at, chunk, counted = task
    pool.seed(*key, at)
    return at, columns.compact(steps.run(plan.transforms, chunk, counted=counted))


def _keep(piece: Columns, at: int, wanted: Spans) -> Columns:
    runs = wanted.within(at, at + columns.length(piece))
    if len(runs) < 2:
        return columns.cut(piece, runs[0][0] - at, runs[0][1] - at) if runs else {}
    return columns.take(piece, numpy.concatenate([numpy.arange(start - at, stop - at) for start, stop in runs]))
