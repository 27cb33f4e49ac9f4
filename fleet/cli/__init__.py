"""The `fleet` command: a thin face over the client library. Commands import what they need when they run."""

import os
import sys
from typing import Annotated

import typer

import fleet
from fleet.cli import cleanup, control, doctor, export, flower, inspect, launch, profile, scheduling, services, ui
from fleet.model.errors import FleetError, SpecError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

for _name in ("run", "submit"):
    # Options end at the script, so that the rest are the script's own.
    app.command(_name, help=launch.HELP[_name], context_settings={"allow_interspersed_args": False})(launch.launch)
for _command in (
    *(
        launch.validate,
        launch.schema,
        control.wait,
        inspect.status,
        inspect.jobs,
        inspect.nodes,
        inspect.logs,
        inspect.metrics,
        profile.profile,
    ),
    *(inspect.trials, inspect.checkpoints, inspect.download, control.cancel, control.pause, control.resume),
    *(scheduling.why, scheduling.queue, scheduling.demand, scheduling.pools, scheduling.projects, scheduling.project),
    *(scheduling.drain, scheduling.undrain),
    *(services.up, services.down, services.coordinator, services.worker, control.recover),
    *(ui.ui, flower.flower, export.tensorboard, doctor.doctor, doctor.support_bundle, cleanup.gc, cleanup.rm),
):
    app.command()(_command)
app.command(context_settings={"ignore_unknown_options": True})(scheduling.priority)  # -5 is no option.


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fleet {fleet.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Distributed PyTorch training on Celery, Redis and S3."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="fleet")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except FleetError as error:
        from fleet.client import text

        print(f"fleet: {text.plain(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SpecError) else 1)
