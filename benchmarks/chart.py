"""The table's comparisons as one picture: a panel a measure, and a bar a side."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.table import Row, Series

_COLUMNS = 3
_OURS, _FLOOR, _THEIRS = "#0b62d6", "#c9ced6", "#6b7480"


def draw(rows: Sequence[Row], target: Path) -> None:
    """Of the times and the shares that have a target and a peer, and are no variant of another."""
    groups = [[*group] for _, group in itertools.groupby(rows, lambda row: row.measure)]
    groups = [g for g in groups if g[0].fleet and g[0].peer and not g[0].measure.startswith("the same")]
    groups = [g for g in groups if any(row.target for row in g) and g[0].fleet and g[0].fleet.unit in ("s", "%")]
    if not groups:
        target.unlink(missing_ok=True)
        return
    lines = -(-len(groups) // _COLUMNS)
    figure = Figure((4.4 * _COLUMNS, 2.1 * lines), layout="constrained")
    for number, group in enumerate(groups, start=1):
        sides: list[Series] = [side for side in (group[0].fleet, *(row.peer for row in group)) if side]
        axes = figure.add_subplot(lines, _COLUMNS, number)
        medians = [side.median for side in sides]
        spread = [[s.median - min(s.values) for s in sides], [max(s.values) - s.median for s in sides]]
        colours = [_OURS, *(_FLOOR if row.is_floor else _THEIRS for row in group)]
        axes.barh([side.label.replace("`", "") or "Fleet" for side in sides], medians, 0.7, xerr=spread, color=colours)
        for place, side in enumerate(sides):
            label = str(Series([side.median], side.unit))
            axes.annotate(label, (max(side.values), place), (4, 0), textcoords="offset points", va="center")
        if timed := sides[0].unit == "s":
            axes.set_xscale("log")
            axes.set_xlim(min(medians) / 10, max(medians) * 8)
        else:
            axes.set_xlim(0, max(medians) * 1.25)
        axes.set_title(group[0].measure.replace("`", ""), loc="left", fontsize=10, fontweight="bold")
        axes.set_xlabel("shorter is better; log scale" if timed else "longer is better", fontsize=8, color=_THEIRS)
        axes.set_ylim(4.6, -0.6)
        axes.tick_params(which="both", left=False, bottom=False, labelbottom=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fleet"}):
        figure.savefig(target, metadata={"Date": None} if target.suffix == ".svg" else None)
