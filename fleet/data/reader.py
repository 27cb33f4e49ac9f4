"""Fetching the rows at given positions of an epoch: read, shuffle, transform."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy

from fleet.data import batching, columns, derived, pool, steps
from fleet.data.blocks import Columns
from fleet.data.plan import EpochOrder, Plan
from fleet.data.position import Spans
from fleet.data.spill import SpilledGroup
from fleet.model import limits

_PIECE_BYTES = 4 * limits.MIB
_GAP_ROWS = 4096
"""Reading past a gap this short is cheaper than opening the block again."""

_Fetch = Callable[[list[tuple[int, int, int]]], Iterator[Any]]


@dataclass(frozen=True)
class Request:
    seed: int
    epoch: int
    wanted: Spans
    counted: bool = True
    """If False, every row is wanted, and a transform may return any number of rows."""
    ordered: bool = True


class Reader:
    """Reads one pass at a time.

    Its processes, and the state of their functions, last from one whole pass to the next.
    """

    def __init__(self, plan: Plan, processes: int) -> None:
        self._plan = plan
        computed = [block for block in plan.every_block() if isinstance(block, derived.Computed)]
        inner = [step for block in computed for step in block.transforms]
        redrawn = [block for block in computed if isinstance(block, derived.Redrawn)]
        inner += [block.predicate for block in redrawn if block.predicate]
        wanted = [steps.processes(inner), steps.processes(plan.transforms)]
        if sum(wanted) > processes:
            wanted = [min(count, max(1, processes // 2 if all(wanted) else processes)) for count in wanted]
        self._sizes = wanted
        self._redraws = bool(redrawn)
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
        plan, order = self._plan, EpochOrder(self._plan, request.seed, request.epoch)
        step = steps.chunk_rows(plan.transforms) if plan.transforms else _GAP_ROWS
        cover = request.wanted
        if plan.transforms or len(cover.starts) > 2:
            cover = cover.widened(step, plan.rows)
        source = self._shuffled if plan.window_bytes else self._in_block_order
        placed = source(order, cover, functools.partial(self._fetch, reading, (request.seed, request.epoch)), stopped)
        if plan.transforms:
            # Every run of the cover starts on a chunk's edge, and only the last can end off one.
            starts = (at for start, stop in cover.within(0, plan.rows) for at in range(start, stop, step))
            chunks = zip(starts, batching.rebatch((piece for _, piece in placed), step), strict=False)
            key = request.seed, request.epoch
            tasks = ((key, at, columns.compact(chunk), request.counted) for at, chunk in chunks)
            placed = transforming.map(tasks, ordered=request.ordered)
        for at, piece in placed:
            yield _keep(piece, at, request.wanted) if request.counted else piece

    def _in_block_order(
        self, order: EpochOrder, cover: Spans, fetch: _Fetch, stopped: threading.Event
    ) -> Iterator[tuple[int, Columns]]:
        parts = [
            (start, number, start - first, stop - first)
            for number, (first, last) in zip(order.blocks, itertools.pairwise(order.starts.tolist()), strict=True)
            for start, stop in (cover.within(first, last) if first < cover.stops[-1] and last > cover.starts[0] else ())
        ]
        for (at, *_), pieces in zip(parts, fetch([part[1:] for part in parts]), strict=True):
            for piece in pieces:
                if stopped.is_set():
                    return
                yield at, piece
                at += columns.length(piece)

    def _shuffled(
        self, order: EpochOrder, cover: Spans, fetch: _Fetch, stopped: threading.Event
    ) -> Iterator[tuple[int, Columns]]:
        def read(group: int) -> Iterator[Columns]:
            fetched = fetch([(number, 0, self._plan.blocks[number].rows) for number in order.groups[group]])
            yield from itertools.takewhile(lambda _: not stopped.is_set(), itertools.chain.from_iterable(fetched))

        def spilled(group: int | None) -> SpilledGroup | None:
            if group is None or order.buckets[group] == 1:
                return None
            return SpilledGroup(order, group, cover, read(group), self._plan.window_bytes)

        groups = [group for group in range(len(order.groups)) if cover.within(*order.span(group))]
        current, coming = None, spilled(next(iter(groups), None))
        try:
            for group, following in itertools.zip_longest(groups, groups[1:]):
                current, coming = coming, spilled(following)
                first, last = order.span(group)
                if current:
                    current.fill(1)
                    parts = current.buckets()
                else:
                    parts = self._in_memory(order, group, read(group), stopped)
                given, wanted = 0, sum(stop - start for start, stop in cover.within(first, last))
                for at, piece in itertools.chain.from_iterable(_pick(cover, *part) for part in parts):
                    if stopped.is_set():
                        return
                    yield at, piece
                    given += columns.length(piece)
                    if coming:  # The next group is read little by little, so that training never waits for all of it.
                        coming.fill(given / wanted)
                if current:
                    current.close()
        finally:
            for each in filter(None, (current, coming)):
                each.close()

    def _in_memory(
        self, order: EpochOrder, group: int, pieces: Iterator[Columns], stopped: threading.Event
    ) -> Iterator[tuple[int, Columns, numpy.ndarray]]:
        rows = self._whole or columns.concat(list(pieces))
        if not stopped.is_set():
            self._whole = rows if len(order.groups) == 1 and not self._redraws else None
            yield order.span(group)[0], rows, order.random(group).permutation(columns.length(rows))

    def _fetch(self, reading: pool.Pool, draw: tuple[int, int], parts: list[tuple[int, int, int]]) -> Iterator[Any]:
        """Each part's pieces. Only blocks that run users' code are worth a process."""
        tasks = [(*part, draw if self._redraws else ()) for part in parts]
        return reading.map(tasks) if self._sizes[0] else (_stream(self._plan, *task) for task in tasks)


def _pick(cover: Spans, first: int, rows: Columns, shuffle: numpy.ndarray) -> Iterator[tuple[int, Columns]]:
    """The wanted positions among rows that start at `first`, in pieces."""
    step = max(1, len(shuffle) * _PIECE_BYTES // max(1, columns.size(rows)))
    for start, stop in cover.within(first, first + len(shuffle)):
        for at in range(start, stop, step):
            yield at, columns.take(rows, shuffle[at - first : min(stop, at + step) - first])


def _stream(plan: Plan, number: int, start: int, stop: int, draw: tuple[int, ...]) -> Iterator[Columns]:
    block = derived.drawn(plan.blocks[number], draw) if draw else plan.blocks[number]
    if plan.expansion > 1:
        block = derived.with_smaller_pieces(block, plan.expansion)
    return map(columns.from_arrow, block.read(start, stop, plan.names))


def _read(plan: Plan, part: tuple[int, int, int, tuple[int, ...]]) -> list[Columns]:
    return [columns.compact(piece) for piece in _stream(plan, *part)]


def _transform(plan: Plan, task: tuple[tuple[int, int], int, Columns, bool]) -> tuple[int, Columns]:
    key, at, chunk, counted = task
    pool.seed(plan.transforms, *key, at)
    return at, columns.compact(steps.run(plan.transforms, chunk, counted=counted))


def _keep(piece: Columns, at: int, wanted: Spans) -> Columns:
    runs = wanted.within(at, at + columns.length(piece))
    if len(runs) < 2:
        return columns.cut(piece, runs[0][0] - at, runs[0][1] - at) if runs else {}
    return columns.take(piece, numpy.concatenate([numpy.arange(start - at, stop - at) for start, stop in runs]))
