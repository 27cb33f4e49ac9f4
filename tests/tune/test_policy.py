"""A sweep's policy, one step at a time."""

import math
from datetime import timedelta

import pytest

from fleet import tune
from fleet.tune import FailureConfig, TuneError
from fleet.tune.engine.trial_spec import TrialResources, bundle_fields
from fleet.tune.schedulers import ASHAScheduler, TrialScheduler
from fleet.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater, Searcher
from fleet.tune.search.optuna import OptunaSearch
from fleet.tune.stopper import TimeoutStopper
from tests.tune.bench import Bench, Listed, level, number_of, xs


@pytest.fixture(autouse=True)
def _isolated():
    """These need no folder and no fleet."""


class Recorder(tune.Callback):
    def __init__(self):
        self.steps, self.calls = [], []

    def on_step_begin(self, iteration, **info):
        self.steps.append(("begin", iteration))

    def on_step_end(self, iteration, **info):
        self.steps.append(("end", iteration))

    def on_trial_start(self, **info):
        self.calls.append("start")

    def on_trial_restore(self, **info):
        self.calls.append("restore")

    def on_trial_result(self, result, **info):
        self.calls.append(result["training_iteration"])

    def on_trial_recover(self, **info):
        self.calls.append("recover")

    def on_trial_complete(self, **info):
        self.calls.append("complete")


class Stops(TrialScheduler):
    """At trial 0's second result, stops the trial with this number."""

    def __init__(self, victim):
        self.victim = victim

    def on_trial_result(self, tune_controller, trial, result):
        if (number_of(trial.trial_id), result["training_iteration"]) == (0, 2):
            if self.victim == 0:
                return self.STOP
            tune_controller.stop_trial(tune_controller.get_trials()[self.victim])
        return self.CONTINUE


class Enough(tune.Stopper):
    seen = 0

    def __call__(self, trial_id, result):
        self.seen += 1
        return False

    def stop_all(self):
        return self.seen >= 4


class Climber(Searcher):
    """As Ray's users write them: no call to `super().__init__`, and a step on from the best so far."""

    def __init__(self):
        self.best, self.configs = 0, {}

    def set_search_properties(self, metric, mode, config):
        return True

    def suggest(self, trial_id):
        self.configs[trial_id] = {"x": self.best + 1}
        return self.configs[trial_id]

    def on_trial_complete(self, trial_id, result=None, error=False):
        assert result["config"]["x"] == self.configs.pop(trial_id)["x"]
        self.best = max(self.best, result["score"])


def failing(config, iteration):
    return None if (config["x"], iteration) == (1, 2) else level(config, iteration)


def configs(*values):
    return [{"x": value} for value in values]


def test_each_step_begins_and_ends_once():
    bench = Bench(xs(1, 2), run={"callbacks": [recorder := Recorder()]})
    for count in (1, 2, 3):
        bench.step()
        assert recorder.steps == [(edge, step) for step in range(count) for edge in ("begin", "end")]
    steps = [row for row in bench.run().journal if row["kind"] == "step"]
    assert recorder.steps == [(edge, step) for step in range(len(steps)) for edge in ("begin", "end")]


def test_callbacks_follow_a_trial_through_a_failure():
    bench = Bench(run={"callbacks": [recorder := Recorder()], "failure_config": FailureConfig(1)})
    bench.turn(2)
    bench.core.crash(bench.job(0))
    bench.run()
    assert recorder.calls == ["start", 1, 2, "recover", "start", "restore", 3, "complete"]


def test_a_stopped_trial_frees_its_slot_for_the_next():
    bench = Bench(xs(1, 2), length=9, scheduler=Stops(0))
    bench.run(until=lambda: bench.trials and bench.job(0).state == "succeeded")
    assert bench.job(1).state == "running"
    assert bench.run().reached == [2, 9]
    assert [trial.label for trial in bench.table().trials.values()] == ["stopped", "succeeded"]


def test_a_stopped_pending_trial_never_starts():
    bench = Bench(xs(1, 2, 3), scheduler=Stops(1)).run()
    assert bench.starts == [(0, 0), (2, 0)]
    assert (bench.job(1).state, bench.trials[1].last_result) == ("cancelled", {})


def test_the_searcher_hears_each_result_and_one_completion_however_a_trial_ends():
    bench = Bench(search_alg=Listed(*configs(5, 1, 7)), scheduler=Stops(0), curve=failing, num_samples=-1).run()
    assert bench.searcher.results == [(0, 1), (1, 1), (2, 1), (2, 2), (2, 3)]
    assert bench.searcher.completions == [(0, 5, False), (1, None, True), (2, 7, False)]


def test_the_searcher_does_not_learn_from_a_trial_that_its_user_cancelled():
    bench = Bench(search_alg=Listed({"x": 5}))
    bench.turn()
    bench.core.ask(bench.job(0), "cancel")
    assert bench.run().searcher.completions == [(0, None, True)]
    assert bench.sweep.state == "succeeded"


def test_a_sweep_outlasts_its_searcher_until_its_trials_have_ended():
    bench = Bench(search_alg=Listed({"x": 1}), num_samples=-1)
    bench.turn(2)
    assert bench.policy.state.exhausted
    assert not bench.policy.has_ended
    assert bench.run().reached == [3]


def test_a_searcher_with_nothing_to_try_ends_the_sweep_at_its_first_step():
    bench = Bench(search_alg=Listed(), num_samples=5)
    bench.step()
    assert bench.policy.has_ended
    assert bench.trials == []


def test_a_searcher_with_nothing_for_now_is_asked_again_though_nothing_happens():
    bench = Bench(search_alg=Listed(None, None, None, {"x": 1}), num_samples=-1)
    bench.turn(3)
    assert bench.trials == []
    assert bench.run().reached == [3]


def test_a_sweep_that_has_ended_takes_no_more_steps():
    with pytest.raises(TuneError, match="has ended"):
        Bench().run().step()


def test_a_custom_searcher_learns_from_each_trial_before_the_next():
    bench = Bench({"fixed": 0}, search_alg=Climber(), num_samples=3, max_concurrent_trials=1).run()
    assert [trial.config for trial in bench.trials] == [{"fixed": 0, "x": x} for x in (1, 2, 3)]


def test_a_nested_suggestion_shows_its_leaves_in_the_tag():
    bench = Bench(search_alg=Listed({"a": {"b": {"d": 4, "e": 5}}})).run()
    assert bench.trials[0].experiment_tag == "d=4,e=5"
    assert [trial.name for trial in bench.table().trials.values()] == ["00000_d=4,e=5"]


def test_a_config_that_holds_a_function_survives_a_restore():
    bench = Bench({"f": tune.grid_search([math.floor, lambda x: 9])}, curve=lambda c, at: {"score": c["f"](1.5)})
    bench.turn(2)
    bench.cancel().restore(snapshot=bench.snapshot()).run()
    assert [trial.last_result["score"] for trial in bench.trials] == [1, 9]


@pytest.mark.parametrize(("samples", "repeat", "sizes"), [(12, 4, [4, 4, 4]), (11, 5, [5, 5, 1])])
def test_repeats_count_as_samples_and_their_searcher_hears_each_groups_mean(samples, repeat, sizes):
    def curve(config, iteration):
        return {"score": config["x"] + config["__trial_index__"]}

    searcher = Repeater(Listed(*configs(10, 20, 30, 40)), repeat)
    bench = Bench(slots=3, length=1, curve=curve, search_alg=searcher, num_samples=samples).run()
    groups = list(zip((10, 20, 30), sizes, strict=True))
    assert [trial.config["x"] for trial in bench.trials] == [x for x, size in groups for _ in range(size)]
    assert [mean for _, mean, _ in bench.searcher.searcher.completions] == [x + (size - 1) / 2 for x, size in groups]


@pytest.mark.parametrize(("batch", "made"), [(False, 3), (True, 2)])
def test_a_limiter_makes_room_at_each_end_or_only_after_a_whole_batch(batch, made):
    bench = Bench(xs(*range(4)), slots=4, search_alg=ConcurrencyLimiter(BasicVariantGenerator(), 2, batch))
    bench.turn(2)
    assert len(bench.trials) == 2
    bench.core.exit(bench.job(0))
    bench.step()
    assert len(bench.trials) == made
    assert bench.run().statuses == ["TERMINATED"] * 4


@pytest.mark.parametrize(
    ("tuning", "pending"),
    [({}, 16), ({"max_pending_trials": 3}, 3), ({"search_alg": Climber()}, 1)],
    ids=["by default", "by the setting", "for a searcher that learns"],
)
def test_only_so_many_trials_wait_in_the_queue(tuning, pending):
    bench = Bench(slots=2, length=9, num_samples=10**9, **tuning)
    bench.turn(5)
    assert bench.statuses == ["RUNNING"] * 2 + ["PENDING"] * pending


def test_the_pending_cap_can_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("TUNE_MAX_PENDING_TRIALS_PG", "2")
    bench = Bench(num_samples=9)
    bench.step()
    assert bench.statuses == ["PENDING"] * 2


def test_ten_trials_of_unequal_bundles_run_two_at_a_time():
    factory = tune.PlacementGroupFactory([{"CPU": 4}, {"custom": 1}, {"custom": 1}])
    bench, running = Bench(slots=0, length=1, num_samples=10, shape=TrialResources(bundle_fields(factory))), []
    bench.core.node("large", cpus=8, custom={"custom": 10})
    bench.run(until=lambda: running.append(sum(p.attempt.ranks[0].state != "exited" for p in bench.running())))
    assert (max(running), bench.reached) == (2, [1] * 10)
    assert not any(bench.core.state.nodes["large"].used.values())


def test_no_more_trials_are_under_way_than_max_concurrent_trials():
    bench, live = Bench(slots=4, num_samples=5, max_concurrent_trials=2), []
    bench.run(until=lambda: live.append(len(bench.core.state.jobs) - 1))
    assert (max(live), bench.reached) == (2, [3] * 5)


def test_a_trial_that_its_user_pauses_makes_room_and_is_waited_for():
    bench = Bench(xs(1, 2), max_concurrent_trials=1)
    bench.turn()
    bench.core.ask(bench.job(0), "pause")
    bench.turn(20)
    assert (bench.reached, bench.ended) == ([1, 3], False)
    bench.core.ask(bench.job(0), "resume")
    assert bench.run().reported[0] == [1, 2, 3]


_BUDGETS = {
    "seconds": {"time_budget_s": 5},
    "timedelta": {"time_budget_s": timedelta(seconds=5)},
    "stopper": {"run": {"stop": TimeoutStopper(5)}},
}


@pytest.mark.parametrize("budget", _BUDGETS)
def test_a_time_budget_ends_the_sweep_though_its_trials_are_silent(budget):
    bench = Bench(slots=0, num_samples=-1, **_BUDGETS[budget])
    bench.turn(5)
    assert set(bench.statuses) == {"PENDING"}
    bench.turn()
    assert set(bench.statuses) == {"TERMINATED"}
    assert bench.run().sweep.state == "succeeded"


@pytest.mark.parametrize("gap", ["paused", "awaiting a restore"])
def test_a_time_budget_counts_only_the_time_that_the_sweep_ran(gap):
    bench = Bench(length=99, time_budget_s=10)
    bench.turn(4)
    bench.core.ask(bench.sweep, "pause" if gap == "paused" else "cancel")
    bench.turn(50)
    if gap == "paused":
        bench.core.ask(bench.sweep, "resume")
    else:
        bench.restore()
    assert bench.run().reached == [10 if gap == "paused" else 11]


@pytest.mark.parametrize(
    "stop",
    [{"training_iteration": 3}, {"val/n": 30}, lambda trial_id, result: result["val/n"] >= 30],
    ids=["iteration", "nested metric", "function"],
)
def test_a_trial_ends_at_the_very_result_that_meets_the_stop_criterion(stop):
    bench = Bench(xs(1, 2), length=9, curve=lambda c, at: {"score": 1, "val": {"n": 10 * at}}, run={"stop": stop})
    while not bench.ended:
        bench.turn()
        for process in bench.running() * 5:  # The trials outrun the driver.
            if process.job.attempt:
                bench.play(process)
    assert bench.reached == [3, 3]
    assert [trial.label for trial in bench.table().trials.values()] == ["succeeded"] * 2


def test_a_trial_that_restarts_before_it_is_stopped_gets_no_further_the_second_time():
    bench = Bench(length=9, saves=False, run={"stop": {"training_iteration": 1}, "failure_config": FailureConfig(1)})
    bench.turn()
    bench.core.crash(bench.job(0))
    bench.deliver()
    bench.play(*bench.running())
    bench.step()
    bench.play(*bench.running())
    assert bench.run().reported[0] == [1, 1]


def test_a_result_that_says_done_ends_its_trial():
    assert Bench(curve=lambda config, at: {"score": 1, "done": at == 2}).run().reached == [2]


def test_a_stopper_can_end_the_whole_sweep():
    bench = Bench(num_samples=-1, max_pending_trials=1, run={"stop": Enough()}).run()
    assert (bench.reached, bench.sweep.state) == ([3, 1, 0], "succeeded")


def test_a_failed_trial_does_not_end_the_sweep():
    bench = Bench(xs(0, 1, 2), curve=failing).run()
    assert (bench.statuses, bench.sweep.state) == (["TERMINATED", "ERROR", "TERMINATED"], "succeeded")
    assert "boom" in bench.trials[1].error


def test_with_fail_fast_the_first_failure_ends_the_sweep_and_a_restore_goes_on():
    bench = Bench(xs(0, 1, 2, 3), curve=failing, run={"failure_config": FailureConfig(fail_fast=True)}).run()
    assert "fail_fast is set, and trial sweep0-00001 failed with RuntimeError: boom" in bench.sweep.error.message
    assert not bench.core.state.jobs
    assert not bench.reported[3]
    assert bench.restore().run().reached == [3, 1, 3, 3]


def test_a_missing_metric_ends_the_sweep_and_lists_what_was_reported():
    bench = Bench(num_samples=3, curve=lambda config, at: {"loss": 1, "val": {"acc": 2}}).run()
    assert bench.sweep.state == "failed"
    assert "reported no 'score'" in bench.sweep.error.message
    assert "loss, val/acc" in bench.sweep.error.message


def test_a_metric_may_be_absent_once_a_result_has_had_it():
    bench = Bench(search_alg=Listed({}), curve=lambda config, at: {"score": 4} if at == 1 else {}).run()
    assert bench.searcher.completions == [(0, 4, False)]


def test_the_check_for_the_metric_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("TUNE_DISABLE_STRICT_METRIC_CHECKING", "1")
    assert Bench(scheduler=ASHAScheduler(), curve=lambda config, at: {}).run().reached == [3]


def test_a_stop_criterion_that_nothing_reports_is_warned_of_once():
    bench = Bench(num_samples=2, run={"stop": {"epoch": 2}}).run()
    assert sum("goes by 'epoch'" in text for text in bench.said) == 1


def test_a_new_searcher_credits_earlier_results_to_the_configs_that_had_them():
    bench = Bench({"x": tune.uniform(0, 1)}, search_alg=OptunaSearch(seed=1), num_samples=3).run()
    bench.restore(tuning=tune.TuneConfig("max", "score", OptunaSearch(seed=2), num_samples=5)).run()
    learnt = [(trial.params["x"], trial.value) for trial in bench.searcher.study.trials if trial.value is not None]
    assert learnt == [(trial.config["x"], trial.config["x"]) for trial in bench.trials]
    assert (len(learnt), bench.policy.state.searcher_lacks_history) == (5, False)
