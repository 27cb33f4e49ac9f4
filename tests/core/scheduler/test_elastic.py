"""Gangs that shrink and grow."""

from fleet.model import events
from tests.core.harness import nodes_of, running, stopping


def test_it_starts_with_as_many_ranks_as_fit_and_never_fewer_than_its_least(core):
    core.node("a", 1)
    job = core.submit(workers="2:8")
    assert job.state == "queued"
    core.node("b", 2)
    assert len(job.attempt.ranks) == 3


def test_it_shrinks_when_a_node_goes_and_spends_no_retry(core):
    core.node("a")
    core.node("b")
    job = core.submit(workers="1:4")
    core.lose("b")
    core.obey(job)
    assert (nodes_of(job), job.failures) == (["a", "a"], 0)


def test_it_grows_only_at_a_checkpoint_and_keeps_the_room_meanwhile(core):
    core.node("a")
    job = core.submit(workers="1:4")
    core.node("b")
    core.wait(60)
    assert running([job])
    core.checkpoint(job)
    assert core.submit().state == "queued"
    core.obey(job)
    assert (len(job.attempt.ranks), job.attempt.resume_from, job.failures) == (4, job.checkpoints[-1], 0)


def test_it_grows_for_a_tenth_more_and_not_for_less(core):
    for name, size in (("x", 10), ("y", 11)):
        core.node(name, size, pool=name)
        job = core.submit(workers="1:20", pool=name)
        core.node(f"{name}2", 1, pool=name)
        core.wait(60)
        core.checkpoint(job)
        assert bool(stopping([job])) == (size == 10)


def test_it_does_not_grow_into_room_that_a_waiting_job_needs(core):
    core.node("a")
    job = core.submit(workers="1:4")
    core.submit(workers=3)
    core.node("b")
    core.wait(60)
    core.checkpoint(job)
    assert running([job])


def test_it_neither_starts_nor_grows_past_its_projects_limit(core):
    core.node("a", 8)
    core.project("default", limit={"CPU": 3})
    job = core.submit(workers="1:8")
    core.wait(60)
    core.checkpoint(job)
    assert (len(job.attempt.ranks), stopping([job])) == (3, [])


def test_it_preempts_only_for_its_least_size(core):
    core.node("a", 4)
    others, job = [core.submit() for _ in range(4)], core.submit(workers="2:4", priority=1)
    core.settle()
    assert (len(job.attempt.ranks), len(running(others))) == (2, 2)


def test_a_node_that_comes_and_goes_soon_stops_being_grown_into(core):
    core.node("a")
    job = core.submit(workers="1:4")
    for life in range(30):
        core.node("b", incarnation=f"b.{life}")
        for _ in range(3):
            core.wait(10)
            core.checkpoint(job)
            core.obey(job)
        core.lose("b")
        core.obey(job)
    assert 1 <= core.notes(job).count("room to grow") <= 3


def test_it_shrinks_off_a_drained_node(core):
    core.node("a")
    core.node("b")
    job = core.submit(workers="1:4")
    core.tell(events.Drained("a"))
    core.obey(job)
    assert nodes_of(job) == ["b", "b"]


def test_one_that_asks_for_no_resources_can_grow_too(core):
    core.node("a")
    job = core.submit(workers="1:2", cpus_per_worker=0, placement="STRICT_SPREAD")
    core.node("b")
    core.wait(60)
    core.checkpoint(job)
    core.obey(job)
    assert nodes_of(job) == ["a", "b"]


def test_elastic_jobs_come_to_their_projects_shares_and_stay_there(core):
    core.project("y", weight=3)
    core.node("a", 4)
    first, second = core.submit(workers="1:4", project="x"), core.submit(workers="1:4", project="y")
    for _ in range(6):
        core.settle()
        core.wait(700)
        for job in (first, second):
            if running([job]):
                core.checkpoint(job)
    assert [len(job.attempt.ranks) for job in (first, second)] == [1, 3]
    assert [len(job.attempts) for job in (first, second)] == [3, 2]


def test_the_local_fleet_stretches_only_to_its_least_size(core):
    core.node("local", 2, stretch=True)
    assert len(core.submit(workers="3:64").attempt.ranks) == 3
