"""The `fleet` command, a thin layer over the SDK. Only the module of the command that is to run is imported."""

import atexit
import gc
import importlib
import os
import sys
from collections.abc import Iterable
from typing import Annotated, Any

import typer

import fleet
from fleet.model.errors import FleetError, SpecError

_MODULES = {
    "launch": "run submit rerun pack validate schema",
    "check_resume": "check-resume",
    "inspect": "status nodes logs metrics trials checkpoints download",
    "history": "jobs compare diff usage",
    "models": "models",
    "profile": "profile",
    "control": "wait cancel pause resume",
    "interactive": "exec shell forward",
    "recover": "recover",
    "scheduling": "why queue priority demand pools projects project drain undrain forget",
    "up": "up down",
    "services": "coordinator worker",
    "autoscale": "autoscale",
    "team": "server login logout users audit",
    "viewers": "ui flower tensorboard",
    "doctor": "doctor support-bundle",
    "cleanup": "gc rm",
}
_COMMANDS = {name: module for module, names in _MODULES.items() for name in names.split()}
_LAUNCH: dict[str, Any] = {"allow_interspersed_args": False}  # Options end at the script, and the rest are its own.
_PARSING = {
    **dict.fromkeys(("run", "submit", "check-resume"), _LAUNCH),
    "priority": {"ignore_unknown_options": True},  # -5 is a value.
}


def application(names: Iterable[str] = _COMMANDS) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_options)
    for name in names:
        module = importlib.import_module(f"fleet.cli.{_COMMANDS[name]}")
        function = getattr(module, name.replace("-", "_"))
        if isinstance(function, typer.Typer):
            app.add_typer(function, name=name)
            continue
        app.command(name, help=getattr(module, "HELP", {}).get(name), context_settings=_PARSING.get(name))(function)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fleet {fleet.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Distributed PyTorch training on Celery, Redis and S3."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Imports make many objects and little garbage. A full collection also walks a coordinator's whole queue.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)  # Or the interpreter would collect its modules before it exits.
    try:
        application(_COMMANDS.keys() & sys.argv[1:2] or _COMMANDS)(prog_name="fleet")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except FleetError as error:
        from fleet.system import terminal

        print(f"fleet: {terminal.plain(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SpecError) else 1)
