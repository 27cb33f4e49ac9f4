"""From the previous release to this code, one service at a time, as the runbook says."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fleet
from fleet import tune
from fleet.model.version import VERSION
from tests.harness import cli, log_of, release, reported, script, until

TRAINING = (Path(__file__).parents[1] / "chaos/train.py").read_text()
SAY_VERSION = "from fleet.model.version import VERSION\nprint('running on', VERSION, flush=True)\n"
EVALUATION = """
    import torch
    from fleet import train
    from fleet.train.torch import prepare_data_loader

    torch.distributed.init_process_group("gloo")
    with torch.no_grad():
        seen = [int(batch) for batch in prepare_data_loader(torch.utils.data.DataLoader(range(3)))]
    train.report({"seen": seen})
"""
OLD_PROGRAM = """
    from fleet import train, tune
    from fleet.model.version import VERSION

    result = train.DataParallelTrainer(lambda: train.report({"x": 1}) or "returned").fit()
    grid = tune.Tuner(lambda config: {"y": 2 * config["x"]}, param_space={"x": tune.grid_search([1, 2])}).fit()
    print(VERSION, result.metrics["x"], result.return_value, [each.metrics["y"] for each in grid])
"""
OLD_SWEEP = """
    import os, time
    from fleet import tune

    class Stateful(tune.Callback):
        def get_state(self):
            return "from the snapshot"

        def set_state(self, state):
            print("the callback's state is", state)

    def trial(config):
        while config["x"] > 1 and not os.path.exists(config["gate"]):
            time.sleep(0.05)
        return {"y": 2 * config["x"]}

    space = {"x": tune.grid_search([1, 2, 3]), "gate": os.path.abspath("gate")}
    tuning, running = tune.TuneConfig(max_concurrent_trials=1), tune.RunConfig(callbacks=[Stateful()])
    print(tune.Tuner(trial, param_space=space, tune_config=tuning, run_config=running).submit().id)
"""


@pytest.mark.timeout(600)
def test_a_sweep_goes_on_through_an_upgrade_and_a_newer_one_keeps_to_upgraded_nodes(new_cluster, tmp_path):
    previous = release.install(tmp_path / "release")
    own = new_cluster()
    own.add_coordinator(**previous)
    own.add_worker("a", "--cpus", 4, **previous)
    own.ready()
    command = [sys.executable, script(OLD_SWEEP, "program/main.py")]
    older = fleet.get_job(subprocess.check_output(command, env={**os.environ, **previous}, text=True).strip())
    until(lambda: len(older.trials()) == 2 and list(Path(own.storage).glob("jobs/*/snapshot.pkl")))
    with pytest.raises(fleet.FleetError, match=f"runs Fleet {release.VERSION}.*upgrade the coordinators first"):
        fleet.submit(["true"])

    standby = own.add_coordinator()
    standby.wait_until(lambda: "standing by" in standby.output(), "the new coordinator")
    own.coordinators[0].stop()
    newer = tune.Tuner(
        lambda _: {"node": os.environ["FLEET_NODE"]}, tune_config=tune.TuneConfig(num_samples=3)
    ).submit()
    until(lambda: "waiting for an upgraded node" in newer.status()["reason"])
    own.add_worker("b", "--cpus", 1)
    assert [result.metrics["node"] for result in newer.result(200)] == ["b"] * 3

    own.workers["a"].stop()
    Path("gate").touch()
    assert older.wait(200) == "succeeded", log_of(older)
    assert [result.metrics["y"] for result in tune.Tuner.restore(older.id).get_results()] == [2, 4, 6]
    assert "the callback's state is from the snapshot" in log_of(older)


@pytest.mark.timeout(900)
def test_a_job_goes_on_through_an_upgrade_and_the_previous_client_keeps_working(new_cluster, s3, tmp_path):
    previous = release.install(tmp_path / "release")
    own = new_cluster(s3.prefix(), **s3.env_vars)
    own.add_coordinator(**previous)
    for name in ("a", "b"):
        own.add_worker(name, "--cpus", 1, **previous)
    own.ready()

    def old_cli(*arguments):
        return cli(*arguments, env={**os.environ, **previous}).stdout.strip()

    def newest_step():
        assert job.status()["finished_at"] is None, log_of(job)
        return max((checkpoint["metrics"]["step"] for checkpoint in job.checkpoints()), default=0)

    def trains_on(number, versions):
        """That attempt's ranks run these versions, and commit more checkpoints than retention keeps."""
        until(lambda: newest_step() and len(job.status()["attempts"]) >= number, f"attempt {number}")
        before = newest_step()
        until(lambda: newest_step() >= before + 40, f"commits of attempt {number}")
        assert len(job.status()["attempts"]) == number, log_of(job)
        said = [line.rpartition(" ")[2] for line in job.logs() if "running on" in line]
        assert sorted(said[-2:]) == versions

    def upgrade_node(name):
        cli("drain", name, "--reason", "upgrade", "--wait")
        own.workers[name].stop()
        own.add_worker(name, "--cpus", 1)
        own.ready()
        cli("undrain", name)

    end = tmp_path / "end"
    script(TRAINING.replace("\ndist.init_process_group", f"\n{SAY_VERSION}dist.init_process_group"))
    options = ["--workers", 2, "--keep-checkpoints", 2, "--max-failures", 0, "--env", f"END={end}"]
    job = fleet.get_job(old_cli("submit", *options, "train.py"))
    trains_on(1, [release.VERSION, release.VERSION])
    first_checkpoints = {checkpoint["id"] for checkpoint in job.checkpoints()}

    standby = own.add_coordinator()
    standby.wait_until(lambda: "standing by" in standby.output(), "the new coordinator")
    own.coordinators[0].stop()
    trains_on(1, [release.VERSION, release.VERSION])
    upgrade_node("a")
    trains_on(2, [release.VERSION, VERSION])
    # The two releases divide data differently, so this one waits until no rank of it would run the older.
    sizes = {"workers": 2, "cpus_per_worker": 0, "placement": "STRICT_SPREAD", "max_failures": 0}
    evaluation = fleet.submit([sys.executable, str(script(EVALUATION, "evaluate.py"))], **sizes)
    until(lambda: "of which b must be upgraded" in evaluation.status()["reason"])
    upgrade_node("b")
    assert (evaluation.wait(100), evaluation.status()["failures"]) == ("succeeded", 0), log_of(evaluation)
    assert [reported(evaluation, rank)[-1]["seen"] for rank in (0, 1)] == [[0, 2], [1]]
    trains_on(3, [VERSION, VERSION])
    end.touch()

    steps = len(job.result(100).metrics_history)
    assert job.status()["failures"] == 0
    assert job.status()["warnings"] == []
    kept = {checkpoint["id"] for checkpoint in job.checkpoints()}
    assert (len(kept), kept & first_checkpoints) == (2, set())
    reference = fleet.get_job(old_cli("submit", "--workers", 2, "--env", f"STEPS={steps}", "train.py"))
    assert reference.wait(100) == "succeeded", log_of(reference)
    for rank in (0, 1):
        assert "weights" in reported(job, rank)[-1]
        assert reported(job, rank) == reported(reference, rank)

    assert json.loads(old_cli("status", job.id, "--json"))["state"] == "succeeded"
    listed = {each["id"] for each in json.loads(old_cli("jobs", "--all", "--json"))}
    assert listed == {job.id, evaluation.id, reference.id}
    assert [node["versions"]["fleet"] for node in json.loads(old_cli("nodes", "--json"))] == [VERSION, VERSION]
    assert f"running on {VERSION}" in old_cli("logs", job.id)
    old_cli("download", job.id, "downloaded")
    assert list(Path("downloaded").rglob("rank1.pt"))
    command = [sys.executable, script(OLD_PROGRAM, "program/main.py")]
    done = subprocess.run(command, env={**os.environ, **previous}, capture_output=True, text=True, timeout=200)
    assert done.stdout.endswith(f"{release.VERSION} 1 returned [2, 4]\n"), done.stdout + done.stderr
