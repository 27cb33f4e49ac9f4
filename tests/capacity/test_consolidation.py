"""With `consolidate`, the autoscaler gathers jobs on fewer nodes. This is simulated, against the real core."""

import random

import pytest

from tests.capacity.simulator import RESUME_S, STOP_S, SWEEP, WITH_CALLBACKS, Faults, World


def scattered(pool=None, **fields):
    """Three nodes, each of which is left with one job on one of its GPUs after 10 minutes."""
    world, jobs = World(**{"consolidate": True, **(pool or {})}), []
    for _ in range(3):
        jobs.append(world.submit(7200, **{"saves_every_s": 900, **fields}))
        world.submit(500, workers=8 - fields.get("workers", 1))
        world.run(130)
    assert len({job.attempt.ranks[0].node for job in jobs}) == 3
    return world, jobs


def test_jobs_move_just_after_their_next_checkpoints_and_the_emptied_nodes_stop():
    world, jobs = scattered()
    world.run(1400)
    assert (len(world.running), [len(job.attempts) for job in jobs]) == (3, [1, 1, 1])
    world.run(600)
    assert len(world.running) == 1
    world.finish()
    assert (len(world.machines), sorted(len(job.attempts) for job in jobs)) == (3, [1, 2, 2])
    assert max(job.finished_at - job.attempts[0].started_at for job in jobs) == 7200 + STOP_S + RESUME_S


@pytest.mark.parametrize(
    ("pool", "fields"),
    [
        ({"consolidate": False}, {}),
        ({"min_nodes": 3}, {}),
        ({}, {"saves_every_s": None}),
        ({}, {"preemptible": False}),
        ({}, {"workers": 5}),
        ({}, {"function": WITH_CALLBACKS}),
    ],
)
def test_no_job_is_moved_unless_that_is_allowed_loses_no_work_and_frees_a_node(pool, fields):
    world, jobs = scattered(pool, **fields)
    world.run(5000)
    assert (len(world.running), [len(job.attempts) for job in jobs]) == (3, [1, 1, 1])
    assert not any(node.closure for node in world.state.nodes.values())


def test_a_node_that_is_being_emptied_is_opened_again_for_a_job_that_fits_there():
    world, _ = scattered()
    world.run(1200)
    assert sum(bool(node.closure) for node in world.state.nodes.values()) == 2
    gang = world.submit(workers=21)
    world.run(20)
    assert (gang.state, len(world.machines)) == ("running", 3)


def test_a_node_with_the_driver_of_another_pools_sweep_stays_open():
    world = World(consolidate=True)
    world.submit(200)
    world.run(150)
    sweep = world.submit(sweep=SWEEP, pool="other", if_unplaceable="wait")
    world.run(600)
    assert world.state.nodes[sweep.driver.ranks[0].node].open


def test_an_operators_drain_of_a_node_that_is_being_emptied_is_not_undone():
    world, _ = scattered()
    world.run(1200)
    world.drain(name := next(name for name, node in world.state.nodes.items() if node.closure))
    gang = world.submit(workers=21)
    world.run(600)
    assert name not in {rank.node for rank in gang.attempt.ranks}


def test_no_job_is_moved_long_after_the_autoscaler_has_gone():
    world, jobs = scattered()
    world.run(1200)
    world.is_autoscaler_away = True
    world.run(4000)
    assert [len(job.attempts) for job in jobs] == [1, 1, 1]


@pytest.mark.parametrize("seed", range(4))
def test_every_job_finishes_with_few_moves_through_the_autoscalers_crashes(seed):
    world, chance = World(faults=Faults(crash=0.1), seed=seed, consolidate=True, max_nodes=4), random.Random(seed)
    for _ in range(30):
        world.submit(
            chance.choice([100, 400, 3000]), chance.uniform(0, 1500), 120, workers=chance.choice([1, 1, 1, 2, 3])
        )
    world.finish()
    assert {run.job.state for run in world.runs.values()} == {"succeeded"}
    assert 1 < max(len(run.starts) for run in world.runs.values()) <= 4
