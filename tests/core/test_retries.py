"""What follows a failure: who is blamed, whether the job is tried again, and when."""

import pytest

from fleet.model import commands, events
from fleet.model.attempts import RankStatus
from tests.core.harness import nodes_of

PEER_GONE = "Connection closed by peer"


@pytest.fixture(autouse=True)
def _two_nodes(core):
    core.node("a")
    core.node("b")


@pytest.mark.parametrize("budget", [0, 2])
def test_a_job_gets_max_failures_retries(core, budget):
    job = core.submit(max_failures=budget)
    while job.attempt:
        core.crash(job)
        core.wait(30)
    assert (job.state, len(job.attempts), job.reason) == ("failed", budget + 1, "rank 0 on a: RuntimeError: boom")


def test_the_first_retry_is_immediate_and_a_crash_loop_backs_off(core):
    job = core.submit(max_failures=-1)
    delays = []
    for _ in range(9):
        core.crash(job)
        failed_at = core.now
        if job.attempt is None:
            assert job.reason == "backing off after repeated failures"
            core.wait(core.state.due[job.id] - core.now)
        delays.append(job.attempt.started_at - failed_at)
    assert delays == [0, 0.5, 1, 2, 4, 8, 16, 30, 30]


@pytest.mark.parametrize("progress", ["a checkpoint", "a minute"])
def test_an_attempt_that_made_progress_is_retried_at_once(core, progress):
    job = core.submit(max_failures=-1)
    core.crash(job)
    core.save(job, 0, 1) if progress == "a checkpoint" else core.wait(61)
    core.crash(job)
    assert job.attempt.number == 3


def test_a_setup_failure_is_never_retried(core):
    job = core.submit(max_failures=-1)
    core.crash(job, kind="setup")
    assert (job.state, len(job.attempts)) == ("failed", 1)


def test_one_failure_stops_every_node_and_the_retry_waits_for_the_last_rank(core):
    job = core.submit(workers=2, placement="SPREAD", max_failures=1)
    core.fail(job)
    assert {i.incarnation for i in core.seen(commands.SetOrder) if i.order.stop == "failure"} == {"a.1", "b.1"}
    core.exit(job, 0, code=1)
    assert job.attempt.number == 1
    core.exit(job, 1, code=-15)
    assert job.attempt.number == 2


def test_a_lost_node_costs_no_retry(core):
    job = core.submit()
    core.lose("a")
    assert (nodes_of(job), job.failures) == (["b"], 0)


@pytest.mark.parametrize("words", [PEER_GONE, "killed by SIGABRT"])
def test_a_lost_node_is_the_root_cause_whatever_its_peers_said_first(core, words):
    job = core.submit(workers=2, placement="SPREAD")
    core.fail(job, 0, message=words)
    core.exit(job, 0, code=1)
    core.lose("b")
    assert (job.attempts[0].failures[0].type, job.failures, job.state) == ("NodeLost", 0, "running")


def test_the_earliest_error_that_is_not_about_a_peer_leads(core):
    job = core.submit(workers=3)
    core.fail(job, 0, message=PEER_GONE)
    core.fail(job, 2, message="the loss is NaN")
    core.fail(job, 1, message="out of memory")
    core.fail(job, 2, message="exited with code 1")
    core.exit(job, code=1)
    assert [failure.rank for failure in job.attempts[0].failures] == [2, 1, 0]
    assert job.reason == "rank 2 on b: RuntimeError: the loss is NaN"


def test_losing_a_node_whose_ranks_are_done_does_not_fail_the_attempt(core):
    job = core.submit(workers=2, placement="SPREAD")
    core.exit(job, 1)
    core.lose("b")
    core.exit(job, 0)
    assert (job.state, len(job.attempts)) == ("succeeded", 1)


def test_a_restarted_worker_is_never_given_its_predecessors_attempt(core):
    job = core.submit(workers=2, placement="SPREAD")
    core.exit(job, 1)
    core.node("b", incarnation="b.2")
    core.save(job, 0, 1)
    assert [i.incarnation for i in core.seen(commands.SetOrder) if i.order.watch] == ["a.1"]


def test_a_former_workers_goodbye_does_not_dismiss_its_successor(core):
    node = core.node("a", incarnation="a.2")
    core.tell(events.NodeGone("a", "a.1", "left", "its worker was stopped"))
    assert node.state == "ready"


def test_nothing_is_accepted_from_a_stale_attempt_or_an_unknown_rank(core):
    job = core.submit(max_failures=1)
    stale = job.attempt
    core.crash(job)
    assert core.rank(job, events.RankExited, 0, 0, 0, attempt=stale).jobs == {}
    assert core.rank(job, events.RankExited, 7, 0, 0).jobs == {}
    assert job.attempt.ranks[0].status is RankStatus.SENT


def test_a_task_is_sent_again_until_its_rank_is_claimed(core):
    job = core.submit(workers=2)
    core.rank(job, events.RankClaimed, 0)
    core.wait(2)
    core.tell(events.TookOver())
    core.rank(job, events.RankClaimed, 1)
    core.wait(60)
    assert [task.rank for task in core.seen(commands.StartRank)] == [0, 1, 1, 1]
