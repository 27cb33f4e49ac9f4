"""A metric is a number however it is held."""

import math
from decimal import Decimal

import numpy as np
import pytest
import torch

from fleet.model.errors import FleetError, SpecError
from fleet.model.metrics import by_name, flatten, rankable, score, why_unscored
from fleet.store.checkpoints import selection
from fleet.tune.schedulers import ASHAScheduler, HyperBandScheduler, MedianStoppingRule, PopulationBasedTraining
from fleet.tune.search import BasicVariantGenerator, Repeater
from fleet.tune.stopper import CombinedStopper, ExperimentPlateauStopper, TrialPlateauStopper
from tests.tune.bench import Bench, Listed, xs


@pytest.fixture(autouse=True)
def _isolated():
    """These need no folder and no fleet."""


def test_one_number_can_be_ranked_in_any_container():
    held = [2, 2.0, [2], [[2.0]], (2,), Decimal(2), np.float32(2), np.longdouble(2), np.array(2), np.array([[2]])]
    held += [torch.tensor(2), torch.tensor([2.0], dtype=torch.bfloat16, requires_grad=True)]
    assert [rankable(value) for value in held] == [2] * len(held)
    assert rankable(-math.inf) < 0 < rankable(10**400) < math.inf


def test_nothing_else_can_be_ranked():
    others = [None, math.nan, [math.nan], "1", ["1"], np.str_("1"), np.array(["1"]), [], [1, 2], np.ones(2), 1j, {}]
    assert [rankable(value) for value in others] == [None] * len(others)
    assert [why_unscored({"a": value}, "a") for value in ([math.nan], [1, 2], [1])] == ["nan", "missing", None]


@pytest.mark.parametrize("order", [list, reversed])
def test_a_name_with_a_slash_means_the_same_to_rankings_and_to_tables(order):
    metrics = dict(order([("a/b", 1), ("a", {"b": 2, "c/d": {"e": [3]}})]))
    assert flatten(metrics) == {"a/b": 1, "a/c/d/e": [3]}
    assert {name: score(metrics, name) for name in flatten(metrics)} == by_name(metrics) == {"a/b": 1, "a/c/d/e": 3}
    assert [score(metrics, *how) for how in (("a/b", "min"), ("a/z", "max"))] == [-1, None]


ALGORITHMS = {
    "asha": lambda name: {"scheduler": ASHAScheduler(max_t=4, reduction_factor=2)},
    "hyperband": lambda name: {"scheduler": HyperBandScheduler(max_t=4, reduction_factor=2)},
    "median": lambda name: {"scheduler": MedianStoppingRule(grace_period=1, min_samples_required=1)},
    "pbt": lambda name: {
        "scheduler": PopulationBasedTraining(perturbation_interval=2, hyperparam_mutations={"x": [1, 5]}, seed=0)
    },
    "repeater": lambda name: {"search_alg": Repeater(BasicVariantGenerator(), 2)},
    "threshold": lambda name: {"run": {"stop": {name: 6}}},
    "plateau": lambda name: {"run": {"stop": TrialPlateauStopper(name, std=0.9, num_results=2, grace_period=2)}},
    "function": lambda name: {"run": {"stop": lambda _, result: result[name] >= 6}},
}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_sweep_decides_alike_on_a_bare_number_and_on_a_nested_array_of_one(algorithm):
    def course(name, hold):
        options = ALGORITHMS[algorithm](name)
        bench = Bench(xs(3, 1, 4, 2), length=6, curve=lambda c, at: hold(c["x"] * at), metric=name, **options).run()
        return bench.reported, bench.starts, bench.table().best().id

    assert course("val/score", lambda n: {"val": {"score": [n]}}) == course("score", lambda n: {"score": n})


def test_a_searcher_hears_a_number_and_its_parameters_as_they_are():
    class Listener(Listed):
        def on_trial_complete(self, trial_id, result=None, error=False):
            self.completions.append((result["score"], result["config"], result["config/x"]))

    bench = Bench(search_alg=Listener({"x": [7]}), curve=lambda config, at: {"score": [at]}).run()
    assert bench.searcher.completions == [(3, {"x": [7]}, [7])]


def test_a_setting_is_not_read_as_a_metric_is():
    with pytest.raises(SpecError, match="must be a number"):
        TrialPlateauStopper("score", std=[0.1])


def test_a_stopper_that_would_watch_the_sweeps_worst_values_is_refused():
    with pytest.raises(SpecError, match="give it mode='max'"):
        Bench(run={"stop": CombinedStopper(ExperimentPlateauStopper("score"))})
    assert Bench(run={"stop": ExperimentPlateauStopper("loss")}).run().reached == [3]


def test_a_sweep_with_no_mode_has_a_best_checkpoint_only_if_its_metrics_name_says_which():
    def best(metric):
        record = {"id": "s", "spec": {"sweep": {"metric": metric, "mode": None}}}
        return selection.best(record, [{"metrics": {metric: value}} for value in (2, 1, 3)])["metrics"][metric]

    assert best("val_loss") == 1
    with pytest.raises(FleetError, match="no mode for 'height'"):
        best("height")
