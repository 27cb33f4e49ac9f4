"""Ranks that work together: collectives, prepared models and seeds."""

import copy
import random
import time
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.utils.data import DataLoader

from fleet import train
from fleet.train import Session
from fleet.train.collective import barrier, broadcast_from_rank_zero
from fleet.train.torch import (
    Accelerator,
    TorchConfig,
    TorchTrainer,
    enable_reproducibility,
    prepare_data_loader,
    prepare_model,
    set_accelerator,
)
from tests.harness import until
from tests.train.helpers import by_rank, finished, rank, trainer


def test_a_barrier_holds_every_rank_and_a_broadcast_gives_rank_zeros_value_across_nodes(cluster):
    gate = Path("gate").absolute()

    def loop():
        train.log({"node": train.get_context().get_node_rank()})
        while rank() == 2 and not gate.exists():
            time.sleep(0.01)
        barrier()
        passed_in_turn = gate.exists()
        heard = [broadcast_from_rank_zero((rank(), turn)) for turn in range(20)]
        large = broadcast_from_rank_zero(bytes([rank()]) * 2**21)
        train.report({"in turn": passed_in_turn, "heard": heard, "zeros": large.count(0)})

    job = trainer(loop, 3, spread=True).submit()
    until(lambda: len(by_rank(job, "log")) == 3)
    gate.touch()
    expected = {"in turn": True, "heard": [[0, turn] for turn in range(20)], "zeros": 2**21}
    assert by_rank(finished(job)) == [[expected]] * 3
    assert {log["node"] for (log,) in by_rank(job, "log")} == {0, 1}


def test_an_oversized_broadcast_fails_the_job_instead_of_hanging_it(cluster):
    with pytest.raises(train.WorkerGroupError, match=r"over the limit of 8 MiB; use torch\.distributed"):
        trainer(lambda: broadcast_from_rank_zero(bytes(9 * 2**20)), 2).fit()


def test_collectives_pass_straight_through_for_a_lone_process():
    with Session(lambda: barrier() or broadcast_from_rank_zero("inside")) as session:
        assert session.run() == "inside"
    assert (barrier(), broadcast_from_rank_zero("outside")) == (None, "outside")


def regression(config):
    """The ranks' batches together make the lone process's, so the averaged gradients are the same."""
    torch.manual_seed(0)
    rows = [(row, row.sum(0, keepdim=True)) for row in torch.randn(32, 4)]
    if config.get("precision"):
        set_accelerator(Accelerator(mixed_precision=config["precision"]))
    network = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 1))
    computed_in = set()
    network[0].register_forward_hook(lambda _, __, output: computed_in.add(output.dtype))
    model = prepare_model(network, parallel_strategy=config["strategy"])
    loader = prepare_data_loader(DataLoader(rows, 8 // train.get_context().get_world_size()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return type(model).__name__, computed_in, weights


@pytest.mark.parametrize("precision", [None, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("strategy", "wrapper"), [("ddp", "DistributedDataParallel"), ("fsdp", "FullyShardedDataParallel")]
)
def test_two_ranks_learn_what_one_process_does(cluster, strategy, wrapper, precision):
    config = {"strategy": strategy, "precision": precision}
    kind, computed_in, weights = (
        trainer(regression, 2, spread=True, kind=TorchTrainer, config=config).fit().return_value
    )
    assert (kind, computed_in) == (wrapper, {precision or torch.float32})
    alone, _, expected = regression({"strategy": strategy})
    assert alone == "Sequential"
    torch.testing.assert_close(weights, expected, rtol=0, atol=0.03 if precision else 1e-6)


def test_a_model_under_mixed_precision_can_be_copied_and_keeps_its_own_forward():
    def loop():
        set_accelerator(Accelerator(mixed_precision=torch.bfloat16))
        model, patched = prepare_model(nn.Linear(1, 1, bias=False)), nn.Module()
        nn.init.constant_(model.weight, 1.001)
        twin = copy.deepcopy(model)
        nn.init.constant_(twin.weight, 2)
        patched.forward = lambda inputs: inputs @ inputs * 3  # As torch.compile and hook libraries do.
        return [each(torch.ones(1, 1)) for each in (model, twin, prepare_model(patched))]

    with Session(loop) as session:
        outputs = session.run()
    assert [(output.item(), output.dtype) for output in outputs] == [(value, torch.float32) for value in (1, 2, 3)]


def test_prepare_model_without_a_process_group_says_so(cluster):
    with pytest.raises(train.WorkerGroupError, match="there is no process group: use TorchTrainer"):
        trainer(lambda: prepare_model(nn.Linear(1, 1)), 2).fit()


def test_torch_config_chooses_how_ranks_meet(cluster):
    def loop():
        total = torch.ones(1)
        torch.distributed.all_reduce(total)
        return total.item(), torch.distributed.group.WORLD._get_backend(total.device).options._timeout.total_seconds()

    chosen = TorchConfig("gloo", "tcp", timeout_s=77)
    assert TorchTrainer(loop, torch_config=chosen, scaling_config=train.ScalingConfig(2)).fit().return_value == (2, 77)


def test_a_seed_repeats_a_run_with_its_loader_workers_and_unseeded_ranks_differ(cluster):
    def loop(config):
        if "seed" in config:
            enable_reproducibility(config["seed"])
            assert torch.are_deterministic_algorithms_enabled()
        loader = DataLoader(range(16), 8, shuffle=True, num_workers=1, collate_fn=lambda rows: (rows, random.random()))
        ((rows, noise),) = prepare_data_loader(loader)
        train.report({"rows": rows, "draws": [noise, torch.rand(1).item(), numpy.random.rand(), random.random()]})

    jobs = [trainer(loop, 2, config=config).submit() for config in ({"seed": 1}, {"seed": 1}, {"seed": 2}, {})]
    first, again, other, unseeded = ([only for (only,) in by_rank(finished(job))] for job in jobs)
    assert first == again
    assert sorted(first[0]["rows"] + first[1]["rows"]) == list(range(16))
    assert first[0]["rows"] != other[0]["rows"]
    assert len({draw for report in (first[0], other[0], *unseeded) for draw in report["draws"]}) == 16
