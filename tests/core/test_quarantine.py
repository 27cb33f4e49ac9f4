"""Telling a bad node from a bad script."""

import itertools

import pytest

from fleet.model import events
from tests.core.harness import nodes_of, running


def fail_on(core, name, program):
    """The job is left running on another node."""
    job = core.submit(command=[program], max_failures=1)
    assert nodes_of(job) == [name]
    core.crash(job)
    assert nodes_of(job) != [name]
    return job


@pytest.fixture
def bad(core):
    core.node("good", 8)
    return core.node("bad", 1)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_node_that_fails_three_jobs_which_then_work_elsewhere_is_quarantined(core, bad, order):
    jobs = [fail_on(core, "bad", program) for program in "xyz"]
    for number in order:
        assert bad.open
        core.exit(jobs[number])
    assert bad.closure.kind == "quarantined"
    assert nodes_of(core.submit()) == ["good"]
    core.tell(events.Undrained("bad"))
    assert nodes_of(core.submit()) == ["bad"]


def test_the_kills_of_a_resume_drill_are_not_held_against_a_node(core, bad):
    for program in "xyz":
        job = core.submit(command=[program], max_failures=1, resume_drill={})
        assert nodes_of(job) == ["bad"]
        core.crash(job)
        assert (bad.faults, job.suspects) == ([], [])
        core.exit(job)


def test_a_rank_that_passes_its_memory_limit_is_not_held_against_its_node(core, bad):
    job = core.submit(max_failures=1, memory_limit="1GiB")
    assert nodes_of(job) == ["bad"]
    core.crash(job, type="MemoryLimit")
    assert (bad.faults, job.suspects, job.failures) == ([], [], 1)


def test_a_script_that_fails_everywhere_quarantines_nothing(core, bad):
    core.exit(core.submit(command=["fine"], workers=2))
    for _ in range(10):
        job = core.submit(max_failures=3)
        while job.state != "failed":
            core.crash(job)
            core.wait(30)
    assert all(node.open for node in core.state.nodes.values())


def test_a_bad_starting_checkpoint_is_not_held_against_a_node(core, bad):
    for _ in range(3):
        core.crash(core.submit(start_from="/missing"), kind="setup")
    blocker = core.submit(command=["other"])
    core.exit(core.submit())
    assert running([blocker])
    assert bad.open


def test_a_success_on_the_node_clears_its_record(core, bad):
    for program in "xy":
        core.exit(fail_on(core, "bad", program))
    core.exit(core.submit())
    core.exit(fail_on(core, "bad", "z"))
    assert bad.open


def test_a_job_that_had_got_somewhere_says_nothing_against_its_node(core, bad):
    job = core.submit(max_failures=1)
    core.wait(61)
    core.crash(job)
    assert (bad.faults, nodes_of(job)) == ([], ["bad"])


def test_at_most_half_of_a_pool_is_quarantined(core, bad):
    worse = core.node("worse", 2)
    for name, program in itertools.product(("bad", "worse"), "xyz"):
        job = core.submit(command=[name, program], max_failures=1, cpus_per_worker=1 + (name == "worse"))
        core.crash(job)
        core.exit(job)
    assert (bad.open, worse.open) == (False, True)


def test_a_node_that_fails_a_health_check_keeps_its_jobs_and_gets_no_more_until_it_passes(core):
    core.node("a")
    first = core.submit()
    core.node("a", ailment="its disk is full")
    second = core.submit()
    assert running([first, second]) == [first]
    core.node("a")
    assert running([first, second]) == [first, second]
