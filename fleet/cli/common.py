"""What the commands share: arguments, tables and JSON."""

import json
import math
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from fleet.client import text
from fleet.model.errors import SpecError

JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id, or its name.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]


def pairs(option: str, given: Iterable[str] | None) -> dict[str, str]:
    found = {}
    for item in given or ():
        key, equals, value = item.partition("=")
        if not (key and equals):
            raise SpecError(f"{option} takes KEY=VALUE (got {item!r})")
        found[key] = value
    return found


def print_json(value: object) -> None:
    print(json.dumps(_strict(value), indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], empty: str) -> None:
    """Nothing is wrapped or cut, so that the output can go to grep or cut."""
    lines = [[text.cell("-" if value in (None, "") else value) for value in row] for row in (header, *rows)]
    if len(lines) == 1:
        print(empty, file=sys.stderr)
        return
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        joined = "  ".join(value.ljust(width) for value, width in zip(line, widths, strict=True)).rstrip()
        print(f"\x1b[1m{joined}\x1b[0m" if number == 0 and sys.stdout.isatty() else joined)


def clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def _strict(value: object) -> object:
    """JSON has no NaN or infinity, so they become the strings that every language's float parser reads."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return [_strict(item) for item in value] if isinstance(value, list) else value
