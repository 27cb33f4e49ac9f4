"""What a function's code refers to, including the code of its comprehensions and inner functions."""

from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and all the code that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def closure_of(function: FunctionType) -> list[tuple[str, Any]]:
    """The variables that it closes over, except those that have no value yet."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [(name, cell.cell_contents) for name, cell in cells if cell != CellType()]


def globals_of(function: FunctionType) -> list[tuple[str, Any]]:
    """The globals that it names, in the order of its code."""
    names = (name for code in nested(function.__code__) for name in code.co_names)
    return [(name, function.__globals__[name]) for name in names if name in function.__globals__]
