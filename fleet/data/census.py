"""Counting rows beforehand, so that ranks can divide them equally without a word to each other."""

import contextlib
import functools
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy

from fleet.data import columns, derived, pool, steps
from fleet.data.blocks import Block
from fleet.data.plan import Order, Plan
from fleet.data.position import Spans
from fleet.data.reader import Reader, Request

_PROBE_S = 1.0


def filtered(plan: Plan, predicate: steps.Step, enough: int | None) -> Plan:
    """Ask the predicate once about each row, and keep its answers. `enough` rows may end the asking early."""
    # A user's transform may be random, and must give the very rows that the predicate saw.
    settled = any(step.kind != "columns" for step in plan.transforms)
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
        for trial, (marks, size) in zip(trials, processes.map(range(len(trials))), strict=True):
            if len(marks):
                blocks += derived.masked(replace(trial, rows=len(marks), size=size) if settle else trial.inner, marks)
            found += int(marks.sum())
            if enough is not None and found >= enough:
                break
    if settle:
        return replace(plan, blocks=tuple(blocks), names=None, transforms=plan.transforms[upto:])
    return replace(plan, blocks=tuple(blocks))


def selection(names: Sequence[str]) -> steps.Step:
    return steps.Step("columns", steps.Function(columns.select, [names]), usual_rows=1024)


def _survey(trials: list[derived.Computed], predicate: steps.Step | None, number: int) -> tuple[numpy.ndarray, int]:
    marks, size = [numpy.zeros(0, bool)], 0
    for chunk in trials[number].chunks():
        size += columns.size(chunk)
        if predicate:
            marks.append(numpy.array([bool(predicate.function(row)) for row in columns.to_rows(chunk)], bool))
        else:
            marks.append(numpy.ones(columns.length(chunk), bool))
    return numpy.concatenate(marks), size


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
