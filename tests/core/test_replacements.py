"""When a failed rank is replaced while the others live, whose events count afterwards, and what it costs the job."""

import sys

import pytest

from fleet.core import decide
from fleet.model import codec, commands, events, features
from fleet.model.attempts import RankStatus, Stack
from fleet.model.checkpoints import File, Part
from fleet.model.failures import Failure
from fleet.model.recovery import LOST_PART
from tests.core.harness import Core, kept, nodes_of
from tests.core.recovery import claim, crash, exit_on_a_bad_card, raises, recover, start, unfit, why_not


@pytest.fixture
def fleet(core):
    """Makes a job with one rank on each of a, b and c, and the spare nodes d and e."""

    def make(**spec):
        for name in "abc":
            core.node(name, cpus=1)
        job = start(core, **spec)
        for name in "de":
            core.node(name, cpus=1)
        return job

    return make


@pytest.fixture
def job(fleet):
    return fleet()


def hang(core, job, rank):
    core.rank(job, events.RankStalled, rank, 30.0, True)
    for each in range(3):
        core.rank(job, events.RankInspected, each, Stack("a stack", 30.0, waiting=each != rank))


def from_first_process(job, kind, rank, *fields):
    return kind(job.id, job.attempt.token, rank, *fields)


def test_a_failed_rank_gets_a_new_task_once_it_has_exited_and_its_peers_are_left_alone(core, job):
    raises(core, job, 1)
    assert (job.attempt.generation, job.attempt.order.stop) == (0, None)
    core.exit(job, 1, code=1)
    assert core.seen(commands.StartRank)[3:] == [commands.StartRank(job.id, 1, job.attempt.token, 1, "b", 1)]
    assert ([rank.pid for rank in job.attempt.ranks], job.reason) == ([100, None, 102], "replacing rank 1")
    assert {(each.order.stop, each.order.generation) for each in core.seen(commands.SetOrder)[-3:]} == {(None, 1)}
    core.wait(2)
    recover(core, job, step=7)
    assert (job.reason, job.failures, job.attempt.recovery.pause_s) == ("", 1, 2)
    core.exit(job)
    assert (job.state, len(job.attempts)) == ("succeeded", 1)
    assert not any(node.used or node.tasks for node in core.state.nodes.values())
    assert core.notes(job).splitlines()[1:4] == [
        "rank 1 failed on b: ValueError: boom",
        "replacing rank 1 on b, while the others keep running",
        "rank 1 has its state from its peers, and training goes on after step 7",
    ]


def test_a_new_leader_sends_a_replacements_task_again(core, job):
    crash(core, job, 1)
    core.replace_leader()
    assert [(each.rank, each.generation) for each in core.seen(commands.StartRank)[3:]] == [(1, 1), (1, 1)]


def test_no_other_job_takes_a_failed_ranks_room_while_a_second_one_exits(core, job):
    waiting = core.submit(workers=3)
    raises(core, job, 0)
    crash(core, job, 1)
    assert waiting.attempt is None
    core.exit(job, 0, code=1)
    assert (nodes_of(job), job.attempt.recovery.joining, job.claim) == (["a", "b", "c"], [0, 1], None)


def test_nothing_that_a_replaced_process_says_of_itself_counts(core, job):
    core.lose("b")
    before = codec.encode_record(job)
    for kind, *fields in [
        (events.RankClaimed, 5),
        (events.RankFailed, Failure("process", "ValueError", "late", rank=1, node="b")),
        (events.RankExited, 9, 1, True),
        (events.RankPassed, 9),
        (events.RankStalled, 0.0, True),
        (events.RankRecovered, 3),
        (events.RecoveryFailed, "late"),
        (events.PartReported, "late", 1, 1, False, Part(1, 1, "checkpoint", "{}")),
    ]:
        core.tell(from_first_process(job, kind, 1, *fields))
    assert codec.encode_record(job) == before


def test_a_hung_rank_is_replaced_once_it_has_been_killed_and_its_peers_late_stalls_are_forgotten(core, job):
    hang(core, job, 1)
    assert (job.attempt.order.hung, job.attempt.order.stop, job.attempt.generation) == (((1, 0),), None, 0)
    core.exit(job, 1, code=-9)
    assert job.attempt.order.hung == ()
    assert "has made no progress for 30 s; ending rank 1\n" in core.notes(job)
    assert "the stall is over" not in core.notes(job)
    assert (job.attempt.recovery.joining, core.state.nodes["b"].tasks, job.failures) == ([1], 1, 1)
    core.wait(0.5)
    core.rank(job, events.RankStalled, 2, 30.0, True)
    core.wait(10)
    assert (job.attempt.generation, job.attempt.stall) == (1, None)
    recover(core, job)
    core.wait(30)
    hang(core, job, 1)
    assert job.attempt.order.hung == ((1, 1),)
    core.exit(job, 1, code=-9)
    assert (job.attempt.recovery.joining, job.failures) == ([1], 2)


def test_ranks_that_wait_for_a_failed_one_to_exit_are_not_taken_for_hung(core, job):
    raises(core, job, 1)
    core.rank(job, events.RankStalled, 0, 30.0, True)
    core.wait(10)
    core.exit(job, 1, code=1)
    assert (job.attempt.recovery.joining, job.failures) == ([1], 1)


def test_a_hung_rank_whose_node_is_lost_before_it_exits_is_replaced_for_free(core, job):
    hang(core, job, 1)
    core.lose("b")
    assert (nodes_of(job), job.attempt.recovery.joining, job.failures) == (["a", "d", "c"], [1], 0)


def test_a_rank_that_its_worker_stopped_with_a_failed_one_is_replaced_too(core, job):
    crash(core, job, 1)
    core.exit(job, 2, code=-15)
    assert (job.attempt.recovery.joining, job.failures) == ([1, 2], 1)


# What it costs.


def test_ranks_that_fail_during_one_recovery_cost_one_failure(core, fleet):
    job = fleet(max_failures=1)
    crash(core, job, 0)
    claim(core, job)
    crash(core, job, 1)
    assert (job.attempt.recovery.joining, job.failures) == ([0, 1], 1)


def test_a_replacement_that_is_only_stopped_with_a_failed_peer_costs_nothing_more(core, job):
    crash(core, job, 0)
    claim(core, job)
    raises(core, job, 1)
    core.exit(job, 0, 1, code=1)
    assert (job.attempt.generation, job.failures) == (2, 1)


@pytest.mark.parametrize("first", ["the node", "a rank"])
def test_a_lost_node_costs_nothing_and_nor_does_a_rank_that_dies_of_it(core, fleet, first):
    job = fleet(max_failures=1)
    losses = [lambda: core.lose("c"), lambda: crash(core, job, 0)]
    for loss in losses if first == "the node" else reversed(losses):
        loss()
        claim(core, job)
    recover(core, job)
    assert (job.failures, nodes_of(job), len(job.attempts)) == (0, ["a", "b", "d"], 1)


def test_losing_a_replacements_node_does_not_refund_the_failure_before_it(core, job):
    crash(core, job, 1)
    claim(core, job)
    core.lose("b")
    assert (job.failures, nodes_of(job)[1]) == (1, "d")


def test_the_failure_past_max_failures_ends_the_job_although_it_is_a_replacements(core, fleet):
    job = fleet(max_failures=1)
    crash(core, job, 1, "first")
    claim(core, job)
    crash(core, job, 1, "second")
    core.obey(job)
    assert (job.state, job.failures, job.error.message) == ("failed", 2, "second")
    assert why_not(core, job) == "max_failures is spent"


@pytest.mark.parametrize("has_recovered", [False, True])
def test_a_recovery_that_is_given_up_costs_what_a_restart_would_have(core, fleet, has_recovered):
    job = fleet(max_failures=1)
    crash(core, job, 1)
    (recover if has_recovered else claim)(core, job)
    core.rank(job, events.RecoveryFailed, 1, "it cannot be exact")
    assert job.attempt.failures[0].traceback == "a traceback"
    core.obey(job)
    assert (job.attempt.number, job.failures, why_not(core, job)) == (2, 1, "it cannot be exact")


def test_a_bug_on_every_rank_restarts_the_attempt_for_its_first_error(core, job):
    for rank in range(3):
        crash(core, job, rank, f"on {rank}")
    assert (job.attempts[0].failures[0].message, why_not(core, job)) == ("on 0", "no rank is left that has the state")
    core.obey(job)
    assert (job.failures, job.attempt.number) == (1, 2)


def test_a_replacement_that_only_loses_its_peers_does_not_hide_the_cause(core, job):
    crash(core, job, 1)
    claim(core, job)
    core.fail(job, 1, message="Connection closed by peer")
    core.obey(job)
    assert (job.attempts[0].failures[0].message, job.failures) == ("boom", 1)


def test_a_second_rank_that_fails_as_a_recovering_job_is_paused_costs_nothing_more(core, job):
    crash(core, job, 1)
    raises(core, job, 0)
    core.ask(job, "pause")
    core.obey(job)
    assert (job.state, job.failures) == ("paused", 1)


GPU_FAILURES = {
    "an error": (raises, "max_failures is spent"),
    "a hang": (hang, "max_failures is spent"),
    "an error of NCCL's": (lambda core, job, rank: raises(core, job, rank, "NCCL error"), "rank 1 lost touch"),
}


@pytest.mark.parametrize("is_card_bad", [True, False])
@pytest.mark.parametrize("failure", GPU_FAILURES)
def test_with_no_retry_left_a_rank_is_replaced_only_if_its_exit_shows_a_bad_card(core, failure, is_card_bad):
    core.node("a", cpus=4, gpus=4)
    job = start(core, gpus_per_worker=1, max_failures=0)
    fail, reason = GPU_FAILURES[failure]
    fail(core, job, 1)
    if is_card_bad:
        exit_on_a_bad_card(core, job, 1)
        assert ([rank.gpus for rank in job.attempt.ranks], job.failures) == ([[0], [3], [2]], 0)
        assert (job.attempt.number, job.attempt.recovery.joining) == (1, [1])
    else:
        core.exit(job, 1, code=1)
        core.obey(job)
        assert (job.state, job.failures) == ("failed", 1)
        assert why_not(core, job).startswith(reason)


def test_a_bad_card_does_not_count_as_a_step_that_keeps_failing(core):
    core.node("a", cpus=4, gpus=4)
    job = start(core, gpus_per_worker=1)
    for _ in range(3):
        crash(core, job, 1)
        recover(core, job, step=5)
    raises(core, job, 1)
    exit_on_a_bad_card(core, job, 1)
    assert (job.attempt.generation, job.failures) == (4, 3)


# When it restarts instead.


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        ({"message": "Connection closed by peer"}, "rank 1 lost touch with a peer outside"),
        ({"kind": "setup"}, "the failure is not one that a new process would mend"),
        ({"kind": "node", "type": "OlderPeers"}, "the failure is not one that a new process would mend"),
        ({"kind": "node", "type": "StorageUnavailable"}, "the failure is not one that a new process would mend"),
    ],
)
def test_some_failures_stop_the_whole_attempt(core, job, failure, reason):
    core.fail(job, 1, **failure)
    assert job.attempt.order.stop == "failure"
    assert why_not(core, job).startswith(reason)


def test_a_programs_obstacle_is_logged_only_when_a_rank_fails(core, job):
    core.rank(job, events.RecoveryOffered, 2, "its state is sharded")
    assert "cannot go on" not in core.notes(job)
    crash(core, job, 1)
    assert (why_not(core, job), job.attempt.order.stop) == ("its state is sharded", "failure")


def test_a_gang_with_a_worker_of_an_earlier_release_restarts(core):
    core.node("a")
    core.node("b", features=[each for each in features.ALL if each != features.LIVE_RECOVERY])
    job = start(core, workers=2)
    crash(core, job, nodes_of(job).index("a"))
    assert why_not(core, job) == "some of its nodes have yet to be upgraded"


def test_a_replacement_does_not_wait_for_ranks_that_have_finished(core, job):
    crash(core, job, 1)
    core.exit(job, 0)
    core.obey(job)
    assert (why_not(core, job), job.attempt.number, job.failures) == ("other ranks have finished", 2, 1)


def test_replacements_that_keep_failing_end_in_a_restart_although_they_cost_nothing(core, job):
    for _ in range(4):
        unfit(core, job, 1)
    assert (why_not(core, job), job.attempt.generation) == ("3 replacements in a row have failed", 3)


@pytest.mark.parametrize("since", ["nothing", "a checkpoint", "a minute"])
def test_a_step_that_keeps_failing_ends_in_a_restart_unless_training_has_gone_on(core, job, since):
    for _ in range(3):
        crash(core, job, 1)
        recover(core, job, step=5)
    core.wait(61 if since == "a minute" else 1)
    if since == "a checkpoint":
        core.checkpoint(job)
    crash(core, job, 1)
    if since == "nothing":
        assert why_not(core, job) == "the step after step 5 has failed 4 times"
    else:
        assert job.attempt.generation == 4


def test_a_replacement_that_cannot_be_set_up_does_not_fail_the_job(core, job):
    crash(core, job, 1)
    core.fail(job, 1, kind="setup", message="no such file")
    core.obey(job)
    assert (job.attempt.number, job.failures) == (2, 1)
    assert why_not(core, job) == "a replacement could not start: rank 1 on b: RuntimeError: no such file"


def test_a_replacement_leaves_a_node_that_lacks_what_it_needs(core, job):
    core.lose("b")
    core.fail(job, 1, kind="setup", message="no such mount", local=True)
    core.exit(job, 1, code=1)
    assert (nodes_of(job)[1], job.suspects, job.failures) == ("e", ["d"], 0)


# Checkpoints and snapshots.


def test_a_failed_ranks_upload_goes_on_and_its_checkpoint_is_committed(core, job):
    checkpoint = core.report(job, 1, 1)
    crash(core, job, 1)
    core.save(job, 0, 1)
    core.save(job, 2, 1)
    assert kept(job) == []
    core.tell(from_first_process(job, events.PartStored, 1, checkpoint, [File("shard1", 1, "x", "1/shard1")]))
    assert core.manifests[checkpoint].ranks == [0, 1, 2]


def test_a_part_that_a_hung_rank_hands_over_as_it_is_replaced_is_waited_for(core, job):
    checkpoint = core.save(job, 0, 1)
    core.save(job, 2, 1)
    hang(core, job, 1)
    core.exit(job, 1, code=-9)
    core.tell(from_first_process(job, events.PartReported, 1, checkpoint, 1, 1, False, Part(1, 1, "checkpoint", "{}")))
    recover(core, job)
    core.rank(job, events.RankPassed, 1, 1)
    assert kept(job) == []
    core.upload(job, 1, checkpoint)
    assert core.manifests[checkpoint].ranks == [0, 1, 2]


def test_a_replacement_that_exits_before_it_has_its_state_does_not_erase_its_ranks_reports(core):
    core.node("a")
    job = start(core, workers=2, max_failures=-1)
    for rank, index in ((0, 1), (1, 1), (0, 2)):
        core.save(job, rank, index)
    crash(core, job, 1)
    raises(core, job, 1)
    core.rank(job, events.RankExited, 1, 0, 1, True)
    recover(core, job)
    assert core.seen(commands.UpdatePlan)[-1].plan.attempt.ranks[1].reports == 1
    core.wait(60)
    core.save(job, 1, 2)
    assert kept(job) == [1, 2]


def test_rank_0s_parts_do_not_count_alone_while_the_rank_that_was_never_heard_is_replaced(core):
    for name in "ab":
        core.node(name)
    job = start(core, workers=2)
    core.save(job, 0, 1)
    core.save(job, 0, 2)
    core.lose("b")
    core.wait(60)
    assert kept(job) == []


def test_a_lost_nodes_late_upload_does_not_stand_in_for_the_replacements(core, job):
    core.lose("b")
    recover(core, job)
    checkpoint = core.report(job, 1, 1)
    core.save(job, 0, 1)
    core.save(job, 2, 1)
    core.tell(from_first_process(job, events.PartStored, 1, checkpoint, [File("shard1", 1, "old", "1/shard1")]))
    assert kept(job) == []


@pytest.mark.parametrize("loss", ["node", "node, while a rank exits", "unfit node", "unheard part"])
def test_a_job_whose_last_checkpoint_was_lost_with_a_rank_makes_it_again(core, job, loss):
    for rank in range(3):
        core.save(job, rank, 1)
    core.save(job, 0, 2)
    core.save(job, 2, 2)
    if loss != "unheard part":
        core.report(job, 1, 2)
    if loss == "node, while a rank exits":
        raises(core, job, 0)
        core.lose("b")
        core.exit(job, 0, code=1)
    elif loss == "unfit node":
        unfit(core, job, 1)
    else:
        core.lose("b")
    if loss == "unheard part":
        core.report(job, 1, 2, files=[], error=f"rank 1 {LOST_PART}")
    recover(core, job)
    assert (job.attempt.order.stop, kept(job)) == (None, [1])
    core.exit(job)
    assert (job.attempt.number, job.attempt.resume_from.index, job.failures) == (2, 1, 0)


def test_a_trial_that_was_stopped_at_a_lost_checkpoint_runs_to_it_again(core, job):
    core.report(job, 1, 1)
    core.lose("b")
    recover(core, job)
    core.save(job, 0, 1)
    core.save(job, 2, 1)
    core.tell(events.Halted(job.id, True, 1, 1))
    core.obey(job)
    assert (job.state, job.attempt.number) == ("running", 2)


def test_a_node_that_cannot_store_ends_the_attempt_and_the_log_says_so(core, job):
    for rank in range(3):
        core.save(job, rank, 1, error="denied" if rank == 1 else None)
    assert why_not(core, job) == "the failure is not one that a new process would mend"


def answer_copies(core, job):
    latest = {each.incarnation: each.order for each in core.seen(commands.SetSnapshotOrder)}
    for name, incarnation in list(job.snapshots.ordered.items()):
        for share in latest[incarnation].copies:
            core.tell(events.SnapshotCopied(job.id, share.snapshot_id, name, list(share.ranks)))


def holders(job):
    return {each.point.index: [share.holders for share in each.shares] for each in job.snapshots.kept}


@pytest.mark.parametrize("is_lost", [True, False])
def test_snapshots_are_made_and_copied_after_a_rank_has_moved(core, job, is_lost):
    def snapshot(index, *ranks):
        for rank in ranks:
            core.hold(job, rank, index, parts=3)
        answer_copies(core, job)

    snapshot(1, 0, 1, 2)
    snapshot(2, 1)
    core.lose("b") if is_lost else unfit(core, job, 1)
    recover(core, job)
    snapshot(2, 0, 2)
    core.wait(5)
    answer_copies(core, job)
    assert list(holders(job)) == [1]
    assert [len(set(each)) for each in holders(job)[1]] == [2, 2, 2]
    snapshot(3, 0, 1, 2)
    assert holders(job) == {3: [["a", "d"], ["d", "c"], ["c", "a"]]}
    assert list(job.snapshots.ordered) == ["a", "c", "d"]


# Size.


def test_neither_the_record_nor_the_plan_grows_with_the_number_of_replacements(core, job):
    sizes = []
    for number in range(300):
        crash(core, job, number % 3, "x" * 16_000)
        recover(core, job)
        sizes.append(len(codec.encode_record(job)))
    assert job.attempt.recovery.count == 300
    assert sizes[-1] < 1.02 * sizes[60] < 80_000
    assert len(codec.encode_plan(core.seen(commands.UpdatePlan)[-1].plan)) < 2000
    core.ask(job, "cancel")
    core.obey(job)
    assert job.attempts[0].recovery.cause is None


def lines_run_to_replace(size, share):
    """How many lines of Python it takes to replace this share of a gang, which has two ranks on each node."""
    core, lines = Core(), 0
    for number in range(size):
        core.node(f"n{number:04}")
    job = start(core, workers=size, workers_per_node=2)
    lost = [events.NodeGone(name, f"{name}.1", "lost", "") for name in nodes_of(job)[: max(2, int(size * share)) : 2]]
    decision = commands.Decision(core.now, "")
    for event in lost:
        decide(core.state, event, decision)

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        decision = core.tell()
    finally:
        sys.settrace(before)
    assert [rank.status for rank in job.attempt.ranks].count(RankStatus.SENT) == len(decision.sends) == 2 * len(lost)
    assert sum(isinstance(write, commands.AppendLog) for write in decision.writes) < 20
    return lines


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_replacement_costs_in_proportion_to_its_gang(share):
    assert lines_run_to_replace(1024, share) < 4.5 * lines_run_to_replace(256, share)
