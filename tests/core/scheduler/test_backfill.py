"""Room is kept for the first in line, and lent only to those who will be gone in time."""

import pytest

from fleet.model import events
from tests.core.harness import nodes_of, running, stopping


def stream(core, gang, small, rounds=80, **spec):
    """Each minute the oldest small job ends and two more come. Says whether the gang got to start."""
    for _ in range(rounds):
        small += [core.submit(**spec), core.submit(**spec)]
        core.wait(60)
        core.settle()
        for job in running(small)[:1]:
            core.exit(job)
        if gang.attempt:
            return True
    return False


@pytest.mark.parametrize("small", [{}, {"time_limit_s": 600}, {"time_limit_s": 9000}, {"project": "other"}])
@pytest.mark.parametrize("endless", [False, True])
def test_a_stream_of_small_jobs_never_starves_a_large_gang(core, small, endless):
    core.node("a", 4)
    if endless:
        core.submit(project="third", preemptible=False)
    core.node("b", 4)
    jobs = [core.submit(preemptible=False, **small) for _ in range(8)]
    gang = core.submit(workers=4, placement="STRICT_PACK")
    assert stream(core, gang, jobs, preemptible=False, **small)


def test_a_gang_is_not_left_waiting_for_the_nearest_node_if_its_job_never_ends(core):
    core.node("a", 4)
    core.submit()
    core.node("b", 4, labels={"spare": "yes"})
    jobs = [core.submit(label_selector={"spare": "yes"}) for _ in range(4)]
    gang = core.submit(cpus_per_worker=4)
    assert stream(core, gang, jobs)
    assert nodes_of(gang) == ["b"]


def test_later_jobs_use_what_the_first_in_line_does_not_need(core):
    core.node("a", 4, gpus=1)
    core.submit(gpus_per_worker=1)
    waiting = core.submit(gpus_per_worker=1)
    assert running([waiting, small := core.submit()]) == [small]


def test_a_job_goes_ahead_only_if_its_limit_ends_before_the_gang_could_start(core):
    core.node("a", 4)
    first, gang = core.submit(workers=2, time_limit_s=100), core.submit(workers=4)
    endless, long, short = core.submit(), core.submit(time_limit_s=101), core.submit(time_limit_s=99)
    assert running([gang, endless, long, short]) == [short]
    core.wait(100)
    core.obey(first, short)
    assert running([gang])


def test_nothing_is_lent_while_the_job_that_was_waited_for_is_stopping(core):
    core.node("a", 4)
    first, gang = core.submit(workers=2, time_limit_s=100), core.submit(workers=4)
    later = core.submit(time_limit_s=600)
    core.wait(100)
    core.obey(first)
    assert running([gang, later]) == [gang]


def test_with_no_known_start_only_short_jobs_borrow_and_not_past_the_last_long_one(core):
    core.node("a", 3)
    first, gang = core.submit(), core.submit(workers=3)
    long, short = core.submit(time_limit_s=901), core.submit(time_limit_s=900)
    assert running([long, short]) == [short]
    core.wait(10)
    core.exit(first)
    assert core.submit(time_limit_s=900).state == "queued"
    core.exit(short)
    assert running([gang])


def test_a_job_that_takes_back_its_share_does_not_start_in_room_kept_for_another(core):
    core.node("a", 2)
    core.node("b", 2)
    core.submit(project="x", preemptible=False)
    gap, *others = [core.submit(project="x") for _ in range(3)]
    core.submit(cpus_per_worker=2, project="x")
    core.exit(gap)
    owed = core.submit(project="y")
    assert len(stopping(others)) == 1
    core.settle()
    assert nodes_of(owed) == ["b"]


def test_a_higher_priority_may_take_the_room_that_is_kept(core):
    core.node("a", 2)
    _, gang, small = core.submit(), core.submit(workers=2), core.submit()
    core.replace_leader()
    assert running([gang, small]) == []
    core.tell(events.Prioritized(small.id, 1))
    assert running([gang, small]) == [small]


def test_a_gang_keeps_its_turn_though_another_project_dips_below_its_own_whenever_a_job_ends(core):
    core.node("a", 9)
    core.submit(workers=4)
    jobs = [core.submit(project="other", cpus_per_worker=size) for size in (2, 3)]
    gang = core.submit(workers=5)
    for job in jobs:
        core.submit(project="other", cpus_per_worker=job.wanted.cpus_per_worker)
        core.exit(job)
    assert running([gang])
