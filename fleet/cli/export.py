"""The `tensorboard` command, which exports a job's metrics."""

import importlib.util
import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fleet
from fleet.cli.common import JobId, announce_start
from fleet.model.errors import FleetError
from fleet.system import terminal, versions


def tensorboard(
    job: JobId,
    folder: Annotated[Path, Argument(metavar="[FOLDER]", help="TensorBoard's --logdir.")] = Path("tensorboard"),
    follow: Annotated[bool, Option("--follow", "-f", help="Keep adding to the files until the job ends.")] = False,
) -> None:
    """Write a job's metrics, or each trial's of a sweep, as TensorBoard's event files. Prints their folder."""
    if importlib.util.find_spec("tensorboard") is None or importlib.util.find_spec("tensorboard.compat") is None:
        raise FleetError('this needs TensorBoard; in a checkout of Fleet, run `pip install ".[tensorboard]"`')
    versions.require_module("tensorboard")
    from fleet.client import tensorboard_export

    record = (handle := fleet.get_job(job))._record()
    if follow:
        announce_start(handle)
    runs = None
    for written, count in tensorboard_export.export(handle._backend, record, folder, following=follow):
        if runs is None:
            print(terminal.plain(str(written)), flush=True)
            print(f"to see it: tensorboard --logdir {terminal.plain(shlex.quote(str(folder)))}", file=sys.stderr)
        runs = count
    if not runs:
        print(f"job {terminal.plain(record['id'])} has reported no metrics", file=sys.stderr)
