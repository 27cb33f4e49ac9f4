"""Reserved time is added up by user and project, the same from records as from the catalog."""

import json
from pathlib import Path

import pytest

import fleet
from fleet import train, tune
from fleet.model import layout, resources
from fleet.store.jobs import catalog, usage
from fleet.store.objects.storage import open_storage
from tests.harness import cli

V1 = Path(__file__).parents[1] / "formats/v1/storage"
HOUR = 3600


def test_gpu_hours_count_every_rank_and_goodput_only_the_work_that_was_kept(tmp_path):
    storage = open_storage(str(tmp_path))
    model = json.loads((V1 / "jobs/job-6f331fd6b73a/record.json").read_text())
    rank = {**model["attempts"][0]["ranks"][0], "resources": resources.to_units({"GPU": 0.5})}

    def attempt(start, end, ranks, **fields):
        return {**model["attempts"][0], "started_at": start * HOUR, "ended_at": end * HOUR, "ranks": ranks, **fields}

    preempted = attempt(1, 3, [{**rank, "interrupted": True}] * 8, size=16, saved_at=2 * HOUR)
    for job_id, owner, attempts in (
        ("a", "ada", [preempted, attempt(4, 8, [rank] * 2)]),
        ("b", None, [attempt(1, 2, [rank])]),
    ):
        record = {**model, "id": job_id, "owner": owner, "attempts": attempts, "finished_at": attempts[-1]["ended_at"]}
        storage.put(layout.job(job_id, "record.json"), json.dumps(record).encode())

    expected = [
        {"owner": "ada", "project": "default", "jobs": 1, "gpu_hours": 20, "cpu_hours": 0, "goodput": 0.6},
        {"owner": None, "project": "default", "jobs": 1, "gpu_hours": 0.5, "cpu_hours": 0, "goodput": 1},
    ]
    assert usage.by_user_and_project(None, storage, 0) == expected
    catalog.update(storage, audit=False)
    assert usage.by_user_and_project(None, storage, 0) == expected
    assert usage.by_user_and_project(None, storage, 5 * HOUR) == expected[:1]


def test_a_sweeps_owner_is_charged_for_its_trials(cluster, monkeypatch):
    monkeypatch.setenv("LOGNAME", "sweeper")
    config = {"tune_config": tune.TuneConfig(num_samples=2), "run_config": train.RunConfig(project="search")}
    sweep = tune.Tuner(lambda _: {"x": 1}, **config).submit()
    sweep.result(100)
    attempts = [fleet.get_job(trial["job"]).status()["attempts"][0] for trial in sweep.trials()]
    hours = sum(each["ended_at"] - each["started_at"] for each in attempts) / HOUR

    for _ in ("from records", "from the catalog"):
        (row,) = [each for each in fleet.usage("1h") if each["owner"] == "sweeper"]
        assert (row["project"], row["jobs"], row["goodput"]) == ("search", 1, 1)
        assert row["cpu_hours"] == pytest.approx(hours, abs=0.01 / HOUR)
        catalog.update(open_storage(cluster.storage), audit=False)
    assert "sweeper search 1 0.00 0.00 100.0%" in " ".join(cli("usage").stdout.split())
    assert "such as 30d" in cli("usage", "--since", "30", code=2).stderr
