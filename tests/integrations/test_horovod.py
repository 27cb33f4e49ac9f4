"""Scripts that call Horovod, on real Horovod and MPICH, in an interpreter that has nothing of Fleet's."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

import fleet
from tests.harness import Gate, attempt, gone, log_of, script, until
from tests.harness.processes import free_port

PYTHON = Path(__file__).parents[2] / ".venv/horovod/bin/python"
LAYER = ["python", "-m", "fleet.launch.horovod"]
PRELUDE = """\
import json, os, signal, sys, time
from pathlib import Path
import horovod.torch as hvd, torch

hvd.init()
RANK, ATTEMPT = hvd.rank(), int(os.environ["FLEET_ATTEMPT"])

def say(**facts):
    print("facts", json.dumps(facts))

def total():
    return hvd.allreduce(torch.tensor(RANK + 1), op=hvd.Sum).item()

"""
# MPI's own library, for what needs no Horovod and should not wait for its import.
BARE_MPI = f"""\
import ctypes, os, sys
mpi, rank, size = ctypes.CDLL("{PYTHON.parents[1]}/lib/libmpi.so", ctypes.RTLD_GLOBAL), ctypes.c_int(), ctypes.c_int()
mpi.MPI_Init(None, None)
mpi.MPI_Comm_rank(0x44000000, ctypes.byref(rank))
mpi.MPI_Comm_size(0x44000000, ctypes.byref(size))
mpi.MPI_Finalize()
sys.stdout.write(f"{{rank.value}} of {{size.value}} is rank {{os.environ['RANK']}}\\n")
"""


def start(source, *options, workers=2, placement="STRICT_SPREAD", **spec):
    command = [*LAYER, *options, "--", "python3", script(PRELUDE + textwrap.dedent(source))]
    # UCX, the default, would join the two nodes through this host's memory, and its TCP does not work on loopback.
    env = {"GATES": str(Gate.folder()), "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}
    return fleet.submit(command, python=str(PYTHON), workers=workers, placement=placement, env=env, **spec)


def facts(job, rank, count=1):
    def said():
        ended = job.status()["finished_at"]
        found = [json.loads(line.partition(" facts ")[2]) for line in job.logs(rank) if " facts {" in line]
        assert len(found) >= count or not ended, log_of(job)
        return found if len(found) >= count else None

    return until(said, f"rank {rank} to speak", timeout=200)


def family(job):
    return [child for rank in attempt(job)["ranks"] for child in psutil.Process(rank["pid"]).children(recursive=True)]


def test_two_ranks_on_each_of_two_nodes_train_as_one_and_a_cancel_leaves_nothing(cluster):
    source = """
        signal.signal(signal.SIGTERM, lambda *_: (say(terminated=True), os._exit(0)))
        torch.manual_seed(RANK)
        model = torch.nn.Linear(4, 1)
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        before = model.weight.tolist()
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1), model.named_parameters())
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        say(place=[RANK, hvd.local_rank(), hvd.local_size(), hvd.cross_rank()], total=total(), pid=os.getpid(),
            before=before, after=model.weight.tolist(), fusion=os.environ["HOROVOD_FUSION_THRESHOLD"])
        while True:
            time.sleep(0.05)
    """
    job = start(source, "--fusion-threshold-mb", "2", "--cycle-time-ms=20", workers=4, placement="SPREAD")
    said = [facts(job, rank)[0] for rank in range(4)]
    assert [one["place"] for one in said] == [[0, 0, 2, 0], [1, 1, 2, 0], [2, 0, 2, 1], [3, 1, 2, 1]]
    assert {(one["total"], one["fusion"]) for one in said} == {(10, "2097152")}
    assert all(one["after"] == said[0]["after"] != one["before"] for one in said)
    ranks = attempt(job)["ranks"]
    assert [rank["node"] for rank in ranks] == ["a", "a", "b", "b"]
    assert [psutil.Process(one["pid"]).ppid() for one in said] == [rank["pid"] for rank in ranks]

    members = family(job)
    proxies = [member.cmdline() for member in members if member.name() == "hydra_pmi_proxy"]
    assert [words[words.index("--control-port") + 1].rpartition(":")[0] for words in proxies] == ["127.0.0.1"] * 2
    assert all(psutil.Process(one["pid"]).net_connections() for one in said)
    assert {line.raddr.ip for member in members for line in member.net_connections() if line.raddr} == {"127.0.0.1"}
    job.cancel()
    assert job.wait(60) == "cancelled"
    assert [facts(job, rank, 2)[1] for rank in range(4)] == [{"terminated": True}] * 4
    until(lambda: all(gone(member.pid) for member in members), "mpiexec and the proxies to go")


def test_process_that_raises_or_is_killed_is_the_root_cause_and_the_job_resumes(cluster):
    source = """
        saved = Path(os.environ["FLEET_CHECKPOINT_DIR"], "saved")
        say(total=total(), pid=os.getpid(), resumed=saved.exists())
        if ATTEMPT == 1 and RANK == 0:
            saved.touch()
        while ATTEMPT < 3:
            total()
            if ATTEMPT == 1 and RANK == 1 and Path(os.environ["GATES"], "raise").exists():
                raise ValueError("a bad batch")
            time.sleep(0.05)
    """
    job = start(source, max_failures=2)
    facts(job, 1)
    until(job.checkpoints, "the folder to be saved")
    members = family(job)
    Gate.open("raise")
    os.kill(facts(job, 1, 2)[1]["pid"], signal.SIGKILL)
    assert job.wait(200) == "succeeded", log_of(job)
    errors = [one["error"] for one in job.status()["attempts"][:2]]
    assert [(error["rank"], error["type"], error["exit_code"]) for error in errors] == [
        (1, "ValueError", 1),
        (1, "SIGKILL", -9),
    ], log_of(job)
    assert [(one["total"], one["resumed"]) for one in facts(job, 1, 3)] == [(3, False), (3, True), (3, True)]
    assert all(gone(member.pid) for member in members)


def test_killing_the_rank_that_runs_mpiexec_leaves_nothing(cluster):
    job = start("say(total=total())\nsignal.pause()")
    facts(job, 0), facts(job, 1)
    members = family(job)
    assert "mpiexec" in [member.name() for member in members]
    os.kill(attempt(job)["ranks"][0]["pid"], signal.SIGKILL)
    assert job.wait(60) == "failed"
    assert (job.status()["error"]["rank"], job.status()["error"]["type"]) == (0, "SIGKILL")
    until(lambda: all(gone(member.pid) for member in members), "mpiexec and the proxies to go")


def with_mpich():
    return f"{os.environ['PATH']}{os.pathsep}{PYTHON.parent}"


def test_script_for_the_jobs_own_interpreter_is_the_rank_itself(cluster):
    name = script(BARE_MPI + "from fleet import train\ntrain.report({'pid': os.getpid()})")
    job = fleet.submit([*LAYER, name], workers=2, placement="STRICT_SPREAD", env={"PATH": with_mpich()})
    assert job.wait(100) == "succeeded", log_of(job)
    assert {"[rank 0] 0 of 2 is rank 0", "[rank 1] 1 of 2 is rank 1"} <= set(job.logs())
    assert {row["rank"]: row["metrics"]["pid"] for row in job.metrics()} == {
        number: rank["pid"] for number, rank in enumerate(attempt(job)["ranks"])
    }


@pytest.mark.parametrize(
    ("launcher", "size"),
    [([], 1), (["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"], 2)],
    ids=["alone", "torchrun"],
)
def test_layer_works_outside_fleet(launcher, size):
    port = [f"--master-port={free_port()}"] if launcher else []
    command = [sys.executable, *launcher, *port, *LAYER[1:], script(BARE_MPI)]
    env = {**os.environ, "PATH": with_mpich(), "GLOO_SOCKET_IFNAME": "lo"}
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200, check=False)
    assert ended.returncode == 0, ended.stderr
    assert sorted(ended.stdout.splitlines()) == [f"{rank} of {size} is rank {rank}" for rank in range(size)]
