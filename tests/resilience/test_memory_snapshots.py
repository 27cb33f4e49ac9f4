"""Snapshots in memory, on real nodes: what a job resumes from, what reaches storage, and who may read them."""

import json
import os
import re
import signal
import socket
import threading
from pathlib import Path

import psutil
import pytest
import torch

from fleet.client import connection
from fleet.model.errors import DamagedCheckpointError
from fleet.model.memory_snapshots import Holder
from fleet.store.redis import keys
from fleet.train.torch import load_state
from tests.harness import Gate, attempt, cli, log_of, pids, reported, run, start, until
from workers.memory_snapshots.client import Client

TRAIN = """
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from fleet.train.torch import load_state, save_state
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Dropout(), torch.nn.Linear(1024, 8))
    if os.environ.get("DDP"):
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(RANK)
    first = load_state(model=model, optimizer=optimizer, step=0)["step"]
    if str(ATTEMPT) == os.environ.get("IDLE_ATTEMPT"):
        wait_for("never")
    for step in range(first + 1, 9):
        optimizer.zero_grad()
        (loss := model(torch.randn(4, 1024)).square().mean()).backward()
        optimizer.step()
        mode = "ASYNC" if str(step) == os.environ.get("COMMIT_AT") else "MEMORY"
        metrics = {"step": step, "loss": loss.item(), "from": first}
        save_state(metrics, checkpoint_upload_mode=mode, model=model, optimizer=optimizer, step=step)
        if step == 5 and ATTEMPT == 1:
            wait_for("on")
"""


def record(fleet, job):
    return json.loads(fleet.redis.client.get(keys.record(job.id)))


def kept(fleet, job):
    """For each snapshot's report, how many nodes have its scarcest part."""
    snapshots = (record(fleet, job)["snapshots"] or {"kept": []})["kept"]
    return {each["point"]["index"]: min(len(share["holders"]) for share in each["shares"]) for each in snapshots}


def at_step_5(fleet, copies=2, **options):
    job = start(TRAIN, **{"workers": 2, "workers_per_node": 1, "max_failures": 1, **options})
    until(lambda: kept(fleet, job) == {5: copies}, "the fifth snapshot")
    return job


def losses(job):
    assert job.wait(200) == "succeeded", log_of(job)
    return [row["loss"] for row in reported(job)]


def resumed_at(job):
    assert job.wait(200) == "succeeded", log_of(job)
    return reported(job)[-1]["from"]


@pytest.fixture
def watched(new_cluster, s3, proxy, monkeypatch):
    """Three nodes, whose requests to storage are listed."""
    own = new_cluster(s3.prefix(), FLEET_NODE_TIMEOUT_S=4)
    for name in "abc":
        own.add_worker(name, **proxy.env_vars)
    own.requests = []
    own.add_coordinator(**s3.env_vars)
    proxy.rule = lambda _, path: own.requests.append(path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.env_vars["AWS_ENDPOINT_URL"])
    return own.ready()


@pytest.mark.parametrize("env", [{}, {"DDP": "1"}], ids=["sharded", "replicated"])
def test_a_dead_rank_and_a_dead_node_resume_from_memory_to_the_very_losses_of_an_undisturbed_run(watched, env):
    killed = at_step_5(watched, env=env)
    watched.requests.clear()
    os.kill(pids(killed)[1], signal.SIGKILL)
    until(lambda: reported(killed)[-1]["from"] == 5)
    assert watched.requests == []
    assert resumed_at(killed) == 5
    bereaved = at_step_5(watched, env=env, max_failures=0)
    watched.workers[attempt(bereaved)["nodes"][0]].kill()
    assert resumed_at(bereaved) == 5
    Gate.open("on")
    undisturbed = losses(start(TRAIN, workers=2, workers_per_node=1, env=env))
    assert len(undisturbed) == 8
    assert losses(killed) == losses(bereaved) == undisturbed
    assert [path for path in watched.requests if re.search("/checkpoints/|/manifests/", path)] == []
    for job in (killed, bereaved):
        second = job.status()["attempts"][1]
        assert (second["checkpoint"], second["snapshot"]) == (None, {"attempt": 1, "report": 5})
        assert (job.checkpoints(), len(job.status()["warnings"])) == ([], 1)
        assert "report 3 is newer than any checkpoint, and ends with the job" in job.status()["warnings"][0]


def test_a_snapshot_that_was_resumed_from_is_copied_again_and_so_outlives_both_of_its_first_holders(new_cluster):
    fleet = new_cluster(FLEET_NODE_TIMEOUT_S=4).start("a", "b", "c", "d")
    job = at_step_5(fleet, env={"IDLE_ATTEMPT": "2"})
    assert job.status()["snapshot"] == {"attempt": 1, "report": 5}
    assert "attempt 1, report 5" in cli("status", job.id).stdout
    first, second = attempt(job)["nodes"]
    fleet.workers[first].kill(), attempt(job, 2)
    until(lambda: kept(fleet, job) == {5: 2})
    fleet.workers[second].kill()
    assert (resumed_at(job), len(job.status()["attempts"])) == (5, 3)


def test_a_snapshot_is_resharded_for_a_smaller_gang(new_cluster):
    fleet = new_cluster(FLEET_NODE_TIMEOUT_S=4).start("a", "b")
    job = at_step_5(fleet, min_workers=1)
    fleet.workers["b"].kill()
    assert (resumed_at(job), job.status()["attempts"][1]["size"]) == (5, 1)


def test_with_both_of_a_parts_holders_gone_the_job_goes_back_to_its_checkpoint_and_says_so(new_cluster):
    fleet = new_cluster(FLEET_NODE_TIMEOUT_S=4).start("a", "b")
    job = at_step_5(fleet, env={"COMMIT_AT": "2"})
    until(job.checkpoints)
    for name in "ab":
        fleet.workers[name].kill()
    for name in "ab":
        fleet.add_worker(name)
    assert resumed_at(job) == 2
    assert "the snapshot of attempt 1, report 5 is lost" in log_of(job)


def test_a_pause_commits_the_newest_snapshot_and_frees_the_nodes(cluster):
    job = at_step_5(cluster)
    job.pause()
    until(lambda: job.status()["state"] == "paused")
    (checkpoint,) = job.checkpoints()
    assert (checkpoint["index"], checkpoint["metrics"]["step"], checkpoint["ranks"]) == (5, 5, [0, 1])
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Dropout(), torch.nn.Linear(1024, 8))
    assert load_state(checkpoint["path"], model=model, restore_rng=False)["step"] == 5
    assert all(connection.current().is_empty(name) for name in "ab")
    job.resume()
    Gate.open("on")
    assert resumed_at(job) == 5
    assert losses(job) == losses(start(TRAIN, workers=2, workers_per_node=1))


def test_a_job_that_has_lost_a_node_and_is_paused_in_the_queue_commits_from_the_peers_copy(new_cluster):
    fleet = new_cluster(FLEET_NODE_TIMEOUT_S=4).start("a", "b")
    job = at_step_5(fleet)
    fleet.workers["a"].kill()
    until(lambda: job.status()["state"] == "queued")
    job.pause()
    until(lambda: job.status()["state"] == "paused")
    assert [each["index"] for each in job.checkpoints()] == [5]
    fleet.workers["b"].kill()
    fleet.add_worker("a"), fleet.add_worker("b"), job.resume()
    assert resumed_at(job) == 5


def test_a_commit_ends_although_one_uploader_dies_after_the_others_have_finished(new_cluster, s3, proxy):
    fleet, released = new_cluster(s3.prefix(), FLEET_NODE_TIMEOUT_S=4), threading.Event()
    for name in "abc":
        fleet.add_worker(name, **(proxy if name == "b" else s3).env_vars)
    job = at_step_5(fleet.start(), workers=3)
    proxy.rule = lambda _, path: (released.wait(90) and 503) if "/checkpoints/" in path else None
    job.pause()
    until(lambda: list((record(fleet, job)["snapshots"]["commit"] or {"uploading": {}})["uploading"]) == ["b"])
    fleet.workers["b"].kill(), released.set()
    proxy.rule = lambda *_: None
    until(lambda: job.status()["state"] == "paused")
    fleet.add_worker("b", **s3.env_vars), job.resume()
    assert (resumed_at(job), [each["index"] for each in job.checkpoints()]) == (5, [5])


def test_a_worker_that_is_stopped_commits_the_only_copy_before_it_leaves(new_cluster):
    fleet = new_cluster().start("a")
    job = at_step_5(fleet, copies=1, workers_per_node=2)
    os.kill(fleet.workers["a"].pid, signal.SIGTERM)
    until(lambda: not fleet.workers["a"].alive)
    until(job.checkpoints)
    fleet.add_worker("b")
    assert resumed_at(job) == 5
    assert "it has one node, so its snapshots outlive a rank, but not that node" in log_of(job)


def test_a_snapshot_whose_memory_has_been_altered_is_neither_resumed_from_nor_committed(new_cluster):
    fleet = new_cluster().start("a")
    job = at_step_5(fleet, copies=1, workers_per_node=2, env={"COMMIT_AT": "2"})
    until(job.checkpoints)
    key, port = record(fleet, job)["snapshots"]["key"], fleet.nodes()["a"]["info"]["snapshot_port"]
    snapshot_id = record(fleet, job)["snapshots"]["kept"][0]["point"]["id"]
    for rank in range(2):  # A part has been hashed by the time that it is listed.
        Client(job.id, key, 1).list([Holder("a", "127.0.0.1", port)], snapshot_id, rank)
    rank = psutil.Process(pids(job)[0])
    buffers = [each for each in Path(f"/proc/{rank.pid}/fd").iterdir() if "memfd:fleet-check" in os.readlink(each)]
    assert buffers
    for buffer in buffers:
        with buffer.open("r+b") as memory:
            memory.seek(3_000_000), memory.write(b"altered")
    rank.kill()
    assert resumed_at(job) == 2
    assert "rank 0's part has changed since it was saved" in log_of(job)
    assert [each["index"] for each in job.checkpoints()] == [2]


def test_only_who_knows_the_jobs_key_can_read_its_snapshot_and_only_while_it_is_kept(cluster):
    job, other = at_step_5(cluster), at_step_5(cluster)
    holders = [Holder("a", "127.0.0.1", cluster.nodes()["a"]["info"]["snapshot_port"])]
    mine, theirs = (record(cluster, each)["snapshots"] for each in (job, other))
    snapshot_id = mine["kept"][0]["point"]["id"]
    with socket.create_connection((holders[0].address, holders[0].port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert list(json.loads(stranger.makefile().read())) == ["challenge"]
    for job_id, key in ((job.id, theirs["key"]), (other.id, theirs["key"]), ("nobody", "")):
        with pytest.raises(DamagedCheckpointError, match=r"no snapshot for that job and key|does not have"):
            Client(job_id, key, 0).list(holders, snapshot_id, 0)
    assert "rank0.pt" in [file.path for file in Client(job.id, mine["key"], 0).list(holders, snapshot_id, 0)]
    assert mine["key"] not in json.dumps(job.status()) + log_of(job)
    job.cancel(), other.cancel(), job.wait(), other.wait()
    until(lambda: connection.current().is_empty("a") and not list(cluster.folder.glob("home/nodes/a/snapshots/*")))
    with pytest.raises(DamagedCheckpointError):
        Client(job.id, mine["key"], 0).list(holders, snapshot_id, 0)


def test_reported_files_come_back_to_their_own_ranks_from_a_peer_and_from_the_commit_of_a_pause(new_cluster):
    fleet = new_cluster(FLEET_NODE_TIMEOUT_S=4).start("a", "b", "c")
    source = """
        def files(step):
            return {"own": f"{RANK} {step}", "deep/large": bytes([RANK + step]) * 5_000_000, "empty": "", "same": step}
        def found():
            folder = Path(train.get_checkpoint().path)
            names = [*files(0), "link"]
            return {name: (folder / name).read_bytes() for name in names}
        def expected(step):
            wanted = {name: it if isinstance(it, bytes) else str(it).encode() for name, it in files(step).items()}
            return {**wanted, "link": wanted["deep/large"]}
        if ATTEMPT > 1:
            assert found() == expected(ATTEMPT - 1)
        if ATTEMPT < 3:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "deep").mkdir(), Path(folder, "link").symlink_to("deep/large")
                for name in files(0):
                    Path(folder, name).write_bytes(expected(ATTEMPT)[name])
                train.report({}, train.Checkpoint(folder), checkpoint_upload_mode=train.CheckpointUploadMode.MEMORY)
            assert found() == expected(ATTEMPT)
            wait_for("never")
    """
    job = start(source, workers=2, workers_per_node=1)

    def is_copied(number):
        snapshots = (record(fleet, job)["snapshots"] or {"kept": []})["kept"]
        return [each["point"]["attempt"] for each in snapshots] == [number] and kept(fleet, job) == {1: 2}

    until(lambda: is_copied(1))
    fleet.workers[attempt(job)["nodes"][1]].kill()
    until(lambda: is_copied(2))
    job.pause(), until(lambda: job.status()["state"] == "paused"), job.resume()
    assert job.wait(100) == "succeeded", log_of(job)
    assert {"own", ".fleet-ranks/1/own", "same"} <= set(job.checkpoints()[0]["files"])


def test_training_goes_on_without_a_coordinator_in_bounded_memory_and_snapshots_resume_with_it(new_cluster):
    fleet = new_cluster().start("a")
    source = """
        if ATTEMPT == 1:
            for step in range(1, 31):
                step == 3 and wait_for("alone")
                step == 29 and (Path(os.environ["GATES"], "far").touch(), wait_for("led"))
                save({}, {"step": step, "large": bytes(2**21)}, checkpoint_upload_mode="MEMORY")
            sys.exit(1)
        train.report({"from": int(load("step"))})
    """
    job = start(source, max_failures=1)
    until(lambda: kept(fleet, job) == {2: 1})
    fleet.coordinators[0].kill()
    Gate.open("alone")
    until((Gate.folder() / "far").exists)
    assert len(list(fleet.folder.glob("home/nodes/a/snapshots/*"))) <= 4
    fleet.add_coordinator()
    until(lambda: record(fleet, job)["snapshots"]["judged"] == 28)
    until(lambda: len(list(fleet.folder.glob("home/nodes/a/snapshots/*"))) == 2)  # The third, and the last one skipped.
    Gate.open("led")
    assert resumed_at(job) == 30
    assert "snapshots are skipped for as long as the one before is not safe" in log_of(job)


def test_where_memory_is_short_the_log_says_so_and_the_result_is_the_same(new_cluster):
    fleet = new_cluster(FLEET_NODE_TIMEOUT_S=4, FLEET_SHARED_MEMORY_MIB=1).start("a", "b", "c")
    job = at_step_5(fleet, env={"COMMIT_AT": "7"})
    fleet.workers[attempt(job)["nodes"][0]].kill()
    Gate.open("on")
    assert resumed_at(job) == 5
    assert losses(job) == losses(run(TRAIN, workers=2, workers_per_node=1))
    assert "shared memory is short" in log_of(job)
    assert [each["metrics"]["step"] for each in job.checkpoints()] == [7]
