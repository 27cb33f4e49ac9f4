"""A recoverable job's rank fails on a faulty card. NVML is a stand-in, and the ranks compute on the CPU."""

import ctypes
import os

import pytest

from tests.coordinator.scheduler.helpers import node
from tests.harness import Gate, log_of, pids, start, until
from tests.harness.nvml import Nvml
from tests.train.recovery.helpers import replacements
from tests.workers.test_gpu_faults import PTRACE_SEIZE, WAIT_FOR_ANY

PROGRAM = """
    import threading, torch, torch.distributed as dist
    from fleet.train.torch import Recoverable, accelerator

    accelerator.get_devices = lambda: [torch.device("cpu")]
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    training = Recoverable(model=model, optimizer=optimizer)

    def step():
        if (RANK, training.step, os.environ["FLEET_GENERATION"]) == (1, 4, "0"):
            Path(os.environ["GATES"], "reached").touch()
            while not is_open("fail"):
                train.log({"waiting": 1}), time.sleep(0.1)
            exec(os.environ["FAULT"])
        optimizer.zero_grad(), model(torch.ones(2)).sum().backward(), optimizer.step()

    while training.step < 8:
        training.run(step)
"""

HANG = "while True: signal.pause()"
RAISE = "raise RuntimeError('CUDA error: unspecified launch failure')"
WATCHDOG = "print('CUDA error: uncorrectable ECC error encountered', file=sys.stderr), os.abort()"
LINGER = f"threading.Thread(target=threading.Event().wait).start(); {RAISE}"


@pytest.fixture
def cards(new_cluster, tmp_path):
    """A fleet whose one node has three GPUs. Only a rank's failure has them checked."""
    made, own = Nvml(tmp_path / "nvml", 3), new_cluster(FLEET_STOP_GRACE_S=1, FLEET_HEALTH_EVERY_S=3600)
    own.add_worker("a", **made.variables)
    made.fleet = own.start()
    return made


def about_to(fault, **spec):
    timeout = {"hang_timeout_s": 8} if fault == HANG else {}
    job = start(PROGRAM, workers=2, gpus_per_worker=1, env={"FAULT": fault}, **timeout, **spec)
    until(Gate.folder().joinpath("reached").exists, "rank 1 to come to its fault")
    return job


def outcome(job):
    """The rank that was replaced, where it ended, and what that cost."""
    assert job.wait(120) == "succeeded", log_of(job)
    (only,), (replaced,) = job.status()["attempts"], replacements(job)
    return replaced["rank"], only["ranks"][1]["node"], only["ranks"][1]["gpus"], job.status()["failures"]


@pytest.mark.parametrize("fault", [HANG, RAISE, WATCHDOG], ids=["hang", "error", "watchdog"])
def test_a_rank_leaves_a_faulty_card_for_another_on_its_node_with_no_retry_to_spend(cards, fault):
    job = about_to(fault, max_failures=0)
    cards.set(1, xids=[79])
    Gate.open("fail")
    assert outcome(job) == (1, "a", [2], 0)
    assert "GPU 1 is quarantined" in node("a")["reason"]


@pytest.mark.parametrize("fault", [HANG, LINGER], ids=["hang", "error with a thread left"])
def test_a_rank_that_does_not_exit_on_a_sound_card_is_killed_and_charged(cards, fault):
    job = about_to(fault, max_failures=1)
    Gate.open("fail")
    assert outcome(job) == (1, "a", [1], 1)
    assert node("a")["state"] == "ready"


def test_a_hung_rank_that_cannot_be_killed_is_replaced_on_another_node(cards, tmp_path):
    """A traced process is not reported dead to its parent until its tracer has waited for it."""
    job = about_to(HANG, max_failures=0)
    cards.fleet.add_worker("b", **Nvml(tmp_path / "spare", 1).variables), cards.fleet.ready()
    stuck = pids(job)[1]
    assert ctypes.CDLL(None).ptrace(PTRACE_SEIZE, stuck, None, None) == 0
    try:
        Gate.open("fail")
        assert outcome(job) == (1, "b", [0], 0)
        assert (node("a")["state"], f"pid {stuck}" in node("a")["reason"]) == ("quarantined", True)
    finally:
        os.kill(stuck, 9)
        while os.WIFSTOPPED(os.waitpid(stuck, WAIT_FOR_ANY)[1]):
            os.kill(stuck, 9)
