"""Replacing a rank on GPUs. With two cards or more the ranks use NCCL, and with one they share it over gloo."""

import os
import signal
from pathlib import Path

import pytest
import torch

from fleet import train
from fleet.train.torch import Recoverable, TorchTrainer, enable_reproducibility, get_device, prepare_model
from tests.harness import Gate


def loop(config):
    rank, device = train.get_context().get_world_rank(), get_device()
    enable_reproducibility(0)
    layers = torch.nn.Linear(8, 256), torch.nn.BatchNorm1d(256), torch.nn.Dropout(0.5), torch.nn.Linear(256, 1)
    model = prepare_model(torch.nn.Sequential(*layers))
    optimizer, scaler = torch.optim.Adam(model.parameters(), lr=0.01), torch.GradScaler(device.type)
    torch.manual_seed(rank)

    def fault(point):
        marker = Path(config["gates"], f"{os.environ['FLEET_JOB_ID']}.{point}")
        if config["faults"].get(point) == (rank, training.step) and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), config["signal"])

    def step(inputs):
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        fault("before the all-reduce")
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        fault("after the step")
        return loss

    training = Recoverable(model=model, optimizer=optimizer, scaler=scaler)
    while training.step < 10:
        train.log({"loss": training.run(step, torch.randn(4, 8, device=device))})
    weights = torch.cat([each.flatten().float() for each in model.state_dict().values()])
    train.report(
        {"weights": weights, "backend": str(torch.distributed.get_backend()), "attempt": os.environ["FLEET_ATTEMPT"]}
    )


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_rank_is_replaced_in_the_same_attempt_and_the_weights_are_the_same(cards, how):
    ranks, share = (min(cards.count, 3), 1) if cards.count > 1 else (2, 0.5)

    def fit(faults):
        gpus = {"use_gpu": True, "resources_per_worker": {"GPU": share}} if cards.device == "cuda" else {}
        return TorchTrainer(
            loop,
            train_loop_config={"faults": faults, "signal": int(how), "gates": str(Gate.folder())},
            scaling_config=train.ScalingConfig(ranks, **gpus),
            run_config=train.RunConfig(failure_config=train.FailureConfig(len(faults))),
        ).fit()

    undisturbed = fit({}).metrics
    assert undisturbed["backend"] == (cards.backend if cards.count > 1 else "gloo")
    assert fit({"before the all-reduce": (0, 3), "after the step": (1, 6)}).metrics == undisturbed
    assert len(list(Gate.folder().iterdir())) == 2
