"""Closing a node to work, and moving what runs there."""

from fleet.model import events
from tests.core.harness import WITH_CALLBACKS, nodes_of, running, stopping


def test_a_drained_nodes_jobs_save_and_move_and_spend_nothing(core):
    core.node("a")
    job = core.submit()
    core.node("b")
    core.tell(events.Drained("a"))
    assert job.attempt.order.stop == "pause"
    core.obey(job)
    assert (nodes_of(job), job.failures) == (["b"], 0)


def test_a_drained_node_gets_no_work_even_after_a_restart_until_it_is_undrained(core):
    core.node("a")
    core.tell(events.Drained("a", "new driver"))
    job = core.submit(if_unplaceable="fail")
    core.tell(events.NodeGone("a", "a.1", "left", "its worker was stopped"))
    core.node("a", incarnation="a.2")
    assert job.state == "queued"
    core.tell(events.Undrained("a"))
    assert job.state == "running"


def test_a_job_that_forbids_preemption_finishes_on_a_drained_node(core):
    core.node("a")
    job = core.submit(preemptible=False)
    core.tell(events.Drained("a"))
    core.wait(10_000)
    assert running([job])


def test_with_a_deadline_all_run_until_then_and_then_all_move_under_any_leader(core):
    core.node("a")
    jobs = [core.submit(), core.submit(preemptible=False)]
    core.tell(events.Drained("a", deadline_s=100))
    core.replace_leader()
    core.wait(99)
    assert stopping(jobs) == []
    core.wait(1)
    assert stopping(jobs) == jobs


def test_undraining_calls_off_the_deadline(core):
    core.node("a")
    job = core.submit()
    core.tell(events.Drained("a", deadline_s=100))
    core.tell(events.Undrained("a"))
    core.wait(200)
    assert running([job])


def test_a_worker_that_is_stopping_moves_every_job_at_once(core):
    core.node("a")
    job = core.submit(preemptible=False)
    core.node("b", 4)
    core.node("a", leaving=True)
    core.obey(job)
    assert (nodes_of(job), job.failures) == (["b"], 0)


def test_a_job_that_outlasts_its_stopping_worker_spends_nothing(core):
    core.node("a")
    job = core.submit()
    core.node("b")
    core.node("a", leaving=True)
    core.tell(events.NodeGone("a", "a.1", "left", "its worker was stopped"))
    assert (nodes_of(job), job.failures) == (["b"], 0)


def test_a_driver_moves_too(core):
    core.node("a")
    job = core.submit(**WITH_CALLBACKS)
    core.node("b")
    core.tell(events.Drained("a"))
    core.exit(job, code=-15, attempt=job.driver)
    assert (job.driver.ranks[0].node, job.outcome) == ("b", None)
