"""A rank fails at each point of a step, and the job ends as an undisturbed one does, in its one attempt."""

import pytest

from tests.harness.jobs import log_of
from tests.train.recovery.helpers import assert_recovered_live, finish, replacements, rows, start, undisturbed

EVERY_POINT = [
    (0, 0, "forward", "kill"),
    (1, 1, "after step", "kill"),
    (0, 3, "before step", "raise"),
    (1, 4, "after run", "kill"),
    (0, 6, "fetch", "kill"),
    (1, 7, "validation", "kill"),
    (0, 8, "save", "kill"),
    (1, 11, "forward", "raise"),
    (0, 13, "after run", "kill"),
    (0, 15, "after report", "kill"),
    (1, 18, "after step", "raise"),
]


@pytest.mark.parametrize("workers", [2, 3, 4])
def test_a_rank_that_fails_anywhere_in_a_step_changes_nothing(cluster, workers):
    faults = [(rank * (workers - 1), *rest) for rank, *rest in EVERY_POINT]
    expected = undisturbed(workers)
    job = start(workers, faults)
    assert_recovered_live(job, [rank for rank, *_ in faults])
    assert rows(job) == expected
    assert [each["metrics"]["step"] for each in job.checkpoints()] == [8, 16, 24]
    assert job.status()["failures"] == len(faults)


@pytest.mark.parametrize(
    "options",
    [{"sums_inside": True}, {"sums_between": True}, {"loader_workers": 1}, {"mode": "MEMORY"}, {"mode": "SYNC"}],
    ids=lambda options: "-".join(map(str, *options.items())),
)
def test_other_ways_to_write_the_loop_recover_too(cluster, options):
    faults = [(0, 3, "after step", "kill"), (2, 6, "forward", "kill"), (1, 9, "after step", "kill")]
    faults += [] if "sums_between" in options else [(0, 16, "save", "kill"), (0, 16, "forward", "kill")]
    job = start(3, faults, options)
    assert_recovered_live(job, [rank for rank, *_ in faults])
    assert rows(job) == undisturbed(3, options)


@pytest.mark.parametrize("second", [(2, None, "set-up", "kill"), (2, None, "joined", "raise")])
def test_a_replacement_that_fails_is_replaced_in_its_turn(cluster, second):
    job = start(3, [(2, 4, "forward", "kill"), second])
    assert_recovered_live(job, [2, 2])
    assert rows(job) == undisturbed(3)
    assert job.status()["failures"] == 2


def test_a_nodes_ranks_that_fail_together_cost_one_failure(cluster):
    job = start(4, [(0, 4, "forward", "kill"), (1, 4, "forward", "kill")], max_failures=1)
    assert len(finish(job).status()["attempts"]) == 1, log_of(job)
    assert {each["rank"] for each in replacements(job)} == {0, 1}
    assert rows(job) == undisturbed(4)
    assert job.status()["failures"] == 1
