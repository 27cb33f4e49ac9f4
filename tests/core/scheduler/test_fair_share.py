"""What projects are owed, lend and take back."""

from fleet.model.spec import Function, Sweep, Trial
from tests.core.harness import running, stopping


def submit(core, count, project, **spec):
    return [core.submit(project=project, **spec) for _ in range(count)]


def test_a_pool_is_divided_by_weight(core):
    core.project("x", weight=3)
    xs, ys = submit(core, 8, "x"), submit(core, 8, "y")
    core.node("a", 8)
    assert (len(running(xs)), len(running(ys))) == (6, 2)


def test_idle_capacity_is_lent_and_taken_back_only_as_far_as_the_share(core):
    core.node("a", 4)
    xs = submit(core, 4, "x")
    assert running(xs) == xs
    ys = submit(core, 4, "y")
    core.settle()
    assert (len(running(xs)), len(running(ys))) == (2, 2)
    assert sum(len(job.attempts) for job in xs + ys) == 6


def test_two_projects_do_not_fight_over_what_cannot_be_halved(core):
    core.node("a", 3)
    jobs = submit(core, 3, "x") + submit(core, 3, "y") + submit(core, 1, "x", workers=2)
    for _ in range(5):
        core.settle()
        core.wait(600)
        core.replace_leader()
    assert sum(len(job.attempts) for job in jobs) == 4


def test_a_share_does_not_displace_a_higher_priority_but_a_quota_does(core):
    core.node("a", 2)
    xs, (owed,) = submit(core, 2, "x", priority=5), submit(core, 1, "y")
    assert stopping(xs) == []
    core.project("y", quota={"CPU": 1})
    core.settle()
    assert (len(running(xs)), owed.state) == (1, "running")


def test_only_what_is_beyond_a_quota_can_be_taken(core):
    core.node("a", 3)
    core.project("x", quota={"CPU": 2})
    xs, ys = submit(core, 3, "x"), submit(core, 3, "y", priority=9)
    core.settle()
    assert (len(running(xs)), len(running(ys))) == (2, 1)


def test_a_quota_of_gpus_protects_its_jobs_from_one_that_wants_their_cpus(core):
    core.node("a", 1, gpus=1)
    core.project("x", quota={"GPU": 1})
    covered, _ = core.submit(project="x", gpus_per_worker=1), core.submit(project="y", priority=9)
    assert running([covered])


def test_projects_that_are_owed_different_resources_do_not_take_turns_preempting(core):
    core.node("a", 4, gpus=4)
    core.submit(project="x", cpus_per_worker=0, gpus_per_worker=3, preemptible=False)
    core.submit(project="y", cpus_per_worker=2, preemptible=False)
    jobs = core.submit(project="x", cpus_per_worker=2), core.submit(project="y", cpus_per_worker=2, gpus_per_worker=1)
    core.settle()
    assert sum(len(job.attempts) for job in jobs) <= 2


def test_a_quota_does_not_hand_a_victim_the_room_back_from_its_own_projects_higher_priority(core):
    core.node("a", 1, gpus=1)
    core.project("x", quota={"GPU": 1})
    low, high = core.submit(project="x", gpus_per_worker=1), core.submit(project="x", priority=1)
    core.settle()
    assert running([low, high]) == [high]


def test_an_elastic_victim_comes_back_with_its_quota_and_leaves_the_rest(core):
    core.node("a", 8)
    core.project("x", quota={"CPU": 4})
    elastic, high = core.submit(project="x", workers="2:8"), core.submit(project="y", workers=4, priority=1)
    core.settle()
    assert (len(elastic.attempt.ranks), high.state) == (4, "running")


def test_a_project_waits_at_its_limit_in_order_while_others_run(core):
    core.node("a", 8)
    core.project("x", limit={"CPU": 2})
    first, large, small = core.submit(project="x"), core.submit(project="x", workers=2), core.submit(project="x")
    assert running([large, small, other := core.submit()]) == [other]
    assert small.reason == f"waiting for room within project x's limit of 2 CPU, behind job {large.id}"
    core.exit(first)
    assert running([large, small]) == [large]


def test_a_job_that_could_never_start_does_not_hold_up_its_limited_project(core):
    core.node("a", 8)
    core.project("x", limit={"CPU": 2})
    core.submit(project="x")
    beyond, lost = core.submit(project="x", workers=3), core.submit(project="x", workers=2, label_selector={"a": "b"})
    assert "is more than project x's limit" in beyond.reason
    assert "no present nodes" in lost.reason
    assert core.submit(project="x").state == "running"


def test_terms_hold_only_in_their_pool(core):
    core.node("a", pool="big")
    core.project("x", limit={"CPU": 1})
    assert core.submit(project="x", workers=2, pool="big").state == "running"


def test_one_sweep_cannot_bury_its_projects_other_jobs(core):
    core.node("a", 2)
    function = Function(blob="0" * 64, python="3")
    sweep = core.submit(command=None, function=function, sweep=Sweep(blob="1" * 64, python="3"))
    trials = [core.submit(trial=Trial(sweep=sweep.id, id=str(n), name=str(n))) for n in range(20)]
    late = core.submit()
    core.exit(trials[0])
    assert running([*trials, late]) == [trials[1], late]


def test_a_priority_a_quota_and_a_share_do_not_chase_each_other_for_ever(core):
    core.node("a", 4, gpus=2)
    core.project("y", weight=3)
    core.project("z", quota={"GPU": 2})
    covered = core.submit(project="z", workers=2, gpus_per_worker=1)
    core.submit(project="y", workers=2, priority=2)
    core.submit(project="z", cpus_per_worker=2, priority=2)
    core.settle()
    assert running([covered])


def test_a_job_that_its_projects_limit_could_never_allow_fails_if_it_is_told_to(core):
    core.project("x", limit={"CPU": 3})
    core.node("a", 8)
    job = core.submit(project="x", workers=4, if_unplaceable="fail")
    assert (job.state, job.error.message) == ("failed", "4 x (1 CPU) is more than project x's limit of 3 CPU")
