"""The command that runs an autoscaler."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fleet.system import processes, server_login, terminal
from fleet.system.settings import Settings


def autoscale(
    file: Annotated[Path, Argument(metavar="FILE", help="The pools, their sizes and their providers.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be done now, and exit.")] = False,
) -> None:
    """Start nodes for the jobs that wait in the fleet at FLEET_REDIS_URL, and stop idle ones."""
    from fleet.capacity import autoscaler, config_file

    config = config_file.load(file)
    server_login.ignore()
    if dry_run:
        for line in autoscaler.rehearse(Settings.load(), config):
            print(terminal.plain(line))
    else:
        processes.keep_private()
        autoscaler.serve(Settings.load(), config)
