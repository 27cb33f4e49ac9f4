"""`points_to_evaluate`: configs, whole or in part, that a searcher is to try first."""

from collections.abc import Mapping, Sequence
from typing import Any

from fleet.model.errors import SpecError
from fleet.tune.search.dimension import is_grid
from fleet.tune.search.space import placed
from fleet.tune.search.text import short
from fleet.tune.search.tree import Path, at, name


def check_points(points: Sequence[Mapping[str, Any]] | None) -> list[dict[str, Any]]:
    if points is None:
        return []
    if not isinstance(points, list | tuple) or not all(isinstance(point, Mapping) for point in points):
        raise SpecError(f"points_to_evaluate must be a list of configs, not {short(points, exact=True)}")
    return [dict(point) for point in points]


def preset(space: Mapping[str, Any], point: Mapping[str, Any]) -> dict[Path, Any]:
    """The point's values, by their paths in the space."""
    values = placed(space, point)
    for path in values:
        parent = at(space, path[:-1])
        if isinstance(parent, Mapping) and not is_grid(parent) and path[-1] not in parent:
            known = ", ".join(map(str, parent)) or "nothing"
            raise SpecError(f"points_to_evaluate sets {name(path)!r}, which is not in the space; there it has {known}")
    return values
