"""Metrics, results and checkpoints, as the submitting program sees them."""

import math
import os
import shutil
from pathlib import Path

import numpy
import pytest
import torch

import fleet
from fleet import train
from fleet.train import Checkpoint, Result, Session
from tests.train.helpers import by_rank, contents, finished, rank, report_files, trainer

LOSSES = [0.5, 0.1, 0.9, 0.3, 0.7]


def five_epochs():
    for epoch, loss in enumerate(LOSSES):
        report_files({"epoch": epoch, "loss": loss + rank(), "lr": {"head": 1}}, {f"rank{rank()}/epoch": epoch})
    train.log({"aside": True})
    return {"from": rank(), "weights": torch.ones(2)}


def epoch_of(checkpoint):
    return int(contents(checkpoint)["rank0/epoch"])


def test_a_result_has_rank_zeros_metrics_and_value_and_the_best_checkpoints(cluster):
    keep = train.CheckpointConfig(2, "loss", "min")
    result = trainer(five_epochs, 2, checkpoint_config=keep).fit()
    history = [{"epoch": epoch, "loss": loss, "lr": {"head": 1}} for epoch, loss in enumerate(LOSSES)]
    assert (result.metrics, result.metrics_history, result.error) == (history[-1], history, None)
    assert (result.return_value["from"], result.return_value["weights"].tolist()) == (0, [1, 1])
    assert result.metrics_dataframe.to_dict("list") == {"epoch": [0, 1, 2, 3, 4], "loss": LOSSES, "lr/head": [1] * 5}
    assert [(epoch_of(kept), metrics) for kept, metrics in result.best_checkpoints] == [
        (epoch, history[epoch]) for epoch in (4, 3, 1)
    ]
    assert epoch_of(result.checkpoint) == 4
    assert [epoch_of(result.get_best_checkpoint("loss", mode)) for mode in ("min", "max")] == [1, 4]
    with pytest.raises(RuntimeError, match=r"no checkpoint has a number for 'acc'.*'loss'"):
        result.get_best_checkpoint("acc", "max")
    with pytest.raises(ValueError, match="'min' or 'max'"):
        result.get_best_checkpoint("loss", "best")


def test_a_run_that_reports_nothing_has_an_empty_result(cluster):
    result = trainer(lambda: None).fit()
    assert (result.metrics, result.checkpoint, result.return_value, result.best_checkpoints) == (None, None, None, [])
    assert result.metrics_dataframe.empty


@pytest.mark.parametrize("where", ["folder", "s3", "the fleet's storage", "the fleet's storage, named"])
def test_a_result_is_read_from_its_path_with_no_fleet(cluster, s3, monkeypatch, where):
    options = {
        "folder": {"name": "run", "storage_path": "runs"},
        "s3": {"name": "run", "storage_path": s3.prefix()},
        "the fleet's storage, named": {"name": "stored"},
    }
    live = trainer(five_epochs, 2, **options.get(where, {})).fit()
    fleet.shutdown()
    for name in cluster.env.keys() - s3.env_vars.keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("FLEET_HOME", os.path.abspath("unused"))
    path = shutil.move("runs/run", "moved") if where == "folder" else live.path
    stored = Result.from_path(path)
    assert stored.metrics_history == live.metrics_history
    assert stored.return_value["from"] == 0
    assert contents(stored.checkpoint) == {"rank0/epoch": "4", "rank1/epoch": "4"}
    assert epoch_of(stored.get_best_checkpoint("loss", "min")) == 1
    assert not os.path.exists("unused")


def test_a_path_with_no_run_says_what_to_pass():
    with pytest.raises(LookupError, match="there is no run at"):
        Result.from_path("nowhere")


def test_a_failed_run_keeps_its_error_and_checkpoint_and_its_name_resumes_it(cluster):
    def loop(config):
        checkpoint = train.get_checkpoint()
        for epoch in range(epoch_of(checkpoint) + 1 if checkpoint else 0, 4):
            if epoch == config.get("fail_at"):
                raise FloatingPointError("diverged")
            report_files({"epoch": epoch}, {"rank0/epoch": epoch})

    with pytest.raises(train.TrainingFailedError):
        trainer(loop, config={"fail_at": 2}, name="run", storage_path="runs").fit()
    failed = Result.from_path("runs/run")
    assert type(failed.error.worker_failures[0]) is FloatingPointError
    assert (failed.metrics, epoch_of(failed.checkpoint), failed.return_value) == ({"epoch": 1}, 1, None)

    resumed = trainer(loop, name="run", storage_path="runs", resume=True).fit()
    assert resumed.metrics_history == Result.from_path("runs/run").metrics_history == [{"epoch": 2}, {"epoch": 3}]
    again = trainer(loop, name="run", storage_path="runs").fit()
    assert (again.metrics, again.checkpoint) == ({"epoch": 3}, resumed.checkpoint)


@pytest.mark.parametrize("options", [{}, {"storage_path": "runs"}], ids=["s3", "folder"])
def test_a_committed_checkpoint_is_copied_borrowed_and_annotated(cluster, options):
    def loop():
        os.makedirs("out/deep")
        Path("out/deep/model").write_text("weights")
        checkpoint = Checkpoint.from_directory("out")
        checkpoint.set_metadata({"classes": 10})
        train.report({}, checkpoint)

    checkpoint = trainer(loop, **options).fit().checkpoint
    checkpoint.update_metadata({"score": 1})
    assert Checkpoint(checkpoint.path).get_metadata() == {"classes": 10, "score": 1}

    assert checkpoint.to_directory("copy") == os.path.abspath("copy")
    assert Path("copy/deep/model").read_text() == "weights"
    assert Checkpoint("copy").get_metadata() == {"classes": 10, "score": 1}
    Path("copy/deep/model").write_text("scribbled")
    with checkpoint.as_directory() as folder:
        assert Path(folder, "deep/model").read_text() == "weights"
    assert os.path.exists(folder) == bool(options)


def test_a_local_checkpoint_is_lent_in_place_and_copied_whole(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    os.makedirs("source/deep")
    Path("source/deep/a").write_text("1")
    checkpoint = Checkpoint.from_directory("source")
    assert checkpoint.get_metadata() == {}
    with checkpoint.as_directory() as folder:
        assert folder == os.path.abspath("source")
    copy = checkpoint.to_directory()
    assert copy != folder
    assert contents(Checkpoint(copy)) == contents(Checkpoint(checkpoint.to_directory("source"))) == {"deep/a": "1"}


def test_a_checkpoint_that_is_not_there_says_so_and_leaves_nothing_behind(s3, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", os.getcwd())
    with pytest.raises(NotADirectoryError, match="is not a folder"):
        Checkpoint.from_directory("absent")
    for path in ("absent", s3.prefix()):
        with pytest.raises(fleet.FleetError, match="there is no checkpoint at"):
            contents(Checkpoint(path))
        with pytest.raises(fleet.FleetError, match="there is no checkpoint at"):
            Checkpoint(path).to_directory()
        with pytest.raises(fleet.FleetError, match="there is no checkpoint at"):
            Checkpoint(path).set_metadata({"a": 1})
    assert os.listdir() == []


def test_tensors_numpy_scalars_and_nan_are_fine_as_metrics(cluster):
    def loop():
        tensors = {"loss": torch.tensor(0.5, requires_grad=True) * 1, "half": torch.ones(2, dtype=torch.bfloat16)}
        scalars = {"count": numpy.int64(3), "ok": numpy.bool_(True), "f": numpy.float32(0.25), "ü": "\n"}
        report_files({**tensors, **scalars, "classes": {numpy.int64(1): numpy.arange(2)}}, {"a": 1})
        report_files({"loss": torch.tensor(math.nan), "limit": -numpy.inf}, {"a": 2})

    result = trainer(loop, checkpoint_config=train.CheckpointConfig(1, "loss", "max")).fit()
    first, second = result.metrics_history
    assert first == {
        "loss": 0.5,
        "half": [1, 1],
        "count": 3,
        "ok": True,
        "f": 0.25,
        "ü": "\n",
        "classes": {"1": [0, 1]},
    }
    assert math.isnan(second["loss"])
    assert second["limit"] == -math.inf
    assert contents(result.get_best_checkpoint("loss", "max")) == {"a": "1"}


@pytest.mark.parametrize("value", ["x" * 2**20, torch.zeros(2**20)], ids=["text", "tensor"])
def test_an_oversized_report_names_the_limit_and_the_fix(value):
    session = Session(lambda: train.report({"value": value}))
    with session, pytest.raises(ValueError, match="over the limit of 1 MiB; put large values in a checkpoint"):
        session.run()


def test_the_largest_report_arrives_and_a_larger_one_costs_no_result(cluster):
    def loop():
        with pytest.raises(ValueError, match="over the limit"):
            report_files({"text": "x" * 2**20}, {"a": "refused"})
        report_files({"text": '"' * (2**19 - 10)}, {"a": "kept"})

    job = finished(trainer(loop).submit())
    assert by_rank(job) == [[{"text": '"' * (2**19 - 10)}]]
    assert [(kept["index"], contents(Checkpoint(kept["path"]))) for kept in job.checkpoints()] == [(1, {"a": "kept"})]
