"""Jobs that wait for their task's time, or for the checkpoint that they start from."""

from fleet.model import events
from fleet.model.tasks import Task


def test_a_new_leader_still_starts_a_job_at_its_eta_and_expires_one_that_has_not_started(core):
    core.node("a")
    due = core.submit(task=Task(eta=core.now + 100))
    expiring = core.submit(task=Task(expires=core.now + 200), workers=64)
    core.state.due.clear()
    core.replace_leader()
    core.wait(99)
    assert (due.attempts, due.reason.startswith("waiting until")) == ([], True)
    core.wait(2)
    assert (due.state, expiring.state) == ("running", "queued")
    core.wait(100)
    assert (due.state, expiring.state, "expired" in expiring.reason) == ("running", "cancelled", True)


def test_a_job_that_has_started_does_not_expire_while_it_waits_to_restart(core):
    core.node("a")
    job = core.submit(task=Task(expires=core.now + 10))
    core.lose("a")
    core.wait(100)
    core.node("b")
    assert (job.state, len(job.attempts)) == ("running", 2)


def test_a_job_starts_only_from_the_first_checkpoint_that_is_chosen_after_its_predecessors_have_ended(core):
    core.node("a")
    first = core.submit()
    second = core.submit(after=first, start_from=first.id)
    core.tell(events.StartChosen(second.id, "/too/soon"))
    core.exit(first)
    assert (second.attempts, second.wanted.start_from) == ([], first.id)
    core.tell(events.StartChosen(second.id, "/chosen"), events.StartChosen(second.id, "/repeated"))
    assert (second.state, second.wanted.start_from) == ("running", "/chosen")


def test_a_job_whose_result_was_given_before_redis_lost_its_end_does_not_run_again(core):
    job = core.submit(task=Task())
    core.tell(events.TookOver(server_changed=True))
    core.node("a")
    core.tell(events.StorageChecked(job.id, [], 0, "succeeded"))
    assert (job.state, job.attempts) == ("succeeded", [])
