"""Cancel, pause and resume, and the driver that must see a job's end."""

from fleet.model import commands
from tests.core.harness import WITH_CALLBACKS


def test_a_cancelled_job_ends_only_once_its_ranks_have(core):
    core.node("a")
    job = core.submit(max_failures=-1)
    core.ask(job, "cancel")
    assert (job.state, job.attempt.order.stop) == ("running", "cancel")
    core.crash(job)
    assert (job.state, job.error, len(job.attempts)) == ("cancelled", None, 1)


def test_a_pause_frees_the_slots_costs_no_retry_and_resumes_from_the_last_save(core):
    node = core.node("a")
    job = core.submit()
    core.ask(job, "pause")
    checkpoint_id = core.report(job, 0, 1)
    core.crash(job)
    core.upload(job, 0, checkpoint_id)
    assert (job.state, job.failures, node.used) == ("paused", 0, {})
    core.ask(job, "resume")
    assert job.attempt.resume_from.id == checkpoint_id


def test_a_cancel_cuts_short_the_grace_of_a_pause(core):
    core.node("a")
    job = core.submit()
    core.ask(job, "pause")
    core.ask(job, "cancel")
    assert [instruct.order.stop for instruct in core.seen(commands.SetOrder)] == [None, "pause", "cancel"]


def test_a_job_ends_only_after_its_callbacks_have(core):
    core.node("a")
    job = core.submit(**WITH_CALLBACKS)
    core.exit(job)
    assert (job.state, job.reason) == ("running", "running its callbacks")
    core.exit(job, attempt=job.driver)
    assert job.state == "succeeded"


def test_a_lost_driver_is_replaced_as_soon_as_a_node_is_open(core):
    core.node("a")
    job = core.submit(**WITH_CALLBACKS)
    core.node("a", problem="its Celery consumer is taking no tasks")
    core.fail(job, kind="node", attempt=job.driver)
    core.exit(job, code=1, attempt=job.driver)
    assert job.driver is None
    core.node("b")
    assert (job.driver.ranks[0].node, job.attempt.number) == ("b", 1)


def test_a_job_with_no_node_for_its_callbacks_says_so_and_can_be_ended_without_them(core):
    core.node("a")
    job = core.submit(**WITH_CALLBACKS)
    core.exit(job)
    core.lose("a")
    assert job.reason.startswith("waiting for a node to run its callbacks on")
    core.ask(job, "cancel")
    assert job.state == "succeeded"


def test_a_callback_that_fails_fails_the_job_without_a_retry(core):
    core.node("a")
    job = core.submit(max_failures=-1, **WITH_CALLBACKS)
    core.fail(job, kind="setup", attempt=job.driver)
    core.exit(job, code=1, attempt=job.driver)
    core.exit(job, code=-15)
    assert (job.state, job.error.message, len(job.attempts)) == ("failed", "boom", 1)
