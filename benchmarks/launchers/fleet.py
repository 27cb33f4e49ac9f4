"""A warm fleet of one node, with its storage on S3 or else in a folder."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import cloudpickle

import fleet
from benchmarks.launchers.ray_driver import run_script
from benchmarks.workload import RANKS, ROOT, TIMEOUT_S, Workload, check
from fleet.client.job import Job
from fleet.store.redis import keys
from tests.harness import S3, Cluster


class Fleet(contextlib.ExitStack):
    def __init__(self, folder: Path, s3: S3 | None, **variables: object) -> None:
        super().__init__()
        self._folder, self._s3, self._variables = folder, s3, variables

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            # Staged and cached checkpoints would fill the disk over several fleets.
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            storage, variables = (self._s3.prefix(), self._s3.env_vars) if self._s3 else (None, {})
            self.cluster = stack.enter_context(Cluster(self._folder, storage, **variables, **self._variables))
            self.worker = self.cluster.start("node").workers["node"]
            os.environ.update(self.cluster.env)
            stack.callback(fleet.shutdown)
            fleet.init(ignore_reinit_error=True)
            self.push(stack.pop_all())
        return self

    @contextlib.contextmanager
    def running(self, workload: Workload, **options: object) -> Iterator[Job]:
        """Submit the workload and, after the block, wait for it to succeed."""
        job = fleet.submit(workload.command("fleet"), **{"workers": RANKS, **options})
        try:
            yield job
            check(job.wait(TIMEOUT_S) == "succeeded", "the job did not succeed")
        except Exception as error:
            error.add_note("\n".join(list(job.logs())[-60:]))
            raise

    def run(self, workload: Workload) -> Job:
        with self.running(workload) as job:
            return job

    def fit(self, workload: Workload, dataset: Mapping[str, Any] | None) -> None:
        """Run the workload in a TorchTrainer. `dataset` has a Parquet `path`, and says whether to `shuffle`."""
        from fleet.data import read_parquet
        from fleet.train import RunConfig, ScalingConfig
        from fleet.train.torch import TorchTrainer

        datasets = {}
        if dataset:
            rows = read_parquet(dataset["path"])
            datasets["train"] = rows.random_shuffle() if dataset["shuffle"] else rows
        # From this checkout, the job's own `fleet` folder would make its ranks start in fresh interpreters.
        cloudpickle.register_pickle_by_value(sys.modules[run_script.__module__])
        with contextlib.chdir(tempfile.mkdtemp(dir=self._folder)):
            TorchTrainer(
                run_script,
                train_loop_config={"command": workload.command("fleet")},
                scaling_config=ScalingConfig(RANKS),
                run_config=RunConfig(verbose=0),
                datasets=datasets,
            ).fit()

    def sweep(self, arguments: Mapping[str, object], *, torch: bool, library: str = "fleet") -> None:
        """Call `benchmarks.trials.run` with these, in a program of its own that may have imported torch."""
        script = shutil.copy(ROOT / "benchmarks/trials.py", tempfile.mkdtemp(dir=self._folder))
        command = [sys.executable, script, library, json.dumps(arguments), *["torch"] * torch]
        subprocess.run(command, env={**os.environ, **self.cluster.env}, check=True)

    def has_committed(self, job: Job) -> bool:
        """Whether a running job has a checkpoint. Asking Redis is cheap enough to repeat during an upload."""
        return bool(self.cluster.redis.client.exists(keys.checkpoints(job.id)))
