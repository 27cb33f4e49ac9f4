"""What a sweep's callbacks can ask for, and when they are called."""

import pytest

from fleet import tune
from tests.harness import until
from tests.tune.helpers import Desk, finished, sweep, tuner

pytestmark = pytest.mark.usefixtures("cluster")


def asking_at(*iterations):
    class Asking(tune.Callback):
        def on_trial_result(self, result, **info):
            result["should_checkpoint"] = result["training_iteration"] in iterations

    return Asking()


def test_a_class_is_saved_at_exactly_the_results_that_a_callback_asks_for():
    class Counter(tune.Trainable):
        def step(self):
            return {}

        def save_checkpoint(self, checkpoint_dir):
            return {}

        def load_checkpoint(self, checkpoint):
            pass

    (result,) = sweep(Counter, stop={"training_iteration": 6}, callbacks=[asking_at(1, 4, 6)])
    assert [metrics["training_iteration"] for _, metrics in result.best_checkpoints] == [1, 4, 6]


def test_a_callback_is_told_that_a_function_cannot_be_saved_on_request():
    job = tuner(lambda config: 1, callbacks=[asking_at(1)]).submit()
    finished(job)
    (warning,) = job.status()["warnings"]
    assert "pass a checkpoint to report()" in warning


def test_step_hooks_are_called_in_pairs_while_trials_are_silent():
    desk = Desk()

    class Watcher(tune.Callback):
        def on_step_begin(self, iteration, trials, **info):
            desk.note("hooks", ["begin", iteration])
            if trials and trials[0].status == "RUNNING":
                desk.note("silent", iteration)

        def on_step_end(self, iteration, **info):
            desk.note("hooks", ["end", iteration])

    job = tuner(lambda config: desk.wait_for("go"), callbacks=[Watcher()]).submit()
    until(lambda: len(desk.notes("silent")) >= 2)
    desk.open("go")
    finished(job)
    hooks = desk.notes("hooks")
    assert hooks == [[hook, step] for step in range(len(hooks) // 2) for hook in ("begin", "end")]
