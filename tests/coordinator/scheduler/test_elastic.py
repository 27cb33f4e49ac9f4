"""Gangs that run at whatever size fits."""

import itertools
import os
import time

import pytest
import torch
from torch.utils.data import DataLoader

import fleet
from fleet import train
from fleet.model.errors import SpecError
from fleet.train.torch import TorchTrainer, load_state, prepare_data_loader, prepare_model, save_state
from tests.coordinator.scheduler.helpers import causes, succeed, waits
from tests.harness import Gate, attempt, cli, log_of, script, start, until
from tests.train.helpers import trainer

SAMPLES, GLOBAL_BATCH = 600, 12


def training(config):
    size = train.get_context().get_world_size()
    model = prepare_model(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = prepare_data_loader(DataLoader(range(SAMPLES), GLOBAL_BATCH // size, shuffle=True))
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    saved = load_state(**state, epoch=0, step=0)
    step = saved["step"]
    for epoch in itertools.count(saved["epoch"]):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            model(batch.float()[:, None] / SAMPLES).square().mean().backward()
            optimizer.step()
            step += 1
            metrics = {"epoch": epoch, "samples": batch.tolist(), "size": size}
            stop = train.should_checkpoint_and_stop()
            save_state(metrics, **state, epoch=epoch, step=step) if stop or step % 7 == 0 else train.report(metrics)
            if stop:
                return
            time.sleep(0 if os.path.exists(config["end"]) else 0.1)
        done = torch.tensor(float(os.path.exists(config["end"])))
        torch.distributed.all_reduce(done)
        if done:
            return


def test_an_elastic_job_loses_rank_0s_node_shrinks_and_grows_back_and_sees_each_sample_once(new_cluster):
    own = new_cluster(FLEET_NODE_TIMEOUT_S=4)
    own.add_worker("a", "--cpus", 1)
    own.add_worker("b", "--cpus", 3)
    own.start()
    job = trainer(training, (2, 4), spread=True, kind=TorchTrainer, config={"end": str(Gate.folder() / "end")}).submit()

    def commits_in(number):
        ranks = attempt(job, number)["ranks"]
        until(lambda: any(each["attempt"] == number for each in job.checkpoints()), f"a commit in attempt {number}")
        return "".join(rank["node"] for rank in ranks)

    assert commits_in(1) == "abbb"
    own.workers["a"].kill()
    assert commits_in(2) == "bbb"
    own.add_worker("a", "--cpus", 1)
    assert sorted(commits_in(3)) == list("abbb")
    Gate.open("end")
    succeed(job)
    assert (causes(job), job.status()["failures"]) == ([None, "growing", None], 0), log_of(job)

    stands = [row["metrics"] for row in job.metrics() if not row["superseded"]]
    assert {each["size"] for each in stands} == {3, 4}
    for epoch in range(max(each["epoch"] for each in stands) + 1):
        seen = [sample for each in stands if each["epoch"] == epoch for sample in each["samples"]]
        assert sorted(seen) == list(range(SAMPLES)), f"epoch {epoch}"


def test_a_range_of_workers_starts_with_what_is_free_and_waits_for_its_least(cluster):
    name = script("import os; print('of', os.environ['WORLD_SIZE'])")
    assert cli("run", "--workers", "2:9", name).stdout.count("of 4") == 4
    attempt(start("wait_for('end')"))
    smaller = start("wait_for('traced')", workers=(2, 4))
    assert len(attempt(smaller)["ranks"]) == 3
    with pytest.raises(SpecError, match="has no rank 3 now"):
        smaller.trace(1, "traces", rank=3)
    Gate.open("traced")
    succeed(smaller)
    attempt(start("wait_for('go')", cpus_per_worker=2))
    job = fleet.get_job(cli("submit", "--workers", "2:4", name).stdout.strip())
    waits(job, "to be free")
    assert " 2:4 " in cli("queue").stdout
    Gate.open("go")
    succeed(job)
    assert len(attempt(job)["ranks"]) == 3
