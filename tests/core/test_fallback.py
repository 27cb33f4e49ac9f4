"""A job falls back from a snapshot that its script cannot load, and only from such a one."""

import pytest

from fleet.model import commands, events, layout
from fleet.model.failures import Failure

LOAD = {"type": "EOFError", "traceback": "    state = torch.load(path)"}


def with_snapshots(core, count, **spec):
    core.node("a")
    job = core.submit(checkpoint_dir="out", **{"max_failures": 1, **spec})
    for index in range(1, count + 1):
        core.save(job, 0, index, complete=True, suffix=layout.SNAPSHOT)
    core.crash(job)
    return job


def fail_starts(core, job, count, *, before_training=True, **failure):
    """Returns the snapshot that each next attempt is offered."""
    offered = []
    for _ in range(count):
        core.rank(job, events.RankResumed, 0)
        cause = Failure("process", **{"message": "", **failure}, rank=0, node="a", before_training=before_training)
        core.rank(job, events.RankFailed, 0, cause)
        core.exit(job, code=1)
        core.wait(30)
        offered.append(job.attempt and (job.attempt.resume_from.index if job.attempt.resume_from else "nothing"))
    return offered


def test_a_load_error_that_repeats_falls_back_for_free_and_the_snapshot_is_never_deleted(core):
    job = with_snapshots(core, 3)
    torn = job.resume_point
    assert (fail_starts(core, job, 2, **LOAD), job.failures) == ([3, 2], 1)
    assert f"cannot resume from {torn.path}" in job.warnings[0]
    for index in range(1, 6):
        core.save(job, 0, index, complete=True, suffix=layout.SNAPSHOT)
    assert torn.id not in [each.checkpoint_id for each in core.seen(commands.DeleteCheckpoint)]


def test_the_job_returns_to_its_newest_snapshot_for_good_if_the_older_ones_fail_alike(core):
    job = with_snapshots(core, 5, max_failures=4)
    assert fail_starts(core, job, 7, **LOAD) == [5, 4, 3, 5, 5, 5, None]
    assert (job.state, job.damaged, [each.index for each in job.checkpoints]) == ("failed", [], [3, 4, 5])
    assert not any("cannot resume" in text for text in job.warnings)


def test_a_job_starts_over_only_from_its_very_first_snapshot(core):
    job = with_snapshots(core, 1)
    assert fail_starts(core, job, 2, **LOAD) == [1, "nothing"]
    assert "starting over" in job.warnings[0]


def test_an_error_that_does_not_look_like_loading_must_come_three_times(core):
    assert fail_starts(core, with_snapshots(core, 2, max_failures=9), 3, type="AssertionError") == [2, 2, 1]


@pytest.mark.parametrize(
    ("failure", "spec"),
    [
        ({**LOAD, "before_training": False}, {}),
        ({**LOAD, "type": "OutOfMemoryError"}, {}),
        ({**LOAD, "type": "ConnectionError"}, {}),
        (LOAD, {"keep_checkpoints": 1}),
    ],
)
def test_other_failures_keep_the_newest_snapshot_and_spend_retries(core, failure, spec):
    job = with_snapshots(core, 2, max_failures=9, **spec)
    assert (fail_starts(core, job, 4, **failure), job.failures) == ([2] * 4, 5)
