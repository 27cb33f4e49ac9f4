"""Which of an epoch's positions belong to each rank, and which have been handed to the loop. No I/O."""

from dataclasses import dataclass, field

import numpy


class Spans:
    """Positions in rising order, as the starts and stops of their runs."""

    def __init__(self, starts: numpy.ndarray, stops: numpy.ndarray) -> None:
        self.starts, self.stops = starts[starts < stops], stops[starts < stops]
        self._before = numpy.concatenate([[0], numpy.cumsum(self.stops - self.starts)])

    @classmethod
    def upto(cls, count: int) -> "Spans":
        return cls(numpy.array([0]), numpy.array([count]))

    @classmethod
    def union(cls, *parts: "Spans") -> "Spans":
        starts = numpy.concatenate([part.starts for part in parts])
        order = numpy.argsort(starts)
        starts, stops = starts[order], numpy.maximum.accumulate(numpy.concatenate([p.stops for p in parts])[order])
        gaps = numpy.flatnonzero(starts[1:] > stops[:-1])
        return cls(numpy.concatenate([starts[:1], starts[gaps + 1]]), numpy.concatenate([stops[gaps], stops[-1:]]))

    def __len__(self) -> int:
        return int(self._before[-1])

    def cut(self, first: int, last: int) -> "Spans":
        """From the `first`-th of these positions up to the `last`-th."""
        lengths, before = self.stops - self.starts, self._before[:-1]
        return Spans(*(self.starts + numpy.clip(edge - before, 0, lengths) for edge in (first, last)))

    def pick(self, places: numpy.ndarray) -> "Spans":
        runs = numpy.searchsorted(self._before, places, "right") - 1
        positions = self.starts[runs] + places - self._before[runs]
        return Spans.union(Spans(positions, positions + 1))

    def widened(self, step: int, end: int) -> "Spans":
        return Spans.union(Spans(self.starts // step * step, numpy.minimum(-(-self.stops // step) * step, end)))

    def within(self, start: int, stop: int) -> list[tuple[int, int]]:
        first, last = numpy.searchsorted(self.stops, start, "right"), numpy.searchsorted(self.starts, stop)
        runs = zip(self.starts[first:last].tolist(), self.stops[first:last].tolist(), strict=True)
        return [(max(start, begin), min(stop, end)) for begin, end in runs]


@dataclass
class Assignment:
    """One division of what was left of an epoch. Another follows only if the job resumes in another shape."""

    shares: int
    equal: bool
    buffer: int
    """The local shuffle's size, or 0."""
    buffer_seed: int
    taken: int = 0
    """Rows handed over from each share. Ranks go in step, so one rank's count stands for all."""


@dataclass
class Position:
    seed: int
    epoch: int = 0
    deals: list[Assignment] = field(default_factory=list)

    def next_epoch(self) -> "Position":
        return Position(self.seed, self.epoch + 1)

    def assignment(self, wanted: Assignment) -> Assignment:
        """The current assignment if it has the wanted shape, or else a new one of the rows that remain."""
        last = self.deals[-1] if self.deals else None
        if last is None or {**vars(last), "taken": 0} != vars(wanted):
            self.deals.append(wanted)
        return self.deals[-1]

    def share(self, rows: int, number: int) -> Spans:
        """All of a share's positions in the last assignment, including those that have been taken."""
        remaining = Spans.upto(rows)
        for at, assignment in enumerate(self.deals[:-1]):
            assigned, spare = self._without_spare(remaining, assignment)
            shares = (_share(assigned, assignment, each) for each in range(assignment.shares))
            remaining = Spans.union(spare, *(self._untaken(share, at, each) for each, share in enumerate(shares)))
        return _share(self._without_spare(remaining, self.deals[-1])[0], self.deals[-1], number)

    def buffer_order(self, assignment: int, share: int, buffer: int, rows: int) -> numpy.ndarray:
        key = [self.deals[assignment].buffer_seed, self.epoch, assignment, share, buffer]
        return numpy.random.default_rng(key).permutation(rows)

    def _without_spare(self, remaining: Spans, assignment: Assignment) -> tuple[Spans, Spans]:
        """Set aside the rows that do not divide equally. They are different rows in each epoch."""
        total = len(remaining)
        spare = total % assignment.shares if assignment.equal else 0
        first = (total - spare * (self.epoch + 1)) % max(1, total)
        wrapped = max(0, first + spare - total)
        assigned = Spans.union(remaining.cut(wrapped, first), remaining.cut(first + spare, total))
        return assigned, Spans.union(remaining.cut(0, wrapped), remaining.cut(first, first + spare))

    def _untaken(self, share: Spans, at: int, number: int) -> Spans:
        assignment, rows = self.deals[at], len(share)
        if not assignment.buffer or assignment.taken >= rows:
            return share.cut(assignment.taken, rows)
        buffer, into = divmod(assignment.taken, assignment.buffer)
        first = buffer * assignment.buffer
        order = self.buffer_order(at, number, buffer, min(assignment.buffer, rows - first))
        return Spans.union(share.pick(first + order[into:]), share.cut(first + assignment.buffer, rows))


def _share(assigned: Spans, assignment: Assignment, number: int) -> Spans:
    each, extra = divmod(len(assigned), assignment.shares)
    first = number * each + min(number, extra)
    return assigned.cut(first, first + each + (number < extra))
