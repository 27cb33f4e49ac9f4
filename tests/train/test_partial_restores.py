"""A node reads only its own part of a sharded state, and the state is right all the same."""

import re
import threading
from pathlib import Path

import pytest
import torch

from fleet import train
from fleet.store.checkpoints import manifests
from fleet.train.torch import TorchTrainer, load_state, save_state
from tests.harness import Gate, attempt, log_of, run, start, until


@pytest.fixture
def cold(new_cluster, s3, proxy):
    """Two nodes with no cache, whose reads of checkpoints are counted."""
    own = new_cluster(s3.prefix(), FLEET_CACHE_MIB=1)
    for name in "ab":
        own.add_worker(name, **proxy.env_vars)
    own.ranges = []

    def count(method, path):
        if method == "GET" and path.endswith(".distcp"):
            own.ranges.append((path, *map(int, re.findall(r"\d+", proxy.request.headers["Range"]))))

    proxy.rule = count
    return own.start()


def fit(workers, start_from=None, **config):
    def loop(config):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(train.get_checkpoint() is not None)
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
        fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
        optimizer = torch.optim.Adam(model.parameters())
        saves = load_state(train.get_checkpoint(), model=model, optimizer=optimizer, saves=0)["saves"]
        if not saves:
            model(torch.ones(1, 1024)).sum().backward(), optimizer.step()
        tensors = [*model.parameters(), *(each["exp_avg"] for each in optimizer.state.values())]
        result = {"sums": [each.full_tensor().double().square().sum().item() for each in tensors], "saves": saves}
        if config.get("lists") and saves:
            with train.get_checkpoint().as_directory() as folder:
                result["files"] = {path.name: path.stat().st_size for path in Path(folder).iterdir()}
        if saves:
            train.report(result)
        else:
            save_state(result, model=model, optimizer=optimizer, saves=1)

    return TorchTrainer(
        loop,
        train_loop_config=config,
        scaling_config=train.ScalingConfig(workers, workers_per_node=workers // 2),
        run_config=train.RunConfig(start_from=start_from),
    ).fit()


def sizes(checkpoint):
    return {file["path"]: file["size"] for file in manifests.locate(checkpoint.path)[1]["files"]}


def test_nodes_together_read_a_sharded_state_about_once_at_any_size_and_all_of_it_on_request(cold):
    first = fit(2)
    stored = sizes(first.checkpoint)
    for workers in (2, 4):
        cold.ranges.clear()
        assert fit(workers, first.checkpoint.path).metrics == {**first.metrics, "saves": 1}
        read = sum(last - start + 1 for _, start, last in cold.ranges)
        assert 0.99 < read / sum(stored.values()) < 1.3
    cold.ranges.clear()
    assert fit(2, first.checkpoint.path, lists=True).metrics["files"] == stored
    assert sum(last - start + 1 for _, start, last in cold.ranges) <= 2 * sum(stored.values())


def test_damage_that_a_rank_finds_as_it_loads_sends_the_job_back_without_a_retry(cold, proxy):
    source = """
        import torch
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from fleet.train.torch import load_state, save_state
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        sharded = fully_shard(torch.nn.Linear(2048, 2048), mesh=init_device_mesh("cpu", (2,)))
        state = {"sharded": sharded, "replicated": torch.nn.Linear(8, 8)}
        ATTEMPT == 2 and wait_for("load")
        step = load_state(**state, step=0)["step"]
        if ATTEMPT == 1:
            save_state({}, **state, step=1), save_state({}, **state, step=2), wait_for("never")
        train.report({"resumed at": step})
    """
    job = start(source, workers=2, workers_per_node=1)
    until(lambda: len(job.checkpoints()) == 2)
    newest = job.checkpoints()[-1]["id"]
    job.pause(), until(lambda: job.status()["state"] == "paused"), job.resume(), attempt(job, 2)
    proxy.rule = lambda method, path: "mangle" if newest in path and path.endswith(".distcp") else None
    Gate.open("load")
    assert job.result(100).metrics == {"resumed at": 1}
    assert "distcp does not match its hash" in log_of(job)


def test_a_large_state_in_a_storage_folder_is_read_where_it_is(new_cluster):
    new_cluster().start("a")
    source = """
        import torch
        from fleet.train.torch import load_state, save_state
        saved = load_state(weights=None)["weights"]
        if ATTEMPT == 1:
            save_state({}, checkpoint_upload_mode="SYNC", weights=torch.arange(2**25 + 1)), sys.exit(1)
        node = Path(train.get_checkpoint().folder).parent
        copied = sum(path.stat().st_size for path in node.rglob("*.distcp"))
        train.report({"copied": copied, "right": torch.equal(saved, torch.arange(2**25 + 1))})
    """
    assert run(source, max_failures=1).result().metrics == {"copied": 0, "right": True}


def test_no_rank_starts_until_every_node_has_its_checkpoint_and_status_shows_who_is_reading(new_cluster, s3, proxy):
    own, may_read = new_cluster(s3.prefix(), FLEET_CACHE_MIB=1), threading.Event()
    own.add_worker("a", **s3.env_vars), own.add_worker("b", **proxy.env_vars), own.start()
    saved = run("save({}, {'weights': os.urandom(20 << 20)})").checkpoint().path

    def hold_the_second_part(method, path):
        if path.endswith("/weights") and not proxy.request.headers["Range"].startswith("bytes=0-"):
            may_read.wait(60)

    proxy.rule = hold_the_second_part
    job = start("pass", workers=2, workers_per_node=1, start_from=saved)
    until(lambda: job.status()["reason"] == "reading its checkpoint: 80% of 20 MiB on b")
    assert [rank["pid"] for rank in job.status()["attempts"][0]["ranks"]] == [None, None]
    may_read.set()
    assert job.wait(60) == "succeeded"
