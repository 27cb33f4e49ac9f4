"""The commands for earlier work: `diff`."""

import sys

import fleet
from fleet.cli.common import JobId
from fleet.system import terminal


def diff(job_id: JobId) -> None:
    """Print the changes that were uncommitted when a job was submitted, as a patch for `git apply`."""
    job = fleet.get_job(job_id)
    if not (patch := job.diff()):
        print(f"job {terminal.cell(job.id)} has no stored changes", file=sys.stderr)
    elif sys.stdout.isatty():
        print(terminal.plain(patch.decode(errors="replace")), end="")
    else:
        sys.stdout.buffer.write(patch)
