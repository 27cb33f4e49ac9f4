"""Puts the outputs of the jobs that a spec names in `input` in an attempt's working folder."""

import shutil
from pathlib import Path

from fleet.model import layout
from fleet.store.jobs import history, predecessors
from fleet.store.jobs.outputs import Outputs
from fleet.store.objects.storage import open_storage
from fleet.system import files
from workers.attempt.context import AttemptContext
from workers.errors import SetupError


def fetch(ctx: AttemptContext, folder: Path) -> None:
    """Call this before the folder is first scanned, so that the inputs do not count among this job's outputs."""
    for job_id, path in ctx.spec.inputs:
        record = history.stored_record(open_storage(ctx.plan.storage), layout.segment(job_id))
        if record is None:
            raise SetupError(f"input: storage no longer has job {job_id}")
        target = folder / path
        for above in reversed(Path(path).parents):
            if not (folder / above).is_dir():
                _clear(folder / above)
        if target != folder:
            _clear(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        if in_place := predecessors.folder_of(record):
            if not Path(in_place).is_dir():
                raise SetupError(f"input: job {job_id} ran in {in_place}, which {ctx.node.name} lacks", local=True)
            target.symlink_to(in_place)
            ctx.note(f"{path} is a link to {in_place}, since job {job_id} ran in that folder and stored no outputs")
            continue
        home = open_storage(record["home"])
        if not home.exists(layout.job(job_id, history.SUBMITTED_RECORD)) and not record["spec"].get("trial"):
            raise SetupError(f"input: {ctx.node.name} cannot see the files of job {job_id} in {home.url}", local=True)
        target.mkdir(exist_ok=True)
        outputs = Outputs(home, job_id)
        for name in outputs.top_level() if target == folder else ():
            _clear(files.inside(folder, name))
        if not outputs.download(target) and ctx.node_rank == 0:
            ctx.warn(f"{path} is empty, since job {job_id} left no outputs")


def _clear(target: Path) -> None:
    """Remove what the job's code brought at this path, such as last week's data. The folder is a private copy."""
    if target.is_dir() and not target.is_symlink():
        shutil.rmtree(target)
    else:
        target.unlink(missing_ok=True)
