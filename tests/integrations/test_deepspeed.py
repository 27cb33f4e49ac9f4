"""DeepSpeed's ZeRO on its CPU accelerator."""

import os
import signal

import pytest

import fleet
from tests.harness import Gate, log_of, pids, reported, script, until
from tests.harness.jobs import PRELUDE

ZERO = """
import deepspeed, torch

deepspeed.ops.__compatible_ops__ = {}  # Or it would compile an all-reduce over shared memory.
torch.manual_seed(0)
model = torch.nn.Linear(15, 4)
config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000}}
adam = torch.optim.Adam(model.parameters(), lr=0.05)
engine, *_ = deepspeed.initialize(model=model, optimizer=adam, config=config)
done = 0
if checkpoint := train.get_checkpoint():
    done = engine.load_checkpoint(checkpoint.path, tag="zero")[1]["step"]
for step in range(done + 1, 6):
    batch = torch.randn(4, 15, generator=torch.Generator().manual_seed(2 * step + RANK))
    engine.backward(engine(batch).square().mean())
    engine.step()
    (state,) = adam.state.values()
    metrics = {
        "step": step, "attempt": ATTEMPT, "weights": model.weight.square().sum().item(),
        "moments": state["exp_avg"].numel(), "device": deepspeed.get_accelerator().device_name(),
    }
    if step == 2:
        with tempfile.TemporaryDirectory() as folder:
            engine.save_checkpoint(folder, tag="zero", client_state={"step": step})
            train.report(metrics, train.Checkpoint.from_directory(folder))
    else:
        train.report(metrics)
if ATTEMPT == 1:
    wait_for("never")
"""


def test_zero_is_partitioned_over_two_nodes_and_resumes_exactly_from_its_shards(cluster):
    command = ["python3", "-m", "fleet.launch.deepspeed", "python3", script(PRELUDE + ZERO)]
    job = fleet.submit(command, workers=2, placement="STRICT_SPREAD", max_failures=1, env={"GATES": str(Gate.folder())})

    def trained():
        assert not job.status()["failures"], log_of(job)
        return job.checkpoints() and len(reported(job, 0)) == len(reported(job, 1)) == 5

    until(trained, "the first attempt's steps", timeout=200)
    uninterrupted = [row["weights"] for row in reported(job)]
    os.kill(pids(job)[1], signal.SIGKILL)
    assert job.wait(200) == "succeeded", log_of(job)

    assert len(set(uninterrupted)) == 5
    for rank in (0, 1):
        rows = reported(job, rank)
        assert [(row["step"], row["attempt"]) for row in rows] == [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]
        assert [row["weights"] for row in rows] == pytest.approx(uninterrupted, rel=1e-6)
        assert {(row["moments"], row["device"]) for row in rows} == {(32, "cpu")}  # Half of the 64 parameters.
    with job.checkpoint().as_directory() as folder:
        shards = sorted(name for name in os.listdir(f"{folder}/zero") if "optim" in name)
    assert shards == [f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (0, 1)]
