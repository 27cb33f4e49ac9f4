"""Cutting a plan's rows into other blocks, or into several plans. No row is read or moved."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from fleet.data import counting, derived
from fleet.data.blocks import Block
from fleet.data.plan import Plan


def even_sizes(rows: int, count: int) -> list[int]:
    return [rows // count + (number < rows % count) for number in range(count)]


def sizes_of_at_most(rows: int, most: int) -> list[int]:
    return [min(most, rows - start) for start in range(0, rows, most)]


def recut(plan: Plan, sizes: Sequence[int]) -> Plan:
    """The same rows in blocks of these sizes."""
    blocks, source, used = list[Block](), iter(plan.blocks), 0
    current = next(source, None)
    for wanted in filter(None, sizes):
        parts = []
        while wanted:
            assert current
            if taken := min(wanted, current.rows - used):
                parts.append(current if taken == current.rows else derived.Part(current, taken, used))
            wanted, used = wanted - taken, used + taken
            if used == current.rows:
                current, used = next(source, None), 0
        blocks.append(derived.Joined(tuple(parts)) if len(parts) > 1 else parts[0])
    return replace(plan, blocks=tuple(blocks), repartitioned=True)


def split(plan: Plan, sizes: Sequence[int]) -> list[Plan]:
    """Plans of these sizes, which add up to the plan's, and which share no row in any epoch or in any run."""
    seeds = itertools.count(plan.seed if plan.seed_given else 0)

    def halve(whole: Plan, wanted: Sequence[int]) -> list[Plan]:  # By halves, so that blocks are not nested deeply.
        if len(wanted) == 1:
            return [whole]
        middle = len(wanted) // 2
        first, rest = counting.divided(whole, sum(wanted[:middle]), next(seeds))
        return halve(first, wanted[:middle]) + halve(rest, wanted[middle:])

    return halve(replace(plan, blocks=tuple(map(derived.pinned, plan.blocks))), sizes)
