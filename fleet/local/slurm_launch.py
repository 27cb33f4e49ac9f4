"""`fleet up --slurm`: starts job steps, with a task of `fleet.local.slurm_node` on each node of the allocation."""

import contextlib
import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from fleet.local import redis_server
from fleet.local.allocations import BEAT_S, Allocation
from fleet.local.local_fleet import LocalFleet
from fleet.model.errors import SpecError, UnavailableError
from fleet.store.objects.storage import check, open_storage
from fleet.system import processes, slurm

_DRAIN_BEFORE_S = 300.0


@contextlib.contextmanager
def starting(fleet: LocalFleet, resources: list[str], drain_before_s: float | None) -> Iterator[Callable[[], None]]:
    """Start the fleet. The block waits for its nodes, and calls what is yielded, which raises if any has failed."""
    job_id = os.environ.get("SLURM_JOB_ID", "")
    if not job_id.isdecimal():
        raise SpecError("--slurm works inside an allocation: put this command in an sbatch script, or run salloc first")
    if (current := fleet.allocations.current()) and current.job_id == job_id and current.is_running:
        if resources or drain_before_s is not None:
            raise SpecError("the fleet is already running in this allocation; `fleet down` stops it")
        yield lambda: None
        return
    shares, left_s = slurm.shares(job_id), slurm.seconds_left(job_id)
    if drain_before_s is None:
        drain_before_s = _DRAIN_BEFORE_S if left_s is None else min(_DRAIN_BEFORE_S, left_s / 4)
    elif left_s is not None and drain_before_s >= left_s:
        raise SpecError(f"--drain-before is {drain_before_s:g} s, but the allocation has only {left_s:g} s left")
    if len(shares) > 1 and fleet.settings.node_address:
        raise SpecError("FLEET_NODE_ADDRESS is one node's address, and every node would inherit it; unset it")
    fleet.make_folder()
    if "://" not in fleet.next_storage:
        with contextlib.suppress(OSError):  # One that exists keeps its mode. The check reports other errors.
            os.makedirs(fleet.next_storage, mode=0o700)
    check(open_storage(fleet.next_storage))
    launch = {
        "job_id": job_id,
        "step": f"fleet-{os.urandom(6).hex()}",
        "server": redis_server.find(),
        "storage": fleet.next_storage,
        "take_over": False,
        "shares": {name: asdict(share) for name, share in shares.items()},
        "resources": resources,
        "drain_before_s": drain_before_s,
    }
    allocation = _claim(fleet, launch)
    with _steps(fleet, allocation) as sruns:

        def require_no_failure() -> None:
            failure = next((path.read_text() for path in allocation.folder.glob("*.failure")), None)
            if failure or any(srun.poll() is not None for srun in sruns):
                raise UnavailableError(f"the fleet could not start: {failure or _last_words(allocation)}")

        while not allocation.is_up:
            require_no_failure()
            time.sleep(0.05)
        yield require_no_failure


def _claim(fleet: LocalFleet, launch: dict[str, Any]) -> Allocation:
    if not fleet.runs_without_slurm:
        allocation = fleet.allocations.claim(launch)
        if not fleet.runs_without_slurm:
            return allocation
        allocation.end("a local fleet had just started")
        fleet.allocations.release(allocation)
    raise UnavailableError(
        f"a local fleet is running in {fleet.settings.home}; run `fleet down` on its host, or set another FLEET_HOME"
    )


@contextlib.contextmanager
def _steps(fleet: LocalFleet, allocation: Allocation) -> Iterator[list["subprocess.Popen[bytes]"]]:
    """The steps outlive this process, unless the block raises."""
    over, sruns = threading.Event(), []

    def beat() -> None:
        while not over.wait(BEAT_S):
            allocation.beat()

    threading.Thread(target=beat, daemon=True).start()
    try:
        with (allocation.folder / "srun.log").open("ab") as log:
            for nodes, gpus in _step_shapes(allocation):
                srun = subprocess.Popen(
                    _srun(allocation, nodes, gpus),
                    env=_variables(fleet, allocation),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                sruns.append(srun)
        yield sruns
    except BaseException:
        for srun in sruns:
            srun.terminate()  # It has Slurm kill the step's processes, and waits for that.
            srun.wait()
        allocation.end("it could not start")
        raise
    finally:
        over.set()


def _step_shapes(allocation: Allocation) -> list[tuple[list[str], str]]:
    """Each step's nodes, and the option that gives it all of their GPUs. Only equal nodes can share a step."""
    counts = {name: share["gpus"] for name, share in allocation.launch["shares"].items()}
    if len(set(counts.values())) > 1:
        return [([name], f"--gpus={count}" if count else "--gres=none") for name, count in counts.items()]
    count = max(counts.values())
    return [(list(counts), f"--gres=gpu:{count}" if count else "--gres=none")]


def _srun(allocation: Allocation, nodes: list[str], gpus: str) -> list[str]:
    return [
        *("srun", f"--jobid={allocation.job_id}", f"--job-name={allocation.step}"),
        *(f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", "--ntasks-per-node=1"),
        # Each task gets all that the job has on its node, and leaves the script free to run other steps.
        *("--whole", "--mem=0", gpus, "--overlap", "--cpu-bind=none", "--mpi=none"),
        # The other nodes go on if one fails or leaves.
        *("--no-kill", "--kill-on-bad-exit=0", "--wait=0"),
        *(
            "--export=ALL",
            "--input=none",
            "--open-mode=append",
            f"--output={str(allocation.folder).replace('%', '%%')}/node-%N.log",
        ),
        *processes.python_module("fleet.local.slurm_node", str(allocation.folder)),
    ]


def _variables(fleet: LocalFleet, allocation: Allocation) -> dict[str, str]:
    """srun would read the job's own variables, such as SLURM_CPUS_PER_TASK, as options for this step."""
    kept = {name: value for name, value in os.environ.items() if re.fullmatch("(SLURM_)?TMPDIR", name)}
    home = str(fleet.settings.home)
    return {**slurm.without_allocation(os.environ), **kept, "SLURM_JOB_ID": allocation.job_id, "FLEET_HOME": home}


def _last_words(allocation: Allocation) -> str:
    said = (allocation.folder / "srun.log").read_text(errors="replace").strip().rpartition("\n")[2][-1000:]
    return (
        f"srun exited, saying {said!r}. Every node must have FLEET_HOME and this Python at the same paths; see the "
        f"logs in {allocation.folder}"
    )
