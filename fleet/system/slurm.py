"""Asking Slurm about a job, and the variables that Slurm sets."""

import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from fleet.model import limits
from fleet.model.errors import UnavailableError

TASK_VARIABLES = (
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE"),
    *("SLURM_TASKS_PER_NODE", "SLURM_GTIDS"),
)
"""Libraries that find these take their rank and their world's size from them. They describe a worker, not a rank."""

_OF_THE_ALLOCATION = re.compile(
    r"(SLURMD?|SRUN|SBATCH|SALLOC|PMIX?)_.*|TMPDIR|XDG_RUNTIME_DIR|HOSTNAME|(CUDA|ROCR)_VISIBLE_DEVICES"
    r"|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
)
_ANSWER_S = 60.0


@dataclass(frozen=True)
class Share:
    """What a job has on one node."""

    memory_bytes: int | None
    """None if Slurm does not divide the node's memory."""
    gpus: int


def without_allocation(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that still hold on another node, and in a later allocation."""
    return {
        name: value
        for name, value in variables.items()
        if name in ("SLURM_CONF", "SLURM_CONF_SERVER") or not _OF_THE_ALLOCATION.fullmatch(name)
    }


def unfiltered_environment() -> dict[str, str]:
    """A user's defaults for these commands could hide a job from them, or make them ask a question."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}


def shares(job_id: str) -> dict[str, Share]:
    """What a running job has, by node."""
    # The id of an array's last task also stands for the whole array.
    records = _ask("scontrol", "--details", "--oneliner", "show", "job", job_id).splitlines()
    record = next((line for line in records if line.startswith(f"JobId={job_id} ")), "")
    found: dict[str, Share] = {}
    for nodes, mebibytes, resources in re.findall(r" Nodes=(\S+) CPU_IDs=\S* Mem=(\d+) GRES=(\S*)", record):
        gpus = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:(,]+)?:(\d+)(?=\(|,|$)", resources)))
        share = Share(int(mebibytes) * limits.MIB or None, gpus)
        found |= dict.fromkeys(_ask("scontrol", "show", "hostnames", nodes).split(), share)
    if not found:
        raise UnavailableError(f"Slurm's job {job_id} has no nodes; is it still running?")
    return found


def address_of(node: str) -> str:
    found = re.search(r"\bNodeAddr=(\S+)", _ask("scontrol", "--oneliner", "show", "node", node))
    return found[1] if found else node


def seconds_left(job_id: str) -> float | None:
    """None if the job has no time limit."""
    for line in _ask("squeue", "--noheader", f"--jobs={job_id}", "--format=%A %L").splitlines():
        if found := re.fullmatch(rf"{job_id} (?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", line.strip()):
            return float(sum(int(n or 0) * unit for n, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True)))
    return None


def has_step(job_id: str, name: str) -> bool:
    try:
        return name in _ask("squeue", "--noheader", "--steps", f"--jobs={job_id}", "--format=%j").split()
    except UnavailableError as error:
        if "Invalid job id" in str(error):
            return False
        raise


def _ask(*command: str) -> str:
    try:
        done = subprocess.run(
            command,
            env=unfiltered_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ANSWER_S,
        )
    except OSError as error:
        raise UnavailableError(f"cannot run Slurm's {command[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise UnavailableError(f"Slurm's {command[0]} has not answered in {_ANSWER_S:g} s") from None
    if done.returncode:
        raise UnavailableError(f"Slurm's {command[0]} failed: {' '.join((done.stderr or done.stdout).split())[-500:]}")
    return done.stdout
