"""Where a replacement goes. The gang's rules hold after it as they did before."""

from dataclasses import replace

import pytest

from fleet.model import commands, events, features
from fleet.model.failures import Failure
from tests.core.harness import nodes_of
from tests.core.recovery import claim, crash, exit_on_a_bad_card, raises, recover, start, unfit, why_not

NO_ROOM = "there is no room for a replacement"


def add(core, names, **fields):
    for name in names:
        core.node(name, **fields)


def change(core, name, **fields):
    core.tell(events.NodeJoined(replace(core.state.nodes[name].info, **fields)))


def test_a_rank_moves_outside_its_gang_and_to_its_gangs_switch_where_it_can(core):
    add(core, "ab", labels={"topology": "one"})
    job = start(core, workers=2)
    core.node("c", cpus=8, labels={"topology": "two"})
    core.node("d", labels={"topology": "one"})
    core.lose("b")
    assert nodes_of(job) == ["a", "d"]
    recover(core, job)
    core.lose("d")
    assert nodes_of(job) == ["a", "a"]


def test_a_node_that_a_rank_has_left_loses_its_order_and_its_reservation(core):
    add(core, "ab")
    job = start(core, workers=2)
    core.node("c")
    unfit(core, job, 1)
    assert commands.SetOrder("b.1", job.attempt.token, None) in core.log
    assert [node.tasks for node in core.state.nodes.values()] == [1, 0, 1]
    assert core.seen(commands.UpdatePlan)[-1].plan.addresses == {"a": "a", "c": "c"}


@pytest.mark.parametrize("spare", [True, False])
def test_strict_spread_never_puts_two_ranks_on_a_node(core, spare):
    add(core, "abc")
    job = start(core, placement="STRICT_SPREAD")
    add(core, "de" if spare else "d")
    core.tell(*(events.NodeGone(name, f"{name}.1", "lost", "") for name in "bc"))
    assert nodes_of(job) == ["a", "d", "e"] if spare else why_not(core, job) == NO_ROOM


def test_strict_pack_replaces_a_rank_only_on_its_node(core):
    core.node("a")
    job = start(core, workers=2, placement="STRICT_PACK")
    core.node("b")
    crash(core, job, 1)
    recover(core, job)
    unfit(core, job, 1)
    assert (why_not(core, job), job.attempt.generation) == (NO_ROOM, 1)


def test_workers_per_node_moves_a_nodes_ranks_together_or_not_at_all(core):
    add(core, "ab", cpus=4)
    job = start(core, workers=4, workers_per_node=2)
    add(core, "cd", cpus=1)
    add(core, "ef")
    core.lose("b")
    assert nodes_of(job) == ["a", "a", "e", "e"]
    recover(core, job)
    unfit(core, job, 0)
    assert why_not(core, job) == NO_ROOM


@pytest.mark.parametrize(
    "fields",
    [
        {"labels": {}},
        {"pool": "other"},
        {"ailment": "its disk is full"},
        {"problem": "it takes no tasks"},
        {"leaving": True},
        {"withheld_gpus": {"gpu0": "faulty"}},
        {"features": [each for each in features.ALL if each != features.LIVE_RECOVERY]},
        {"drained": True},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_replacement_goes_to_no_node_that_could_not_start_it(core, fields):
    usual = {"cpus": 1, "gpus": 1, "labels": {"zone": "east"}}
    add(core, "ab", **usual)
    job = start(core, workers=2, gpus_per_worker=1, label_selector={"zone": "east"})
    core.node("c", **usual | ({} if "drained" in fields else fields))
    if "drained" in fields:
        core.tell(events.Drained("c"))
    core.lose("b")
    assert why_not(core, job) == NO_ROOM


def test_a_replacement_leaves_a_withheld_card_and_its_peers_card_alone(core):
    core.node("a", gpus=3)
    job = start(core, workers=2, gpus_per_worker=0.5)
    raises(core, job, 1)
    change(core, "a", withheld_gpus={"gpu1": "faulty"})
    core.exit(job, 1, code=1)
    assert [rank.gpus for rank in job.attempt.ranks] == [[0], [2]]
    assert core.state.nodes["a"].gpu_used[1] == 0


@pytest.mark.parametrize(
    ("gpus", "is_also_unfit", "place"), [(3, False, ("a", [2])), (2, False, ("b", [0])), (3, True, ("b", [0]))]
)
def test_a_rank_whose_card_is_bad_takes_another_on_its_node_if_that_is_all_that_is_wrong(
    core, gpus, is_also_unfit, place
):
    core.node("a", gpus=gpus)
    job = start(core, workers=2, gpus_per_worker=1)
    core.node("b", gpus=2)
    raises(core, job, 1)
    if is_also_unfit:
        core.rank(job, events.RankFailed, 1, Failure("node", "NodeUnfit", "its disk is full", node="a"))
    exit_on_a_bad_card(core, job, 1)
    assert (job.attempt.ranks[1].node, job.attempt.ranks[1].gpus) == place
    assert (job.attempt.generation, job.failures) == (1, 0)


def test_a_rank_whose_card_is_bad_does_not_take_one_that_another_job_has_claimed(core):
    core.node("a", cpus=8, gpus=4)
    job = start(core, workers=2, gpus_per_worker=1)
    restarting = core.submit(workers=2, gpus_per_worker=1, max_failures=1)
    core.fail(restarting)
    core.exit(restarting, 0, code=1)
    raises(core, job, 1)
    exit_on_a_bad_card(core, job, 1)
    assert why_not(core, job) == NO_ROOM


def test_a_drained_node_keeps_a_replacement_only_beside_other_ranks_of_its_gang(core):
    add(core, "ab")
    job = start(core, placement="PACK", preemptible=False)
    core.node("c")
    core.tell(events.Drained("a"), events.Drained("b", deadline_s=100))
    for rank in (0, 2):
        crash(core, job, rank)
        recover(core, job)
    assert nodes_of(job) == ["a", "a", "c"]


def test_a_replacement_leaves_its_node_if_that_is_both_drained_and_ailing(core):
    add(core, "ab")
    job = start(core, placement="PACK", preemptible=False)
    core.tell(events.Drained("a"))
    change(core, "a", ailment="its disk is full")
    crash(core, job, 0)
    assert nodes_of(job) == ["b", "a", "b"]


@pytest.mark.parametrize(("cpus", "has_room"), [(2, False), (3, True)])
def test_a_replacement_takes_only_what_no_other_job_has_claimed(core, cpus, has_room):
    add(core, "ab", cpus=1)
    job = start(core, workers=2)
    core.node("c", cpus=cpus)
    restarting = core.submit(workers=2, max_failures=1)
    core.fail(restarting)
    core.exit(restarting, 0, code=1)
    core.lose("b")
    assert nodes_of(job) == ["a", "c"] if has_room else why_not(core, job) == NO_ROOM
    core.obey(restarting)
    assert (restarting.attempt.number, nodes_of(restarting)) == (2, ["c", "c"])


def test_nothing_is_preempted_for_a_replacement(core):
    add(core, "ab", cpus=1)
    job = start(core, workers=2, priority=5)
    core.node("c", cpus=1)
    core.submit()
    core.lose("b")
    assert why_not(core, job) == NO_ROOM


def test_a_replacement_that_fails_on_a_node_that_is_new_to_the_job_tries_another(core):
    add(core, "ab", cpus=1)
    job = start(core, workers=2)
    add(core, "cd", cpus=1)
    core.lose("b")
    claim(core, job)
    crash(core, job, 1)
    assert nodes_of(job) == ["a", "d"]


def test_a_restarted_worker_takes_its_rank_back_as_a_new_node_would(core):
    add(core, "ab", cpus=1)
    job = start(core, workers=2)
    core.node("b", cpus=1, incarnation="b.2")
    assert (nodes_of(job), job.attempt.generation, core.state.nodes["b"].tasks) == (["a", "b"], 1, 1)
    assert commands.SetOrder("b.2", job.attempt.token, job.attempt.order) in core.log
