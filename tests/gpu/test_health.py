"""That the real NVML and NCCL answer as the stand-ins in tests/workers do."""

import json

import torch

from fleet import train
from fleet.train.torch import TorchTrainer
from tests.harness import cli, log_of, run, start, until

LAST_RANK_IS_LATE = """
    import datetime, torch, torch.distributed as dist
    device = torch.device(os.environ["DEVICE"], RANK)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(os.environ["BACKEND"], timeout=datetime.timedelta(seconds=60))
    for step in range(9):
        if step == 5 and RANK == dist.get_world_size() - 1:
            wait_for("never")
        dist.all_reduce(loss := torch.ones(1, device=device))
        train.report({"loss": loss.item()})
"""


def test_a_programs_illegal_memory_access_is_charged_to_it_and_leaves_every_card_in_service(cards):
    source = f"""
        import torch
        torch.ones(1, device="{cards.device}")[torch.tensor([9], device="{cards.device}")].item()
    """
    job = run(source, "failed", gpus_per_worker=1)
    assert len(job.status()["attempts"]) == 1
    assert json.loads(cli("nodes", "--json").stdout)[0]["state"] == "ready"
    run("pass", gpus_per_worker=cards.count)


def test_the_late_rank_is_named_while_the_others_wait_and_when_they_time_out(cards):
    variables, late = {"DEVICE": cards.device, "BACKEND": cards.backend}, cards.count - 1
    job = start(LAST_RANK_IS_LATE, workers=cards.count, gpus_per_worker=1, env=variables)
    until(lambda: "stalled: " in log_of(job))
    assert f"stalled: rank {late} (on node)" in log_of(job)
    if late and cards.backend == "nccl":  # One rank waits for nobody, and gloo keeps no record for Fleet to read.
        assert job.wait(200) == "failed"
        assert (job.status()["error"]["type"], job.status()["error"]["rank"]) == ("LateRank", late)


def test_a_trainers_first_barrier_uses_each_ranks_own_card(cards):
    def loop():
        torch.distributed.barrier()
        train.report({"card": str(torch.distributed.group.WORLD.bound_device_id)})

    scaling = train.ScalingConfig(cards.count, use_gpu=cards.device == "cuda", workers_per_node=cards.count)
    result = TorchTrainer(loop, scaling_config=scaling).fit()
    assert result.metrics == {"card": "cuda:0" if cards.device == "cuda" else "None"}
