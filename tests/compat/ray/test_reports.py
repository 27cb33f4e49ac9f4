"""Reading a job's reports back, in its own ranks and in the trial that started it."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

import fleet
from fleet import train, tune
from fleet.tune.integration.train import TuneReportCallback
from tests.harness import log_of, until
from tests.tune.helpers import Desk, finished, history, reserved, step_of, sweep, trial_job, tuner


def report(step):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "step").write_text(str(step))
        is_first = train.get_context().get_world_rank() == 0
        train.report({"step": step}, train.Checkpoint.from_directory(folder) if is_first else None)


def test_a_rank_lists_the_checkpoints_of_every_attempt_up_to_its_last_report(cluster):
    def loop():
        attempt = int(os.environ["FLEET_ATTEMPT"])
        for step in (2 * attempt - 1, 2 * attempt):
            report(step)
        if train.get_context().get_world_rank() == 0:
            listed = [(each.metrics["step"], step_of(each.checkpoint)) for each in train.get_all_reported_checkpoints()]
            assert attempt == 2
            return listed
        return None

    running = train.RunConfig(failure_config=train.FailureConfig(1))
    job = train.DataParallelTrainer(loop, scaling_config=train.ScalingConfig(2), run_config=running).submit()
    assert job.wait(100) == "succeeded", log_of(job)
    assert job.result().return_value == [(1, 1), (2, 2), (3, 3), (4, 4)]


def test_a_trainer_inside_a_trial_reports_to_the_sweep_and_ends_with_the_trial(cluster):
    def loop():
        import time

        for step in (1, 2, 3):
            report(step)
        time.sleep(600)

    def trial(config):
        running = train.RunConfig(name="inner", callbacks=[TuneReportCallback()])
        train.DataParallelTrainer(loop, scaling_config=train.ScalingConfig(2), run_config=running).fit()

    (result,) = sweep(trial, stop={"step": 2})
    assert history(result, "step") == [1, 2]
    assert step_of(train.Checkpoint(result.metrics["checkpoint_path"])) == 2
    assert fleet.get_job("inner").wait(100) == "cancelled"
    with pytest.raises(RuntimeError, match="inside the function that a Tuner runs"):
        TuneReportCallback()


def test_a_killed_trial_takes_its_trainer_with_it_and_its_retry_goes_on_with_every_result(cluster, tmp_path):
    desk = Desk()

    def loop():
        start = step_of(train.get_checkpoint())
        desk.note("trainers", [os.environ["FLEET_JOB_ID"], start])
        for step in (start + 1, start + 2):
            report(step)
        if start < 4:
            train.get_all_reported_checkpoints()
            desk.open(f"saved {step}")
            desk.wait_for("never")

    def trial(config):
        desk.note("trials", os.getpid())
        running = train.RunConfig("inner", str(tmp_path), callbacks=[TuneReportCallback()])
        train.DataParallelTrainer(loop, run_config=running).fit()

    job = tuner(trial, failure_config=tune.FailureConfig(2)).submit()
    for step in (2, 4):
        until(lambda step=step: desk.is_open(f"saved {step}") or job.status()["finished_at"], "the trainer's saves")
        os.kill(desk.notes("trials")[-1], signal.SIGKILL)
    (result,) = finished(job)
    assert history(result, "step") == history(result) == [1, 2, 3, 4, 5, 6]
    trainers = [(fleet.get_job(job_id).status()["state"], start) for job_id, start in desk.notes("trainers")]
    assert trainers == [("cancelled", 0), ("cancelled", 2), ("succeeded", 4)]


def test_a_cancelled_trial_leaves_no_trainer_behind(cluster):
    desk = Desk()

    def loop():
        desk.note("trainers", os.environ["FLEET_JOB_ID"])
        desk.wait_for("never")

    job = tuner(lambda _: train.DataParallelTrainer(loop).fit()).submit()
    (trainer,) = until(lambda: desk.notes("trainers"), "the trainer")
    trial_job(job, 0).cancel()
    job.wait(100)
    assert fleet.get_job(trainer).status()["state"] == "cancelled"
    until(lambda: not reserved(cluster), "the resources to come free")


def test_lightnings_callback_reports_renamed_metrics_and_no_checkpoint(cluster):
    def trial(config):
        import lightning
        import torch

        from fleet.tune.integration.pytorch_lightning import TuneReportCallback

        class Module(lightning.LightningModule):
            def validation_step(self, batch):
                self.log("val_loss", batch.sum())

        callbacks = [TuneReportCallback({"loss": "val_loss"})]
        trainer = lightning.Trainer(callbacks=callbacks, logger=False, enable_progress_bar=False, accelerator="cpu")
        trainer.validate(Module(), torch.utils.data.DataLoader([2.0]))

    (result,) = sweep(trial, {"x": tune.choice([1])})
    assert (history(result, "loss"), result.checkpoint) == ([2.0], None)
