"""What a trial asks for."""

import json
import math
import pickle

import pytest

from fleet.model.errors import SpecError
from fleet.tune.resources import PlacementGroupFactory, Resources, as_factory

FULL = Resources(1, 0.5, 2**40 + 1, 2, 1, 3, custom_resources={"a": 1}, extra_custom_resources={"a": 0.1, "b": 2})


def test_resources_subtract_over_differing_keys():
    left = Resources(2, 1, extra_cpu=1, custom_resources={"a": 1, "b": 2})
    difference = Resources.subtract(left, Resources(1, 1, custom_resources={"a": 1, "c": 2}))
    assert difference == Resources(1, extra_cpu=1, custom_resources={"b": 2, "c": -2})
    assert dict(difference.custom_resources) == {"a": 0, "b": 2, "c": -2}
    assert not difference.is_nonnegative()
    assert (FULL - FULL).is_nonnegative()


def test_resources_compare_by_their_amounts():
    assert len({Resources(1), Resources(1.0, custom_resources={"a": 0})}) == 1
    assert Resources(custom_resources={"a": 1}) != Resources(extra_custom_resources={"a": 1})
    assert Resources(cpu=1) != Resources(extra_cpu=1)


def test_resources_round_trip_through_json_and_pickle():
    text = json.dumps(FULL.to_json())
    assert (
        Resources.from_json(text) == Resources.from_json(json.loads(text)) == pickle.loads(pickle.dumps(FULL)) == FULL
    )


def test_totals_include_what_is_held_for_helpers():
    assert (FULL.cpu_total(), FULL.gpu_total(), FULL.memory_total()) == (3, 1.5, 2**40 + 4)
    assert [FULL.get_res_total(name) for name in "abc"] == [1.1, 2, 0]


def test_arithmetic_does_not_drift():
    left = Resources(cpu=1, gpu=1)
    for _ in range(10):
        left -= Resources(cpu=0.1)
    for _ in range(3):
        left -= Resources(gpu=1 / 3)
    assert left.cpu == 0
    assert left.is_nonnegative()


def test_resources_cannot_be_changed():
    with pytest.raises(AttributeError):
        FULL.cpu = 2
    with pytest.raises(TypeError):
        FULL.custom_resources["a"] = 2


def test_a_factory_sums_its_bundles_and_may_have_an_empty_head():
    factory = PlacementGroupFactory([{"CPU": 0}, {"cpu": 0.1, "a": 1}, {"CPU": 0.2, "gpu": 2}], "SPREAD")
    assert (factory.head_bundle_is_empty, factory.head_cpus, factory.strategy) == (True, 0, "SPREAD")
    assert factory.bundles == [{"CPU": 0.1, "a": 1}, {"CPU": 0.2, "GPU": 2}]
    assert factory.required_resources == {"CPU": 0.3, "a": 1, "GPU": 2}
    assert factory == PlacementGroupFactory([{}, *factory.bundles], "SPREAD") != PlacementGroupFactory(factory.bundles)


@pytest.mark.parametrize(
    ("given", "bundles"),
    [
        ({}, [{"CPU": 1}]),
        ({"gpu": 1}, [{"GPU": 1}]),
        ({"cpu": 2, "licence": 1, "custom_resources": {"a": 3}}, [{"CPU": 2, "licence": 1, "a": 3}]),
        ({"cpu": 1, "extra_gpu": 1}, [{"CPU": 1}, {"GPU": 1}]),
        (Resources(1), [{"CPU": 1}]),
        (Resources(extra_cpu=2, extra_custom_resources={"a": 1}), [{}, {"CPU": 2, "a": 1}]),
        (PlacementGroupFactory([{"CPU": 1}]), [{"CPU": 1}]),
    ],
)
def test_every_way_of_asking_becomes_a_factory(given, bundles):
    assert as_factory(given) == PlacementGroupFactory(bundles)


@pytest.mark.parametrize(
    "make",
    [
        lambda: as_factory({"cpu": -1}),
        lambda: as_factory({"cpu": math.nan}),
        lambda: as_factory({"cpu": "2"}),
        lambda: as_factory({"cpu": 0}),
        lambda: as_factory({"gpu": 1.5}),
        lambda: as_factory({"cpu": 1, "CPU": 2}),
        lambda: as_factory(2),
        lambda: PlacementGroupFactory({"CPU": 1}),
        lambda: PlacementGroupFactory([]),
        lambda: PlacementGroupFactory([{"CPU": 1}, {}]),
        lambda: PlacementGroupFactory([{"CPU": 1}], "TIGHT"),
        lambda: Resources(custom_resources={"gpu": 1}),
        lambda: Resources.from_json({"cpus": 1}),
    ],
)
def test_an_invalid_request_is_refused_where_it_is_written(make):
    with pytest.raises(SpecError):
        make()
