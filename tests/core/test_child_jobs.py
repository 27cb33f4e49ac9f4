"""A trainer that a trial waits for ends with the trial's attempt."""

import pytest

from fleet.model import events
from fleet.model.jobs import Job
from fleet.model.provenance import Parent
from fleet.model.spec import JobSpec


@pytest.fixture
def parent(core):
    core.node("a", 4)
    return core.submit(max_failures=1)


def child_of(core, parent, attempt=1, owner=None):
    job = Job(f"child{core.state.sequence}", JobSpec(command=["train"]), "/s", "/s", "/s/child", core.now)
    job.parent, job.owner = Parent(parent.id, attempt), owner
    core.tell(events.Submitted(job))
    return job


def test_a_retry_starts_only_after_the_failed_attempts_child_has_ended(core, parent):
    child = child_of(core, parent)
    core.crash(parent)
    core.replace_leader()
    assert (len(parent.attempts), child.attempt.order.stop) == (1, "cancel")
    core.obey(child)
    assert (child.state, child.reason) == ("cancelled", f"attempt 1 of job {parent.id}, which started it, has ended")
    assert parent.attempt.number == 2
    assert child_of(core, parent, attempt=2).state == "running"


@pytest.mark.parametrize(("action", "state"), [("cancel", "cancelled"), ("pause", "paused")])
def test_a_child_runs_until_its_parents_ranks_have_gone(core, parent, action, state):
    child = child_of(core, parent)
    core.ask(parent, action)
    assert child.attempt.order.stop is None
    core.settle()
    assert (parent.state, child.state) == (state, "cancelled")


def test_a_waiting_child_ends_when_its_parents_node_is_lost(core, parent):
    child = child_of(core, parent)
    core.lose("a")
    assert (parent.state, child.state) == ("queued", "cancelled")


def test_a_bug_that_fails_one_of_them_leaves_the_other_neither_running_nor_waiting(core, parent):
    first = child_of(core, parent)
    core.crash(parent)
    core.tell(events.DecisionFailed(first.id, "a bug"))
    second = child_of(core, parent, attempt=2)
    assert second.state == "running"
    core.tell(events.DecisionFailed(parent.id, "a bug"))
    core.settle()
    assert second.state == "cancelled"


def test_a_child_that_comes_late_or_is_another_users_never_starts(core, parent):
    assert child_of(core, parent, owner="another").state == "cancelled"
    core.crash(parent)
    late = child_of(core, parent)
    assert (late.state, late.attempts, parent.attempt.number) == ("cancelled", [], 2)
