"""What the commands share: arguments, tables and JSON."""

import contextlib
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fleet.model.errors import SpecError
from fleet.system import terminal

if TYPE_CHECKING:
    from fleet.client.job import Job

JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id, or its name.")]
Rank = Annotated[int | None, typer.Option(metavar="R", min=0, help="Only this rank's.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]

TIMED_OUT = 124
"""The exit code after a timeout, as timeout(1) has it."""


def pairs(option: str, given: Iterable[str] | None) -> dict[str, str]:
    found = {}
    for item in given or ():
        key, equals, value = item.partition("=")
        if not (key and equals):
            raise SpecError(f"{option} takes KEY=VALUE (got {item!r})")
        found[key] = value
    return found


def amount(option: str, text: str, also: str = "") -> float:
    """A quantity of a resource. `also` names, for the error, what else the option takes."""
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(text)) < 1e15:
            return number
    raise SpecError(f"{option} takes a number, 0 or more{also} (got {text!r})")


def check_names(**names: str) -> None:
    from fleet.model.spec import parse_spec

    parse_spec({"command": ["-"], **names})


def announce_start(job: "Job") -> None:
    """Warn that a command such as `cancel` is about to start the stopped local fleet, which its user may not expect."""
    if job._backend.info().stopped and job._record()["finished_at"] is None:
        print("starting the local fleet, where unfinished jobs go on; `fleet down` stops it", file=sys.stderr)


def print_json(value: object) -> None:
    print(terminal.strict_json(value))


def print_json_list(items: Iterable[object]) -> None:
    """As `print_json` would, one item at a time."""
    opening = "["
    for item in items:
        sys.stdout.write(f"{opening}\n{terminal.strict_json(item)}".replace("\n", "\n  "))
        opening = ","
    print("[]" if opening == "[" else "\n]")


def print_listing(
    items: Iterable[object], header: Sequence[str], rows: Iterable[Sequence[object]], empty: str, as_json: bool
) -> None:
    """Print the items as JSON, or their rows as a table."""
    if as_json:
        print_json_list(items)
    else:
        print_table(header, rows, empty)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], empty: str = "") -> None:
    """Nothing is wrapped or cut, so that the output can go to grep or cut."""
    lines = [[terminal.cell("-" if value in (None, "") else value) for value in row] for row in (header, *rows)]
    if len(lines) == 1:
        print(empty, file=sys.stderr)
        return
    for number, line in enumerate(terminal.aligned(lines)):
        print(f"\x1b[1m{line}\x1b[0m" if number == 0 and sys.stdout.isatty() else line)


def age(job: Mapping[str, Any]) -> str:
    """How long a job has existed, or did until it ended."""
    return terminal.duration((job["finished_at"] or time.time()) - job["submitted_at"])


def clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
