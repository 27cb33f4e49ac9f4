"""Urgent work on a full fleet."""

import time

import pytest

from fleet import train, tune
from tests.coordinator.scheduler.helpers import (
    assert_no_step_lost_or_repeated,
    causes,
    counting,
    shown,
    succeed,
    under_way,
    waits,
)
from tests.harness import Gate, attempt, cli, log_of, run, start, until
from tests.tune.helpers import Desk, driver, finished, over, save, steps_to, tuner

pytestmark = pytest.mark.usefixtures("cluster")


def test_only_the_needed_victim_saves_and_yields_and_it_resumes_with_no_step_lost_or_repeated():
    gang, *singles = counting(workers=2, placement="SPREAD"), counting(), counting()
    urgent = start("wait_for('done')", workers=2, priority=5)
    attempt(urgent)
    assert [causes(job) for job in (gang, *singles)] == [["preempted"], [None], [None]]
    waits(gang, "waiting for 2 x (1 CPU)")
    assert len(gang.checkpoints()) == 1
    assert f"preempted by job {urgent.id}, which has priority 5" in cli("status", gang.id).stdout
    assert f"preempts {gang.id}" in log_of(urgent)
    Gate.open("done")
    assert_no_step_lost_or_repeated(under_way(gang, 2), attempts=2)
    for job in singles:
        assert_no_step_lost_or_repeated(job, attempts=1)


def test_a_job_that_forbids_preemption_is_left_alone_and_nobody_yields_in_vain():
    firm, soft = counting(workers=3, priority=-5, preemptible=False), counting()
    large = start("pass", workers=2, priority=9)
    waits(large, "to be free")
    assert causes(firm) == causes(soft) == [None]
    run("pass", priority=10)
    assert (causes(firm), causes(soft)[0]) == ([None], "preempted")
    assert_no_step_lost_or_repeated(firm, attempts=1)
    succeed(large)
    assert_no_step_lost_or_repeated(under_way(soft, 2), attempts=2)


def test_five_preemptions_spend_no_retries():
    job = counting(workers=2, max_failures=0)
    for number in range(2, 7):
        run("pass", cpus_per_worker=2, workers=2, priority=1)
        under_way(job, number)
    assert_no_step_lost_or_repeated(job, attempts=6)
    assert causes(job) == ["preempted"] * 5 + [None]


def test_a_victim_that_never_asks_is_signalled_and_goes_on_from_its_last_checkpoint_for_free():
    source = """
        if load("saved") is None:
            save({}, {"saved": 1})
            signal.pause()
    """
    job = start(source, cpus_per_worker=2, label_selector={"zone": "east"})
    until(job.checkpoints)
    run("pass", label_selector={"zone": "east"}, priority=1)
    succeed(job)
    assert (causes(job), job.status()["failures"]) == (["preempted", None], 0)


def test_a_changed_priority_takes_effect_at_once_even_a_negative_one():
    running = counting(workers=2, cpus_per_worker=2)
    waiting = start("pass")
    waits(waiting, "to be free")
    cli("priority", running.id, -5)
    succeed(waiting)
    assert running.status()["priority"] == -5
    under_way(running, 2)
    lowly = start("pass", priority=-9)
    waits(lowly, "to be free")
    lowly.set_priority(3)
    succeed(lowly)
    assert_no_step_lost_or_repeated(under_way(running, 3), attempts=3)
    assert "it has ended" in cli("priority", running.id, 1, code=1).stderr


def test_a_sweeps_trials_and_its_driver_make_way_and_no_trial_loses_or_repeats_a_step():
    desk = Desk()

    def trial(config):
        for step in steps_to(10**6):
            desk.note(config["x"], step)
            if desk.is_open("end"):
                return
            save(step)
            if train.should_checkpoint_and_stop():
                return
            time.sleep(0.1)

    def both_step_twice():
        for name in ("one", "two"):
            target = len(desk.notes(name)) + 2
            until(lambda name=name, target=target: len(desk.notes(name)) >= target)

    sweep = tuner(tune.with_resources(trial, {"cpu": 2}), over("one", "two")).submit()
    both_step_twice()
    run("pass", workers=4, priority=1)
    both_step_twice()
    cli("drain", driver(sweep)["node"], "--wait")
    cli("priority", sweep.id, 2)
    until(lambda: [job["priority"] for job in shown("queue") if job["sweep"] == sweep.id] == [2])
    desk.open("end")
    finished(sweep)
    for taken in map(desk.notes, ("one", "two")):
        assert taken == list(range(1, len(taken) + 1)), log_of(sweep)
