"""Recognises the parts of a search space that vary. Both the domains and the code that draws them build on this."""

from collections.abc import Callable
from typing import Any

GRID = "grid_search"


class Drawn:
    """The base of `sample.Domain`."""


class Computed(Drawn):
    """The base of `sample.Function`. Its value may depend on other parameters, so it is computed after them."""

    func: Callable[..., Any]
    takes_config: bool


def is_grid(node: Any) -> bool:
    return isinstance(node, dict) and len(node) == 1 and GRID in node


def is_dimension(node: Any) -> bool:
    return isinstance(node, Drawn) or is_grid(node)
