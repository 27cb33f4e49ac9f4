"""The same client tests, directly on Redis and storage, and through a server with neither's login."""

import json
import math
import os
import shutil
from pathlib import Path

import pandas
import pytest

import fleet
from fleet import data, train, tune
from fleet.client import connection
from fleet.model.errors import JobNotFoundError, SpecError
from tests.harness import Gate, cli, log_of, run, script, start, until


@pytest.fixture(autouse=True, params=["direct", "server"])
def _backend(request, team, monkeypatch):
    if request.param == "direct":
        monkeypatch.delenv("FLEET_URL")
        team.cluster.export(monkeypatch)
    assert type(connection.current()).__name__.lower() == f"{request.param}backend"


def test_a_job_is_followed_steered_and_read(tmp_path):
    source = "print('héllo \\udcff'); wait_for('end'); save({'loss': 0.5, 'odd': float('nan')}, {'a b/ü?#%.txt': 'w'})"
    job = start(f"{source}\nPath('out.txt').write_text('made')", name=tmp_path.name, tags={"t": tmp_path.name})
    assert next(job.logs(0, follow=True)).startswith("[rank 0] héllo")
    job.set_priority(3), job.pause()
    until(lambda: job.status()["state"] == "paused")
    Gate.open("end"), job.resume()
    result = job.result(100)

    assert (result.metrics["loss"], math.isnan(result.metrics["odd"]), job.status()["priority"]) == (0.5, True, 3)
    with result.checkpoint.as_directory() as folder:
        assert Path(folder, "a b/ü?#%.txt").read_text() == "w"
    result.checkpoint.set_metadata({"note": "kept"})
    assert fleet.get_job(tmp_path.name).checkpoint().get_metadata() == {"note": "kept"}
    job.download("copy")
    assert Path("copy/outputs/out.txt").read_text() == "made"
    assert train.Result.from_path(result.path).metrics["loss"] == 0.5
    assert [each["id"] for each in fleet.find_jobs(mine=True, tags={"t": tmp_path.name}, rank_by="loss")] == [job.id]
    assert (job.why()["state"], job.profile()["ranks"][0]["final"]) == ("succeeded", True)
    assert len(list(job.logs(0, tail=1))) == 1
    with pytest.raises(JobNotFoundError):
        fleet.get_job("absent")


def total():
    return sum(int(batch["id"].sum()) for batch in train.get_dataset_shard("train").iter_batches(batch_size=7))


def test_fit_takes_a_dataset_and_gives_back_a_value_or_the_ranks_own_error():
    rows = data.from_items([{"id": number} for number in range(100)])
    assert train.DataParallelTrainer(total, datasets={"train": rows}).fit().return_value == 4950
    with pytest.raises(train.WorkerGroupError) as failed:
        train.DataParallelTrainer(lambda: {}["absent"]).fit()
    assert isinstance(failed.value.worker_failures[0], KeyError)


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_dataset_in_the_bucket_is_listed_and_read(team, s3_server, tmp_path, kind):
    folder = f"{team.cluster.storage}/data/{tmp_path.name}"
    for part in range(2):
        getattr(pandas.DataFrame({"id": range(50 * part, 50 * part + 50)}), f"to_{kind}")("part", index=False)
        s3_server.client.upload_file("part", s3_server.bucket, f"{folder.split('/', 3)[3]}/{part}.{kind}")
    rows = getattr(data, f"read_{kind}")(folder)
    assert [row["id"] for row in rows.take(100)] == list(range(100))
    assert train.DataParallelTrainer(total, datasets={"train": rows}).fit().return_value == 4950


@pytest.mark.parametrize("is_named", [False, True])
def test_a_sweep_is_run_and_restored(team, tmp_path, is_named):
    def trial(config):
        assert config["x"] == 1 or (tmp_path / "mended").exists()
        tune.report({"score": config["x"]})

    config = tune.RunConfig(name=tmp_path.name, storage_path=team.runs) if is_named else None
    first = tune.Tuner(trial, param_space={"x": tune.grid_search([1, 2])}, run_config=config).fit()
    assert first.num_errors == 1
    (tmp_path / "mended").touch()
    second = tune.Tuner.restore(first.experiment_path, trial, restart_errored=True).fit()
    assert (second.num_errors, second.get_best_result("score", "max").config) == (0, {"x": 2})


def test_a_named_run_is_continued_and_another_job_starts_from_it(team, tmp_path):
    source, named = (
        "n = int(load('n', 0)) + 1; save({'n': n}, {'n': n})",
        {"name": tmp_path.name, "storage_path": team.runs},
    )
    run(source, **named)
    with pytest.raises(SpecError, match="--resume"):
        start(source, params={"lr": 1}, **named)
    assert run(source, params={"lr": 1}, resume=True, **named).result().metrics == {"n": 2}
    assert run(source, start_from=tmp_path.name).result().metrics == {"n": 3}
    assert run(source, start_from=f"{team.runs}/{tmp_path.name}").result().metrics == {"n": 3}


def test_large_code_goes_up_and_a_large_checkpoint_comes_down():
    Path("weights.bin").write_bytes(weights := os.urandom(20 * 2**20 + 1))
    script("import os, shutil\nfor to in (os.environ['FLEET_CHECKPOINT_DIR'], 'out'): shutil.copy('weights.bin', to)")
    for folder in ("../first", "../again"):
        job = fleet.submit("train.py")
        assert job.wait(100) == "succeeded", log_of(job)
        job.download(folder)
        assert (
            Path(folder, "checkpoint/weights.bin").read_bytes() == weights == Path(folder, "outputs/out").read_bytes()
        )


def test_the_commands_of_a_days_work(tmp_path):
    script("import sys\nfrom fleet import train\nprint('given', *sys.argv[1:])\ntrain.report({'loss': len(sys.argv)})")
    assert "given one" in cli("run", "--name", tmp_path.name, "train.py", "one").stdout
    packed = cli("pack").stdout.strip()
    shutil.rmtree(Path.cwd()), os.mkdir(tmp_path / "work"), os.chdir(tmp_path / "work")
    again = cli("rerun", tmp_path.name, "--", "two").stdout.strip()
    cli("wait", again)
    assert "given one two" in cli("logs", again, "--grep", "given").stdout
    assert "loss" in cli("compare", tmp_path.name, again).stdout
    assert fleet.submit("train.py", working_dir=packed).result(100).metrics == {"loss": 1}
    assert {each["name"] for each in json.loads(cli("nodes", "--json").stdout)} == {"a", "b"}
    assert connection.current().user() in cli("usage").stdout
    assert "would remove" in cli("rm", again, "--dry-run").stdout
    cli("rm", again)
    assert "there is no job" in cli("status", again, code=1).stderr
