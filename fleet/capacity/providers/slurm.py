"""Machines that are Slurm jobs of one node each, named after their Fleet nodes."""

import math
import os
import re
import shlex
import shutil
import threading
from pathlib import Path
from typing import Literal

from fleet.capacity.config import NodeShape, SlurmConfig
from fleet.capacity.model import Listing, Stuck
from fleet.capacity.providers.base import ProviderError, RefusedError, run
from fleet.model import layout, limits
from fleet.system import files, processes, slurm

_WAITING = ("PENDING", "CONFIGURING")
_NEVER = re.compile(
    r"Partition(TimeLimit|Config)|BadConstraints|DependencyNeverSatisfied|(Account|QOS)NotAllowed"
    r"|QOSMin\w+|\w*Max\w+Per(Job|Node)(Limit)?|launch.failed.requeued.held"
)
"""Slurm accepts a job that breaks one of these rules, and then keeps it pending for ever."""


class Slurm:
    def __init__(self, config: SlurmConfig, shape: NodeShape, home: Path) -> None:
        self._config, self._shape, self._home, self._logs = config, shape, home, home / "slurm-logs"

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
        command = ["squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%T|%P|%r|%j"]
        jobs = (line.split("|") for line in run("squeue", command, slurm.unfiltered_environment()).splitlines())
        return {fields[-1]: _state(*fields[:3]) for fields in jobs if len(fields) >= 4}

    def stop(self, name: str) -> None:
        run("scancel", ["scancel", f"--user={os.getuid()}", f"--name={name}"], slurm.unfiltered_environment())

    def clean_up(self, name: str) -> None:
        """No worker has this name again, and its caches would fill the shared FLEET_HOME. NFS deletes them slowly."""
        threading.Thread(target=shutil.rmtree, args=[self._home / "nodes" / layout.segment(name), True]).start()


def _state(state: str, partitions: str, reason: str) -> Literal["pending", "running"] | Stuck:
    if state not in _WAITING:
        return "running"
    if _NEVER.fullmatch(reason) and "," not in partitions:  # Of several partitions, the reason is only one's.
        return Stuck(f"Slurm holds its job for the reason {reason}")
    return "pending"
