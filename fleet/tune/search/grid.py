"""A space's grids as one numbered list of combinations, which is never built."""

import bisect
import itertools
import math
from typing import Any

from fleet.tune.search.dimension import GRID, is_grid
from fleet.tune.search.sample import options
from fleet.tune.search.tree import Path, find, put


class Grid:
    """Ordered as in Ray Tune: by name, the first grid changing fastest. With no grids, there is one combination."""

    def __init__(self, node: Any) -> None:
        self._node = node
        found = sorted(find(node, is_grid), key=lambda pair: _order(pair[0]))
        self._axes = [(path, _Axis(grid[GRID])) for path, grid in found]
        self.size: int = math.prod(axis.size for _, axis in self._axes)

    def pick(self, index: int) -> Any:
        """The space with each grid replaced by one of its values."""
        changes = {}
        for path, axis in self._axes:
            index, position = divmod(index, axis.size)
            changes[path] = axis.pick(position)
        return put(self._node, changes)


class _Axis:
    """One grid. A value that holds grids of its own counts once for each of their combinations."""

    def __init__(self, values: Any) -> None:
        self._values = options(GRID, values)
        nested = any(find(self._values, is_grid))
        self._inner = [Grid(value) for value in self._values] if nested else []
        self._starts = list(itertools.accumulate((grid.size for grid in self._inner), initial=0))
        self.size = self._starts[-1] if nested else len(self._values)

    def pick(self, index: int) -> Any:
        if not self._inner:
            return self._values[index]
        which = bisect.bisect_right(self._starts, index) - 1
        return self._inner[which].pick(index - self._starts[which])


def _order(path: Path) -> list[tuple[int, Any]]:
    return [(0, key) if isinstance(key, int) else (1, key if isinstance(key, str) else "") for key in path]
