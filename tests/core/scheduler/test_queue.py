"""Who goes next, and what those who wait are told."""

from fleet.model import commands, events


def test_gangs_that_do_not_fit_together_run_in_turn(core):
    nodes = core.node("a"), core.node("b")
    first, second = core.submit(workers=3), core.submit(workers=3)
    assert (first.state, second.state, second.attempts) == ("running", "queued", [])
    core.exit(first)
    assert (first.state, second.state) == ("succeeded", "running")
    core.exit(second)
    assert [node.used for node in nodes] == [{}, {}]


def test_higher_priority_goes_first_and_equals_go_in_order_of_arrival(core):
    jobs = [core.submit(priority=priority) for priority in (0, 5, -1, 5, 0)]
    core.node("a", 1)
    order = []
    while running := [job for job in jobs if job.attempt]:
        order += [jobs.index(job) for job in running]
        core.exit(running[0])
    assert order == [1, 3, 0, 4, 2]


def test_small_jobs_wait_behind_a_large_one_and_are_told_so(core):
    core.node("a", 2)
    running, large, small = core.submit(), core.submit(workers=2), core.submit()
    assert large.reason == "waiting for 2 x (1 CPU) to be free"
    assert small.reason == f"waiting for 1 x (1 CPU), behind job {large.id}"
    core.exit(running)
    assert (large.state, small.state) == ("running", "queued")


def test_a_waiting_job_holds_only_the_nodes_that_it_could_use(core):
    core.node("cpu")
    core.node("gpu", gpus=1)
    jobs = core.submit(gpus_per_worker=1), core.submit(gpus_per_worker=1), core.submit()
    assert [job.state for job in jobs] == ["running", "queued", "running"]


def test_a_job_that_no_node_can_hold_says_so_and_holds_nobody_up(core):
    huge = core.submit(gpus_per_worker=8)
    assert huge.reason == "waiting for a node to join"
    core.node("a")
    assert "no present nodes can hold 1 x (1 CPU, 8 GPU): the fleet has 2 CPU on 1 node" in huge.reason
    assert core.submit().state == "running"


def test_pausing_or_cancelling_a_waiting_job_lets_those_behind_it_through(core):
    core.node("a", 3)
    core.submit()
    for action in ("pause", "cancel"):
        large, small = core.submit(workers=3), core.submit()
        assert small.state == "queued"
        core.ask(large, action)
        assert small.state == "running"


def test_nothing_starts_while_a_cancel_could_still_be_in_the_inbox(core):
    core.node("a")
    job = core.submit(drained=False)
    core.ask(job, "cancel")
    assert job.state == "cancelled"
    assert core.seen(commands.StartRank) == []


def test_a_retried_job_keeps_its_place_in_the_queue(core):
    core.node("a", 1)
    first, second = core.submit(max_failures=1), core.submit()
    core.crash(first)
    assert (first.attempt.number, second.state) == (2, "queued")


def test_news_of_a_paused_job_does_not_make_the_queue_be_planned_again(core):
    job = core.submit()
    core.ask(job, "pause")
    core.tell(events.Troubled(job.id, "storage is slow"), drained=False)
    assert not core.state.replan


def test_a_job_that_is_told_to_fail_does_so_once_there_are_nodes_and_none_could_hold_it(core):
    job = core.submit(gpus_per_worker=8, if_unplaceable="fail")
    assert job.state == "queued"
    core.node("a")
    assert (job.state, job.error.type) == ("failed", "Unplaceable")


def test_a_job_that_is_told_to_fail_still_waits_for_a_busy_or_a_lost_node(core):
    core.node("a", 1)
    core.submit()
    job = core.submit(if_unplaceable="fail")
    core.lose("a")
    assert job.state == "queued"


def test_changing_a_priority_changes_the_order(core):
    first, second = core.submit(), core.submit()
    core.tell(events.Prioritized(second.id, 1))
    core.node("a", 1)
    assert (first.state, second.state) == ("queued", "running")
