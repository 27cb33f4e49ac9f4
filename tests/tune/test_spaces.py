"""Domains, and the configs made from nested spaces."""

import collections
import copy
import functools
import json
import math
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest

from fleet.model.errors import SpecError
from fleet.tune.search import sample as s
from fleet.tune.search.resolve import resolve
from fleet.tune.search.space import check, complete, constants, dimensions, replaced, tag, varying


class Huge:
    def __deepcopy__(self, memo):
        raise AssertionError("a leaf was copied")


@pytest.mark.parametrize(
    ("domain", "values"),
    [
        (s.quniform(0.1, 0.5, 0.1), [0.1, 0.2, 0.3, 0.4, 0.5]),
        (s.quniform(-1, 1, 1), [-1.0, 0.0, 1.0]),
        (s.qloguniform(1e-4, 3e-4, 1e-4), [1e-4, 2e-4, 3e-4]),
        (s.randint(-1, 2), [-1, 0, 1]),
        (s.randint(np.int64(1), 3.0), [1, 2]),
        (s.qrandint(1, 10, 5), [5, 10]),
        (s.qrandint(1, 3), [1, 2]),
        (s.lograndint(1, 4), [1, 2, 3]),
        (s.qlograndint(1, 9, 3), [3, 6, 9]),
        (s.choice(np.array([0.5, 2.0])), [0.5, 2.0]),
    ],
    ids=repr,
)
def test_a_stepped_domain_yields_exactly_its_plain_values(domain, values):
    drawn = domain.sample(size=300, random_state=0)
    assert sorted(set(drawn)) == values
    assert {type(value) for value in drawn} == {type(values[0])}


def test_continuous_domains_have_their_distributions():
    logs = np.log10(s.loguniform(1e-6, 1).sample(size=1000, random_state=0))
    assert -6 <= logs.min() < logs.max() <= 0
    assert np.median(logs) == pytest.approx(-3, abs=0.3)
    normal = s.qrandn(10, 2, 0.1).sample(size=1000, random_state=0)
    assert (np.mean(normal), np.std(normal)) == pytest.approx((10, 2), abs=0.2)
    assert all(value == round(value, 1) for value in normal)
    assert math.isfinite(s.uniform(-1e308, 1e308).sample(random_state=0))


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (s.uniform, (1, 1)),
        (s.uniform, (0, math.nan)),
        (s.uniform, (None, 1)),
        (s.uniform, ("1e-4", 1)),
        (s.loguniform, (0, 1)),
        (s.lograndint, (0, 5)),
        (s.quniform, (0, 1, 0)),
        (s.quniform, (0, 1, 0.3)),
        (s.qrandint, (1, 4, 5)),
        (s.randint, (0, 1.5)),
        (s.randn, (0, -1)),
        (s.choice, ([],)),
        (s.choice, ("abc",)),
        (s.grid_search, ([],)),
        (s.grid_search, (3,)),
        (s.sample_from, (3,)),
        (s.sample_from, (lambda a, b: 0,)),
    ],
)
def test_an_invalid_domain_is_refused_where_it_is_written(make, arguments):
    with pytest.raises(SpecError):
        make(*arguments)


def test_choice_yields_the_very_objects_given():
    given = [[1, 2], {"a": Huge()}, len, (3,), None]
    assert {id(value) for value in s.choice(given).sample(size=100, random_state=0)} == set(map(id, given))


def test_domains_inside_a_chosen_value_are_drawn_too():
    assert s.choice([{"n": [s.randint(3, 4), s.choice([s.choice(["x"])])]}]).sample() == {"n": [3, "x"]}


def test_reprs_say_what_was_written_and_hold_no_address():
    assert repr(s.qloguniform(0.1, 1, 0.1)) == "qloguniform(0.1, 1.0, 0.1)"
    assert repr(s.choice(["a", Huge(), len, [1]])) == "choice(['a', Huge, len, [1]])"
    assert repr(s.sample_from(lambda: 1)) == "sample_from(lambda)"


def test_functions_read_other_parameters_in_any_order_and_run_once():
    calls = []
    space = {
        "last": s.sample_from(lambda spec: spec.config.model.width + spec.config.values),
        "model": {"width": s.sample_from(lambda config: config["base"] * 2), "depth": s.randint(1, 2)},
        "layers": [s.sample_from(lambda config: config["layers"][-1] + 1), s.sample_from(lambda: 7)],
        "more": s.sample_from(lambda config: [*config["layers"], config.get("absent", 0)]),
        "same": s.sample_from(lambda config: [config["model"], {**config["model"]}, copy.deepcopy(config["model"])]),
        "text": s.sample_from(lambda config: json.dumps(config["model"])),
        "base": s.sample_from(lambda: calls.append(1) or s.randint(4, 5)),
        "values": 100,
    }
    config = pickle.loads(pickle.dumps(resolve(space, "seed")))
    model = {"width": 8, "depth": 1}
    assert config == {
        "last": 108,
        "model": model,
        "layers": [8, 7],
        "more": [8, 7, 0],
        "same": [model] * 3,
        "text": json.dumps(model),
        "base": 4,
        "values": 100,
    }
    assert calls == [1]


def test_a_library_function_is_not_handed_the_config():
    assert 0 <= s.sample_from(np.random.uniform).sample() < 1
    assert s.sample_from(functools.partial(random.randint, 2, 2)).sample() == 2
    assert s.sample_from(lambda config: config["a"]).sample([{"a": 1}, {"a": 2}], size=2) == [1, 2]


def test_a_cycle_or_an_unknown_name_is_named():
    with pytest.raises(SpecError, match="a -> b -> a"):
        resolve({"a": s.sample_from(lambda c: c["b"]), "b": s.sample_from(lambda c: c["a"])}, "")
    with pytest.raises(SpecError, match=r"'a' reads 'm/typo'.*has size"):
        resolve({"a": s.sample_from(lambda spec: spec.config.m.typo), "m": {"size": 1}}, "")


def test_a_space_splits_into_dimensions_and_constants():
    lr, grid, data = s.uniform(0, 1), s.grid_search([1]), [1, {"x": 2}]
    space = {"opt": {"lr": lr, "none": {}}, "pair": (grid, 5), "data": data}
    assert dimensions(space) == {("opt", "lr"): lr, ("pair", 0): grid}
    assert constants(space) == {("opt", "none"): {}, ("pair", 1): 5, ("data",): data}
    assert constants(space)["data",] is data
    assert constants({}) == dimensions({}) == varying({}, {}) == complete({}, {}) == {}


@pytest.mark.parametrize(
    "bad",
    [
        {"grid_search": []},
        {"grid_search": "abc"},
        {"grid_search": iter([1])},
        {"grid_search": [1], "other": 2},
        {"grid_search": [{"grid_search": 3}]},
        {s.uniform(0, 1)},
        s.choice([s.grid_search([1, 2])]),
    ],
)
def test_a_malformed_space_is_refused_by_its_path(bad):
    with pytest.raises(SpecError, match="a/0"):
        check({"a": [bad]})


def test_a_space_must_be_a_mapping():
    check({"grid_search": False, "set": {1}})
    with pytest.raises(SpecError, match="must be a dict"):
        check([1])


def test_a_suggestion_may_be_nested_or_flat_and_no_leaf_is_copied():
    huge, pair = Huge(), collections.namedtuple("pair", "x y")
    space = {"a": {"b": s.randint(0, 9), "data": huge}, "p": pair(s.randint(0, 9), 2), "x/y": {"z": s.randint(0, 9)}}
    wanted = {"a": {"b": 1, "data": huge}, "p": (3, 2), "x/y": {"z": 4}}
    assert complete(space, {"a": {"b": 1}, "p": {"0": 3}, "x/y": {"z": 4}}) == wanted
    config = complete(space, {"a/b": 1, "p/0": 3, "x/y/z": 4, "own/key": 5})
    assert config == {**wanted, "own/key": 5}
    assert config["p"].x == 3
    assert isinstance(space["a"]["b"], s.Domain)
    with pytest.raises(SpecError, match="'p/0'"):
        complete(space, {"a/b": 1, "x/y/z": 4})


def test_replacing_leaves_the_original_alone():
    config = {"a": {"b": [1, 2]}, "c": {"huge": Huge()}}
    other = replaced(config, {("a", "b", 1): 3, ("new", "key"): 4})
    assert other == {"a": {"b": [1, 3]}, "c": config["c"], "new": {"key": 4}}
    assert config["a"]["b"] == [1, 2]
    assert other["c"] is not config["c"]


def test_a_nested_suggestion_shows_its_leaves_in_the_tag():
    space = {"fixed": 1}
    values = varying(space, complete(space, {"a": {"b": {"c": {"d": 4, "e": 5}}}, "lr": 0.00120000001}))
    assert list(values) == ["a/b/c/d", "a/b/c/e", "lr"]
    assert tag(values) == "d=4,e=5,lr=0.0012"


def test_only_what_differs_from_the_space_varies_even_after_pickling():
    space = {"nan": math.nan, "array": np.ones(3), "list": [1], "lr": 1, "opt": s.choice([{"k": 1}]), "l": [s.randn()]}
    config = pickle.loads(pickle.dumps(complete(space, {"lr": 2, "opt": {"k": 1}, "l/0": 0.5})))
    assert varying(space, config) == {"lr": 2, "opt/k": 1, "l/0": 0.5}


def test_a_tag_is_unambiguous_short_and_printable():
    values = {"g/lr": 1.0, "d/lr": 2, "net/layers/0": [8, 4], "act": math.tanh, "kind": Huge, "it": Huge(), "s": "a\nb"}
    assert tag(values) == "g/lr=1,d/lr=2,layers/0=[8,4],act=tanh,kind=Huge,it=Huge,s=a_b"
    assert len(tag({f"key{index}": "x" * 500 for index in range(50)})) == 120


def test_importing_the_searchers_loads_nothing_heavy():
    program = (
        "import sys, fleet.tune.search.optuna, fleet.tune.stopper, fleet.tune.resources;"
        "print(*{'numpy', 'optuna', 'pydantic', 'redis'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""
