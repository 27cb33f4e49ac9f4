"""Policy files of population based training, and their replay."""

import json
from pathlib import Path

import pytest

from fleet import tune
from fleet.compat.ray import for_tune
from fleet.compat.ray.pbt_replay import PopulationBasedTrainingReplay, schedules
from fleet.model.errors import SpecError
from fleet.tune.schedulers import PopulationBasedTraining
from tests.tune.helpers import finished, over, sweep


def test_a_replay_trains_with_the_configs_that_made_a_trials_weights(cluster, tmp_path):
    class Recorder(tune.Trainable):
        def setup(self, config):
            self.seen = []

        def step(self):
            self.seen.append(self.config["x"])
            return {"score": sum(self.seen), "seen": json.dumps(self.seen)}

        def save_checkpoint(self, folder):
            return {"seen": self.seen}

        def load_checkpoint(self, saved):
            self.seen = saved["seen"]

    scheduler = PopulationBasedTraining(
        "training_iteration", "score", "max", 2, custom_explore_fn=lambda config: {"x": config["x"] * 10}, synch=True
    )
    stop = {"training_iteration": 5}
    tuner = for_tune.Tuner(
        Recorder,
        param_space=over(1, 2),
        tune_config=tune.TuneConfig(scheduler=scheduler),
        run_config=tune.RunConfig(name="pbt", storage_path=str(tmp_path), stop=stop, verbose=0),
    )
    best = finished(tuner.submit()).get_best_result("score", "max")
    assert json.loads(best.metrics["seen"]) == [2, 2, 20, 20, 200]
    replay = PopulationBasedTrainingReplay(tmp_path / f"pbt/pbt_policy_{best.trial_id}.txt")
    (replayed,) = sweep(Recorder, scheduler=replay, stop=stop)
    assert replayed.metrics["seen"] == best.metrics["seen"]


def step(*commands):
    return {"kind": "step", "tape": {"0.0": list(commands)}}


def start(trial, x):
    return step({"op": "create", "trial": trial, "params": {"x": x}}, {"op": "launch", "trial": trial, "job": trial})


def amend(trial, x, **how):
    return step({"op": "amend", "trial": trial, "params": {"x": x}, **how})


def results(trial, attempt, *iterations):
    return [
        {"kind": "result", "job": trial, "attempt": attempt, "metrics": {"training_iteration": each}}
        for each in iterations
    ]


def test_a_schedule_follows_the_checkpoint_that_a_trial_really_went_on_from():
    rows = [start("a", 1), start("b", 2), *results("a", 1, 1, 2), *results("b", 1, 1, 2, 3, 4)]
    rows += [{"kind": "saved", "job": "a", "attempt": 1}, amend("a", 3, donor="b")]
    assert schedules(rows)["a"] == [(0, {"x": 1})]
    rows += results("a", 2, 3)  # The donor's checkpoint was two results behind.
    assert schedules(rows)["a"] == [(0, {"x": 2}), (2, {"x": 3})]
    assert schedules([*rows, amend("b", 4, donor="a"), *results("b", 2, 3)])["b"] == [(0, {"x": 2}), (2, {"x": 4})]
    assert schedules([*rows, amend("a", 1, revert=True), *results("a", 3, 3)])["a"] == [(0, {"x": 1})]


def test_a_change_that_a_later_takeover_made_void_is_not_replayed():
    lines = [["a", "b", 2, 2, {"x": 1}, {"x": 2}], ["a", "c", 4, 4, {"x": 3}, {"x": 4}]]
    Path("policy.txt").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert PopulationBasedTrainingReplay("policy.txt").config == {"x": 3}


@pytest.mark.parametrize(("text", "cause"), [(None, "no policy file"), ("", "is empty"), ("[1]", "not a policy file")])
def test_a_bad_policy_file_is_refused_at_once(text, cause):
    if text is not None:
        Path("policy.txt").write_text(text)
    with pytest.raises(SpecError, match=cause):
        PopulationBasedTrainingReplay("policy.txt")
