"""A trial that its sweep stops is left to end by itself, and what goes wrong meanwhile is not hidden."""

import time

import pytest

from fleet import train, tune
from fleet.train import session
from tests.harness import log_of, until
from tests.tune.helpers import Desk, history, save, steps_to, trial_job, tuner

pytestmark = pytest.mark.usefixtures("cluster")


def test_a_trial_that_raises_as_it_is_stopped_fails_and_is_not_retried():
    def trial(config):
        try:
            while True:
                tune.report(score=1)
        finally:
            raise ValueError("on the way out")

    job = tuner(trial, stop={"training_iteration": 2}, failure_config=tune.FailureConfig(2)).submit()
    (result,) = job.result(100)
    assert (history(result), "on the way out" in str(result.error)) == ([1, 2], True)
    assert "retrying" not in log_of(trial_job(job, 0))


def test_a_rank_that_fails_short_of_the_last_report_fails_the_trial():
    desk = Desk()

    def loop(config):
        try:
            for step in steps_to(9):
                if train.get_context().get_world_rank() == 1 and step == 2:
                    desk.wait_for("halted")
                    raise ValueError("its shard is missing")
                save(step)
        except SystemExit:
            desk.open("halted")
            raise

    trainer = train.DataParallelTrainer(loop, scaling_config=train.ScalingConfig(2))
    job = tuner(trainer, stop={"training_iteration": 3}).submit()
    until(lambda: desk.is_open("halted"))
    assert "its shard is missing" in str(job.result(100)[0].error)


def test_a_class_is_saved_when_its_sweep_is_cancelled_and_repeats_no_step():
    desk = Desk()

    class Counter(tune.Trainable):
        def step(self):
            desk.note("steps", self.iteration)
            while self.iteration == 2 and not session.current().progress.terminated:
                time.sleep(0.01)
            return {"done": self.iteration == 4}

        def save_checkpoint(self, checkpoint_dir):
            return {}

        def load_checkpoint(self, checkpoint):
            pass

    job = tuner(Counter, stop=lambda trial_id, result: False).submit()
    until(lambda: 2 in desk.notes("steps"))
    job.cancel()
    job.wait(100)
    (result,) = tune.Tuner.restore(job.id, Counter).fit()
    assert (desk.notes("steps"), history(result)) == ([0, 1, 2, 3, 4], [1, 2, 3, 4, 5])
