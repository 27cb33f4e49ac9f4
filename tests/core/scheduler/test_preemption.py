"""Who is displaced for whom, and what it costs them."""

from fleet.model import events
from fleet.model.failures import Failure
from tests.core.harness import nodes_of, running, stopping


def test_a_victim_saves_yields_and_resumes_from_what_it_saved(core):
    core.node("a", 1)
    low, high = core.submit(), core.submit(priority=1)
    assert low.attempt.order.stop == "pause"
    assert high.reason == f"waiting for {low.id} to save and make way"
    core.checkpoint(low)
    core.obey(low)
    assert (low.state, high.state) == ("queued", "running")
    core.exit(high)
    assert low.attempt.resume_from == low.checkpoints[-1]


def test_five_preemptions_spend_no_retries_even_if_ranks_die_of_them(core):
    core.node("a", 2)
    low = core.submit(workers=2, max_failures=0)
    for _ in range(5):
        high = core.submit(priority=1)
        core.rank(low, events.RankFailed, 1, Failure("process", "Signal", "killed by SIGABRT", rank=1, node="a"))
        core.exit(low, code=-15)
        core.exit(high)
    assert (low.attempt.number, low.failures, low.not_before) == (6, 0, 0)


def test_only_the_victims_that_are_needed_are_asked(core):
    core.node("a", 8)
    jobs = [core.submit(workers=size) for size in (1, 1, 2, 4)]
    core.submit(workers=2, priority=1)
    assert stopping(jobs) == [jobs[2]]


def test_two_small_victims_are_taken_before_one_that_is_far_too_large(core):
    core.node("a", 10)
    jobs = [core.submit(workers=size) for size in (8, 1, 1)]
    core.submit(workers=2, priority=1)
    assert stopping(jobs) == jobs[1:]


def test_victims_are_taken_where_their_room_adds_up(core):
    core.node("a", 2)
    core.node("b", 2)
    jobs = [core.submit(), core.submit(), core.submit(preemptible=False), core.submit()]
    core.submit(cpus_per_worker=2, priority=1)
    assert stopping(jobs) == jobs[:2]


def test_between_equals_the_victim_is_the_one_that_saved_last(core):
    core.node("a", 2)
    jobs = core.submit(), core.submit()
    core.wait(100)
    core.checkpoint(jobs[0])
    core.submit(priority=1)
    assert stopping(jobs) == [jobs[0]]


def test_the_lowest_priority_that_will_do_is_taken(core):
    core.node("a", 3)
    jobs = core.submit(workers=2, priority=-1), core.submit()
    core.submit(priority=1)
    assert stopping(jobs) == [jobs[0]]


def test_equals_and_those_that_opt_out_are_left_alone_and_so_is_a_victim_that_is_not_enough(core):
    core.node("a", 3)
    jobs = core.submit(priority=1), core.submit(preemptible=False), core.submit()
    core.submit(workers=2, priority=1)
    assert stopping(jobs) == []


def test_nobody_is_displaced_for_room_that_is_coming_free_anyway(core):
    core.node("a", 2)
    leaving, other = core.submit(), core.submit()
    core.ask(leaving, "cancel")
    core.submit(priority=1)
    assert running([other])


def test_nobody_is_displaced_because_a_neighbour_is_restarting(core):
    core.node("a", 4)
    restarting, low = core.submit(workers=2, priority=1, max_failures=1), core.submit()
    core.fail(restarting)
    high = core.submit(priority=1)
    assert running([low, high]) == [low, high]


def test_room_that_is_made_goes_to_the_taker_even_under_a_new_leader(core):
    core.node("a", 2)
    first, second, high = core.submit(), core.submit(), core.submit(workers=2, priority=1)
    core.obey(first)
    core.replace_leader()
    assert first.state == "queued"
    core.obey(second)
    assert high.state == "running"


def test_two_takers_do_not_count_on_one_victim(core):
    core.node("a", 3)
    jobs = [core.submit() for _ in range(3)]
    takers = [core.submit(priority=1), core.submit(priority=1)]
    assert len(stopping(jobs)) == 2
    core.settle()
    assert running(takers) == takers


def test_victims_go_on_if_the_taker_is_cancelled(core):
    core.node("a", 1)
    low, high = core.submit(), core.submit(priority=1)
    core.ask(high, "cancel")
    core.obey(low)
    assert running([low])


def test_a_taker_whose_node_is_lost_takes_another(core):
    core.node("a", 1)
    core.node("b", 1)
    jobs, high = [core.submit(), core.submit()], core.submit(priority=1)
    core.lose(*nodes_of(*stopping(jobs)))
    core.settle()
    assert running([*jobs, high]) == [high]


def test_victims_do_not_creep_back_onto_cards_that_are_claimed_in_fractions(core):
    core.node("a", 16, gpus=3)
    jobs = [core.submit(gpus_per_worker=0.5) for _ in range(6)]
    high = core.submit(workers=3, gpus_per_worker=0.6, priority=1)
    for job in stopping(jobs):
        core.obey(job)
    assert running([high])


def test_raising_a_waiting_jobs_priority_or_lowering_a_running_ones_preempts(core):
    core.node("a", 1)
    first, second = core.submit(), core.submit()
    core.tell(events.Prioritized(second.id, 1))
    core.obey(first)
    assert running([first, second]) == [second]
    core.tell(events.Prioritized(second.id, -1))
    core.obey(second)
    assert running([first, second]) == [first]


def test_a_job_may_displace_the_same_victim_each_time_that_it_is_resumed(core):
    core.node("a", 1)
    low, high = core.submit(), core.submit(priority=1)
    for _ in range(5):
        core.obey(low)
        assert running([high])
        core.ask(high, "pause")
        core.obey(high)
        core.ask(high, "resume")


def test_a_short_job_preempts_within_room_that_is_kept_for_a_higher_priority(core):
    core.node("a", 2)
    core.submit(preemptible=False)
    low, top = core.submit(priority=-10), core.submit(workers=2, priority=5)
    unlimited = core.submit(priority=4)
    assert low.attempt.order.stop is None
    short = core.submit(priority=4, time_limit_s=60)
    core.settle()
    assert [job.state for job in (low, top, unlimited, short)] == ["queued", "queued", "queued", "running"]
