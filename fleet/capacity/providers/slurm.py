"""Machines that are Slurm jobs of one node each, named after their Fleet nodes."""

import math
import os
import shlex
from pathlib import Path

from fleet.capacity.config import NodeShape, SlurmConfig
from fleet.capacity.providers.base import ProviderError, RefusedError, run
from fleet.capacity.scaler import Listing
from fleet.model import limits
from fleet.system import files, processes, slurm

_WAITING = ("PENDING", "CONFIGURING")


class Slurm:
    def __init__(self, config: SlurmConfig, shape: NodeShape, logs: Path) -> None:
        self._config, self._shape, self._logs = config, shape, logs

    def start(self, name: str, worker_options: list[str]) -> None:
        shape, config = self._shape, self._config
        files.make_private_folder(self._logs)
        defaults = [
            f"--cpus-per-task={math.ceil(shape.cpus)}",
            *([f"--gres=gpu:{shape.gpus}"] if shape.gpus else []),
            *([f"--mem={math.ceil(shape.memory / limits.MIB)}M"] if shape.memory else []),
            f"--output={str(self._logs / name).replace('%', '%%')}.log",
            # With B, only the worker is signalled, and it has its ranks save.
            f"--signal=B:TERM@{math.ceil(config.drain_before)}",
            "--export=ALL",
        ]
        fixed = ["--nodes=1", "--ntasks=1", "--no-requeue", f"--job-name={name}"]
        worker = shlex.join(processes.python_module("fleet", "worker", *worker_options))
        script = f"#!/bin/bash\nset -e\n{config.setup}\nunset {' '.join(slurm.TASK_VARIABLES)}\nexec {worker}\n"
        try:
            run("sbatch", ["sbatch", *defaults, *config.options, *fixed], os.environ, script)
        except RefusedError as error:
            if "timed out" in str(error):  # A busy controller may have taken the job all the same.
                raise ProviderError(str(error)) from None
            raise

    def machines(self) -> Listing:
        command = ["squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%T %j"]
        jobs = (line.partition(" ") for line in run("squeue", command, slurm.unfiltered_environment()).splitlines())
        return {name: "pending" if state in _WAITING else "running" for state, _, name in jobs}

    def stop(self, name: str) -> None:
        run("scancel", ["scancel", f"--user={os.getuid()}", f"--name={name}"], slurm.unfiltered_environment())
