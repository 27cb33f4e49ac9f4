"""What the core does for a sweep and its trials, with the policy played by hand."""

import pytest

from fleet.model import commands, events
from fleet.model.failures import Failure
from fleet.model.spec import Gang, Sweep, Trial
from tests.core.harness import kept, nodes_of

_HELPERS = {"cpus_per_worker": 4, "helpers": [{"disk": 1}, {"disk": 1, "CPU": 1}]}


def start_sweep(core, *gangs):
    return core.submit(sweep=Sweep(blob="0" * 64, python="3", gangs=list(gangs)))


@pytest.fixture
def sweep(core):
    core.node("a", cpus=2)
    return start_sweep(core)


def trial(core, sweep, **spec):
    return core.submit(trial=Trial(sweep=sweep.id, id="t", name="t"), **spec)


def news(core, sweep, job, kind="trial"):
    rows = [each.row.document(core.now) for each in core.seen(commands.AppendResult) if each.job_id == sweep.id]
    return [row for row in rows if row["kind"] == kind and row["job"] == job.id]


def obey(core, job, attempt=None):
    attempt = attempt or job.attempt
    assert attempt.order.stop
    for number, rank in enumerate(attempt.ranks):
        core.rank(job, events.RankExited, number, rank.reports, 0, True, attempt=attempt)


def park(core, job):
    core.tell(events.Halted(job.id, final=False))
    obey(core, job)


def take_over(core, job, donor, path):
    core.tell(events.Amended(job.id, job.wanted.model_copy(update={"start_from": path}), donor.id))


def kill_driver(core, sweep):
    driver = sweep.driver
    core.rank(sweep, events.RankFailed, 0, Failure("process", "Killed", "SIGKILL", exit_code=-9), attempt=driver)
    core.exit(sweep, code=-9, attempt=driver)


def is_idle(core):
    return not any(any(node.used.values()) or node.tasks for node in core.state.nodes.values())


def test_a_sweep_takes_no_room_from_its_trials_and_ends_with_its_driver(core, sweep):
    jobs = [trial(core, sweep) for _ in range(2)]
    assert [job.state for job in (sweep, *jobs)] == ["running"] * 3
    for job in jobs:
        core.exit(job)
    core.exit(sweep, attempt=sweep.driver)
    assert sweep.state == "succeeded"
    assert is_idle(core)


def test_a_sweep_hears_once_of_each_change_and_each_checkpoint(core, sweep):
    job = trial(core, sweep, max_failures=1)
    core.save(job, 0, 1)
    core.crash(job)
    core.wait(5)
    core.crash(job)
    told = [(row["state"], row["attempt"], bool(row["error"])) for row in news(core, sweep, job)]
    assert told == [("running", 1, False), ("queued", 1, True), ("running", 2, False), ("failed", 2, True)]
    assert [row["path"] for row in news(core, sweep, job, "saved")] == [job.checkpoints[0].path]


def test_a_sweep_does_not_take_a_checkpoint_whose_commit_was_overtaken_for_the_latest(core, sweep):
    job, core.storage_answers = trial(core, sweep), False
    older, newer = core.save(job, 0, 1), core.save(job, 0, 2)
    core.tell(events.ManifestWritten(job.id, newer), events.ManifestWritten(job.id, older))
    assert [each.id for each in job.checkpoints] == [older, newer]
    assert news(core, sweep, job, "saved")[-1]["path"] == job.checkpoints[-1].path


def test_a_trial_that_is_stopped_in_a_report_ends_there_and_makes_room(core, sweep):
    job, waiting = trial(core, sweep, cpus_per_worker=2), trial(core, sweep)
    core.tell(events.Halted(job.id, True, attempt=1, report=3))
    assert (job.attempt.order.report, job.attempt.order.final) == (3, True)
    obey(core, job)
    assert (job.state, job.reason, waiting.state) == ("succeeded", "stopped by its sweep", "running")


def test_a_halt_that_answers_an_earlier_attempt_stops_the_present_one_anywhere(core, sweep):
    job = trial(core, sweep, max_failures=1)
    core.crash(job)
    core.tell(events.Halted(job.id, True, attempt=1, report=3))
    assert (job.attempt.order.stop, job.attempt.order.report) == ("pause", 0)


def test_a_stopped_trial_is_still_ended_in_the_report_that_it_waits_in(core, sweep):
    job = trial(core, sweep)
    core.tell(events.Halted(job.id, final=True), events.Halted(job.id, False, attempt=1, report=3))
    assert (job.attempt.order.report, job.attempt.order.final) == (3, True)
    assert core.notes(job).count("its sweep") == 1


def test_a_trial_that_is_stopped_between_reports_fails_if_its_last_checkpoint_goes_with_its_node(core, sweep):
    job = trial(core, sweep)
    core.save(job, 0, 1)
    core.report(job, 0, 2)
    core.tell(events.Halted(job.id, final=True))
    core.lose("a")
    assert (job.state, kept(job)) == ("failed", [1])
    assert "the last checkpoint could not be stored: node a is gone" in news(core, sweep, job)[-1]["error"]["message"]


@pytest.mark.parametrize("report", [0, 1], ids=["between reports", "in a report"])
def test_a_stopped_trial_whose_last_checkpoint_is_stored_loses_nothing_with_its_node(core, sweep, report):
    job = trial(core, sweep)
    core.save(job, 0, 1)
    core.tell(events.Halted(job.id, True, attempt=1, report=report))
    core.lose("a")
    assert (job.state, len(job.attempts)) == ("succeeded", 1)


def test_a_trial_that_is_making_its_lost_ending_again_fails_if_its_sweep_is_cancelled(core, sweep):
    job = trial(core, sweep)
    core.report(job, 0, 1)
    core.tell(events.Halted(job.id, True, attempt=1, report=1))
    core.lose("a")
    assert job.state == "queued"
    core.ask(sweep, "cancel")
    assert (job.state, news(core, sweep, job)[-1]["abandoned"]) == ("failed", False)


def test_a_stopped_queued_trial_never_starts(core, sweep):
    first, second = trial(core, sweep, cpus_per_worker=2), trial(core, sweep)
    core.tell(events.Halted(second.id, final=True))
    core.exit(first)
    assert (second.state, second.attempts) == ("cancelled", [])


def test_a_stop_cannot_be_taken_back(core, sweep):
    job = trial(core, sweep)
    core.tell(events.Halted(job.id, final=True), events.Halted(job.id, final=False), events.Unparked(job.id))
    obey(core, job)
    assert job.state == "succeeded"


def test_a_trial_counts_as_parked_only_once_its_checkpoint_is_committed_and_resumes_from_it(core, sweep):
    job = trial(core, sweep)
    checkpoint_id = core.report(job, 0, 1)
    park(core, job)
    assert not news(core, sweep, job)[-1]["parked"]
    core.upload(job, 0, checkpoint_id)
    assert news(core, sweep, job)[-1]["parked"]
    assert not any(core.state.nodes["a"].used.values())
    core.tell(events.Unparked(job.id))
    assert (job.attempt.resume_from.id, job.failures) == (checkpoint_id, 0)


def test_a_trial_that_is_resumed_and_parked_in_one_batch_is_said_to_be_parked_again(core, sweep):
    park(core, job := trial(core, sweep))
    before = len(news(core, sweep, job))
    core.tell(events.Unparked(job.id), events.Halted(job.id, final=False))
    assert [row["parked"] for row in news(core, sweep, job)[before:]] == [True]


@pytest.mark.parametrize("first", ["user", "scheduler"])
def test_a_trial_that_both_have_paused_runs_only_when_its_user_and_its_scheduler_agree(core, sweep, first):
    park(core, job := trial(core, sweep))
    core.ask(job, "pause")
    resumes = {"user": events.Requested(job.id, "resume"), "scheduler": events.Unparked(job.id)}
    core.tell(resumes.pop(first))
    assert job.state == "paused"
    assert ("scheduler" if first == "user" else f"fleet resume {job.id}") in job.reason
    assert news(core, sweep, job)[-1]["held"] == (first == "scheduler")
    core.tell(*resumes.values())
    assert job.state == "running"


def test_an_amended_trial_runs_its_new_spec_from_its_own_checkpoint(core, sweep):
    job = trial(core, sweep)
    own = core.save(job, 0, 1)
    park(core, job)
    core.tell(events.Amended(job.id, job.wanted.model_copy(update={"cpus_per_worker": 2})), events.Unparked(job.id))
    assert core.seen(commands.OpenAttempt)[-1].plan.spec.cpus_per_worker == 2
    assert job.attempt.resume_from.id == own


def test_a_trial_that_takes_over_starts_from_its_donor_until_it_has_saved_again(core, sweep):
    donor, job = trial(core, sweep), trial(core, sweep, max_failures=1)
    core.save(donor, 0, 1)
    core.save(job, 0, 1)
    park(core, job)
    take_over(core, job, donor, path := donor.checkpoints[0].path)
    core.tell(events.Unparked(job.id))
    assert (job.attempt.resume_from, job.wanted.start_from) == (None, path)
    own = core.save(job, 0, 1)
    core.crash(job)
    assert job.attempt.resume_from.id == own


def test_retention_spares_a_borrowed_checkpoint_until_its_borrower_has_ended(core, sweep):
    donor, job = trial(core, sweep, keep_checkpoints=1), trial(core, sweep)
    core.save(donor, 0, 1)
    take_over(core, job, donor, donor.checkpoints[0].path)
    core.save(donor, 0, 2)
    assert kept(donor) == [1, 2]
    core.exit(job)
    assert kept(donor) == [2]


def test_a_reserved_checkpoint_is_kept_beside_those_that_are_already_on_loan(core, sweep):
    donor = trial(core, sweep, keep_checkpoints=1)
    core.tell(events.Lent(sweep.id, [core.save(donor, 0, 1)]))
    core.save(donor, 0, 2)
    core.inbox.append(events.Lent(sweep.id, [donor.checkpoints[-1].id], additional=True))
    core.save(donor, 0, 3)
    assert kept(donor) == [1, 2, 3]


def test_a_trial_is_never_given_another_checkpoint_than_the_one_that_its_sweep_chose(core, sweep):
    donor, job = trial(core, sweep, keep_checkpoints=1), trial(core, sweep)
    core.save(donor, 0, 1)
    chosen = donor.checkpoints[0].path
    core.save(donor, 0, 2)
    take_over(core, job, donor, chosen)
    late = core.submit(trial=Trial(sweep=sweep.id, id="t", name="t", borrowed=True), start_from=chosen)
    assert job.wanted.start_from == late.wanted.start_from == chosen


def test_a_sweep_is_paused_once_all_its_trials_are_and_resumes_only_those_that_it_paused(core, sweep):
    park(core, parked := trial(core, sweep))
    running, held = trial(core, sweep, cpus_per_worker=2), trial(core, sweep)
    core.ask(held, "pause")
    core.ask(sweep, "pause")
    late = trial(core, sweep)
    assert (sweep.state, sweep.reason) == ("running", "pausing its trials")
    obey(core, running)
    assert {job.state for job in (sweep, running, late)} == {"paused"}
    assert f"fleet resume {sweep.id}" in running.reason
    core.ask(sweep, "resume")
    core.tell()
    assert [job.state for job in (sweep, running, late)] == ["running", "running", "queued"]
    assert (parked.state, held.state) == ("paused", "paused")


@pytest.mark.parametrize("outcome", ["cancelled", "failed"])
def test_a_sweep_that_ends_early_takes_its_trials_with_it_and_ends_last(core, sweep, outcome):
    park(core, parked := trial(core, sweep))
    running, queued, driver = trial(core, sweep, cpus_per_worker=2), trial(core, sweep), sweep.driver
    if outcome == "cancelled":
        core.ask(sweep, "cancel")
    else:
        core.fail(sweep, attempt=driver)
    obey(core, sweep, driver)
    late = trial(core, sweep)
    assert (sweep.state, sweep.reason) == ("running", "stopping its trials")
    obey(core, running)
    assert sweep.state == outcome
    for job in (parked, running, queued, late):
        assert (job.state, job.reason.partition(";")[0]) == ("cancelled", "its sweep ended first")
        assert news(core, sweep, job)[-1]["abandoned"]
    assert is_idle(core)


def test_a_trial_whose_sweep_has_gone_never_starts(core, sweep):
    core.exit(sweep, attempt=sweep.driver)
    job = trial(core, sweep)
    assert (job.state, job.attempts) == ("cancelled", [])


def test_cancelling_one_trial_leaves_the_sweep_and_the_others_alone(core, sweep):
    job, other = trial(core, sweep), trial(core, sweep)
    core.ask(job, "cancel")
    obey(core, job)
    assert (job.state, news(core, sweep, job)[-1]["abandoned"]) == ("cancelled", False)
    assert (sweep.state, other.attempt.order.stop) == ("running", None)


def test_a_driver_is_replaced_however_often_its_node_is_lost(core, sweep):
    core.node("trials", cpus=3)
    job = trial(core, sweep, cpus_per_worker=3)
    for number in range(10):
        core.node(f"spare{number}", cpus=0)
        lost = sweep.driver
        core.lose(lost.ranks[0].node)
        assert sweep.driver.token != lost.token
    assert (sweep.state, len(job.attempts), job.attempt.order.stop) == ("running", 1, None)


def test_a_sweep_with_no_node_for_its_driver_waits_for_one(core, sweep):
    core.lose("a")
    assert sweep.reason == "waiting for a node to run its driver on"
    core.node("b")
    assert (sweep.driver.ranks[0].node, sweep.reason) == ("b", "")


def test_a_killed_driver_is_replaced_unless_that_keeps_happening(core, sweep):
    for _ in range(5):
        kill_driver(core, sweep)
        assert sweep.state == "running"
    kill_driver(core, sweep)
    assert (sweep.state, sweep.error.exit_code) == ("failed", -9)


def test_drivers_that_are_killed_now_and_then_never_end_the_sweep(core, sweep):
    for _ in range(10):
        core.wait(100)
        kill_driver(core, sweep)
    assert (sweep.state, sweep.drivers) == ("running", 11)


def test_a_sweep_whose_trials_no_nodes_can_hold_fails_before_anything_runs(core):
    core.node("a", cpus=2)
    sweep = start_sweep(core, Gang(), Gang(gpus_per_worker=1))
    assert (sweep.state, sweep.drivers) == ("failed", 0)
    assert "no trial was started" in sweep.error.message
    assert "GPU" in sweep.error.message


def test_the_fit_check_waits_for_a_first_node_ignores_busy_ones_and_is_made_once(core):
    busy, sweep = core.submit(cpus_per_worker=2), start_sweep(core, Gang(cpus_per_worker=2))
    assert sweep.state == "queued"
    core.node("a", cpus=2)
    assert (busy.state, start_sweep(core, Gang(cpus_per_worker=2)).state) == ("running", "running")
    core.node("small", cpus=1)
    core.lose("a")
    assert (sweep.state, sweep.driver.ranks[0].node) == ("running", "small")


def test_a_sweep_warns_once_of_trials_that_turn_out_not_to_fit(core, sweep):
    for _ in range(2):
        trial(core, sweep, cpus_per_worker=9)
    assert [warning.partition(":")[0] for warning in sweep.warnings] == ["trials are held up"]


def test_unequal_bundles_are_reserved_all_together_or_not_at_all(core, sweep):
    core.node("large", cpus=8)
    core.node("disks", cpus=2, custom={"disk": 3})
    first, second = trial(core, sweep, **_HELPERS), trial(core, sweep, **_HELPERS)
    assert nodes_of(first) == ["large", "disks", "disks"]
    assert [rank.helper for rank in first.attempt.ranks] == [False, True, True]
    assert second.state == "queued"
    assert core.state.nodes["large"].used == first.attempt.ranks[0].resources


def test_helpers_are_released_when_the_head_ends_and_hold_up_no_checkpoint(core, sweep):
    core.node("large", cpus=8, custom={"disk": 2})
    job = trial(core, sweep, **_HELPERS)
    core.save(job, 0, 1)
    assert kept(job) == [1]
    core.exit(job, 0)
    obey(core, job)
    core.exit(sweep, attempt=sweep.driver)
    assert job.state == "succeeded"
    assert is_idle(core)


def test_a_trial_that_loses_a_helpers_node_restarts_whole(core, sweep):
    core.node("large", cpus=8)
    core.node("disks", custom={"disk": 2})
    job = trial(core, sweep, **_HELPERS)
    core.lose("disks")
    obey(core, job)
    assert not any(core.state.nodes["large"].used.values())
    core.node("other", custom={"disk": 2})
    assert (nodes_of(job), job.failures) == (["large", "other", "other"], 0)
