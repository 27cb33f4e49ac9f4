"""Whose fault a GPU job's failure is. NVML is a stand-in, and so is the thread of torch's that dumps NCCL's record."""

import ctypes
import os

import pytest

from tests.coordinator.scheduler.helpers import node
from tests.harness import Gate, attempt, log_of, pids, reported, run, start, until
from tests.harness.nvml import Nvml

PTRACE_SEIZE, WAIT_FOR_ANY = 0x4206, 0x40000000


@pytest.fixture
def cards(new_cluster, tmp_path):
    """A fleet whose one node has two GPUs."""
    made, own = Nvml(tmp_path / "nvml", 2), new_cluster(FLEET_STALL_S=1, FLEET_STOP_GRACE_S=1)
    own.add_worker("a", **made.variables)
    made.fleet = own.start()
    return made


def used(job):
    return [rank["gpus"] for each in job.status()["attempts"] for rank in each["ranks"]]


@pytest.mark.parametrize(("fault", "ending"), [({"xids": [48]}, "sys.exit(1)"), ({"ecc": 1}, "os.abort()")], ids=str)
def test_a_job_leaves_a_faulty_card_for_free_and_the_card_is_quarantined(cards, fault, ending):
    job = start(f"if ATTEMPT == 1: wait_for('fail'); {ending}", gpus_per_worker=1)
    attempt(job)
    cards.set(0, **fault)
    Gate.open("fail")
    assert job.wait(60) == "succeeded", log_of(job)
    assert used(job) == [[0], [1]]
    assert "GPU 0 has a fault" in job.status()["attempts"][0]["error"]["message"]
    assert "GPU 0 is quarantined" in node("a")["reason"]
    both = start("pass", workers=2, gpus_per_worker=1, if_unplaceable="fail")
    until(lambda: "with 1 GPU withheld" in both.status()["reason"])


def test_a_programs_own_cuda_error_is_charged_to_it_and_a_hardware_errors_text_quarantines_nothing(cards):
    job = start("wait_for('fail'); raise RuntimeError('CUDA error: an illegal memory access')", gpus_per_worker=1)
    attempt(job)
    cards.set(0, xids=[31])
    Gate.open("fail")
    assert (job.wait(60), job.status()["error"]["type"]) == ("failed", "RuntimeError")
    run("assert ATTEMPT > 1, 'CUDA error: uncorrectable ECC error encountered'", gpus_per_worker=1)
    run("pass", workers=2, gpus_per_worker=1)


def test_a_card_is_given_out_only_once_it_is_free(cards):
    first = start("wait_for('end')", gpus_per_worker=2)
    attempt(first)
    second = start("pass", gpus_per_worker=2)
    cards.set(1, processes=[2**22 + 1])
    Gate.open("end")
    assert first.wait(60) == "succeeded"
    until(lambda: "withheld" in second.status()["reason"])
    assert "GPU 1 is still in use by process" in node("a")["reason"]
    cards.set(1, processes=[])
    assert (second.wait(60), len(second.status()["attempts"])) == ("succeeded", 1)


def test_a_rank_that_cannot_be_killed_costs_its_node_and_not_its_gang(cards):
    """A traced process is not reported dead to its parent until its tracer has waited for it."""
    cards.fleet.add_worker("b"), cards.fleet.ready()
    job = start("if ATTEMPT == 1: wait_for('fail'); RANK and sys.exit(1); signal.pause()", workers="2:4")
    until(lambda: len(attempt(job)["ranks"]) == 4)
    stuck, host = pids(job)[0], attempt(job)["nodes"][0]
    assert ctypes.CDLL(None).ptrace(PTRACE_SEIZE, stuck, None, None) == 0
    try:
        Gate.open("fail")
        assert job.wait(60) == "succeeded", log_of(job)
        assert host not in attempt(job, 2)["nodes"]
        assert (node(host)["state"], f"pid {stuck}" in node(host)["reason"]) == ("quarantined", True)
    finally:
        while os.WIFSTOPPED(os.waitpid(stuck, WAIT_FOR_ANY)[1]):
            os.kill(stuck, 9)


# Rank 1 is late. Rank 0 has begun the collective, and waits at a line that does not show it.
ONE_IS_LATE = """
    import threading, torch, torch.distributed as dist
    dist.init_process_group("gloo")

    def dump():
        record = torch._C._distributed_c10d._dump_fr_trace()
        Path(f"{os.environ['TORCH_FR_DUMP_TEMP_FILE']}{RANK}").write_bytes(record)

    def answer(pipe):
        while os.read(pipe, 128):
            dump()

    os.mkfifo(pipe := f"{os.environ['TORCH_NCCL_DEBUG_INFO_PIPE_FILE']}{RANK}.pipe")
    threading.Thread(target=answer, args=[os.open(pipe, os.O_RDWR)], daemon=True).start()
    dist.barrier(), torch._C._distributed_c10d._dump_fr_trace()  # The first one is slow, and the worker waits only 3 s.
    for _ in range(int(os.environ["STEPS"])):
        dist.all_reduce(torch.ones(1)), train.report({})
    work = RANK == 0 and dist.all_reduce(torch.ones(1), async_op=True)
    wait_for("timeout")
    dump(), Path(os.environ["GATES"], f"dumped {RANK}").touch()
    wait_for("dumped 1")
    if RANK == 0:
        print("[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=6)", file=sys.stderr), os.abort()
    signal.pause()
"""


def test_a_stall_names_the_rank_that_has_not_joined_the_collective(cards):
    job = start(ONE_IS_LATE, workers=2, gpus_per_worker=1, env={"STEPS": "5"})
    # On a busy machine an earlier step can count as a stall too, which passes.
    until(lambda: job.status()["reason"].startswith("stalled: rank 1 (on a)"))


def test_a_watchdogs_abort_is_blamed_on_the_late_rank(cards):
    job = start(ONE_IS_LATE, workers=2, gpus_per_worker=1, env={"STEPS": "1"})
    until(lambda: reported(job) and reported(job, 1))
    Gate.open("timeout")
    assert job.wait(60) == "failed"
    assert (job.status()["error"]["type"], job.status()["error"]["rank"]) == ("LateRank", 1)


def test_a_rank_on_a_mig_slice_sees_only_its_own_and_nccl_is_told_its_interface(new_cluster, tmp_path):
    cards, own = Nvml(tmp_path / "nvml", 1), new_cluster()
    cards.set(0, slices=2)
    own.add_worker("a", **cards.variables), own.start()
    source = "train.report({name: os.environ[name] for name in ('CUDA_VISIBLE_DEVICES', 'NCCL_SOCKET_IFNAME')})"
    job = run(source, workers=2, workers_per_node=2, gpus_per_worker=1)
    assert [list(reported(job, rank)[0].values()) for rank in (0, 1)] == [["MIG-0-0", "=lo"], ["MIG-0-1", "=lo"]]
