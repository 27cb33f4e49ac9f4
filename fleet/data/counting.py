"""Counting rows beforehand, so that ranks can divide them equally without communicating."""

import contextlib
import functools
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import cloudpickle
import numpy

from fleet.data import columns, derived, memory, pool, seeding, steps
from fleet.data.blocks import Block, Columns
from fleet.data.plan import EpochOrder, Plan
from fleet.data.position import Spans
from fleet.data.reader import Reader, Request

_PROBE_S = 1.0
_SAMPLED_BLOCKS = 3
_SAMPLED_ROWS = 1024


def filtered(plan: Plan, predicate: steps.Step, enough: int | None) -> Plan:
    """Apply the predicate once to each row, and keep its answers. It may stop once it has accepted `enough` rows."""
    # A user's transform may be random, and must give only rows that the predicate accepts.
    into_blocks = any(step.kind != "columns" for step in plan.transforms) or any(map(derived.is_redrawn, plan.blocks))
    return _count(plan, len(plan.transforms), predicate, None if plan.shuffled else enough, into_blocks=into_blocks)


def counted(plan: Plan, upto: int) -> Plan:
    """Run the first transforms, which change the number of rows, to see how many each block gives."""
    return _count(plan, upto, None, None, into_blocks=True)


def checked(plan: Plan, *, thorough: bool = False) -> Plan:
    """A plan whose counts can be relied on. Unless `thorough`, it trusts a transform after a second's trial."""
    while any(step.unchecked for step in plan.transforms):
        last = max(number for number, step in enumerate(plan.transforms) if step.unchecked)
        try:
            _probe(replace(plan, transforms=plan.transforms[: last + 1], shuffled=False, window_bytes=0), thorough)
        except steps.RowCountChanged as change:
            plan = counted(plan, change.args[1] + 1)
        else:
            plan = replace(plan, transforms=tuple(replace(step, unchecked=False) for step in plan.transforms))
    return plan


def expansion(plan: Plan) -> int:
    """A file's metadata can understate its rows many times over, as for repeated text. So read a few, and compare."""
    exact = memory.Numbers | memory.Held | memory.Stored | derived.Computed
    estimated = [block for block in plan.blocks if not any(isinstance(each, exact) for each in derived.within(block))]
    ratios = [1.0]
    for block in estimated[:: max(1, -(-len(estimated) // _SAMPLED_BLOCKS))]:
        rows = min(block.rows, _SAMPLED_ROWS)
        pieces = derived.with_smaller_pieces(block, 256).read(0, rows, plan.names)
        size = sum(columns.size(columns.from_arrow(piece)) for piece in pieces)
        ratios.append(size * block.rows / rows / max(1, block.size))
    return round(max(ratios))


def divided(plan: Plan, count: int, seed: int) -> tuple[Plan, Plan]:
    """The first `count` rows and the rest. Which rows are first in a shuffled plan is drawn once, here."""
    count, first, rest = min(count, plan.rows), list[Block](), list[Block]()
    if plan.window_bytes:
        rng, left = numpy.random.default_rng(seed), plan.rows
        for block in plan.blocks:
            left -= block.rows
            if block.rows + left < 10**9:
                here = int(rng.hypergeometric(block.rows, left, count))
            else:  # Beyond numpy's limit, and as good as the same.
                here = int(numpy.clip(rng.binomial(block.rows, count / (block.rows + left)), count - left, count))
            mask = rng.permutation(block.rows) < here
            first += derived.masked(block, mask)
            rest += derived.masked(block, ~mask)
            count -= here
    else:
        for block in (plan.blocks[number] for number in EpochOrder(plan, seed, 0).blocks):
            here = min(count, block.rows)
            if here > 0:
                first.append(block if here == block.rows else derived.Part(block, here))
            if here < block.rows:
                rest.append(derived.Part(block, block.rows - here, here) if here else block)
            count -= here
    return replace(plan, blocks=tuple(first)), replace(plan, blocks=tuple(rest))


def _count(plan: Plan, upto: int, predicate: steps.Step | None, enough: int | None, *, into_blocks: bool) -> Plan:
    """With `into_blocks`, the first `upto` transforms become part of the blocks."""
    early = plan.transforms[:upto]
    if plan.names:
        early = (selection(plan.names), *early)
    given = plan.blocks
    if any(step.kind == "batches" for step in early):
        given = tuple(derived.aligned(given, steps.chunk_rows(early)))
    candidates = [derived.Computed(block, early, (plan.seed, number)) for number, block in enumerate(given)]
    wanted = steps.processes([*early, predicate] if predicate else early)
    blocks: list[Block] = []
    found = 0
    work = functools.partial(_scan, candidates, predicate)
    with contextlib.closing(pool.Pool(work, min(len(candidates), wanted))) as processes:
        for computed, scan in zip(candidates, processes.map(range(len(candidates))), strict=True):
            if len(scan.mask):
                blocks += derived.masked(
                    _counted_block(computed, scan, predicate) if into_blocks else computed.inner, scan.mask
                )
            found += int(scan.mask.sum())
            if enough is not None and found >= enough:
                break
    if into_blocks:
        return replace(plan, blocks=tuple(blocks), names=None, transforms=plan.transforms[upto:], expansion=1)
    return replace(plan, blocks=tuple(blocks))


def selection(names: Sequence[str]) -> steps.Step:
    return steps.Step("columns", steps.Function(columns.select, [names]), usual_rows=1024)


@dataclass
class _BlockScan:
    """What one pass over a block has shown."""

    mask: numpy.ndarray = field(default_factory=lambda: numpy.zeros(0, bool))
    size: int = 0
    counts: list[int] = field(default_factory=list)
    random: bool = False
    in_place: bool = True


def _scan(candidates: list[derived.Computed], predicate: steps.Step | None, number: int) -> _BlockScan:
    computed, scan = candidates[number], _BlockScan()
    mask = [scan.mask]
    for index, given in enumerate(computed.inputs(computed.inner)):
        pool.seed(computed.transforms, *computed.seed, index)
        held = steps.generators(computed.transforms)
        before = None if scan.random or not computed.transforms else seeding.state(held)
        chunk = steps.run(computed.transforms, given, counted=False)
        drew = before is not None and before != seeding.state(held)
        scan.size += columns.size(chunk)
        scan.counts.append(columns.length(chunk))
        if predicate:
            mask.append(numpy.array([bool(predicate.function(row)) for row in columns.to_rows(chunk)], bool))
        else:
            mask.append(numpy.ones(columns.length(chunk), bool))
        if drew:
            scan.random = True
            if any(step.kind == "batches" for step in computed.transforms):
                scan.in_place = _same_samples(chunk, computed.run(given, index, 1))
    scan.mask = numpy.concatenate(mask)
    return scan


def _same_samples(one: Columns, other: Columns) -> bool:
    """Two draws hold the same samples in the same places if a column that tells rows apart is equal in both."""
    for name in one.keys() & other.keys():
        first, second = (
            [cloudpickle.dumps(row) for row in columns.to_rows({name: each[name]})] for each in (one, other)
        )
        if first == second and (len(set(first)) > 1 or len(first) == 1):
            return True
    return False


def _counted_block(computed: derived.Computed, scan: _BlockScan, predicate: steps.Step | None) -> derived.Computed:
    counted = computed.inner, computed.transforms, computed.seed, len(scan.mask), scan.size
    if not (scan.random or derived.is_redrawn(computed.inner)):
        return derived.Computed(*counted)
    inner = (block for block in derived.within(computed.inner) if isinstance(block, derived.Redrawn))
    in_place = scan.in_place and all(block.in_place for block in inner)
    return derived.Redrawn(*counted, tuple(scan.counts), predicate, numpy.packbits(scan.mask).tobytes(), in_place)


def _probe(plan: Plan, thorough: bool) -> None:
    """Try chunks from all over the data, ever more of them, until one changes its length or time is up."""
    step, deadline = steps.chunk_rows(plan.transforms), time.monotonic() + _PROBE_S
    rounds = [Spans.upto(plan.rows)]
    if not thorough:
        spread = (numpy.linspace(0, plan.rows - 1, count, dtype=int) for count in (2, 16) if count * step < plan.rows)
        rounds[:0] = [Spans.union(Spans(starts, starts + 1)) for starts in spread]
    with contextlib.closing(Reader(plan, max(step.processes for step in plan.transforms))) as reader:
        for wanted in filter(None, rounds):
            for _ in reader.open(Request(plan.seed, 0, wanted), threading.Event()):
                if not thorough and wanted is not rounds[0] and time.monotonic() > deadline:
                    return
