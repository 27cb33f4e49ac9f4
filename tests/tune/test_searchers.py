"""Searchers, driven by hand as a sweep drives them."""

import itertools
import math
import random
import sys
import threading
from pathlib import Path

import cloudpickle
import numpy as np
import optuna
import pytest

from fleet.model.errors import SpecError
from fleet.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater, Searcher
from fleet.tune.search import sample as s
from fleet.tune.search.optuna import OptunaSearch
from fleet.tune.search.repeater import TRIAL_INDEX


class Counting(Searcher):
    """Does not call Searcher.__init__, as many users' searchers do not."""

    def __init__(self):
        self.count = 0
        self.heard = []

    def suggest(self, trial_id):
        self.count += 1
        return {"n": self.count}

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.heard.append((trial_id, result, error))


def ready(searcher, space=None, num_samples=-1):
    searcher.set_search_properties("loss", "min", space or {}, num_samples=num_samples)
    return searcher


def run(searcher, count, loss=lambda config: 0, start=0):
    configs = []
    for index in range(start, start + count):
        configs.append(searcher.suggest(f"t{index}"))
        searcher.on_trial_complete(f"t{index}", {"loss": loss(configs[-1])})
    return configs


def everything(space, num_samples=1, **options):
    searcher = ready(BasicVariantGenerator(**options), space, num_samples)
    configs = run(searcher, searcher.total_trials(num_samples))
    assert searcher.suggest("one more") == Searcher.FINISHED
    return configs


def pickled(searcher):
    return cloudpickle.loads(cloudpickle.dumps(searcher))


def test_every_sample_goes_through_the_whole_grid_with_fresh_draws():
    configs = everything({"b": s.grid_search(["x", "y"]), "a": s.grid_search([1, 2]), "r": s.uniform(0, 1)}, 2)
    assert [(config["a"], config["b"]) for config in configs] == [(1, "x"), (2, "x"), (1, "y"), (2, "y")] * 2
    assert len({config["r"] for config in configs}) == 8
    assert everything({}, 2) == [{}, {}]


def test_a_constant_grid_search_shares_its_draws_within_a_sample():
    space = {"a": s.grid_search([1, 2]), "r": s.uniform(0, 1), "f": s.sample_from(lambda: random.random())}
    draws = [(config["r"], config["f"]) for config in everything(space, 2, constant_grid_search=True)]
    assert draws[0] == draws[1] != draws[2] == draws[3]


def test_grids_inside_grid_values_are_counted():
    space = {"m": s.grid_search(["plain", {"k": s.grid_search([1, 2]), "r": s.randint(0, 1)}, s.grid_search([7, 8])])}
    assert [config["m"] for config in everything(space)] == ["plain", {"k": 1, "r": 0}, {"k": 2, "r": 0}, 7, 8]
    assert everything(s.grid_search([{"a": 1}, {"b": s.grid_search([2, 3])}])) == [{"a": 1}, {"b": 2}, {"b": 3}]


def test_a_huge_grid_starts_at_once_and_its_state_does_not_grow():
    searcher = ready(BasicVariantGenerator(), {"a": s.grid_search(range(10**12)), "b": s.grid_search([0, 1])}, 3)
    assert searcher.total_trials(3) == 6 * 10**12
    size = len(cloudpickle.dumps(searcher))
    assert run(searcher, 1000)[-1] == {"a": 999, "b": 0}
    assert len(cloudpickle.dumps(searcher)) <= size


def test_each_point_takes_the_place_of_one_sample():
    space = {"a": s.grid_search([1, 2]), "m": {"b": s.randint(0, 1)}}
    configs = everything(space, 3, points_to_evaluate=[{"a": 5, "m": {"b": 6}}, {"m/b": 7}])
    assert [(config["a"], config["m"]["b"]) for config in configs] == [(5, 6), (1, 7), (2, 7), (1, 0), (2, 0)]
    with pytest.raises(SpecError, match="m/typo"):
        everything(space, points_to_evaluate=[{"m": {"typo": 1}}])


def test_a_seed_repeats_a_sweep_and_leaves_the_global_generators_alone():
    space = {"a": s.uniform(0, 1), "f": s.sample_from(lambda: (random.random(), np.random.rand()))}
    before = random.getstate(), np.random.get_state()[1].tolist()
    for make in (int, np.random.default_rng, np.random.RandomState):
        first, again, other = (everything(space, 2, random_state=make(seed)) for seed in (1, 1, 2))
        assert first == again != other
        assert first[0]["f"] != first[1]["f"]
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_seeding_numpy_makes_an_unseeded_sweep_repeatable():
    sweeps = []
    for _ in range(2):
        np.random.seed(3)
        sweeps.append(everything({"a": s.uniform(0, 1)}, 2))
    assert sweeps[0] == sweeps[1] != everything({"a": s.uniform(0, 1)}, 2)


def test_a_broken_sample_from_is_reported_before_any_trial():
    with pytest.raises(SpecError, match="typo"):
        ready(BasicVariantGenerator(), {"a": s.sample_from(lambda config: config["typo"])})


@pytest.mark.parametrize(("num_samples", "repeat", "sizes"), [(12, 4, [4, 4, 4]), (11, 5, [5, 5, 1])])
def test_samples_count_repeats(num_samples, repeat, sizes):
    searcher = ready(Repeater(Counting(), repeat), num_samples=num_samples)
    configs = run(searcher, searcher.total_trials(num_samples))
    assert configs == [{"n": n, TRIAL_INDEX: index} for n, size in enumerate(sizes, 1) for index in range(size)]
    assert len(searcher.searcher.heard) == 3


def test_a_repeater_repeats_every_point_of_a_grid():
    searcher = ready(Repeater(BasicVariantGenerator(), 2, set_index=False), {"a": s.grid_search([1, 2])}, 2)
    assert run(searcher, searcher.total_trials(2)) == [{"a": 1}, {"a": 1}, {"a": 2}, {"a": 2}]
    assert searcher.suggest("one more") == Searcher.FINISHED
    assert not searcher.adaptive


def test_the_inner_searcher_hears_the_mean_of_the_repeats_that_can_be_ranked():
    searcher = ready(Repeater(Counting(), 5))
    for name in "abcde":
        searcher.suggest(name)
    searcher.on_trial_complete("e", {"loss": 1})
    searcher.on_trial_complete("a", {"loss": 100}, error=True)
    searcher.on_trial_complete("b", {"loss": math.nan})
    searcher.on_trial_complete("c", None)
    assert searcher.searcher.heard == []
    searcher.on_trial_complete("d", {"loss": 2})
    run(searcher, 5, lambda config: "text")
    assert searcher.searcher.heard == [("a", {"loss": 1.5}, False), ("t0", None, True)]


def test_a_repeater_restores_in_mid_group():
    searcher = ready(Repeater(Counting(), 3))
    run(searcher, 2, lambda config: 3)
    state = searcher.get_state()
    run(searcher, 5, start=2)
    restored = Repeater(inner := Counting())
    restored.set_state(state)
    assert run(restored, 2, start=2) == [{"n": 1, TRIAL_INDEX: 2}, {"n": 2, TRIAL_INDEX: 0}]
    assert inner.heard == [("t0", {"loss": 2}, False)]


LIMITED = [lambda: ConcurrencyLimiter(Counting(), 2), lambda: BasicVariantGenerator(max_concurrent=2)]


@pytest.mark.parametrize("make", LIMITED)
def test_suggestions_are_withheld_at_the_limit_also_after_a_restore(make):
    searcher = ready(make())
    assert [searcher.suggest(name) is None for name in "abc"] == [False, False, True]
    restored = make()
    restored.set_state(searcher.get_state())
    assert restored.suggest("c") is None
    restored.on_trial_complete("a", error=True)
    assert [restored.suggest(name) is None for name in "cd"] == [False, True]


def test_a_batch_is_withheld_until_all_of_the_last_is_done():
    searcher = ready(ConcurrencyLimiter(Counting(), 2, batch=True))
    searcher.suggest("a"), searcher.suggest("b")
    searcher.on_trial_complete("b", {"loss": 1})
    searcher = pickled(searcher)
    assert (searcher.suggest("c"), searcher.searcher.heard) == (None, [])
    searcher.on_trial_complete("a", error=True)
    assert searcher.searcher.heard == [("b", {"loss": 1}, False), ("a", None, True)]
    assert searcher.suggest("c") == {"n": 3}
    searcher.on_trial_complete("c")
    assert len(searcher.searcher.heard) == 3, "a batch that never filled must still be heard"


@pytest.mark.parametrize("make", [*LIMITED, lambda: ConcurrencyLimiter(Counting(), 2, batch=True)])
def test_a_paused_trial_gives_up_its_place(make):
    searcher = ready(make())
    searcher.suggest("a"), searcher.suggest("b")
    searcher.on_pause("a")
    assert searcher.suggest("c") is not None
    searcher.on_unpause("a")
    searcher.on_trial_complete("b")
    assert searcher.suggest("d") is None


def test_a_group_gives_up_its_place_only_when_none_of_it_runs():
    searcher = ready(Repeater(ConcurrencyLimiter(Counting(), 1), 2))
    searcher.suggest("a"), searcher.suggest("b")
    searcher.on_pause("a")
    assert searcher.suggest("c") is None
    searcher.on_trial_complete("b")
    assert searcher.suggest("c") is not None


NESTINGS = [
    lambda inner: ConcurrencyLimiter(Repeater(inner, 3), 2, batch=True),
    lambda inner: Repeater(ConcurrencyLimiter(inner, 2), 3),
    lambda inner: Repeater(Repeater(inner, 3), 1),
]


@pytest.mark.parametrize("wrap", NESTINGS)
@pytest.mark.parametrize("inner", [BasicVariantGenerator, OptunaSearch])
def test_nested_wrappers_continue_identically_from_a_pickle_or_a_file(wrap, inner, tmp_path):
    searcher = ready(wrap(inner()), {"x": s.uniform(0, 1), "f": s.choice([lambda: 1])})
    run(searcher, 4)
    searcher.suggest("under way")
    searcher.save(tmp_path / "state")
    restored = wrap(inner())
    restored.restore(tmp_path / "state")
    futures = []
    for each in (pickled(searcher), restored, searcher):
        each.on_trial_complete("under way", {"loss": 1})
        futures.append([(config["x"], config["f"]()) for config in run(each, 7, start=4)])
    assert futures[0] == futures[1] == futures[2]
    assert [len(list(group)) for _, group in itertools.groupby(futures[0])] == [1, 3, 3]


@pytest.mark.parametrize("wrap", NESTINGS)
def test_wrappers_forget_finished_trials(wrap):
    searcher = ready(wrap(BasicVariantGenerator()))
    run(searcher, 300)
    size = len(cloudpickle.dumps(searcher))
    run(searcher, 600, start=300)
    assert len(cloudpickle.dumps(searcher)) < size + 10


def test_a_wrapper_uses_an_older_searcher_s_own_methods(tmp_path):
    class Older(Counting):
        def set_search_properties(self, metric, mode, config):
            self.lock = threading.Lock()
            return True

        def save(self, checkpoint_path):
            Path(checkpoint_path).write_text(str(self.count))

        def restore(self, checkpoint_path):
            self.count = int(Path(checkpoint_path).read_text())

    searcher, restored = ready(Repeater(Older(), 2)), Repeater(Older())
    run(searcher, 3)
    searcher.save(tmp_path / "state")
    restored.restore(tmp_path / "state")
    assert [config["n"] for config in run(restored, 2, start=3)] == [2, 3]
    assert restored.metric == "loss"


BOWL = {"x": s.uniform(-10, 10), "y": s.uniform(-10, 10)}


def bowl(config):
    return (config["x"] - 3) ** 2 + (config["y"] + 2) ** 2


def test_optuna_beats_random_search():
    def best(searcher):
        return min(map(bowl, run(ready(searcher, BOWL), 50, bowl)))

    by_optuna = sum(best(OptunaSearch(seed=seed)) for seed in range(4))
    assert by_optuna < sum(best(BasicVariantGenerator(random_state=seed)) for seed in range(4)) / 2


@pytest.mark.parametrize("before", [0, 12])
@pytest.mark.parametrize("sampler", [lambda: None, optuna.samplers.TPESampler], ids=["default", "unseeded"])
def test_optuna_continues_identically_after_a_pickle(sampler, before):
    searcher = ready(OptunaSearch(sampler=sampler()), BOWL)
    run(searcher, before, bowl)
    other = pickled(searcher)
    assert run(other, 12, bowl, start=before) == run(searcher, 12, bowl, start=before)


def test_optuna_keeps_to_our_domains_quietly(capfd, recwarn):
    layers = [8, 4]
    numbers = {
        "q": s.quniform(0.1, 0.9, 0.1),
        "ql": s.qloguniform(0.1, 0.9, 0.1),
        "i": s.randint(0, 2),
        "qi": s.qrandint(1, 11, 5),
        "qli": s.qlograndint(1, 11, 5),
    }
    models = s.choice([layers, {"k": s.randint(0, 1)}, {"k": s.choice(["x"])}])
    configs = run(ready(OptunaSearch(seed=0), {"n": numbers, "m": [models], "c": 1}), 20)
    for config in configs:
        assert all(domain.nearest(config["n"][key]) == config["n"][key] for key, domain in numbers.items())
    assert {str(config["m"][0]) for config in configs} == {"[8, 4]", "{'k': 0}", "{'k': 'x'}"}
    assert any(config["m"][0] is layers for config in configs)
    assert (capfd.readouterr().err, recwarn.list) == ("", [])


def test_optuna_takes_its_own_distributions_and_define_by_run_functions():
    def define(trial):
        trial.suggest_int("opt/n", 1, 5)
        return {"fixed": 2}

    for space in (define, {"opt/n": optuna.distributions.IntDistribution(1, 5), "fixed": 2}):
        searcher = ready(OptunaSearch(space, points_to_evaluate=[{"opt": {"n": 3}}]))
        assert searcher.suggest("a") == {"opt": {"n": 3}, "fixed": 2}


def test_optuna_tries_given_points_first_unless_their_rewards_are_known():
    space = {"f": s.choice([min, max]), "l": [s.uniform(0, 1)]}
    points = [{"f": max, "l": [0.5]}]
    assert ready(OptunaSearch(points_to_evaluate=points), space).suggest("a") == points[0]
    known = ready(OptunaSearch(points_to_evaluate=points, evaluated_rewards=[7], seed=0), space)
    assert known.suggest("a") != points[0]
    assert known.study.best_value == 7


def test_optuna_weighs_several_objectives_and_ignores_what_cannot_be_ranked():
    searcher = ready(Repeater(OptunaSearch(metric=["a", "b"], mode=["min", "max"])), BOWL)
    results = [{"a": 1, "b": 1}, {"a": 2, "b": 2}, {"a": 2, "b": 1}, {"a": 0}, {"a": 0, "b": math.nan}, None]
    for index, result in enumerate(results):
        searcher.suggest(str(index))
        searcher.on_trial_complete(str(index), result)
    assert [trial.values for trial in searcher.searcher.study.best_trials] == [[1, 1], [2, 2]]


def test_optuna_finishes_when_its_sampler_has_tried_everything():
    searcher = ready(OptunaSearch(sampler=optuna.samplers.GridSampler({"a": [1, 2]})), {"a": s.choice([1, 2])})
    assert sorted(config["a"] for config in run(searcher, 2)) == [1, 2]
    assert searcher.suggest("one more") == Searcher.FINISHED


@pytest.mark.parametrize(
    ("options", "space", "message"),
    [
        ({}, {"a": s.grid_search([1])}, "'a', which is a grid_search"),
        ({}, {"a": s.choice([{"b": s.randn()}])}, "'a/b', which is randn"),
        ({}, {"a": s.sample_from(lambda: 1)}, "sample_from"),
        ({}, {"a": 1}, "nothing to search"),
        ({"space": BOWL}, BOWL, "space of its own"),
        ({"storage": "sqlite://"}, BOWL, "storage"),
        ({"seed": 1, "sampler": optuna.samplers.RandomSampler()}, BOWL, "seed"),
        ({"metric": ["a", "b"]}, BOWL, "one mode for each"),
        ({"points_to_evaluate": [{"x": 11}]}, BOWL, "'x' to 11"),
        ({"points_to_evaluate": [{"x": 1}], "evaluated_rewards": [1]}, BOWL, "lacks y"),
    ],
)
def test_optuna_refuses_what_it_cannot_do(options, space, message):
    with pytest.raises(SpecError, match=message):
        ready(OptunaSearch(**options), space)


def test_a_missing_optuna_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(ImportError, match="pip install optuna"):
        OptunaSearch()
