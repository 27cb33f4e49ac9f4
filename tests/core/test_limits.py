"""Time limits, and jobs that come after others."""

import pytest

from fleet.model import events
from tests.core.harness import running, stopping


def test_a_job_at_its_time_limit_is_asked_to_save_and_then_fails_without_a_retry(core):
    core.node("a")
    job = core.submit(time_limit_s=100, max_failures=-1, preemptible=False)
    core.replace_leader()
    core.wait(99)
    assert running([job])
    core.wait(1)
    assert job.attempt.order.stop == "pause"
    core.obey(job)
    assert (job.state, job.error.type) == ("failed", "TimeLimit")


def test_a_job_that_finishes_as_its_time_runs_out_has_succeeded(core):
    core.node("a")
    job = core.submit(time_limit_s=100)
    core.wait(100)
    core.exit(job)
    assert job.state == "succeeded"


def test_the_limit_counts_every_attempt_but_not_the_wait(core):
    job = core.submit(time_limit_s=100, max_failures=1)
    core.wait(500)
    core.node("a")
    core.wait(60)
    core.crash(job)
    core.wait(39)
    assert running([job])
    core.wait(1)
    assert stopping([job])


@pytest.mark.parametrize(("saved", "left"), [(False, 100), (True, 40)])
def test_time_lost_to_a_preemption_is_given_back(core, saved, left):
    core.node("a", 1)
    job = core.submit(time_limit_s=100)
    core.wait(60)
    high = core.submit(priority=1)
    if saved:
        core.checkpoint(job)
    core.obey(job)
    core.exit(high)
    assert job.deadline == core.now + left


def test_a_job_waits_for_all_that_it_comes_after_and_keeps_no_room(core):
    core.node("a", 3)
    first, second = core.submit(), core.submit()
    last = core.submit(after=[first, second], workers=2, priority=5)
    assert last.reason == f"waiting for {first.id}, {second.id} to succeed"
    assert len(running([first, second, core.submit()])) == 3
    core.exit(first)
    core.replace_leader()
    assert last.state == "queued"
    core.exit(second)
    assert last.state == "running"


@pytest.mark.parametrize("ending", ["failed", "was cancelled"])
def test_a_chain_fails_at_once_if_its_head_does_not_succeed(core, ending):
    core.node("a")
    head = core.submit()
    middle = core.submit(after=head)
    tail = core.submit(after=middle)
    if ending == "was cancelled":
        core.ask(head, "cancel")
    core.crash(head)
    assert middle.error.message == f"it comes after job {head.id}, which {ending}"
    assert (tail.state, tail.error.type, tail.attempts) == ("failed", "DependencyFailed", [])


def test_a_job_starts_on_hearing_that_the_one_before_had_already_succeeded(core):
    core.node("a")
    job = core.submit(after="earlier")
    core.tell(events.DependencyEnded(job.id, "earlier", "succeeded"))
    assert job.state == "running"
