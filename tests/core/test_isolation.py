"""A fault stays with its owner: a node's with the node, and one job's with that job."""

import copy
from dataclasses import replace

import pytest

from fleet.core import checkpoints, decide
from fleet.model import codec, commands, events, features, layout
from fleet.model.checkpoints import CommittedCheckpoint
from fleet.model.errors import JobFault
from fleet.model.failures import NODE_UNFIT, STORAGE_AWAY
from fleet.model.jobs import Job
from fleet.model.spec import JobSpec, Sweep, Trial
from tests.core.harness import WITH_CALLBACKS, nodes_of

LACKING = {"kind": "setup", "local": True, "message": "/mnt/runs is not mounted"}
UNFIT = {"kind": "node", "type": NODE_UNFIT, "message": "its disk is full"}


@pytest.mark.parametrize("trouble", [LACKING, UNFIT])
def test_a_nodes_trouble_moves_the_job_for_free_and_marks_the_node_until_it_works(core, trouble):
    a, _, _ = (core.node(name) for name in "abc")
    job = core.submit()
    core.crash(job, **trouble)
    core.crash(job, **trouble)
    assert (nodes_of(job), job.failures) == (["c"], 0)
    assert a.trouble == f"it could not run job {job.id}: {trouble['message']}"
    core.exit(job)
    assert a.trouble
    core.exit(core.submit())
    assert not a.trouble


def test_a_mount_that_is_lost_during_the_last_upload_moves_the_job(core):
    core.node("a"), core.node("b")
    job = core.submit()
    checkpoint_id = core.report(job, 0, 1)
    core.exit(job)
    core.fail(job, **LACKING)
    core.upload(job, 0, checkpoint_id, error="not mounted")
    assert (nodes_of(job), job.failures) == (["b"], 0)


def test_a_job_that_every_node_has_refused_tries_them_in_turn(core):
    for name in "abc":
        core.node(name)
    job, tried = core.submit(), ""
    for _ in range(7):
        tried += nodes_of(job)[0]
        core.crash(job, **UNFIT)
        core.wait(30)
    assert tried == "abcabca"


def test_what_every_node_lacks_fails_a_job_that_has_never_run_and_marks_no_node(core):
    nodes = [core.node(name) for name in "ab"]
    core.node("drained")
    core.tell(events.Drained("drained"))
    job = core.submit(max_failures=-1)
    core.crash(job, **LACKING)
    core.crash(job, **LACKING)
    assert (job.state, job.error.message) == ("failed", LACKING["message"])
    assert [node.trouble for node in nodes] == ["", ""]


@pytest.mark.parametrize(("max_failures", "state"), [(0, "failed"), (-1, "running")])
def test_a_job_that_has_run_waits_for_its_only_node_to_mend_but_not_for_ever(core, max_failures, state):
    core.node("a")
    job = core.submit(max_failures=max_failures)
    core.rank(job, events.RankClaimed, 0, 100)
    for _ in range(20):
        assert job.state == "running"
        core.crash(job, **LACKING)
        core.wait(30)
    assert (job.state, job.failures) == (state, 0)


def test_storage_that_stays_away_is_charged_neither_to_the_job_nor_to_the_node(core):
    node, job = core.node("a"), core.submit()
    for _ in range(30):
        core.crash(job, kind="node", type=STORAGE_AWAY)
        core.wait(30)
    assert (job.state, job.failures, node.trouble) == ("running", 0, "")


def test_a_job_leaves_a_node_that_alone_may_be_cut_off_from_storage(core):
    a, _ = core.node("a"), core.node("b")
    job = core.submit()
    core.crash(job, kind="node", type=STORAGE_AWAY)
    assert (nodes_of(job), bool(a.trouble)) == (["b"], True)


@pytest.mark.parametrize(("denied", "workers", "moves"), [(True, 1, True), (False, 3, True), (False, 1, False)])
def test_a_job_leaves_a_node_that_cannot_store_but_trains_on_through_an_outage(core, denied, workers, moves):
    for name in "abc":
        core.node(name)
    job = core.submit(workers=workers)
    bad = job.attempt.ranks[-1].node
    for rank in range(workers - 1):
        core.save(job, rank, 1)
    core.rank(job, events.PartStored, workers - 1, core.report(job, workers - 1, 1), [], [], "no", denied)
    core.obey(job)
    assert (bad not in nodes_of(job), job.failures) == (moves, 0)


def test_the_newest_snapshot_that_redis_has_lost_is_resumed_from(core):
    core.node("a")
    job = core.submit(max_failures=1)
    older, newer = (CommittedCheckpoint(f"{job.id}.1.00000{n}.folder", n, job.id, 1, 0, f"/s/{n}") for n in (1, 2))
    job.checkpoints = [older]
    core.tell(events.StorageChecked(job.id, [newer], 1))
    core.crash(job)
    assert job.attempt.resume_from.id == newer.id


def test_a_driver_moves_off_a_node_that_cannot_run_it(core):
    core.node("a"), core.node("b")
    job = core.submit(**WITH_CALLBACKS)
    driver = job.driver
    core.fail(job, attempt=driver, **LACKING)
    core.exit(job, code=1, attempt=driver)
    assert (driver.ranks[0].node, job.driver.ranks[0].node, job.outcome) == ("a", "b", None)


def test_an_exception_names_its_job_and_that_job_alone_is_failed(core, monkeypatch):
    node = core.node("a")
    broken, bystander = core.submit(), core.submit()
    waiting, follower = core.submit(), core.submit(after=[broken.id])
    commit_ready = checkpoints.commit_ready
    monkeypatch.setattr(
        checkpoints, "commit_ready", lambda *given: 1 / 0 if given[2] is broken else commit_ready(*given)
    )
    with pytest.raises(JobFault) as fault:
        core.rank(broken, events.RankClaimed, 0, 100)
    assert (fault.value.job_id, type(fault.value.__cause__)) == (broken.id, ZeroDivisionError)
    core.tell(events.DecisionFailed(broken.id, "division by zero"))
    assert [job.state for job in (broken, bystander, waiting, follower)] == ["failed", "running", "running", "failed"]
    assert (broken.error.type, node.tasks) == ("InternalError", 2)


def test_a_record_does_not_grow_as_ranks_times_attempts(core):
    for number in range(8):
        core.node(f"node{number}", cpus=32)
    job, sizes = core.submit(workers=256, max_failures=-1), []
    for _ in range(30):
        core.fail(job, message="x" * 16_000)
        attempt = job.attempt
        core.tell(*(events.RankExited(job.id, attempt.token, rank, 0, 1, True) for rank in range(256)))
        core.wait(30)
        sizes.append(len(codec.encode_record(job)))
    assert sizes[-1] < 2.5 * sizes[0]
    assert [attempt.size or len(attempt.ranks) for attempt in job.attempts] == [256] * 31


def test_a_job_that_sets_a_newer_key_goes_only_to_nodes_that_know_it(core, monkeypatch):
    monkeypatch.setattr(features, "NEWER_KEYS", ("trace_steps",))
    core.node("a", features=[])
    newer, plain = core.submit(trace_steps="1:2"), core.submit()
    assert (newer.state, nodes_of(plain)) == ("queued", ["a"])
    core.node("b", features=["trace_steps"])
    assert nodes_of(newer) == ["b"]


def test_drivers_prefer_upgraded_nodes_and_a_sweep_that_this_release_pickled_waits_for_one(core):
    core.node("a", features=[])
    spec = JobSpec(command=["train"], sweep=Sweep(blob="0" * 64, python="3"))
    core.tell(events.Submitted(newer := Job("newer", spec, "/s", "/s", "/s/newer", 0, features=[features.PICKLES])))
    assert (newer.driver, newer.reason) == (None, "waiting for an upgraded node to run its driver on")
    core.node("b")
    older = core.submit(sweep=spec.sweep)
    assert [job.driver.ranks[0].node for job in (newer, older)] == ["b", "b"]
    core.lose("b")
    assert (newer.driver, older.driver.ranks[0].node) == (None, "a")


def test_a_job_whose_ranks_hold_files_of_their_own_stays_on_upgraded_nodes(core):
    core.node("a")
    job = core.submit(workers=2)
    core.node("old", features=[])
    for rank in (0, 1):
        core.save(job, rank, 1, {"model.pt": f"hash{rank}"})
    core.lose("a")
    assert (job.state, "of which old must be upgraded" in job.reason) == ("queued", True)
    core.node("b")
    assert nodes_of(job) == ["b", "b"]


def test_two_leaders_that_cannot_hear_each_other_give_one_attempt_number_different_tags(core):
    core.node("a")
    job, ids = core.submit(drained=False), set()
    for seed in ("one", "another"):
        state = copy.deepcopy(replace(core.state, index=None))
        decide(state, events.Tick(), commands.Decision(core.now, seed))
        attempt = state.jobs[job.id].attempt
        assert attempt.number == 1
        ids.add(layout.checkpoint_id(job.id, attempt.number, 1, attempt.tag))
    assert [layout.maker(each) for each in ids] == [job.id, job.id]


def test_a_commit_that_redis_may_have_lost_is_not_deleted_as_an_unfinished_upload(core):
    core.node("a")
    core.report(core.submit(), 0, 1)
    core.tell(events.TookOver(server_changed=True))
    core.lose("a")
    assert core.seen(commands.DeleteCheckpoint) == []


def test_a_sweeps_warning_of_trials_that_are_held_up_goes_once_they_run(core):
    core.node("a")
    sweep = core.submit(sweep=Sweep(blob="0" * 64, python="3"))
    trial = core.submit(trial=Trial(sweep=sweep.id, id="t", name="t"), cpus_per_worker=8)
    core.node("b")
    assert "trials are held up" in sweep.warnings[0]
    core.node("large", cpus=8)
    assert (trial.state, sweep.warnings) == ("running", [])


def test_a_gang_with_a_node_of_the_first_release_has_no_tag_so_that_its_nodes_agree_on_ids(core):
    core.node("a"), core.node("b", features=[])
    assert core.submit(workers=4).attempt.tag == ""
