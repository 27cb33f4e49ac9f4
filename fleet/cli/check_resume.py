"""The `check-resume` command, which takes all of `run`'s options and a few of its own."""

import inspect
from typing import Annotated, Any

import typer
from typer import Option

from fleet.cli import launch
from fleet.cli.common import AsJson, print_json
from fleet.system import terminal


def check_resume(
    context: typer.Context,
    stop_after: Annotated[
        int | None, Option(metavar="N", min=2, help="End each run at its Nth checkpoint. Default: run the whole job.")
    ] = None,
    kills: Annotated[int, Option(metavar="N", min=1, max=16, help="Kill the ranks this many times, at most.")] = 3,
    ignore: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Do not compare these metrics, files or values in files.")
    ] = None,
    as_json: AsJson = False,
    **run_options: Any,
) -> None:
    """Check that a job which is killed and resumed ends exactly as an undisturbed one. Exits 0 if so, and else 1."""
    from fleet.admin.resume_check import check

    request = launch.read_request({name: context.params[name] for name in run_options})
    try:
        verdict = check.check(request, stop_after=stop_after, kills=kills, ignore=ignore or ())
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    if as_json:
        print_json(verdict.view())
    else:
        print("\n".join(map(terminal.plain, verdict.lines())))
    raise typer.Exit(verdict.outcome != "exact")


def _with_run_options() -> inspect.Signature:
    """Typer makes a command's options from its signature, so the two commands' options cannot drift apart."""
    context, target, *of_run = inspect.signature(launch.run).parameters.values()
    _, *own, _ = inspect.signature(check_resume).parameters.values()
    return inspect.Signature([context, target, *own, *of_run])


check_resume.__signature__ = _with_run_options()  # type: ignore[attr-defined]
check_resume.__annotations__ |= launch.run.__annotations__
