"""What the training tests share. It travels by value, like the tests' own modules."""

import sys
import tempfile
from pathlib import Path

import cloudpickle

from fleet import train

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def trainer(function, workers=1, *, spread=False, config=None, kind=train.DataParallelTrainer, start=None, **run):
    """With `spread`, ranks are on both nodes."""
    return kind(
        function,
        train_loop_config=config,
        scaling_config=train.ScalingConfig(workers, placement_strategy="SPREAD" if spread else "PACK"),
        run_config=train.RunConfig(**{"verbose": 0, **run}),
        resume_from_checkpoint=start,
    )


def finished(job):
    assert job.wait(200) == "succeeded", "\n".join(job.logs())
    return job


def by_rank(job, kind="report"):
    """Each rank's metrics, in order."""
    found = {}
    for row in job.metrics():
        if row["kind"] == kind and not row["superseded"]:
            found.setdefault(row["rank"], []).append(row["metrics"])
    return [found[rank] for rank in sorted(found)]


def rank():
    return train.get_context().get_world_rank()


def report_files(metrics, files, **options):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(str(text))
        train.report(metrics, train.Checkpoint.from_directory(folder), **options)


def contents(checkpoint):
    with checkpoint.as_directory() as folder:
        return {str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("*") if path.is_file()}
