"""What version 1 stored must always open, and what a later version stores is refused by name."""

import json
from pathlib import Path

import pytest

import fleet
from fleet import data, tune
from fleet.store.redis import keys
from fleet.train import Result
from tests.formats import snapshot, sweep
from tests.harness import cli, log_of, script, until

V1 = Path(__file__).with_name("v1")
INF = float("inf")


@pytest.mark.parametrize("redis", [True, False], ids=["with its Redis", "from storage alone"])
def test_a_version_1_fleet_keeps_its_history_and_finishes_its_jobs(new_cluster, redis):
    own = new_cluster(FLEET_NODE_TIMEOUT_S=4)
    snapshot.restore(V1, own, redis=redis)
    if not redis:
        assert "--take-over" in cli("recover", code=1).stderr  # Nothing shows that its fleet is gone.
        cli("recover", "--take-over")
    own.start("b")

    finished, failed = fleet.get_job("finished"), fleet.get_job("failed")
    assert finished.result().metrics_history == [{"step": 1, "odd": INF}]
    assert list(finished.logs(1)) == ["[rank 1] step 1"]
    finished.download("got")
    got = {path.name: path.read_text() for path in Path("got").glob("*/*")}
    assert got == {"shard0": "1", "shard1": "1", "output.txt": "é"}
    assert (failed.status()["state"], failed.status()["error"]["exit_code"]) == ("failed", 3)

    assert [job["id"] for job in fleet.find_jobs(state="succeeded", search="finished")] == [finished.id]
    again = fleet.rerun(finished, name="again")
    assert again.result(100).metrics_history == finished.result().metrics_history

    fleet.get_job("paused").resume()
    for name, steps in (("queued", [1]), ("running", [1, 2]), ("paused", [1, 2])):
        job = fleet.get_job(name)
        assert [row["step"] for row in job.result(100).metrics_history] == steps, log_of(job)


@pytest.mark.parametrize("redis", [True, False], ids=["with its Redis", "from storage alone"])
def test_a_version_1_fleet_keeps_its_pools_projects_summaries_and_order_of_work(new_cluster, redis):
    def shown(*command):
        return json.loads(cli(*command, "--json").stdout)

    own = new_cluster(FLEET_NODE_TIMEOUT_S=4)
    snapshot.restore(V1 / "team", own, redis=redis)
    if not redis:
        cli("recover", "--take-over")
    own.add_coordinator()
    worker = own.add_worker("a", "--pool", "big")
    until(lambda: own.nodes().get("a", {}).get("info", {}).get("pid") == worker.pid)
    if redis:
        until(
            lambda: [(node["state"], "new driver" in node["reason"]) for node in shown("nodes")] == [("drained", True)]
        )
        cli("undrain", "a")

    assert {"big", "spare"} <= {pool["name"] for pool in shown("pools")}
    assert [(each["weight"], each["quota"]) for each in shown("projects") if each["name"] == "vision"] == [
        (2, {"CPU": 1})
    ]
    listed = {job["name"]: job for job in shown("jobs", "--all")}
    finished, first, second = (fleet.get_job(listed[name]["id"]) for name in ("finished", "first", "second"))
    assert list(finished.logs(0, tail=2)) == ["[rank 0] step 1", "[rank 0] step 2"]
    assert finished.result().metrics_history == [{"step": step} for step in range(3)]
    assert len(finished.profile()["ranks"]) == 1
    assert "succeeded" in finished.why()["story"][-1]["text"]
    assert second.wait(100) == "succeeded"
    assert first.status()["finished_at"] <= second.status()["attempts"][0]["started_at"]
    assert [job.status()["priority"] for job in (first, second)] == [5, 9]


@pytest.mark.parametrize("document", ["record.json", "manifests/*.json"])
def test_a_newer_record_or_manifest_is_refused_by_name(new_cluster, document):
    own = new_cluster()
    snapshot.restore(V1, own, redis=False)
    run = next(Path(own.storage).glob("jobs/*/record.json")).parent
    assert Result.from_path(run).metrics["step"] == 1
    path = next(run.glob(document))
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 2}))
    with pytest.raises(fleet.FleetError, match=f"{path.name} has format version 2"):
        Result.from_path(run)


@pytest.mark.parametrize("command", ["jobs", "coordinator", "worker"])
def test_newer_data_in_redis_is_refused_by_name(new_cluster, command):
    new_cluster().redis.client.hset(keys.CONFIG, "version", 2)
    assert "has format version 2" in cli(command, code=1).stderr


@pytest.mark.parametrize("snapshots", [True, False], ids=["from its snapshot", "from its journal alone"])
def test_a_version_1_sweep_has_its_results_and_goes_on(cluster, tmp_path, snapshots):
    snapshot.copy(V1 / "sweep", path := tmp_path / "sweep", snapshot.ROOT, str(path))
    if not snapshots:
        next(path.glob("jobs/*/snapshot.pkl")).unlink()

    def scores(results):
        return [[(metrics["score"], metrics["from"]) for metrics in result.metrics_history] for result in results]

    before = tune.Tuner.restore(path).get_results()
    assert scores(before) == [[(2, 0), (4, 0)], [(1, 0)], [(3, 0)]]
    assert before[0].config["shape"] == (1, 2)
    assert Path(before[0].checkpoint.path, "step").read_text() == "2"
    job = tune.Tuner.restore(path, tune.Script(script(sweep.TRIAL))).submit()
    assert scores(job.result(100))[2:] == [[(3, 0), (6, 1)], [(2.5, 0), (5, 0)], [(4, 0), (8, 0)]]
    assert job.status()["warnings"] == []  # A snapshot that does not load is named here.


def test_a_version_1_position_in_a_dataset_still_means_the_same_rows():
    shard = data.range(20).random_shuffle().streaming_split(3, equal=False)[0]
    saved = json.loads((V1 / "position.json").read_text())
    shard.load_state_dict(saved["state"])
    assert [row["id"] for row in shard.iter_rows()] == saved["rows"]
