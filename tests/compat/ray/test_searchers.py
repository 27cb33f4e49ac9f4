"""The searchers that run on Hyperopt, bayesian-optimization and hpbandster."""

import math
import os
import pickle
import random
import signal
import statistics

import ConfigSpace
import numpy
import pytest
from hyperopt import hp

from fleet import tune
from fleet.model.errors import SpecError
from fleet.tune.search import space as spaces
from fleet.tune.search.bayesopt import BayesOptSearch
from fleet.tune.search.bohb import TuneBOHB
from fleet.tune.search.hyperopt import HyperOptSearch
from tests.harness import log_of
from tests.tune.helpers import Desk, finished, tuner

SPACE = {"optimizer": {"lr": tune.loguniform(1e-5, 1)}, "fixed": 3}
MAKERS = {
    "hyperopt": lambda **options: HyperOptSearch(n_initial_points=4, random_state_seed=1, **options),
    "bayesopt": lambda **options: BayesOptSearch(random_search_steps=4, patience=50, **options),
    "bohb": lambda **options: TuneBOHB(seed=1, bohb_config={"random_fraction": 0.1, "num_samples": 16}, **options),
}
each_searcher = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def distance(config):
    return abs(math.log10(config["optimizer"]["lr"]) + 4)


def drive(searcher, count, first=0, space=SPACE, score=lambda config: -distance(config)):
    configs = []
    for number in range(first, first + count):
        configs.append(spaces.complete(space, searcher.suggest(str(number))))
        searcher.on_trial_complete(str(number), {"score": score(configs[-1]), "training_iteration": 1})
    return configs


def ready(searcher, space=SPACE):
    searcher.set_search_properties("score", "max", space)
    return searcher


@each_searcher
def test_it_learns_and_a_copy_repeats_it_whatever_the_global_generators_do(make):
    count = 8 if make is MAKERS["bayesopt"] else 30
    drive(searcher := ready(make()), count)
    copy = pickle.loads(pickle.dumps(searcher))
    later = drive(searcher, count // 2, count)
    random.seed(5)
    numpy.random.seed(5)
    assert drive(copy, count // 2, count) == later
    assert statistics.median(map(distance, later)) < 1  # For random draws it is 1.5.


@each_searcher
def test_points_come_first_and_earlier_results_are_learnt(make):
    searcher = ready(make(points_to_evaluate=[{"optimizer/lr": 0.5}]))
    assert drive(searcher, 1) == [{"optimizer": {"lr": 0.5}, "fixed": 3}]
    for exponent in numpy.linspace(-5, 0, 30):
        config = {"optimizer": {"lr": 10 ** float(exponent)}, "fixed": 3}
        if config["optimizer"]["lr"] >= 1e-5:
            searcher.add_evaluated_point(config, -distance(config))
    assert statistics.median(map(distance, drive(searcher, 3, 1))) < 0.8
    with pytest.raises(SpecError, match="which is not in loguniform"):
        ready(make(points_to_evaluate=[{"optimizer/lr": 7}]))


@each_searcher
def test_failed_and_unrankable_trials_do_not_stop_it(make):
    searcher = ready(make())
    scores = iter([math.nan, math.inf, -math.inf, None, "text", 1.0, 2.0])
    drive(searcher, 7, score=lambda _: next(scores))
    searcher.suggest("failing")
    searcher.on_trial_complete("failing", None, error=True)
    assert 1e-5 <= searcher.suggest("next")["optimizer"]["lr"] <= 1


@each_searcher
@pytest.mark.parametrize(
    ("space", "cause"),
    [({"x": tune.grid_search([1])}, "grid_search"), ({"x": tune.sample_from(list)}, "sample_from"), ({}, "nothing")],
)
def test_what_it_cannot_search_is_refused_at_once(make, space, cause):
    with pytest.raises(SpecError, match=cause):
        ready(make(), space)


@pytest.mark.parametrize("name", ["hyperopt", "bohb"])
def test_every_value_of_a_discrete_domain_is_reached_with_its_own_type(name):
    layers = [64, 32]
    space = {
        "n": tune.randint(1, 4),
        "q": tune.qlograndint(2, 8, 2),
        "c": tune.choice([layers, None]),
        "one": tune.choice([5]),
    }
    configs = drive(ready(MAKERS[name](), space), 40, space=space, score=lambda _: None)
    assert {config["n"] for config in configs} == {1, 2, 3}
    assert {config["q"] for config in configs} == {2, 4, 6, 8}
    assert {type(config[key]) for config in configs for key in ("n", "q")} == {int}
    assert {id(config["c"]) for config in configs} == {id(layers), id(None)}


@pytest.mark.parametrize("native", [False, True])
def test_hyperopt_searches_inside_a_choice(native):
    point = {"net": {"kind": "deep", "width": 0.25}}
    if native:
        own = {"net": hp.choice("n", [{"kind": "flat"}, {"kind": "deep", "width": hp.uniform("w", 0, 1)}])}
    else:
        own = {"net": tune.choice([{"kind": "flat"}, {"kind": "deep", "width": tune.uniform(0, 1)}])}
    searcher = ready(MAKERS["hyperopt"](space=own, points_to_evaluate=[point]), {})
    configs = drive(searcher, 20, space={}, score=lambda config: config["net"].get("width", 0))
    assert configs[0] == point
    assert {tuple(config["net"]) for config in configs} == {("kind",), ("kind", "width")}


def test_bohb_takes_a_configuration_space_and_learns_from_paused_trials(caplog):
    own = ConfigSpace.ConfigurationSpace({"x": (0.0, 1.0), "kind": ["a", "b"]})
    searcher = ready(MAKERS["bohb"](space=own, max_concurrent=1), {})
    configs = []
    for number in map(str, range(50)):
        configs.append(searcher.suggest(number))
        assert searcher.suggest("beyond the limit") is None
        searcher.on_trial_result(number, {"score": configs[-1]["x"], "training_iteration": 1})
        searcher.on_pause(number)
    assert statistics.median(config["x"] for config in configs[30:]) > 0.75
    assert {type(value) for config in configs for value in config.values()} == {str, float}
    assert "random configuration" not in caplog.text  # hpbandster logs its errors, and then draws at random.


@each_searcher
def test_a_sweep_that_loses_its_driver_and_is_then_extended_tries_what_an_undisturbed_searcher_would(cluster, make):
    desk = Desk()

    class Killer(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            if len(trials) == 5 and not desk.is_open("killed"):
                desk.open("killed")
                os.kill(os.getpid(), signal.SIGKILL)

    def trial(config):
        return {"score": -distance(config)}

    options = {"metric": "score", "mode": "max", "max_concurrent_trials": 1}
    finished(job := tuner(trial, SPACE, search_alg=make(), num_samples=6, callbacks=[Killer()], **options).submit())
    more = tune.TuneConfig(search_alg=make(), num_samples=7, **options)
    results = finished(restored := tune.Tuner.restore(job.id, trial, tune_config=more).submit())
    assert "lost its driver" in log_of(job)
    assert not job.status()["warnings"] + restored.status()["warnings"]
    expected = [config["optimizer"]["lr"] for config in drive(ready(make()), 7)]
    assert [result.config["optimizer"]["lr"] for result in results] == pytest.approx(expected, rel=1e-3)
