"""A job is told when its `start_from` or its `checkpoint_dir` has had no effect."""

import pytest

from fleet.model import events, notices


def running(core, **spec):
    core.node("a", 4)
    job = core.submit(**spec)
    core.rank(job, events.RankClaimed, 0, 100)
    return job


@pytest.mark.parametrize("saves", [True, False])
def test_a_start_that_nobody_reads_is_pointed_out_once_at_the_first_checkpoint_or_the_end(core, saves):
    job = running(core, start_from="/weights")
    if saves:
        core.save(job, 0, 1)
        assert job.warnings
    core.exit(job)
    (warning,) = job.warnings
    assert "no rank was seen to read /weights" in warning
    assert "--resume-args" in warning


@pytest.mark.parametrize("hidden", [True, False])
def test_a_start_that_is_read_late_or_where_reads_cannot_be_seen_leaves_no_warning(core, hidden):
    job = running(core, start_from="/weights")
    core.save(job, 0, 1)
    core.rank(job, events.RankResumed, 0, hidden)
    core.exit(job)
    assert (job.warnings, job.attempts[0].resumed) == ([], not hidden)


def test_a_job_that_ends_with_nothing_in_its_checkpoint_folder_is_told_once(core):
    job = running(core, checkpoint_dir="output")
    core.exit(job)
    assert job.warnings == [notices.nothing_saved("output")]


def test_the_first_save_withdraws_the_warning_of_an_empty_folder(core):
    job = running(core, checkpoint_dir="out")
    core.tell(events.Troubled(job.id, notices.nothing_saved("out")))
    core.save(job, 0, 1)
    core.exit(job)
    assert job.warnings == []
