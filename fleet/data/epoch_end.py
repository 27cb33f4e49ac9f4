"""The end of a pass in which some ranks have one row more than others.

Training needs batches of one size on every rank, so it leaves those rows out. Evaluation needs every row, and may make
a collective call for each batch, so there every rank gets the same number of batches.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fleet.data import columns
from fleet.data.blocks import Columns
from fleet.data.position import Assignment


@dataclass
class EpochEnd:
    rows: float
    """The count of taken rows at which this rank's pass ends."""


def equal_batch_counts(
    batches: Iterator[Columns],
    size: int,
    assignment: Assignment,
    fewest: int,
    end: EpochEnd,
    trains: Callable[[], bool],
    may_go_on_alone: Callable[[], bool],
) -> Iterator[Columns]:
    """The batches of a share that has `fewest` rows, or one more. The two functions are called as late as possible."""
    for batch in batches:
        if assignment.taken + columns.length(batch) < fewest:
            yield batch
            continue
        rest, common = columns.concat([batch, *batches]), fewest - assignment.taken
        if size > 1 and common > 0 and not trains():
            # A full last batch has no room for one more row, so every rank gives it in two halves.
            half = (size + 1) // 2 if common == size else 0
            if half:
                yield columns.cut(rest, 0, half)
            yield columns.cut(rest, half, common + 1)
            return
        own, end.rows = end.rows, fewest
        if common > 0:
            yield columns.cut(rest, 0, common)
        if own > assignment.taken and not trains() and may_go_on_alone():
            end.rows = own
            yield columns.cut(rest, common, common + 1)
