"""The `models` commands."""

from typing import Annotated

import typer
from typer import Argument

import fleet
from fleet.cli.common import AsJson, clock, print_listing
from fleet.client import connection, views
from fleet.model import limits
from fleet.system import terminal

models = typer.Typer(help="Keep checkpoints under names and versions.", no_args_is_help=True, rich_markup_mode=None)


@models.command("add")
def add(
    name: Annotated[str, Argument(metavar="NAME", help="The model's name.")],
    source: Annotated[str, Argument(metavar="JOB[:best]", help="A job, a run's folder, or a checkpoint's id or path.")],
) -> None:
    """Keep a checkpoint as the model's next version, and print NAME@VERSION."""
    print(fleet.add_model(name, source))


@models.command("list")
def list_models(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Only this model's versions.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the models' versions, newest first."""
    found = connection.current().models(name)
    rows = (
        (
            *(f"{each['name']}@{each['version']}", clock(each["added_at"]), each["owner"], limits.size(each["size"])),
            *(each["job"], each["git"] and views.commit(each["git"]), terminal.metrics(each["metrics"], 4)),
        )
        for each in found
    )
    print_listing(found, ("MODEL", "ADDED", "OWNER", "SIZE", "JOB", "COMMIT", "METRICS"), rows, "no models", as_json)


@models.command("remove")
def remove(reference: Annotated[str, Argument(metavar="NAME@VERSION", help="The version to remove.")]) -> None:
    """Delete a version and its files, unless an unfinished job needs them. Its number is not used again."""
    fleet.remove_model(reference)
