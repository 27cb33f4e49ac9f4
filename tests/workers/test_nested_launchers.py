"""A launcher inside each rank would run the training once for each of them."""

import sys

import pytest

import fleet
from fleet.model.errors import SpecError
from fleet.model.spec import parse_spec
from tests.harness import log_of, script


@pytest.mark.parametrize(
    "command",
    [
        "torchrun --nproc-per-node 2 train.py --num_nodes 2",
        "/opt/env/bin/torchrun --nnodes=1 train.py",
        "python -u -m torch.distributed.run train.py",
        "python3.11 -m torch.distributed.launch train.py",
        "accelerate launch --num_processes 2 train.py",
        "deepspeed --num_gpus 2 train.py",
    ],
)
def test_a_launcher_as_the_command_of_several_ranks_is_refused(command):
    with pytest.raises(SpecError, match="its own separate training"):
        parse_spec({"command": command, "workers": 2})
    assert parse_spec({"command": command}).workers == 1


@pytest.mark.parametrize(
    "command",
    [
        "torchrun --nnodes 2 --rdzv-endpoint head:29400 train.py",
        "accelerate launch --num_machines=2 train.py",
        "python -m fleet.launch.deepspeed train.py --deepspeed",
        "python train.py --launcher torchrun",
        "accelerate env",
    ],
)
def test_launchers_that_join_in_one_training_and_other_commands_are_accepted(command):
    assert parse_spec({"command": command, "workers": 2}).workers == 2


def test_a_launcher_behind_a_shell_script_fails_the_job_without_a_retry(cluster):
    script("import time; time.sleep(1000)")
    options = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    script(f"{sys.executable} -m torch.distributed.run {options} train.py\necho done", "run.sh")
    job = fleet.submit(["sh", "run.sh"], workers=2, max_failures=3)
    assert job.wait(60) == "failed", log_of(job)
    assert len(job.status()["attempts"]) == 1
    assert "each of the 2 ranks would start its own torchrun" in job.status()["reason"]
