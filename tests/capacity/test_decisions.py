"""What the autoscaler starts and stops, against the real core, in simulation."""

import itertools
import random
from dataclasses import replace

import pytest

from fleet.capacity.model import AT_ONCE, CORDON, FleetView, MachineRecord
from fleet.model import events, resources
from fleet.model.failures import NODE_UNFIT, Failure
from fleet.model.nodes import Node
from fleet.model.state import Project, State
from tests.capacity.simulator import NODE, SWEEP, WITH_CALLBACKS, Faults, World, new_scaler


def test_a_pool_goes_from_no_nodes_to_a_finished_gang_and_back_to_none():
    world = World()
    job = world.submit(workers=32)
    world.run(10)
    assert (len(world.running), world.scaler.capacity.awaited) == (4, [job.id])
    world.finish()
    assert (job.state, len(world.machines), world.running, world.state.nodes) == ("succeeded", 4, [], {})


@pytest.mark.parametrize(
    ("jobs", "fields", "nodes"),
    [
        (9, {}, 2),
        (1, {"workers": 9}, 2),
        (3, {"gpus_per_worker": 5}, 3),
        (1, {"workers": 4, "workers_per_node": 1}, 4),
        (2, {"workers": 3, "placement": "STRICT_SPREAD"}, 3),
        (1, {"workers": 3, "placement": "SPREAD"}, 1),
        (1, {"workers": 3, "resources_per_worker": {"licence": 1}}, 2),
        (1, {"label_selector": {"zone": "east"}}, 1),
        (17, {"gpus_per_worker": 0.5}, 2),
        (1, {"helpers": [{"GPU": 8}]}, 2),
        (1, {"workers": "8:32"}, 1),
        (100, {}, 8),
    ],
)
def test_it_starts_as_many_nodes_as_the_scheduler_needs(jobs, fields, nodes):
    world = World(node={**NODE, "resources": {"licence": 2}, "labels": {"zone": "east"}})
    for _ in range(jobs):
        world.submit(**fields)
    world.run(600)
    assert len(world.machines) == nodes
    assert sum(job.state == "running" for job in world.state.jobs.values()) == min(jobs, 64)


@pytest.mark.parametrize(
    "fields",
    [
        {"workers": 65},
        {"gpus_per_worker": 9},
        {"workers": 9, "placement": "STRICT_PACK"},
        {"workers": 9, "workers_per_node": 1},
        {"label_selector": {"zone": "west"}},
        {"resources_per_worker": {"licence": 1}},
        {"memory_per_worker": "1GiB"},
    ],
)
def test_it_starts_none_for_a_job_that_they_could_not_run_and_goes_on_to_the_next(fields):
    world = World()
    unfit, fit = world.submit(**fields), world.submit()
    world.run(600)
    assert (len(world.machines), world.scaler.capacity.unfit, fit.state) == (1, [unfit.id], "running")


def test_a_job_that_is_paused_or_waits_for_another_gets_no_nodes_until_it_can_start():
    world = World()
    first = world.submit(workers=8)
    second, paused = world.submit(workers=16, after=[first.id]), world.submit(workers=64)
    world.tell(events.Requested(paused.id, "pause"))
    world.run(3000)
    assert len(world.machines) == 1
    world.run(1500)
    assert (len(world.machines), second.state) == (2, "running")


def test_a_projects_limit_bounds_its_nodes_and_a_quota_comes_first():
    world = World(max_nodes=3)
    world.tell(
        events.ProjectConfigured(Project("small", limit=resources.to_units({"GPU": 8}))),
        events.ProjectConfigured(Project("owed", quota=resources.to_units({"GPU": 16}))),
    )
    for _ in range(3):
        world.submit(workers=8, project="small")
    world.run(5)
    assert len(world.machines) == 1
    world.submit(workers=16, project="other")
    owed = world.submit(workers=16, project="owed")
    world.run(5)
    assert world.scaler.capacity.awaited[0] == owed.id


def test_a_gang_that_must_wait_for_running_jobs_gets_its_nodes_only_then():
    world = World(max_nodes=4)
    world.submit(workers=8)
    world.run(200)
    gang, later = world.submit(workers=32), world.submit(workers=8)
    world.run(3000)
    assert (len(world.machines), world.scaler.capacity.blocked, later.state) == (1, gang.id, "queued")
    world.finish()
    assert (gang.state, later.state) == ("succeeded", "succeeded")


def test_a_short_job_gets_a_node_behind_a_gang_that_waits():
    world = World(max_nodes=4)
    world.submit(workers=8)
    world.run(200)
    world.submit(workers=32)
    short = world.submit(100, workers=8, time_limit_s=200)
    world.run(400)
    assert (short.state, len(world.machines)) == ("succeeded", 2)


def test_small_jobs_cannot_starve_a_gang_that_is_larger_than_the_present_nodes():
    world = World(max_nodes=4)
    for number in range(200):
        world.submit(1000, at=300 * number)
    gang = world.submit(workers=32, at=700)
    world.run(4000)
    assert gang.attempts


def test_a_gang_gets_the_nodes_with_which_it_can_preempt():
    world = World(max_nodes=4)
    low = world.submit(10**5, workers=8)
    world.run(200)
    urgent = world.submit(workers=32, priority=5)
    world.run(300)
    assert (urgent.state, low.state) == ("running", "queued")


def test_an_elastic_job_gets_more_nodes_once_it_has_shown_that_it_checkpoints():
    world = World(max_nodes=3)
    job = world.submit(workers="8:32")
    world.run(600)
    assert len(world.running) == 1
    job.attempt.commits = 1
    world.run(600)
    assert len(world.running) == len(world.machines) == 3


def test_a_sweep_gets_a_node_for_its_driver():
    world = World()
    sweep = world.submit(sweep=SWEEP)
    world.run(60)
    assert (len(world.machines), world.scaler.capacity.awaited) == (1, [sweep.id])


@pytest.mark.parametrize(
    "fields",
    [
        {"sweep": SWEEP, "function": SWEEP, "mount": "/data/set:data"},
        {"sweep": {**SWEEP, "gangs": [{"gpus_per_worker": 9}]}},
        {"function": WITH_CALLBACKS, "gpus_per_worker": 9},
    ],
)
def test_a_driver_gets_no_node_that_could_not_run_it_or_its_gangs(fields):
    world = World()
    job = world.submit(if_unplaceable="wait", **fields)
    world.run(600)
    assert (world.machines, world.scaler.capacity.unfit) == ({}, [job.id])


def test_a_gang_that_was_too_large_gets_its_nodes_once_the_operator_has_added_one():
    world = World(max_nodes=2)
    job = world.submit(workers=24)
    world.run(60)
    world.add_own_worker("host")
    world.run(200)
    assert job.state == "running"


def test_one_machine_that_lacks_a_gpu_does_not_stop_the_pool_growing():
    world = World()
    whole = world.announced
    world.submit(workers=8)
    world.run(200)
    world.announced = replace(
        whole, gpus=whole.gpus[:7], resources={**whole.resources, **resources.to_units({"GPU": 7})}
    )
    job = world.submit(workers=8)
    world.run(125)
    world.announced = whole
    world.run(200)
    assert (job.state, len(world.machines), len(world.running)) == ("running", 3, 2)


def test_the_least_number_of_nodes_is_kept_and_a_lost_one_is_replaced():
    world = World(min_nodes=2)
    world.run(3600)
    assert len(world.running) == len(world.machines) == 2
    world.kill(world.running[0])
    world.run(600)
    assert (len(world.running), len(world.machines), sorted(world.state.nodes)) == (2, 3, world.running)


def test_a_lower_maximum_lets_jobs_finish_and_then_holds():
    world = World(max_nodes=4)
    jobs = [world.submit(workers=8) for _ in range(6)]
    world.run(600)
    world.config = world.config.model_copy(update={"max_nodes": 1})
    world.scaler = new_scaler(world.config, world.ledger.values())
    world.run(3600)
    assert len(world.running) == 1
    world.finish()
    assert [len(job.attempts) for job in jobs] == [1] * 6


def test_a_job_that_is_placed_as_its_node_is_being_closed_keeps_that_node():
    world, late = World(), []
    world.submit(100)
    world.before_cordon = lambda: late or late.append(world.submit())
    world.run(1000)
    assert (late[0].state, len(world.machines), world.state.nodes[world.running[0]].closure) == ("running", 1, None)
    world.finish()
    assert len(late[0].attempts) == 1


def test_a_node_with_no_ranks_is_kept_for_as_long_as_it_has_orders():
    """As it does for an unfinished upload or a memory snapshot."""
    config, closure = World().config, CORDON
    node = Node(replace(config.node.info("default"), name="a"), gpu_used=[0] * 8, closure=closure)

    def stopped(busy):
        scaler = new_scaler(config, [MachineRecord("a", 0, "joined")])
        views = (FleetView(State(nodes={"a": node}), frozenset(busy), {"a": closure}, now) for now in (0, 10**5))
        return {name for view in views for name in scaler.decide(view, {"a": "running"}, iter(())).stop}

    assert (stopped({"a"}), stopped(())) == (set(), {"a"})


def test_it_backs_off_while_the_provider_has_none_and_recovers():
    world = World()
    world.stock, job = 0, world.submit()
    world.run(7200)
    gaps = [later - earlier for earlier, later in itertools.pairwise(world.requests)]
    assert gaps[:7] == [10, 20, 40, 80, 160, 320, 600]
    assert max(gaps) == 600
    world.stock = 1
    world.run(800)
    assert (job.state, world.scaler.capacity.problem) == ("running", "")


def test_part_of_a_gang_is_not_kept_for_ever():
    world = World()
    world.stock, job = 3, world.submit(workers=32)
    world.run(20_000)
    assert world.node_seconds < 0.2 * 3 * 20_000
    world.stock = 4
    world.finish()
    assert job.state == "succeeded"


def test_it_gives_up_on_nodes_that_never_join_and_tries_ever_less_often():
    world = World(faults=Faults(dud=1))
    job = world.submit(workers=16)
    world.run(1000)
    assert [bool(machine.stopped_at) for machine in world.machines.values()] == [True, True, False, False]
    assert "has not joined within 900 s" in world.scaler.capacity.problem
    world.run(30_000)
    assert world.node_seconds < 0.5 * 2 * 30_000
    world.faults.dud = 0
    world.finish()
    assert job.state == "succeeded"


def test_a_machine_in_the_providers_own_queue_is_not_given_up_on():
    world = World()
    job = world.submit()
    scaler = new_scaler(world.config, [MachineRecord("a", 0, "started")])
    for now in (0, 10**5):
        actions = scaler.decide(FleetView(world.state, frozenset(), {}, now), {"a": "pending"}, iter("b"))
        assert (actions.cordon, actions.start, scaler.capacity.awaited) == ({}, [], [job.id])


def test_a_machine_that_the_provider_never_lists_is_stopped_all_the_same():
    world = World(faults=Faults(dud=1, list_lag_s=1e12), max_nodes=1)
    world.submit()
    world.run(1000)  # The simulator checks that no running machine is forgotten.
    assert len(world.machines) > 1
    assert "the provider has never listed it" in world.scaler.capacity.problem


def test_a_job_that_waits_for_a_machine_to_be_stopped_is_told_so():
    world = World(max_nodes=1)
    world.submit()
    scaler = new_scaler(world.config, [MachineRecord("a", 0, "stopping")])
    view = FleetView(world.state, frozenset(), {"a": CORDON}, 0)
    actions = scaler.decide(view, {"a": "running"}, iter("b"))
    assert (actions.stop, actions.start) == (["a"], [])
    assert "at max_nodes until a has been stopped" in scaler.capacity.problem


def test_nodes_that_lack_what_was_declared_are_not_started_again_for_the_same_job():
    world = World()
    declared, world.announced = world.announced, replace(world.announced, features=[])
    job = world.submit(workers=8, workers_per_node=8)
    for _ in range(20):
        world.run(1500)
    assert (len(world.machines), world.running, world.scaler.capacity.unfit) == (1, [], [job.id])
    world.announced = declared
    world.submit(workers=8)  # Its node shows that the image has been mended.
    world.run(600)
    assert (job.state, len(world.running)) == ("running", 2)


def try_mounts(world, seconds, missing):
    """A worker finds out only when it tries."""
    end = world.now + seconds
    while world.now < end:
        world.run(5 if world.running else 100)
        for job in [job for job in world.state.jobs.values() if job.attempt and missing]:
            (rank,) = job.attempt.ranks
            info = replace(world.state.nodes[rank.node].info, missing_paths=missing)
            ids, failure = (job.id, job.attempt.token, 0), Failure("node", NODE_UNFIT, "no such path", node=rank.node)
            world.tell(events.NodeJoined(info), events.RankFailed(*ids, failure), events.RankExited(*ids, 0, 1, True))


@pytest.mark.parametrize("retry", ["resume", "submit"])
def test_a_mount_that_nodes_turn_out_to_lack_costs_one_node_until_its_user_tries_again(retry):
    world = World(node={**NODE, "mounts": "/data"})
    job = world.submit(mount="/data/typo:data")
    try_mounts(world, 86400, ["/data/typo"])
    assert (len(world.machines), world.running, world.scaler.capacity.unfit) == (1, [], [job.id])
    assert world.scaler.capacity.lacked == ["/data/typo"]
    if retry == "submit":
        world.submit(mount="/data/typo:data")
    for request in ("pause", "resume") if retry == "resume" else ():
        world.tell(events.Requested(job.id, request))
        world.run(10)
    try_mounts(world, 600, [])
    assert (len(world.machines), job.state) == (2, "running")


def test_a_job_that_has_trained_is_not_stranded_by_one_machine_without_its_mount():
    world = World(node={**NODE, "mounts": "/data"})
    job = world.submit(10**5, saves_every_s=60, mount="/data/set:data")
    world.run(300)
    world.kill(world.running[0])
    world.run(30)
    try_mounts(world, 600, ["/data/set"])
    assert (world.running, world.scaler.capacity.unfit) == ([], [job.id])
    try_mounts(world, 3600, [])
    assert (len(world.machines), job.state) == (3, "running")


@pytest.mark.parametrize("lag_s", [0, 50, 110])
def test_a_start_that_fails_half_way_and_is_listed_late_is_not_doubled(lag_s):
    world = World(faults=Faults(lost_answer=1, list_lag_s=lag_s), max_nodes=1)
    job = world.submit()
    world.finish()
    assert (job.state, len(world.machines)) == ("succeeded", 1)


def test_it_backs_off_from_failures_that_may_have_left_a_machine_and_goes_on_saying_why():
    world = World(max_nodes=1)
    world.stock, world.refusals_are_certain, job = 0, False, world.submit()
    world.run(7200)
    gaps = [later - earlier for earlier, later in itertools.pairwise(world.requests)]
    assert (min(gaps) > 120, gaps[-2:]) == (True, [600, 600])
    assert world.scaler.capacity.problem.endswith("every node: none")
    world.stock = 1
    world.finish()
    assert job.state == "succeeded"


def test_a_request_that_hangs_holds_up_no_other_and_its_machine_is_not_given_up_on():
    world, names = World(max_nodes=100), map(str, itertools.count())

    def starts(now):
        actions = world.scaler.decide(FleetView(world.state, frozenset(), {}, now), {}, names)
        assert (actions.cordon, actions.forget) == ({}, [])
        return len(actions.start)

    world.submit(workers=8)
    assert starts(0) == 1
    world.submit(workers=8 * 50)
    assert (starts(5), starts(1000)) == (AT_ONCE - 1, 0)
    world.scaler.record_answers(dict.fromkeys(map(str, range(1, AT_ONCE))), 1000)
    assert starts(1005) == 51 - AT_ONCE


def test_a_machine_is_not_stopped_while_it_may_be_working_under_another_name():
    world = World(faults=Faults(dud=1), max_nodes=1)
    job = world.submit()
    world.run(100)
    world.add_own_worker("host")
    world.run(3000)
    assert (len(world.running), job.state) == (1, "running")
    assert "is not stopped while the node host has work" in world.scaler.capacity.problem
    world.finish()


def test_a_stop_is_not_repeated_once_the_machine_may_have_work_under_another_name():
    world = World()
    world.add_own_worker("host")
    scaler = new_scaler(world.config, [MachineRecord("a", 0, "stopping")])
    views = [FleetView(world.state, frozenset(busy), {"a": CORDON}, now) for now, busy in [(0, []), (60, ["host"])]]
    assert [scaler.decide(view, {"a": "running"}, iter(())).stop for view in views] == [["a"], []]


@pytest.mark.parametrize(("pool", "joins_first"), [("default", True), ("other", False)])
def test_a_worker_that_is_older_or_in_another_pool_keeps_no_machine_from_being_stopped(pool, joins_first):
    world = World(faults=Faults(dud=1), max_nodes=1)
    world.submit(at=100)
    world.run(0 if joins_first else 200)
    world.add_own_worker("host", pool=pool)
    world.submit(workers=8, pool=pool)
    world.run(1200)
    assert world.machines["node00000"].stopped_at


def test_time_in_which_the_fleet_cannot_be_seen_counts_against_no_machine():
    scaler = new_scaler(World(min_nodes=1).config, [MachineRecord("a", 0, "joined")])
    for now in (0, 10**5):
        actions = scaler.decide(FleetView(State(), frozenset(), {}, now), {"a": "running"}, iter("b"))
        assert (actions.cordon, actions.start) == ({}, [])
        scaler.lose_sight()


@pytest.mark.parametrize("seed", range(10))
def test_crashes_lost_answers_and_a_lagging_list_neither_double_nor_leak_a_node(seed):
    world = World(faults=Faults(crash=0.3, lost_answer=0.3, list_lag_s=100), seed=seed, boot_s=200)
    job = world.submit(workers=32)
    world.run(3000)
    assert job.state == "running"
    assert len(world.running) == 4
    assert all(machine.stopped_at is None or not job.attempts for machine in world.machines.values())
    world.finish()


@pytest.mark.parametrize("seed", range(6))
def test_every_job_finishes_and_no_machine_is_left_through_any_faults(seed):
    """The simulator also checks each start against the maximum, and each stop against the node's work."""
    chance, faults = random.Random(seed), Faults(crash=0.1, refusal=0.2, lost_answer=0.1, dud=0.1, list_lag_s=60)
    world = World(faults=faults, seed=seed, min_nodes=seed % 2, max_nodes=4)
    for _ in range(12):
        size, priority = chance.choice([1, 2, 8, 12, 32]), chance.choice([0, 0, 1])
        world.submit(chance.uniform(10, 900), chance.uniform(0, 3000), workers=size, priority=priority)
    for _ in range(3):
        world.run(800)
        for name in world.running[:1]:
            world.kill(name)
    world.finish()
    assert {run.job.state for run in world.runs.values()} == {"succeeded"}
