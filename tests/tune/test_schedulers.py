"""Each scheduler against its published algorithm, on cases small enough to work out on paper."""

import math

import pytest

from fleet.model.errors import SpecError, TuneError
from fleet.tune.schedulers import (
    ASHAScheduler,
    FIFOScheduler,
    HyperBandScheduler,
    MedianStoppingRule,
    PopulationBasedTraining,
    TrialScheduler,
)
from tests.tune.bench import Bench, Listed, xs


@pytest.fixture(autouse=True)
def _isolated():
    """These need no folder and no fleet."""


class TakingTurns(FIFOScheduler):
    """As Ray's users write them."""

    def __init__(self):
        self.heard = []

    def on_trial_add(self, tune_controller, trial):
        self.heard.append(("add", trial.config["x"]))

    def on_trial_result(self, tune_controller, trial, result):
        return TrialScheduler.PAUSE if result["training_iteration"] == 2 else TrialScheduler.CONTINUE

    def on_trial_complete(self, tune_controller, trial, result):
        self.heard.append(("complete", result["score"]))

    def choose_trial_to_run(self, tune_controller):
        trials = tune_controller.get_live_trials()
        if all(trial.status == trial.PAUSED for trial in trials):
            return max(trials, key=lambda trial: trial.last_result["score"], default=None)
        return None


class Watchful(ASHAScheduler):
    def on_trial_result(self, tune_controller, trial, result):
        return super().on_trial_result(tune_controller, trial, result)


class Mute(TrialScheduler):
    def on_trial_result(self, tune_controller, trial, result):
        pass


def median(**options):
    return MedianStoppingRule("training_iteration", **{"grace_period": 2, "min_samples_required": 2, **options})


def pbt(**options):
    """It makes a donor's `x` larger by a half."""
    return PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"x": lambda: 0.0},
        resample_probability=0,
        perturbation_factors=(1.5, 1.5),
        seed=0,
        **options,
    )


def serial(values, scheduler, **options):
    return Bench(xs(*values), scheduler=scheduler, max_concurrent_trials=1, **options).run()


def labels(bench):
    return [trial.label for trial in bench.table().trials.values()]


def final_xs(bench):
    return [trial.config["x"] for trial in bench.trials]


def test_fifo_runs_each_trial_to_its_end_in_order_and_holds_up_no_report():
    bench = Bench(xs(3, 1, 2), scheduler=FIFOScheduler()).run()
    assert (bench.starts, bench.reached) == ([(0, 0), (1, 0), (2, 0)], [3] * 3)
    assert not any(bench.gated.values())


def test_asha_holds_up_a_trial_only_at_its_rungs():
    assert Bench(length=20, scheduler=ASHAScheduler(max_t=9, reduction_factor=3)).run().gated[0] == [1, 3, 9]


def test_a_subclass_that_decides_for_itself_is_asked_at_every_report():
    assert Bench(length=20, scheduler=Watchful(max_t=5, reduction_factor=3)).run().gated[0] == [1, 2, 3, 4, 5]


def test_a_custom_scheduler_pauses_trials_and_chooses_which_goes_on():
    bench = Bench(xs(1, 3, 2), scheduler=TakingTurns()).run()
    assert bench.starts == [(0, 0), (1, 0), (2, 0), (1, 2), (2, 2), (0, 2)]
    heard = bench.policy.state.algorithms.scheduler.heard
    assert heard == [("add", 1), ("add", 3), ("add", 2), ("complete", 3), ("complete", 2), ("complete", 1)]


def test_a_scheduler_that_returns_no_decision_is_named():
    with pytest.raises(TuneError, match=r"Mute\.on_trial_result must return CONTINUE, PAUSE or STOP, not None"):
        Bench(scheduler=Mute()).run()


def test_a_ranking_scheduler_is_refused_without_a_metric():
    with pytest.raises(SpecError, match="needs a metric and a mode"):
        Bench(scheduler=ASHAScheduler(), metric=None)


@pytest.mark.parametrize(("mode", "sign"), [("max", 1), ("min", -1)])
def test_asha_stops_a_trial_that_is_not_in_the_best_half_of_its_rung(mode, sign):
    # At the first rung, 3 is 2nd of 2, 8 1st of 3, 6 2nd of 4, 1 5th of 5, 7 2nd of 6.
    # At the second, 8 is 1st of 2, 6 2nd of 3, and 7 2nd of 4.
    values = [sign * x for x in (5, 3, 8, 6, 1, 7)]
    bench = serial(values, ASHAScheduler(max_t=4, reduction_factor=2), length=9, mode=mode)
    assert bench.reached == [4, 1, 4, 2, 1, 4]
    assert labels(bench) == ["succeeded", "stopped", "succeeded", "stopped", "stopped", "succeeded"]


def test_asha_stops_nothing_in_its_grace_period_nor_for_a_tie():
    assert serial([5, 1, 5], ASHAScheduler(max_t=8, grace_period=3), length=9).reached == [8, 3, 8]


def test_asha_can_let_its_last_trials_run_on():
    assert serial([5, 1], ASHAScheduler(max_t=4, stop_last_trials=False), length=9).reached == [9, 1]


def test_a_further_asha_bracket_skips_the_first_rung():
    bench = serial([9, 8, 7, 6, 5, 4], ASHAScheduler(max_t=4, reduction_factor=2, brackets=2), length=9)
    assert bench.reached == [4, 4, 1, 1, 2, 1]


def test_a_restarted_trial_is_not_its_own_rival():
    scheduler = ASHAScheduler(max_t=4, reduction_factor=2)
    bench = Bench(length=9, saves=False, scheduler=scheduler, curve=lambda c, at: {"score": -len(bench.starts)})
    bench.run(until=lambda: bench.reported[0] == [1, 2, 3])
    bench.core.lose("slot0")
    bench.core.node("spare", cpus=1)
    assert bench.run().reported[0] == [1, 2, 3, 1, 2, 3, 4]


def test_on_one_slot_a_paused_trial_makes_way_and_once_promoted_goes_on_from_its_checkpoint():
    # 5 waits until 3 has come. 8 is 1st of 3 and then 1st of 2, so it never waits. 6 is 2nd of 4, then 2nd of 3.
    bench = serial([5, 3, 8, 6], ASHAScheduler(max_t=4, reduction_factor=2, promote=True), length=9)
    assert bench.starts == [(0, 0), (1, 0), (0, 1), (2, 0), (3, 0)]
    assert bench.reported == {0: [1, 2], 1: [1], 2: [1, 2, 3, 4], 3: [1, 2]}
    assert labels(bench) == ["stopped", "stopped", "succeeded", "stopped"]


def test_with_too_few_trials_to_fill_a_rung_the_best_still_reaches_the_end():
    assert serial([1, 2], ASHAScheduler(max_t=16, promote=True), length=99).reached == [1, 16]


def test_paused_trials_without_checkpoints_start_over_and_the_user_is_told():
    bench = serial([5, 3], ASHAScheduler(max_t=2, reduction_factor=2, promote=True), saves=False)
    assert bench.reported[0] == [1, 1, 2]
    assert sum("have no checkpoint" in text for text in bench.said) == 1


def test_a_searcher_hears_the_last_result_of_a_trial_that_was_never_promoted():
    searcher, scheduler = Listed({"x": 5}, {"x": 3}), ASHAScheduler(max_t=2, reduction_factor=2, promote=True)
    bench = Bench(search_alg=searcher, scheduler=scheduler, num_samples=2).run()
    assert bench.searcher.completions == [(0, 5, False), (1, 3, False)]


def test_the_median_rule_stops_a_trial_below_the_median_of_enough_others():
    # 1 has too few rivals. The medians that the last three meet are 3, 2 and 3.
    bench = serial([5, 1, 2, 4, 2.5], median(), length=4)
    assert bench.reached == [4, 4, 2, 4, 2]
    assert bench.gated[0] == [2, 3, 4]


def test_the_median_rule_holds_a_trials_best_against_the_others_running_means():
    # The rival's running means are 0, 3, 6 and 9.
    curves = [[0, 6, 12, 18, 24], [7, 0, 0, 0, 0]]
    scheduler = median(grace_period=0, min_samples_required=1)
    assert serial(curves, scheduler, length=5, curve=lambda c, at: {"score": c["x"][at - 1]}).reached == [5, 4]


def test_the_soft_median_rule_finishes_poor_trials_last():
    bench = serial([5, 4, 1, 6], median(hard_stop=False), length=4)
    assert (bench.starts, bench.reached) == ([(0, 0), (1, 0), (2, 0), (3, 0), (2, 2)], [4] * 4)


def test_with_time_slices_a_trial_that_has_no_rivals_makes_way():
    # The third meets two rivals at 2 and beats them, but has none at 3.
    bench = serial([1, 5, 6], median(min_time_slice=2), length=3)
    assert bench.starts == [(0, 0), (1, 0), (2, 0), (0, 2), (1, 2), (2, 3)]


@pytest.mark.parametrize("slots", [1, 4, 20])
def test_hyperband_runs_the_brackets_of_the_paper(slots):
    # With R = 9 and eta = 3 they are 9 trials from 1 iteration, 5 from 3, and 3 from 9.
    values = [4, 9, 1, 7, 2, 8, 3, 5, 6, 12, 11, 15, 13, 14, 0, 0, 0]
    bench = Bench(xs(*values), slots=slots, length=99, scheduler=HyperBandScheduler(max_t=9)).run()
    assert bench.reached == [1, 9, 1, 3, 1, 3, 1, 1, 1, 3, 3, 9, 3, 3, 9, 9, 9]
    assert bench.reported[1] == list(range(1, 10))


def test_a_hyperband_bracket_waits_neither_for_a_failed_trial_nor_for_ones_that_never_come():
    scheduler = HyperBandScheduler(max_t=9)
    bench = serial([1, 0, 3, 2], scheduler, length=99, curve=lambda c, at: {"score": c["x"]} if c["x"] else None)
    assert bench.reached == [1, 0, 9, 1]


@pytest.mark.parametrize("slots", [1, 2, 4])
def test_in_synchronous_pbt_the_worst_takes_over_from_the_best_each_round(slots):
    # After 2 iterations 1 becomes 4 * 1.5, and after 4, 2 becomes 6 * 1.5.
    bench = Bench(xs(1.0, 2.0, 3.0, 4.0), slots=slots, length=5, scheduler=pbt(synch=True)).run()
    assert (final_xs(bench), bench.reached) == ([6, 9, 3, 4], [5] * 4)
    assert [start for _, start in bench.starts] == [0] * 4 + [2] * 4 + [4] * 4
    assert bench.job(0).wanted.start_from.startswith(bench.trials[3].path)
    assert bench.job(1).wanted.start_from.startswith(bench.trials[0].path)
    assert [trial.last["score"] for trial in bench.table().trials.values()] == [6, 9, 3, 4]


def test_in_asynchronous_pbt_only_a_trial_that_takes_over_is_interrupted():
    bench = Bench(xs(4.0, 3.0, 1.0), slots=3, length=3, scheduler=pbt(), max_pending_trials=3).run()
    assert (final_xs(bench), bench.reached) == ([4, 6, 9], [3] * 3)
    assert [number for number, _ in bench.starts].count(0) == 1


def test_an_asynchronous_population_takes_turns_on_fewer_slots():
    bench = serial([1.0, 2.0, 3.0], pbt(quantile_fraction=0), length=5)
    assert bench.starts == [(number, start) for start in (0, 2, 4) for number in range(3)]


def test_on_one_slot_a_poor_trial_still_takes_over_from_a_paused_one():
    bench = serial([4.0, 1.0], pbt(), length=3)
    assert (final_xs(bench), bench.starts) == ([4, 6], [(0, 0), (1, 0), (0, 2), (1, 2)])


@pytest.mark.parametrize("slots", [1, 3])
def test_pbt_ends_though_scores_worsen_with_time(slots):
    bench = Bench(xs(1.0, 2.0, 3.0), slots=slots, length=7, scheduler=pbt(), curve=lambda c, at: {"score": -at})
    assert bench.run().reached == [7] * 3


def test_trials_that_take_turns_are_ranked_by_the_same_round():
    bench = Bench(xs(1.0, 1.1, 1.2), length=6, scheduler=pbt(), curve=lambda config, at: {"score": config["x"] * at})
    assert any(text.startswith("trial sweep0-00000 takes over") for text in bench.run().said)


def test_pbt_draws_what_the_space_lacks_before_a_trial_starts():
    assert Bench(scheduler=pbt(), curve=lambda config, at: {"score": config["x"]}).run().reached == [3]


def test_pbt_without_checkpoints_says_so():
    bench = Bench(xs(4.0, 1.0), slots=2, length=5, saves=False, scheduler=pbt(), max_pending_trials=2).run()
    assert final_xs(bench) == [4, 1]
    assert sum("have no checkpoint" in text for text in bench.said) == 1


_SCHEDULERS = {
    "fifo": FIFOScheduler,
    "asha": lambda: ASHAScheduler(max_t=4, reduction_factor=2),
    "promote": lambda: ASHAScheduler(max_t=4, reduction_factor=2, promote=True),
    "hyperband": lambda: HyperBandScheduler(max_t=4, reduction_factor=2),
    "median": median,
    "soft median": lambda: median(hard_stop=False),
    "pbt": pbt,
    "synch pbt": lambda: pbt(synch=True),
}


@pytest.mark.parametrize("bad", [math.nan, None, "text", [1, 2], math.inf], ids=repr)
@pytest.mark.parametrize("name", _SCHEDULERS)
def test_a_value_that_cannot_be_ranked_never_wins_and_upsets_no_scheduler(name, bad):
    def curve(config, iteration):
        return {"score": bad if config["bad"] else config["x"]}

    trials = [{"x": x, "bad": x < 0} for x in (-1.0, 2.0, -1.0, 1.0)]
    options = {"search_alg": Listed(*trials), "num_samples": 4, "mode": "min", "curve": curve}
    bench = Bench(slots=2, length=4, scheduler=_SCHEDULERS[name](), **options).run()
    assert bench.statuses == ["TERMINATED"] * 4
    assert not bench.table().best().config["bad"]
    assert bench.reached[3] == 4
    assert not any(bench.trials[number].config["bad"] for number in (1, 3))


@pytest.mark.parametrize("name", _SCHEDULERS)
def test_a_sweep_in_which_nothing_can_be_ranked_ends_with_no_best(name):
    bench = serial([1.0, 2.0, 3.0], _SCHEDULERS[name](), length=4, curve=lambda config, at: {"score": math.nan})
    assert (bench.sweep.state, bench.table().best()) == ("succeeded", None)
