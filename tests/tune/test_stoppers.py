"""When a trial or a sweep is stopped."""

import datetime
import math
import pickle

import pytest

from fleet.model.errors import SpecError
from fleet.tune.stopper import (
    CombinedStopper,
    ExperimentPlateauStopper,
    FunctionStopper,
    MaximumIterationStopper,
    NoopStopper,
    TimeoutStopper,
    TrialPlateauStopper,
)


def stops_at(stopper, values, trial_id="a"):
    return next((count for count, value in enumerate(values, 1) if stopper(trial_id, {"m": value})), None)


def test_each_trial_gets_its_own_iterations():
    stopper = MaximumIterationStopper(3)
    assert stops_at(stopper, [0, 0]) is None
    assert stops_at(stopper, [0] * 5, "b") == 3
    assert stops_at(pickle.loads(pickle.dumps(stopper)), [0] * 5) == 1


def test_iterations_repeated_after_a_recovery_are_not_counted_twice():
    stopper = MaximumIterationStopper(3)
    assert [stopper("a", {"training_iteration": at}) for at in (1, 2, 2, 3)] == [False, False, False, True]


@pytest.mark.parametrize("timeout", [60, datetime.timedelta(minutes=1)])
def test_a_timeout_goes_by_the_sweep_s_own_clock(timeout):
    stopper = CombinedStopper(NoopStopper(), TimeoutStopper(timeout))
    stopper._on_clock(59.9)
    assert not stopper.stop_all()
    stopper._on_clock(60)
    assert stopper.stop_all()


def test_a_trial_stops_on_a_plateau_but_not_in_its_grace_period():
    values = [5, 4, 3] + [1] * 10
    assert stops_at(TrialPlateauStopper("m"), values) == 7
    assert stops_at(TrialPlateauStopper("m", grace_period=9), values) == 9


@pytest.mark.parametrize(("mode", "count"), [("min", 4), ("max", None)])
def test_a_plateau_short_of_the_threshold_does_not_stop_a_trial(mode, count):
    assert stops_at(TrialPlateauStopper("m", metric_threshold=0, mode=mode), [-1] * 9) == count


def test_a_sweep_stops_once_its_best_values_stay_level():
    values = [9, 1, 1, 5, 1, 7, 8]
    assert stops_at(ExperimentPlateauStopper("m", top=3), values) == 5
    assert stops_at(ExperimentPlateauStopper("m", top=3, patience=3), values) == 7
    assert stops_at(ExperimentPlateauStopper("m", top=3, mode="max"), values) is None


@pytest.mark.parametrize("stopper", [TrialPlateauStopper("m"), ExperimentPlateauStopper("m", top=2)])
def test_values_that_cannot_be_ranked_neither_crash_nor_make_a_plateau(stopper):
    assert stops_at(stopper, [None, math.nan, "text"] * 4 + [math.inf, -math.inf, 0, 1e308]) is None
    assert not stopper("a", {})


def test_every_combined_stopper_sees_every_result():
    stopper = CombinedStopper(FunctionStopper(lambda _, result: result["m"]), ExperimentPlateauStopper("m", top=2))
    assert stopper("a", {"m": 1}) is True
    assert not stopper.stop_all()
    stopper("b", {"m": 1})
    assert stopper.stop_all()


@pytest.mark.parametrize(
    "make",
    [
        lambda: MaximumIterationStopper(0),
        lambda: MaximumIterationStopper(math.nan),
        lambda: TimeoutStopper("1h"),
        lambda: TimeoutStopper(-1),
        lambda: FunctionStopper(lambda result: True),
        lambda: FunctionStopper(NoopStopper),
        lambda: CombinedStopper([NoopStopper()]),
        lambda: TrialPlateauStopper("m", metric_threshold=0),
        lambda: ExperimentPlateauStopper("m", top=1),
        lambda: ExperimentPlateauStopper("m", mode="best"),
    ],
)
def test_an_invalid_stopper_is_refused_where_it_is_written(make):
    with pytest.raises(SpecError):
        make()
