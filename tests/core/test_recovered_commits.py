"""What storage knows and Redis has forgotten, and a failing job's place in the queue."""

from fleet.model import commands, events, layout
from fleet.model.checkpoints import CommittedCheckpoint
from tests.core.harness import Core, kept


def stored(job, attempt, index):
    checkpoint_id = layout.checkpoint_id(job.id, attempt, index)
    return CommittedCheckpoint(checkpoint_id, 10 * attempt + index, job.id, attempt, index, f"/s/{checkpoint_id}")


def running():
    core = Core()
    core.node("a")
    return core, core.submit(max_failures=1, workers=1)


def test_the_next_attempt_resumes_from_a_found_commit_under_a_new_number():
    core, job = running()
    core.save(job, 0, 1)
    core.tell(events.StorageChecked(job.id, [*job.checkpoints, stored(job, 2, 4)], 3))
    core.crash(job)
    assert (job.attempt.number, job.attempt.resume_from.attempt, kept(job)) == (4, 2, [1, 4])


def test_a_found_commit_that_was_reported_again_and_overtaken_is_ignored():
    core, job = running()
    core.tell(events.StorageChecked(job.id, [stored(job, 1, 1)], 1))
    core.save(job, 0, 1), core.save(job, 0, 2)
    core.crash(job)
    assert (job.attempt.resume_from.index, kept(job)) == (2, [1, 2])


def test_a_found_commit_is_not_deleted_when_its_second_telling_is_cut_short():
    core, job = running()
    core.tell(events.StorageChecked(job.id, [stored(job, 1, 1)], 1))
    core.report(job, 0, 1)
    core.lose("a")
    core.node("b")
    assert core.seen(commands.DeleteCheckpoint) == []
    assert job.attempt.resume_from.index == 1


def test_a_restarting_gang_does_not_lose_its_slots_to_a_later_job():
    core = Core()
    core.node("a")
    first, later = core.submit(workers=2, max_failures=1), core.submit()
    core.crash(first)
    assert (first.attempt.number, later.state) == (2, "queued")
    core.crash(first)
    assert (first.state, later.state) == ("failed", "running")
