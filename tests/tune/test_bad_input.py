"""A sweep that cannot work says why before any trial runs."""

import threading

import pytest

from fleet import train, tune
from fleet.model.errors import FleetError, JobNotFoundError, SpecError
from fleet.store.redis import keys
from fleet.tune.schedulers import ASHAScheduler
from tests.harness import run, script
from tests.tune.helpers import BY_SCORE, over, tuner


def trial(config):
    return 1


class Stepless(tune.Trainable):
    pass


class Unsaved(tune.Trainable):
    def step(self):
        return {}


EVERY_THIRD = {"checkpoint_config": tune.CheckpointConfig(checkpoint_frequency=3)}
LOCK = threading.Lock()

REFUSED = {
    "no trainable": (lambda: tuner(None), "needs a trainable"),
    "a script's name": (lambda: tuner("train.py"), r"tune\.Script"),
    "an instance": (lambda: tuner(Unsaved()), "subclass of Trainable"),
    "a class without step": (lambda: tuner(Stepless), r"must define step\(\)"),
    "a class that cannot save": (lambda: tuner(Unsaved, **EVERY_THIRD), "must define save_checkpoint"),
    "a frequency for a function": (lambda: tuner(trial, **EVERY_THIRD), "checkpoint_frequency"),
    "two arguments": (lambda: tuner(lambda config, data: 1), "argument"),
    "an unknown parameter": (lambda: tuner(tune.with_parameters(trial, data=1)), "cannot take"),
    "a function that cannot travel": (lambda: tuner(lambda config: LOCK), "LOCK"),
    "a space that is a list": (lambda: tuner(trial, [1]), "dict"),
    "an empty grid": (lambda: tuner(trial, over()), "grid"),
    "bounds the wrong way round": (lambda: tuner(trial, {"x": tune.uniform(1, 0)}), "must be below"),
    "a sample that raises": (lambda: tuner(trial, {"x": tune.sample_from(lambda c: c["y"])}), "y"),
    "a value that cannot travel": (lambda: tuner(trial, {"guard": LOCK}), "guard"),
    "a trainer's key at the top": (lambda: tuner(train.DataParallelTrainer(trial), over(1)), "train_loop_config"),
    "negative resources": (lambda: tuner(tune.with_resources(trial, lambda c: {"cpu": -1})), "-1"),
    "an unknown template": (lambda: tuner(tune.Script([script(""), "{lr}"]), over(1)), r"\{lr\}.*are x"),
    "a missing script": (lambda: tuner(tune.Script("absent.py")), "no script absent.py"),
    "an unknown option": (lambda: tuner(tune.Script(script(""), wokers=2)), "wokers"),
    "a function for a script": (lambda: tuner(tune.Script(script("")), {"f": len}), "JSON.*'f'"),
    "a scheduler with no metric": (lambda: tuner(trial, scheduler=ASHAScheduler()), "needs a metric"),
    "two metrics": (lambda: tuner(trial, scheduler=ASHAScheduler(metric="loss"), **BY_SCORE), "give one"),
    "a threshold that is text": (lambda: tuner(trial, stop={"loss": "low"}), "a number for each"),
    "a callback's class": (lambda: tuner(trial, callbacks=[tune.Callback]), "instance"),
    "nothing to restore": (lambda: tune.Tuner.restore("nowhere/at-all", trial), "no sweep at"),
}


@pytest.mark.parametrize(("make", "message"), REFUSED.values(), ids=REFUSED)
def test_a_mistake_is_refused_before_anything_is_submitted(cluster, make, message):
    before = cluster.redis.client.zcard(keys.JOBS)
    with pytest.raises((FleetError, TypeError, ValueError), match=message):
        make().submit()
    assert cluster.redis.client.zcard(keys.JOBS) == before


def test_a_trial_that_no_node_can_hold_fails_the_sweep_before_any_other_starts(cluster):
    job = tuner(tune.with_resources(trial, lambda config: {"cpu": config["x"]}), over(1, 3)).submit()
    with pytest.raises(tune.TuneError, match=r"no trial was started.*3 CPU"):
        job.result(100)
    assert job.trials() == []

    with pytest.raises(SpecError, match="change what is searched: 'x'"):
        tune.Tuner.restore(job.id, trial, param_space=over(1, 2)).submit()
    assert [result.metrics["_metric"] for result in tune.Tuner.restore(job.id, trial).submit().result(100)] == [1, 1]


def test_a_trial_that_gives_the_wrong_kind_of_result_fails_alone_and_says_so(cluster):
    def wrong(config):
        match config["x"]:
            case "returns":
                return "text"
            case "reports":
                tune.report(0.5)
            case "counts":
                tune.report(training_iteration="first", time_total_s=None, done="no", config=1, trial_id=[])
                tune.report(training_iteration=None)
        return None

    returns, reports, counts = tuner(wrong, over("returns", "reports", "counts"), verbose=1).fit()
    assert "a dict of metrics or a number, not str" in str(returns.error)
    assert "report takes a dict" in str(reports.error)
    assert (counts.state, len(counts.metrics_history)) == ("succeeded", 2)


def test_an_ordinary_job_is_not_taken_for_a_sweep(cluster):
    job = run("pass")
    with pytest.raises(JobNotFoundError, match="is not a sweep"):
        tune.Tuner.restore(job.id, trial)
