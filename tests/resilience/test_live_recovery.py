"""Live recovery from frozen ranks and lost nodes, on real nodes."""

import os
import signal

import pytest

from tests.harness import Gate, log_of, until
from tests.train.recovery.helpers import (
    assert_recovered_live,
    finish,
    reached,
    replacements,
    rows,
    start,
    undisturbed,
    values,
)


def nodes_of(job):
    return [rank["node"] for rank in job.status()["attempts"][-1]["ranks"]]


@pytest.fixture
def three_nodes(new_cluster):
    return new_cluster(FLEET_NODE_TIMEOUT_S=4).start("a", "b", "c")


def test_a_frozen_rank_and_a_hung_one_are_replaced(cluster):
    job = start(3, [(0, 5, "forward", "freeze"), (2, 12, "before step", "hang")], hang_timeout_s=8)
    assert_recovered_live(job, [0, 2])
    assert [each["error"]["type"] for each in replacements(job)] == ["Stopped", "Hang"]
    assert rows(job) == undisturbed(3)


def test_the_node_of_rank_0_is_lost_and_then_another(three_nodes):
    """The first replacement goes to the spare node, and the second joins it there."""
    expected = undisturbed(2)
    job = start(2, [(0, 9, "after step", "hang"), (1, 18, "forward", "hang")], max_failures=0)
    reached(job)
    first, second = nodes_of(job)
    three_nodes.workers[first].kill()
    reached(job, 1)
    three_nodes.workers[second].freeze()
    assert_recovered_live(job, [0, 1])
    assert set(nodes_of(job)) == {"a", "b", "c"} - {first, second}
    assert rows(job) == expected
    assert job.status()["failures"] == 0
    assert job.checkpoints()[-1]["metrics"]["step"] == 24
    three_nodes.workers[second].thaw()
    until(three_nodes.is_idle, "the node that came back to end its rank")


def test_a_node_with_two_of_four_ranks_is_lost_and_snapshots_go_on(three_nodes):
    options = {"mode": "MEMORY", "steps": 32}
    expected = undisturbed(4, options)
    faults = [(1, 10, "forward", "hang"), (2, 26, "forward", "wait")]
    job = start(4, faults, options, workers_per_node=2, placement="PACK", max_failures=0)
    reached(job)
    lost, _, kept, _ = nodes_of(job)
    three_nodes.workers[lost].kill()
    until(lambda: job.status()["snapshot"] == {"attempt": 1, "report": 24}, "a snapshot with the replacements' parts")
    Gate.open("on")
    assert_recovered_live(job, [0, 1])
    (spare,) = {"a", "b", "c"} - {lost, kept}
    assert nodes_of(job) == [spare, spare, kept, kept]
    assert rows(job) == expected


def test_metrics_that_a_node_had_not_sent_are_recorded_by_its_replacement(three_nodes):
    expected = undisturbed(2)
    job = start(2, [(0, 2, "forward", "wait"), (0, 7, "forward", "hang")], max_failures=0)
    reached(job)
    worker = three_nodes.workers[nodes_of(job)[0]]
    worker.popen.send_signal(signal.SIGSTOP)  # Its rank goes on, and reports to a worker that passes nothing on.
    Gate.open("on")
    reached(job, 1)
    worker.discard()
    assert_recovered_live(job, [0])
    assert rows(job) == expected


def test_a_survivor_fails_during_a_recovery(three_nodes):
    job = start(4, [(0, 4, "forward", "kill"), (0, None, "set-up", "hang")], workers_per_node=2, placement="PACK")
    reached(job, 1)
    os.kill(job.status()["attempts"][-1]["ranks"][1]["pid"], signal.SIGKILL)
    assert_recovered_live(job, [0, 0, 1])
    assert rows(job) == undisturbed(4)


def test_with_no_room_the_attempt_restarts_from_its_checkpoint_and_says_why(new_cluster):
    fleet = new_cluster(FLEET_NODE_TIMEOUT_S=4).start("a", "b")
    expected = undisturbed(2)
    job = start(2, [(1, 10, "forward", "hang")], cpus_per_worker=2, max_failures=0)
    reached(job)
    until(job.checkpoints)
    worker = fleet.workers[nodes_of(job)[1]]
    worker.kill()
    until(lambda: "cannot go on by replacing ranks: there is no room" in log_of(job))
    worker.start()
    assert len(finish(job).status()["attempts"]) == 2
    assert values(rows(job)) == values(expected)
