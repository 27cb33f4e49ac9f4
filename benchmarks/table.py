"""Samples, targets, and the Markdown table that shows them."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Series:
    """One side's samples, one a round."""

    values: Sequence[float]
    unit: str = "s"
    label: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def named(self, label: str) -> "Series":
        return Series(self.values, self.unit, label)

    def __str__(self) -> str:
        scale, unit = 1.0, self.unit
        if unit == "s" and self.median < 1:
            scale, unit = (1e3, "ms") if self.median >= 1e-3 else (1e6, "µs")
        attached = unit.startswith(("x", "%"))
        digits = 4 if attached else 3
        middle, low, high = (_round(v * scale, digits) for v in (self.median, min(self.values), max(self.values)))
        gap = "" if attached else " "
        spread = f" ({low} to {high})" if len(self.values) > 1 else ""
        return f"{self.label} {middle}{gap}{unit}{spread}".strip()


@dataclass(frozen=True)
class Target:
    """Bounds on a row's ratio or, where it has none, on Fleet's median."""

    text: str
    least: float = -math.inf
    most: float = math.inf


@dataclass(frozen=True)
class Row:
    measure: str
    fleet: Series | None
    peer: Series | None = None
    ratio: Series | None = None
    target: Target | None = None

    @property
    def is_floor(self) -> bool:
        """The peer is the least that the work can take, and no product."""
        products = ("Ray", "torchrun", "torchft", "Fleet", "`async_save`")
        return self.peer is not None and not self.peer.label.startswith(products)

    @property
    def verdict(self) -> str:
        judged = self.ratio or self.fleet
        if not (self.target and judged):
            return ""
        return "met" if self.target.least <= judged.median <= self.target.most else "**missed**"


def ratios(over: Series, under: Series, unit: str = "x") -> Series:
    """Round by round, so that a slow spell of the machine, which hits both sides of a round, cancels out."""
    return Series([top / bottom for top, bottom in zip(over.values, under.values, strict=True)], unit)


def faster(measure: str, fleet: Series, peer: Series, times: float | None = None) -> Row:
    target = Target(f"at least {times:g}x faster", least=times) if times else None
    return Row(measure, fleet, peer, ratios(peer, fleet, "x faster"), target)


def within(measure: str, fleet: Series, peer: Series, times: float | None = None) -> Row:
    target = Target(f"at most {times:g}x as much", most=times) if times else None
    return Row(measure, fleet, peer, ratios(fleet, peer, "x as much"), target)


def render(rows: Sequence[Row], *, judged: bool) -> str:
    lines = [("measure", "Fleet", "peer", "ratio", "target", "result"), ("---",) * 6]
    for before, row in zip([None, *rows], rows, strict=False):
        ours = ("", "") if before and before.measure == row.measure else (row.measure, row.fleet)
        cells = (*ours, row.peer, row.ratio, row.target and row.target.text)
        lines.append((*(str(cell or "") for cell in cells), row.verdict if judged else row.verdict and "not judged"))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _round(value: float, digits: int) -> str:
    whole = math.floor(math.log10(abs(value))) + 1 if value else 1
    return f"{value:.{max(0, digits - max(whole, 1))}f}"
