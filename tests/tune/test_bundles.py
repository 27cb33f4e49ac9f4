"""What trials reserve, and running functions on a trial's other bundles."""

import os
import signal
import sys

import pytest

from fleet import tune
from fleet.model import resources
from fleet.model.errors import SessionMisuseError
from tests.harness import gone, until
from tests.tune.helpers import Desk, finished, history, over, reach, reserved, states, trial_job, tuner


def test_stopping_a_running_trial_frees_its_slot_and_a_stopped_pending_trial_never_starts(cluster):
    desk = Desk()

    def trial(config):
        desk.note("started", config["x"])
        if config["x"] == 0:
            signal.pause()

    job = tuner(tune.with_resources(trial, {"licence": 1}), over(0, 1, 2)).submit()
    reach(job, "running", "queued", "queued")
    until(lambda: desk.notes("started"))
    trial_job(job, 1).cancel()
    reach(job, "running", "cancelled", "queued")
    trial_job(job, 0).cancel()
    assert [result.state for result in finished(job)] == ["cancelled", "cancelled", "succeeded"]
    assert desk.notes("started") == [0, 2]


def test_unequal_bundles_are_reserved_whole_and_pending_trials_are_capped(new_cluster):
    own, desk = new_cluster(), Desk()
    own.add_coordinator()
    own.add_worker("a", "--cpus", 8, "--resource", "custom=10")
    own.ready()

    def trial(config):
        desk.note("running", 1)
        desk.wait_for("go")
        with tune.get_executor() as executor:
            tune.report(squares=list(executor.map(lambda n: n * n, [config["x"], 2])))
        desk.note("running", -1)

    bundles = tune.PlacementGroupFactory([{"CPU": 4}, {"custom": 1}, {"custom": 2}])
    job = tuner(tune.with_resources(trial, bundles), over(*range(10)), max_pending_trials=3).submit()
    reach(job, *["running"] * 2, *["queued"] * 3)
    until(lambda: len(desk.notes("running")) == 2)
    assert own.nodes()["a"]["used"]["custom"] == 6 * resources.UNIT
    assert len(states(job)) == 5
    desk.open("go")
    assert [result.metrics["squares"] for result in finished(job)] == [[x * x, 4] for x in range(10)]
    changes = desk.notes("running")
    assert max(sum(changes[:count]) for count in range(len(changes))) == 2
    until(own.is_idle, "nothing to be left reserved")


def where(*_):
    return os.environ["FLEET_NODE"], os.getpid()


def test_a_head_runs_functions_on_its_other_bundles_and_leaves_nothing_behind(cluster):
    def trial(config):
        with tune.get_executor() as executor:
            places = [where(), *(executor.submit_to(bundle, where).result() for bundle in executor.bundles)]
            assert set(executor.map(where, range(20))) <= set(places[1:])
            assert executor.submit(int, "ff", base=16).result() == 255
            assert executor.submit(bytes, 5_000_000).result() == bytes(5_000_000)
            assert isinstance(executor.submit(lambda: 1 / 0).exception(), ZeroDivisionError)
            assert isinstance(executor.submit(sys.exit).exception(), SystemExit)
            assert isinstance(executor.submit(tune.get_executor).exception(), SessionMisuseError)
            assert executor.submit(lambda: (n for n in ())).exception()
            executor.submit(lambda: (print("from a helper"), tune.report(places="not a result"))).result()
            with pytest.raises(ValueError, match="no bundle 3"):
                executor.submit_to(3, where)
        with pytest.raises(RuntimeError, match="shut down"):
            executor.submit(where)
        tune.get_executor().submit(signal.pause)
        tune.report(places=places)

    bundles = tune.PlacementGroupFactory([{"CPU": 2}, {"CPU": 1}, {"CPU": 0.5}])
    job = tuner(tune.with_resources(trial, bundles)).submit()
    (places,) = history(finished(job)[0], "places")
    nodes, pids = zip(*places, strict=True)
    assert nodes[0] != nodes[1] == nodes[2]
    assert len(set(pids)) == 3
    assert any("from a helper" in line for line in job.logs())
    assert all(map(gone, pids))
    assert not reserved(cluster)


def test_a_trial_with_helpers_ends_however_it_is_ended(cluster):
    def trial(config):
        if config["x"] == "unused":
            return
        executor = tune.get_executor()
        if config["x"] == "helper dies":
            executor.submit(os._exit, 7).result()
        executor.submit(signal.pause)
        if config["x"] == "head raises":
            raise KeyError("from the head")
        while True:
            tune.report(score=1)

    bound = tune.with_resources(trial, tune.PlacementGroupFactory([{}, {"CPU": 0.5}]))
    space = over("unused", "stopped", "helper dies", "head raises")
    unused, stopped, died, raised = tuner(bound, space, stop={"training_iteration": 2}).fit()
    assert (unused.state, stopped.state, history(stopped)) == ("succeeded", "succeeded", [1, 2])
    assert "7" in str(died.error)
    assert "from the head" in str(raised.error)


def test_a_function_that_ends_its_helper_fails_the_trial(cluster):
    def trial(config):
        tune.get_executor().submit(os._exit, 0).result()

    bundles = tune.PlacementGroupFactory([{"CPU": 0.5}, {"CPU": 0.5}])
    (result,) = tuner(tune.with_resources(trial, bundles)).submit().result(100)
    assert "ended its process" in str(result.error)
