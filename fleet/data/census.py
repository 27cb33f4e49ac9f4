"""Counting rows beforehand, so that ranks can divide them equally without a word to each other."""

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
from fleet.data.plan import Order, Plan
from fleet.data.position import Spans
from fleet.data.reader import Reader, Request

_PROBE_S = 1.0
_SAMPLED_BLOCKS = 3
_SAMPLED_ROWS = 1024


def filtered(plan: Plan, predicate: steps.Step, enough: int | None) -> Plan:
    """Ask the predicate once about each row, and keep its answers. `enough` rows may end the asking early."""
    # A user's transform may be random, and must give only rows that the predicate accepts.
    settled = any(step.kind != "columns" for step in plan.transforms) or any(map(derived.is_redrawn, plan.blocks))
    return _count(plan, len(plan.transforms), predicate, None if plan.shuffled else enough, settle=settled)


def counted(plan: Plan, upto: int) -> Plan:
    """Run the first transforms, which change the number of rows, to see how many each block gives."""
    return _count(plan, upto, None, None, settle=True)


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
        dice, left = numpy.random.default_rng(seed), plan.rows
        for block in plan.blocks:
            left -= block.rows
            if block.rows + left < 10**9:
                here = int(dice.hypergeometric(block.rows, left, count))
            else:  # Beyond numpy's limit, and as good as the same.
                here = int(numpy.clip(dice.binomial(block.rows, count / (block.rows + left)), count - left, count))
            marks = dice.permutation(block.rows) < here
            first += derived.masked(block, marks)
            rest += derived.masked(block, ~marks)
            count -= here
    else:
        for block in (plan.blocks[number] for number in Order(plan, seed, 0).blocks):
            here = min(count, block.rows)
            first += [block if here == block.rows else derived.Part(block, here)] * (here > 0)
            rest += [derived.Part(block, block.rows - here, here) if here else block] * (here < block.rows)
            count -= here
    return replace(plan, blocks=tuple(first)), replace(plan, blocks=tuple(rest))


def _count(plan: Plan, upto: int, predicate: steps.Step | None, enough: int | None, *, settle: bool) -> Plan:
    """With `settle`, the first `upto` transforms become part of the blocks."""
    early = plan.transforms[:upto]
    if plan.names:
        early = (selection(plan.names), *early)
    given = plan.blocks
    if any(step.kind == "batches" for step in early):
        given = tuple(derived.aligned(given, steps.chunk_rows(early)))
    trials = [derived.Computed(block, early, (plan.seed, number)) for number, block in enumerate(given)]
    counts = [step.processes for step in (*early, *filter(None, [predicate]))]
    blocks: list[Block] = []
    found = 0
    work = functools.partial(_survey, trials, predicate)
    with contextlib.closing(pool.Pool(work, min(len(trials), max(counts) if min(counts) else 0))) as processes:
        for trial, survey in zip(trials, processes.map(range(len(trials))), strict=True):
            if len(survey.marks):
                blocks += derived.masked(_settled(trial, survey, predicate) if settle else trial.inner, survey.marks)
            found += int(survey.marks.sum())
            if enough is not None and found >= enough:
                break
    if settle:
        return replace(plan, blocks=tuple(blocks), names=None, transforms=plan.transforms[upto:], expansion=1)
    return replace(plan, blocks=tuple(blocks))


def selection(names: Sequence[str]) -> steps.Step:
    return steps.Step("columns", steps.Function(columns.select, [names]), usual_rows=1024)


@dataclass
class _Survey:
    """What one pass over a block has shown."""

    marks: numpy.ndarray = field(default_factory=lambda: numpy.zeros(0, bool))
    size: int = 0
    counts: list[int] = field(default_factory=list)
    random: bool = False
    in_place: bool = True


def _survey(trials: list[derived.Computed], predicate: steps.Step | None, number: int) -> _Survey:
    trial, survey = trials[number], _Survey()
    marks = [survey.marks]
    for place, given in enumerate(trial.inputs(trial.inner)):
        pool.seed(trial.transforms, *trial.seed, place)
        held = steps.generators(trial.transforms)
        before = None if survey.random or not trial.transforms else seeding.state(held)
        chunk = steps.run(trial.transforms, given, counted=False)
        drew = before is not None and before != seeding.state(held)
        survey.size += columns.size(chunk)
        survey.counts.append(columns.length(chunk))
        if predicate:
            marks.append(numpy.array([bool(predicate.function(row)) for row in columns.to_rows(chunk)], bool))
        else:
            marks.append(numpy.ones(columns.length(chunk), bool))
        if drew:
            survey.random = True
            if any(step.kind == "batches" for step in trial.transforms):
                survey.in_place = _same_samples(chunk, trial.run(given, place, 1))
    survey.marks = numpy.concatenate(marks)
    return survey


def _same_samples(one: Columns, other: Columns) -> bool:
    """Two draws hold the same samples in the same places if a column that tells rows apart is equal in both."""
    for name in one.keys() & other.keys():
        first, second = (
            [cloudpickle.dumps(row) for row in columns.to_rows({name: each[name]})] for each in (one, other)
        )
        if first == second and (len(set(first)) > 1 or len(first) == 1):
            return True
    return False


def _settled(trial: derived.Computed, survey: _Survey, predicate: steps.Step | None) -> derived.Computed:
    counted = trial.inner, trial.transforms, trial.seed, len(survey.marks), survey.size
    if not (survey.random or derived.is_redrawn(trial.inner)):
        return derived.Computed(*counted)
    inner = (block for block in derived.within(trial.inner) if isinstance(block, derived.Redrawn))
    in_place = survey.in_place and all(block.in_place for block in inner)
    return derived.Redrawn(*counted, tuple(survey.counts), predicate, numpy.packbits(survey.marks).tobytes(), in_place)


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
