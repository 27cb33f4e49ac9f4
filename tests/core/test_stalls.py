"""Naming the rank that a stalled gang is waiting for."""

import pytest

from fleet.model import events
from fleet.model.attempts import Stack


@pytest.fixture
def job(core):
    core.node("a")
    core.node("b")
    job = core.submit(workers=3, max_failures=1)
    for rank in range(3):
        core.rank(job, events.RankClaimed, rank, 100 + rank)
    return job


def stall_on_rank_2(core, job, *, fatal):
    """Rank 0 is the first to be noticed, but it is only waiting in a collective."""
    core.rank(job, events.RankStalled, 0, 90.0, fatal)
    for rank in range(3):
        core.rank(job, events.RankInspected, rank, Stack("in save" if rank == 2 else "in all_reduce", 90.0, rank != 2))


def test_the_rank_outside_the_collective_is_named_with_every_stack_and_keeps_running(core, job):
    stall_on_rank_2(core, job, fatal=False)
    assert job.reason == "stalled: rank 2 (on b) has made no progress for 90 s"
    assert core.notes(job).endswith("stack of rank 2:\nin save\nstack of rank 0, 1:\nin all_reduce")
    assert job.attempt.order.stop is None


def test_stacks_are_asked_for_once_however_many_ranks_stall(core, job):
    for rank in range(3):
        core.rank(job, events.RankStalled, rank, 90.0, False)
    assert job.attempt.order.dump == 1


def test_a_stall_is_named_even_if_no_stack_arrives(core, job):
    core.rank(job, events.RankStalled, 1, 90.0, False)
    assert job.reason == ""
    core.wait(core.state.due[job.id] - core.now)
    assert job.reason.startswith("stalled: rank 1 (on a)")


def test_a_stall_that_ends_is_cleared(core, job):
    stall_on_rank_2(core, job, fatal=False)
    core.rank(job, events.RankRevived, 0)
    assert job.reason == ""
    assert core.notes(job).endswith("the stall is over")


@pytest.mark.parametrize("warned_first", [False, True])
def test_a_stall_past_the_hang_timeout_restarts_the_attempt_and_spends_a_retry(core, job, warned_first):
    if warned_first:
        stall_on_rank_2(core, job, fatal=False)
    stall_on_rank_2(core, job, fatal=True)
    core.exit(job, code=-15)
    cause = job.attempts[0].failures[0]
    assert (cause.type, cause.rank, cause.traceback) == ("Hang", 2, "in save")
    assert (job.attempt.number, job.failures) == (2, 1)


def test_a_hang_that_a_frozen_node_caused_spends_no_retry(core, job):
    core.rank(job, events.RankStalled, 0, 90.0, True)
    core.wait(10)
    core.exit(job, 0, 1, code=-15)
    core.lose("b")
    assert (job.attempts[0].failures[0].type, job.failures) == ("NodeLost", 0)
