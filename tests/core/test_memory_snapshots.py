"""Which memory snapshots are kept, which one an attempt resumes from, and when one is committed."""

import random

import pytest

from fleet.model import codec, commands, events, features
from fleet.model.checkpoints import Clashes, Part
from fleet.model.jobs import Job
from tests.core.harness import kept, nodes_of


@pytest.fixture
def job(core):
    """Rank 0 on node a, rank 1 on node b, and a spare node."""
    for name in "ab":
        core.node(name)
    made = core.submit(workers=2, workers_per_node=1, max_failures=-1)
    core.node("c")
    return made


def orders(core, job):
    """The order that each live node has now."""
    latest = {each.incarnation: each.order for each in core.seen(commands.SetSnapshotOrder) if each.job_id == job.id}
    live = {name: node.info.incarnation for name, node in core.state.nodes.items() if node.state == "ready"}
    return {name: latest[incarnation] for name, incarnation in live.items() if latest.get(incarnation)}


def snapshot(core, job, index, *, copied=True):
    for rank in range(len(job.attempt.ranks)):
        snapshot_id = core.hold(job, rank, index, parts=len(job.attempt.ranks))
    for name in nodes_of(job) if copied else ():
        core.tell(copied_by(job, snapshot_id, name))
    return snapshot_id


def copied_by(job, snapshot_id, name, error=None):
    """The answer of a node in a ring with one rank on each node."""
    return events.SnapshotCopied(job.id, snapshot_id, name, [("abc".index(name) - 1) % len(job.attempt.ranks)], error)


def held(job):
    return [each.point.index for each in job.snapshots.kept]


def upload(core, job, error=None):
    for name, order in orders(core, job).items():
        if asked := order.upload:
            counts = [1] * len(asked.ranks)
            core.tell(events.SnapshotUploaded(job.id, asked.snapshot_id, name, [*asked.ranks], counts, error))


def origin(job):
    point = job.attempt.resume_from
    return point and (point.index, "memory" if point.path.startswith("memory://") else "storage")


def test_a_snapshot_replaces_the_last_only_once_it_is_whole_and_copied(core, job):
    first = snapshot(core, job, 1)
    core.hold(job, 0, 2, parts=2)
    assert (held(job), orders(core, job)["a"].settled) == ([1], 1)
    second = core.hold(job, 1, 2, parts=2)
    order = orders(core, job)["a"]
    assert (order.keep, order.settled, order.copies[0].ranks) == ((first, second), 1, (1,))
    core.tell(copied_by(job, second, "a"))
    assert held(job) == [1, 2]
    core.tell(copied_by(job, second, "b"))
    assert (orders(core, job)["a"].keep, orders(core, job)["a"].settled) == ((second,), 2)
    assert (kept(job), core.seen(commands.WriteManifest)) == ([], [])


def test_a_node_that_dies_while_it_is_being_copied_leaves_the_snapshot_before(core, job):
    snapshot(core, job, 1)
    second = snapshot(core, job, 2, copied=False)
    core.tell(copied_by(job, second, "b"), copied_by(job, second, "a", "it has hung up"))
    core.lose("b"), core.exit(job, 0, code=1)
    assert (origin(job), nodes_of(job)) == ((1, "memory"), ["a", "c"])
    location = core.seen(commands.OpenAttempt)[-1].plan.snapshot
    assert [[holder.node for holder in share.holders] for share in location.shares] == [["a"], ["a"]]


def test_nodes_that_cannot_reach_each_other_keep_two_snapshots_at_most_and_warn_once(core, job):
    snapshot(core, job, 1)
    for index in range(2, 6):
        snapshot_id = snapshot(core, job, index, copied=False)
        core.tell(*(copied_by(job, snapshot_id, name, "refused") for name in "ab"))
    assert (held(job), orders(core, job)["a"].settled, len(job.warnings)) == ([1, 5], 5, 2)


@pytest.mark.parametrize("flaw", ["absent", "skipped", "uploaded", "out of step"])
def test_a_snapshot_without_every_ranks_matching_part_is_never_resumed_from(core, job, flaw):
    snapshot(core, job, 1)
    if flaw == "out of step":
        core.hold(job, 1, 2), core.rank(job, events.RankPassed, 0, 2), core.hold(job, 1, 3)
    core.hold(job, 0, 3)
    if flaw == "skipped":
        core.hold(job, 1, 3, error="skipped")
    elif flaw == "uploaded":
        core.save(job, 1, 3)
    core.crash(job)
    assert (origin(job), kept(job)) == ((1, "memory"), [])


def test_rank_0_may_be_the_only_one_with_files(core, job):
    core.hold(job, 0, 1), core.rank(job, events.RankPassed, 1, 1)
    assert [share.ranks for share in job.snapshots.kept[0].shares] == [[0]]


def test_the_newer_of_a_snapshot_and_a_checkpoint_is_resumed_from_whichever_is_stored_first(core, job):
    slow, _ = (core.report(job, rank, 1) for rank in range(2))
    snapshot(core, job, 2)
    core.upload(job, 0, slow), core.upload(job, 1, slow), core.crash(job)
    assert (origin(job), kept(job)) == ((2, "memory"), [1])
    core.save(job, 0, 1), core.save(job, 1, 1), core.crash(job)
    assert (origin(job), job.attempt.resume_from.attempt, orders(core, job)) == ((1, "storage"), 2, {})


def test_a_stale_attempts_part_and_a_strangers_copy_count_for_nothing(core, job):
    snapshot_id, stale = snapshot(core, job, 1, copied=False), job.attempt
    core.tell(copied_by(job, snapshot_id, "c"))
    assert [share.holders for share in job.snapshots.kept[0].shares] == [["a"], ["b"]]
    core.crash(job)
    for rank in range(2):
        part = Part(rank, 2, "folder", "{}", in_memory=True)
        core.rank(job, events.PartHeld, rank, "late", 2, 2, False, part, attempt=stale)
    assert held(job) == [1]


@pytest.mark.parametrize("stop", ["pause", "drain", "time limit"])
def test_a_graceful_stop_commits_the_newest_snapshot_before_the_attempt_ends(core, stop):
    core.node("a"), core.node("b")
    job = core.submit(workers=2, workers_per_node=1, time_limit_s=100)
    snapshot(core, job, 1), snapshot(core, job, 2, copied=False)
    {
        "pause": lambda: core.ask(job, "pause"),
        "drain": lambda: core.tell(events.Drained("a", deadline_s=0)),
        "time limit": lambda: core.wait(101),
    }[stop]()
    core.obey(job)
    assert (job.state, job.reason) == ("running", "committing its newest snapshot")
    upload(core, job)
    assert (kept(job), orders(core, job)) == ([2], {})
    assert job.state == {"pause": "paused", "drain": "queued", "time limit": "failed"}[stop]


def test_a_commit_outlasts_a_leader_an_uploader_that_dies_and_one_that_leaves_when_it_is_done(core, job):
    snapshot_id = snapshot(core, job, 1)
    core.ask(job, "pause"), core.obey(job), core.lose("b")
    assert orders(core, job)["a"].upload.ranks == (0, 1)
    core.tell(events.SnapshotUploaded(job.id, snapshot_id, "a", [0], [1]))  # The answer to the order before.
    assert core.seen(commands.WriteManifest) == []
    core.storage_answers = False
    upload(core, job), core.lose("a")
    core.state.jobs[job.id] = job = codec.decode(Job, codec.encode(job))
    core.storage_answers = True
    core.replace_leader()
    assert (job.state, kept(job), job.warnings) == ("paused", [1], [])


def test_when_an_uploader_dies_its_peer_is_asked_for_its_part_alone(core):
    for name in "abc":
        core.node(name)
    job = core.submit(workers=3, workers_per_node=1, checkpoint_score="loss")
    snapshot_id = snapshot(core, job, 1)
    core.ask(job, "pause"), core.obey(job)
    core.tell(*(events.SnapshotUploaded(job.id, snapshot_id, name, [rank], [1]) for name, rank in (("a", 0), ("c", 2))))
    core.lose("a"), core.lose("b")
    assert {name: order.upload.ranks for name, order in orders(core, job).items()} == {"c": (1,)}
    upload(core, job)
    assert (job.state, core.manifests[snapshot_id].ranks) == ("paused", [0, 1, 2])
    assert "has no number for 'loss'" in job.warnings[-1]


def test_the_names_in_reported_files_are_compared_before_their_upload_by_whoever_leads(core, job):
    snapshot_id, _ = (core.hold(job, rank, 1) for rank in range(2))
    core.ask(job, "pause"), core.obey(job)
    assert [order.upload.compared_parts for order in orders(core, job).values()] == [2, 2]
    core.tell(events.SnapshotNamed(job.id, snapshot_id, {0: ["model"]}))
    assert core.seen(commands.CompareNames) == []
    core.tell(*[events.SnapshotNamed(job.id, snapshot_id, {1: None})] * 2)
    core.state.jobs[job.id] = job = codec.decode(Job, codec.encode(job))
    core.replace_leader()
    first, second = core.seen(commands.CompareNames)
    assert (first, first.names, first.blank) == (second, {0: ["model"], 1: None}, Clashes(1, "checkpoint"))
    core.tell(events.NamesCompared(job.id, snapshot_id, first.blank))
    assert [order.upload.clashes for order in orders(core, job).values()] == [first.blank] * 2


def test_nodes_that_hold_nothing_have_no_order_once_the_attempt_has_ended(core, job):
    snapshot(core, job, 1), core.save(job, 0, 2), core.save(job, 1, 2), core.ask(job, "pause"), core.obey(job)
    assert (job.state, orders(core, job)) == ("paused", {})


def test_an_elastic_job_grows_at_a_snapshot(core):
    core.node("a", cpus=1)
    job = core.submit(workers=2, min_workers=1)
    core.node("b", cpus=1), core.wait(600), snapshot(core, job, 1), core.obey(job), upload(core, job)
    assert (nodes_of(job), origin(job)) == (["a", "b"], (1, "storage"))


def test_a_restart_skips_storage_only_if_every_node_of_every_attempt_has_said_that_it_left_no_outputs(core, job):
    def restart(*said):
        core.fail(job), core.wait(100)
        attempt = job.attempt
        core.tell(*(events.RankExited(job.id, attempt.token, rank, 0, 1, True, it) for rank, it in enumerate(said)))
        return job.attempt.no_earlier_outputs

    assert [restart(True, True), restart(True, True), restart(True, False), restart(True, True)] == [1, 1, 0, 0]


def test_a_snapshot_that_storage_refuses_stays_in_memory_and_is_tried_again(core, job):
    snapshot(core, job, 1)
    core.ask(job, "pause"), core.obey(job), upload(core, job, "access denied")
    assert (job.state, held(job)) == ("paused", [1])
    assert "is still in its nodes' memory: on node a: access denied" in job.warnings[0]
    core.wait(61), upload(core, job)
    assert (job.state, kept(job), orders(core, job)) == ("paused", [1], {})


def test_a_job_that_cannot_restart_soon_commits_its_snapshot(core, job):
    snapshot(core, job, 1)
    core.lose("c"), core.lose("b"), core.exit(job, 0, code=1), core.wait(59)
    assert orders(core, job)["a"].upload is None
    core.wait(2), core.node("d")
    assert job.attempt is None
    upload(core, job)
    assert origin(job) == (1, "storage")


@pytest.mark.parametrize("error", [None, "access denied"])
def test_a_snapshot_that_a_node_cannot_read_goes_through_storage_and_spends_no_retry(core, job, error):
    snapshot(core, job, 1)
    core.crash(job), core.crash(job, kind="checkpoint", message="a snapshot cannot be read"), upload(core, job, error)
    assert (origin(job), job.failures) == (None if error else (1, "storage"), 1)


def test_a_cancel_does_not_wait_for_a_commit_and_the_end_of_a_job_frees_its_snapshots(core, job):
    snapshot(core, job, 1)
    core.ask(job, "pause"), core.obey(job), core.ask(job, "cancel")
    assert (job.state, job.snapshots, orders(core, job)) == ("cancelled", None, {})


def test_a_job_with_a_snapshot_waits_for_nodes_that_can_read_it(core, job):
    snapshot(core, job, 1)
    core.lose("c"), core.node("old", features=[each for each in features.ALL if each != features.MEMORY_SNAPSHOTS])
    core.lose("b"), core.exit(job, 0, code=1)
    assert job.attempt is None


@pytest.mark.parametrize("seed", range(150))
def test_in_any_order_of_faults_nodes_have_what_they_are_asked_for_and_one_loss_costs_no_copied_snapshot(core, seed):
    """The nodes here keep and free parts exactly as their orders say."""
    choose, memory, reports, safe = random.Random(seed), {name: {} for name in "abcd"}, {}, (0, 0)
    for name in memory:
        core.node(name)
    job, checked = core.submit(workers=3, workers_per_node=1, max_failures=-1), set()

    def save():
        if job.attempt and not job.attempt.order.stop:
            token = job.attempt.token
            rank = min(range(3), key=lambda rank: (reports.get((token, rank), 0), choose.random()))
            index = reports[token, rank] = reports.get((token, rank), 0) + 1
            memory[nodes_of(job)[rank]][core.hold(job, rank, index, parts=3), rank] = token, index

    def copy():
        for name, order in orders(core, job).items():
            for share in order.copies if choose.random() < 0.7 else ():
                keys = [(share.snapshot_id, rank) for rank in share.ranks]
                assert all(key in memory[holder.node] for key in keys for holder in share.holders)
                memory[name] |= dict.fromkeys(keys if share.holders else (), ("", 0))
                core.tell(
                    events.SnapshotCopied(
                        job.id, share.snapshot_id, name, [*share.ranks], None if share.holders else "gone"
                    )
                )

    def store():
        for name, order in orders(core, job).items():
            if asked := order.upload:
                assert all((asked.snapshot_id, rank) in memory[name] for rank in asked.ranks)
        upload(core, job, choose.choice([None, None, "down"]))

    def restart_node():
        nonlocal safe
        name = choose.choice([*memory])
        before, memory[name] = safe, {}
        core.node(name, incarnation=f"{name}.{choose.random()}")
        assert newest() >= before
        safe = (0, 0)  # A second loss may take the other copy.

    def newest():
        points = [*job.checkpoints, *(each.point for each in (job.snapshots.kept if job.snapshots else ()))]
        return max([(0, 0), *((point.attempt, point.index) for point in points)])

    actions = {save: 12, copy: 4, store: 2, restart_node: 1, core.replace_leader: 1, lambda: core.obey(job): 3}
    actions[lambda: job.attempt and core.fail(job)] = 0.5
    actions[lambda: core.ask(job, choose.choice(["pause", "resume", "resume"]))] = 1.5
    actions[lambda: job.attempt and core.rank(job, events.RankResumed, 0)] = 2
    actions[lambda: core.wait(31)] = 1.5
    for action in choose.choices([*actions], [*actions.values()], k=150):
        action()
        now, live = orders(core, job), job.attempt and job.attempt.token
        for name, parts in memory.items():
            order = now.get(name)
            for (snapshot_id, rank), (token, index) in list(parts.items()):
                is_settled = order and order.token == token and order.settled >= index
                if not (order and snapshot_id in order.keep) and (token != live or is_settled):
                    del parts[snapshot_id, rank]
        for each in job.snapshots.kept if job.snapshots else ():
            safe = max(safe, (each.point.attempt, each.point.index)) if each.is_replicated else safe
        plan = core.seen(commands.OpenAttempt)[-1].plan
        if plan.snapshot and plan.attempt.token not in checked:
            checked.add(plan.attempt.token)
            assert sorted(rank for share in plan.snapshot.shares for rank in share.ranks) == [0, 1, 2]
            for share in plan.snapshot.shares:
                assert share.holders
                assert all((share.snapshot_id, share.ranks[0]) in memory[holder.node] for holder in share.holders)
    core.ask(job, "cancel"), core.obey(job)
    assert (job.state, orders(core, job)) == ("cancelled", {})
