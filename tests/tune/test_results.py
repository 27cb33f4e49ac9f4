"""Reading how a sweep's trials turned out."""

import csv
import io
import json
import math
import os
import pickle
import shutil
from pathlib import Path

import numpy
import pytest

import fleet
from fleet import tune
from fleet.tune.schedulers import ASHAScheduler
from tests.harness import cli
from tests.tune.helpers import BY_SCORE, history, over, save, step_of, sweep, tuner

pytestmark = pytest.mark.usefixtures("cluster")


def test_the_best_result_is_never_a_failure_or_a_value_that_cannot_be_ranked():
    scores = {"fades": [9, 1], "steady": [4, 4], "climbs": [0, 5], "nan": [1, math.nan], "inf": [1, math.inf]}
    scores |= {"text": ["high", None], "dies": []}

    def trial(config):
        for score in scores[config["x"]]:
            tune.report(score=score)
        if config["x"] == "dies":
            os._exit(3)

    results = tuner(trial, over(*scores), **BY_SCORE).fit()

    def best(**options):
        return results.get_best_result(**options).config["x"]

    assert (best(), best(scope="all"), best(scope="avg"), best(mode="min")) == ("climbs", "fades", "fades", "fades")
    assert best(filter_nan_and_inf=False) == "inf"
    assert (len(results), results.num_terminated, results.num_errors) == (7, 6, 1)
    assert results.errors == [results[-1].error]
    assert "best score 5" in repr(results)
    assert "'score': 5" in repr(results.get_best_result())
    with pytest.raises(tune.TuneError, match=r"'loss'.*they reported score.*1 failed"):
        results.get_best_result("loss")
    frame = results.get_dataframe("score", "max").set_index("config/x")
    assert (frame["score"]["fades"], frame["state"]["dies"]) == (9, "failed")
    assert list(results[0].metrics_dataframe["score"]) == [9, 1]


def test_a_nested_array_of_one_element_is_a_number_to_retention_stops_results_and_commands():
    def trial(config):
        for step, loss in enumerate((3, 1, 2, 4, 0), start=1):
            save(step, val={"loss": numpy.array([[loss + config["x"]]]), "seen": numpy.array([step])})

    keep = tune.CheckpointConfig(1, "val/loss", "min")
    options = {"metric": "val/loss", "mode": "min", "stop": {"val/seen": 4}, "checkpoint_config": keep}
    job = tuner(trial, over(0.5, 0.25), **options).submit()
    results = job.result(100)
    best = results.get_best_result()
    assert (best.config, best.metrics["val"]) == ({"x": 0.25}, {"loss": [[4.25]], "seen": [4]})
    assert [step_of(checkpoint) for checkpoint, _ in best.best_checkpoints] == [4, 2]
    assert step_of(job.checkpoint("best")) == 2
    assert list(results.get_dataframe("val/loss", "min")["val/loss"]) == [1.5, 1.25]
    assert list(best.metrics_dataframe["val/seen"]) == [1, 2, 3, 4]
    assert "best val/loss 4.25" in cli("status", job.id).stdout
    assert all(" 4.25 " in cli(command, job.id).stdout.replace("\n", " ") for command in ("trials", "metrics"))
    assert not job.status()["warnings"]


def test_a_sweep_whose_trials_all_fail_has_failed_and_still_gives_its_results():
    doomed = tuner(lambda config: 1 / 0, over(1, 2))
    job = doomed.submit()
    later = fleet.submit(["true"], after=[job.id])
    assert (job.wait(100), job.result().num_errors) == ("failed", 2)
    assert "all 2 trials failed" in job.status()["reason"]
    assert later.wait(100) != "succeeded"
    assert not later.status()["attempts"]
    assert tune.Tuner.restore(job.id, lambda config: 1 / 0).fit().num_errors == 2
    mended = tune.Tuner.restore(job.id, lambda config: 1 / (config["x"] - 1), restart_errored=True).submit()
    assert (mended.wait(100), mended.result().num_errors) == ("succeeded", 1)


def test_results_can_be_pickled_whatever_their_configs_and_errors_hold():
    class LocalError(Exception):
        pass

    def trial(config):
        save(1, score=config["scale"](config["x"]))
        if config["x"] == 1:
            raise LocalError("on purpose")

    def contents(results):
        return [(r.metrics["score"], r.config["scale"](1), step_of(r.checkpoint), str(r.error)) for r in results]

    results = tuner(trial, {**over(1, 2), "scale": lambda x: 10 * x}, **BY_SCORE).fit()
    expected = contents(results)
    copied = pickle.loads(pickle.dumps(results))
    assert contents(copied) == contents(pickle.loads(pickle.dumps(list(results)))) == expected
    assert copied.get_best_result().config["x"] == 2


def test_trials_export_as_strict_json_and_as_csv_in_which_no_text_is_a_formula():
    texts = ["=1+1", " @SUM(A1)", 'a,"b"\nc', "\x1b[2Jé"]

    def trial(config):
        tune.report({"-name": config["x"], "loss": -1.5, "odd": math.nan, "val": {"list": [1, 2]}})
        assert config["x"] != texts[-1], "=failed"

    job = tuner(trial, over(*texts)).submit()
    results = job.result(100)
    printed = json.loads(cli("trials", job.id, "--json").stdout, parse_constant=pytest.fail)
    assert [(trial["config"]["x"], trial["metrics"]["-name"]) for trial in printed] == [(x, x) for x in texts]
    results.to_json("trials.json")
    assert json.loads(Path("trials.json").read_text()) == printed

    table = cli("trials", job.id, "--csv").stdout
    rows = list(csv.DictReader(io.StringIO(table)))
    assert [row["config/x"] for row in rows] == [row["'-name"] for row in rows] == ["'=1+1", "' @SUM(A1)", *texts[2:]]
    assert rows[0].items() >= {"state": "succeeded", "loss": "-1.5", "val/list": "[1, 2]", "error": ""}.items()
    assert rows[-1]["error"].startswith("AssertionError: =failed")
    results.to_csv("trials.csv")
    assert Path("trials.csv").read_text() == table

    shown = cli("trials", job.id).stdout
    assert len(shown.splitlines()) == 5
    assert "\x1b" not in shown


def test_results_are_read_from_their_folder_with_no_fleet_even_after_it_has_moved(tmp_path, monkeypatch):
    def trial(config):
        for step in range(1, 10):
            save(step, score=config["x"] * step)
        return "never reached"

    space = {**over(2, 1), "activation": math.tanh}
    options = {"name": "kept", "storage_path": tmp_path / "here", "max_concurrent_trials": 1, **BY_SCORE}
    sweep(trial, space, scheduler=ASHAScheduler(max_t=3), **options)
    for name in ("FLEET_REDIS_URL", "FLEET_STORAGE"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("FLEET_HOME", str(tmp_path / "elsewhere"))
    fleet.shutdown()
    shutil.move(tmp_path / "here", tmp_path / "there")
    results = tune.Tuner.restore(tmp_path / "there/kept").get_results()
    assert [history(result, "score") for result in results] == [[2, 4, 6], [1]]
    best = results.get_best_result()
    assert (best.config, step_of(best.checkpoint), best.return_value) == ({"x": 2, "activation": math.tanh}, 3, None)
    assert step_of(best.get_best_checkpoint("score", "min")) == 1
    assert history(tune.Result.from_path(best.path), "score") == [2, 4, 6]
    assert not (tmp_path / "elsewhere").exists()
