"""Each trial is one run, whichever of the trial, the driver and the sweep starts again."""

import csv
import io
import json
import os
import signal
from pathlib import Path

import pytest
from mlflow import MlflowClient
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from fleet import train, tune
from fleet.model.errors import SpecError
from fleet.store.objects.storage import open_storage
from fleet.tune.logger import CSVLoggerCallback, JsonLoggerCallback, TBXLoggerCallback, trackers
from fleet.tune.logger.mlflow import MLflowLoggerCallback, setup_mlflow
from fleet.tune.logger.wandb import WandbLoggerCallback, setup_wandb
from tests.harness import log_of, until
from tests.tune.helpers import Desk, finished, over, save, steps_to, sweep, tuner


def wandb_records(file):
    """The records of an offline run: blocks of 32 KiB, after a header of 7 bytes, in the format of LevelDB's log."""
    data, at, parts = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def wandb_runs(folder):
    """For each run's id, the values of `step` that were logged to it."""
    runs = {}
    for file in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        items = [item for record in wandb_records(file) for item in record.history.item]
        steps = [json.loads(item.value_json) for item in items if "step" in (item.key, *item.nested_key)]
        runs.setdefault(file.stem.removeprefix("run-"), []).extend(steps)
    return runs


class Disturber(tune.Callback):
    """It comes last, and kills the driver when the loggers have had result 2 and the step is not yet committed."""

    def __init__(self, desk):
        self.desk = desk

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.desk.note("seen", result["step"])
        if result["step"] == 2 and not self.desk.is_open("killed"):
            self.desk.open("killed")
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_trial_is_one_run_through_a_lost_driver_a_failure_and_a_restore(cluster, tmp_path):
    desk, store = Desk(), str(tmp_path / "mlruns")

    def trial(config):
        for step in steps_to(6):
            if step == 4 and not desk.is_open("failed"):
                tune.report({"step": 4, "val": {"loss@1": -1.0}})
                desk.open("failed")
                raise RuntimeError("on purpose")
            if step == 5:
                desk.wait_for("restored")
            save(step, val={"loss@1": 1 / step}, **({"late": 1} if step == 6 else {}))

    callbacks = [
        CSVLoggerCallback(),
        JsonLoggerCallback(),
        TBXLoggerCallback(),
        MLflowLoggerCallback(store, experiment_name="e", save_artifact=True),
        WandbLoggerCallback("p", dir=tmp_path),
        Disturber(desk),
    ]
    job = tuner(trial, over(7), callbacks=callbacks, failure_config=tune.FailureConfig(1)).submit()
    until(lambda: desk.notes("seen").count(4) == 2 or job.status()["finished_at"], "the second attempt", 150)
    until(lambda: [each for each in job.checkpoints() if each["metrics"]["step"] == 4], "its checkpoint")
    job.cancel()
    assert job.wait(100) == "cancelled", log_of(job)
    assert desk.notes("seen").count(2) == 2
    desk.open("restored")
    (result,) = finished(restored := tune.Tuner.restore(job.id, trial).submit())
    assert "is behind" not in log_of(job) + log_of(restored)

    folder, steps = open_storage(result.path), [1, 2, 3, 4, 5, 6]
    rows = list(csv.DictReader(io.StringIO(folder.get("progress.csv").decode())))
    assert [(int(row["step"]), float(row["val/loss@1"])) for row in rows] == [(step, 1 / step) for step in steps]
    assert [row["late"] for row in rows] == [""] * 5 + ["1"]
    assert [json.loads(line)["step"] for line in folder.get("result.json").splitlines()] == steps
    assert json.loads(folder.get("params.json")) == {"x": 7}
    folder.get_file("events.out.tfevents.fleet", events := tmp_path / "events.out.tfevents.fleet")
    points = EventAccumulator(str(events)).Reload().Scalars("val/loss@1")
    assert [(point.step, point.value) for point in points] == [(step, pytest.approx(1 / step)) for step in steps]

    client = MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    assert (run.info.status, run.data.params) == ("FINISHED", {"x": "7"})
    # MLflow cannot forget the failed attempt's fourth result.
    assert sorted(m.step for m in client.get_metric_history(run.info.run_id, "val/loss_1")) == [1, 2, 3, 4, 4, 5, 6]
    assert "checkpoint/step" in [each.path for each in client.list_artifacts(run.info.run_id, "checkpoint")]

    # Offline, a killed driver's part of a run may be unwritten. The later parts have the same id.
    (logged,) = wandb_runs(tmp_path).items()
    assert logged[0] == result.trial_id
    assert logged[1][-6:] == [2, 3, 4, 4, 5, 6]


def test_a_job_that_restarts_takes_up_its_own_runs_on_rank_0_alone(cluster, tmp_path):
    store = str(tmp_path / "mlruns")

    def loop():
        attempt = int(os.environ["FLEET_ATTEMPT"])
        mlflow = setup_mlflow({"lr": 0.1}, store, experiment_name="e", create_experiment_if_not_exists=True)
        mlflow.log_metric("attempt", attempt, step=attempt)
        if train.get_context().get_world_rank() == 0:
            run = setup_wandb({"lr": 0.1}, project="p", dir=tmp_path)
            run.log({"step": attempt})
            run.finish()
            assert attempt == 2

    configs = {
        "scaling_config": train.ScalingConfig(2),
        "run_config": train.RunConfig(failure_config=train.FailureConfig(1)),
    }
    job = train.DataParallelTrainer(loop, **configs).submit()
    assert job.wait(150) == "succeeded", log_of(job)
    client = MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    assert (run.info.status, run.data.params) == ("FINISHED", {"lr": "0.1"})
    assert [metric.value for metric in client.get_metric_history(run.info.run_id, "attempt")] == [1, 2]
    assert wandb_runs(tmp_path) == {job.id: [1, 2]}


def test_results_wait_for_a_tracker_that_is_away_and_the_sweep_goes_on(cluster):
    desk = Desk()

    class Away(trackers.TrackerCallback):
        def _open(self, trial):
            if not desk.is_open("tried"):
                desk.open("tried")
                raise ConnectionError("the tracker is away")
            return trial.trial_id, None

        def _send(self, run, result, position):
            desk.note("sent", result["step"])

        def _close(self, run, trial, ending):
            desk.note("sent", ending)

    job = tuner(lambda _: ({"step": step} for step in range(3)), callbacks=[Away()]).submit()
    finished(job)
    assert desk.notes("sent") == [0, 1, 2, "succeeded"]
    assert "the tracker is away" in str(job.status()["warnings"])


def test_a_new_driver_sends_the_results_that_were_waiting_in_the_lost_one(cluster, tmp_path):
    desk, store = Desk(), str(tmp_path / "mlruns")

    class Away(MLflowLoggerCallback):
        def _send(self, run, result, position):
            if result["step"] > 1 and not desk.is_open("killed"):
                raise ConnectionError("the tracker is away")
            super()._send(run, result, position)

    class Killer(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            if (trial.config["x"], result["step"]) == (2, 3) and not desk.is_open("killed"):
                desk.open("killed")
                os.kill(os.getpid(), signal.SIGKILL)

    callbacks = [Away(store, experiment_name="e"), Killer()]
    sweep(lambda _: ({"step": n} for n in (1, 2, 3, 4)), over(1, 2), callbacks=callbacks, max_concurrent_trials=1)
    client = MlflowClient(store)
    runs = [run.info for run in client.search_runs([client.get_experiment_by_name("e").experiment_id])]
    logged = [(run.status, [each.value for each in client.get_metric_history(run.run_id, "step")]) for run in runs]
    assert logged == [("FINISHED", [1, 2, 3, 4])] * 2


def test_a_run_that_the_tracker_refuses_holds_up_no_other(cluster):
    desk = Desk()

    class Refusing(trackers.TrackerCallback):
        def _open(self, trial):
            if trial.config["x"] == 1:
                raise ValueError("the run has been deleted")
            return trial.config["x"], None

        def _send(self, run, result, position):
            desk.note("sent", run)

        def _close(self, run, trial, ending):
            pass

    sweep(lambda _: {"step": 1}, over(1, 2), callbacks=[Refusing()], max_concurrent_trials=1)
    assert desk.notes("sent") == [2]


@pytest.mark.parametrize("in_driver", [False, True])
def test_a_named_run_that_is_started_again_resumes_and_stays_one_run(cluster, tmp_path, in_driver):
    from fleet.compat.ray.for_torch import TorchTrainer

    desk, store = Desk(), str(tmp_path / "mlruns")

    def loop(config):
        own = None if in_driver else setup_mlflow({}, store, experiment_name="e", create_experiment_if_not_exists=True)
        for step in steps_to(3):
            assert step < 3 or desk.is_open("repaired")
            if own:
                own.log_metric("step", step, step=step)
            save(step)

    def fit(lr):
        callbacks = [MLflowLoggerCallback(store, experiment_name="e")] if in_driver else None
        running = train.RunConfig("run", str(tmp_path), callbacks=callbacks, verbose=0)
        return TorchTrainer(loop, train_loop_config={"lr": lr}, run_config=running).fit()

    with pytest.raises(train.TrainingFailedError):
        fit(1)
    desk.open("repaired")
    with pytest.raises(SpecError, match="lr"):
        fit(2)
    assert fit(1).metrics["step"] == 3
    client = MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    assert [each.value for each in client.get_metric_history(run.info.run_id, "step")] == [1, 2, 3]
    assert run.info.status == "FINISHED"


def test_keys_are_not_stored_with_the_sweep(monkeypatch):
    import cloudpickle

    monkeypatch.setenv("WANDB_API_KEY", "")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "")
    made = [WandbLoggerCallback("p", api_key="first-key"), MLflowLoggerCallback("runs", tracking_token="second-key")]
    assert b"-key" not in cloudpickle.dumps(made)
    assert (os.environ["WANDB_API_KEY"], os.environ["MLFLOW_TRACKING_TOKEN"]) == ("first-key", "second-key")
    assert made[1].tracking_uri == os.path.abspath("runs")
