"""Which nodes and GPUs a gang gets."""

from collections import Counter

import pytest

from fleet.model import commands, limits
from fleet.model.errors import SpecError
from fleet.model.spec import parse_spec
from tests.core.harness import nodes_of


def cards_of(job):
    return [rank.gpus for rank in job.attempt.ranks]


def test_pack_takes_the_tightest_node_that_holds_the_whole_gang(core):
    for name, cpus in (("large", 8), ("snug", 3), ("small", 2)):
        core.node(name, cpus)
    assert nodes_of(core.submit(workers=3)) == ["snug"] * 3


def test_pack_spills_over_as_few_nodes_as_it_can(core):
    for name, cpus in (("a", 1), ("b", 3), ("c", 2)):
        core.node(name, cpus)
    assert nodes_of(core.submit(workers=5)) == ["b", "b", "b", "c", "c"]


def test_spread_uses_every_node_and_keeps_each_nodes_ranks_consecutive(core):
    core.node("a", 4)
    core.node("b", 4)
    assert nodes_of(core.submit(workers=4, placement="SPREAD")) == ["a", "a", "b", "b"]


@pytest.mark.parametrize(("placement", "nodes"), [("STRICT_PACK", ["c", "c", "c"]), ("STRICT_SPREAD", ["a", "b", "c"])])
def test_a_strict_placement_waits_rather_than_bend(core, placement, nodes):
    core.node("a")
    core.node("b")
    job = core.submit(workers=3, placement=placement)
    assert job.state == "queued"
    assert f"with {placement}" in job.reason
    core.node("c", 3)
    assert nodes_of(job) == nodes


def test_a_gang_that_does_not_fit_reserves_and_sends_nothing(core):
    node = core.node("a", 2)
    core.submit(workers=3)
    assert node.used == {}
    assert core.seen(commands.StartRank) == []


def test_whole_gpus_are_never_shared(core):
    core.node("a", 8, gpus=5)
    assert cards_of(core.submit(workers=2, gpus_per_worker=2)) == [[0, 1], [2, 3]]
    assert core.submit(gpus_per_worker=2).state == "queued"


def test_fractions_fill_one_gpu_so_that_whole_ones_stay_free(core):
    core.node("a", 8, gpus=2)
    assert [cards_of(core.submit(gpus_per_worker=1 / 3)) for _ in range(3)] == [[[0]]] * 3
    assert cards_of(core.submit(gpus_per_worker=1)) == [[1]]


def test_a_gangs_own_ranks_share_a_gpu_only_as_a_last_resort(core):
    core.node("a", 8, gpus=2)
    assert cards_of(core.submit(workers=3, gpus_per_worker=0.5)) == [[0], [1], [0]]


def test_a_fraction_is_never_pieced_together_from_two_gpus(core):
    core.node("a", 8, gpus=2)
    core.submit(workers=2, gpus_per_worker=0.6)
    assert core.submit(gpus_per_worker=0.6).state == "queued"


@pytest.mark.parametrize(
    ("supply", "demand"),
    [
        ({"licence": 1}, {"resources_per_worker": {"licence": 1}}),
        ({"memory": 3 * limits.GIB}, {"memory_per_worker": "2GiB"}),
    ],
)
def test_custom_resources_and_memory_are_booked_and_given_back(core, supply, demand):
    core.node("a", 8)
    core.node("b", 8, custom=supply)
    first, second = core.submit(**demand), core.submit(**demand)
    assert (nodes_of(first), second.state) == (["b"], "queued")
    core.exit(first)
    assert nodes_of(second) == ["b"]


def test_a_label_selector_must_match_in_full(core):
    core.node("a", labels={"zone": "east"})
    core.node("b", labels={"zone": "east", "disk": "ssd"})
    assert nodes_of(core.submit(label_selector={"zone": "east", "disk": "ssd"})) == ["b"]
    assert "on nodes labelled zone=west" in core.submit(label_selector={"zone": "west"}).reason


def test_a_node_with_a_problem_gets_no_work_until_it_recovers(core):
    core.node("a", problem="its Celery consumer is taking no tasks")
    job = core.submit()
    assert job.state == "queued"
    core.node("a")
    assert job.state == "running"


def test_a_stretching_node_takes_an_oversized_gang_only_when_idle(core):
    core.node("local", 2, stretch=True)
    small, large = core.submit(), core.submit(workers=4)
    assert large.state == "queued"
    core.exit(small)
    assert nodes_of(large) == ["local"] * 4


def test_ranks_that_ask_for_nothing_are_still_limited_on_each_node(core):
    core.node("a")
    assert core.submit(workers=limits.TASKS_PER_NODE, cpus_per_worker=0).state == "running"
    assert core.submit(cpus_per_worker=0).state == "queued"


def test_a_job_runs_only_in_its_pool(core):
    core.node("a")
    job = core.submit(pool="big")
    assert "the pool big has no resources" in job.reason
    core.node("b", 1, pool="big")
    assert (nodes_of(job), nodes_of(core.submit())) == (["b"], ["a"])


def test_small_jobs_fill_one_node_so_that_another_stays_whole(core):
    core.node("a", 8, gpus=4)
    core.node("b", 8, gpus=4)
    assert [nodes_of(core.submit(gpus_per_worker=1)) for _ in range(4)] == [["a"]] * 4


def test_a_job_without_gpus_leaves_the_cpus_of_gpu_nodes_alone(core):
    core.node("a", 2, gpus=2)
    core.node("b", 8)
    assert nodes_of(core.submit()) == ["b"]


def test_a_resumed_job_prefers_the_node_that_caches_its_checkpoint(core):
    core.node("large", 8)
    job = core.submit()
    core.checkpoint(job)
    core.ask(job, "pause")
    core.obey(job)
    core.node("snug", 1)
    core.ask(job, "resume")
    assert nodes_of(job) == ["large"]


def split(job):
    return dict(Counter(nodes_of(job)))


@pytest.mark.parametrize(
    ("free", "workers", "expected"),
    [
        ((8, 8), 14, [7, 7]),
        ((5, 5), 8, [4, 4]),
        ((5, 3, 2, 2), 8, [2, 2, 2, 2]),
        ((8, 8, 8), 9, [3, 3, 3]),
        ((4, 4, 4, 4, 8, 8), 16, [8, 8]),
        ((5, 3), 8, [5, 3]),
        ((8,) * 13, 13, [8, 5]),
    ],
)
def test_a_gang_with_gpus_gets_equal_nodes_where_they_fit_and_is_told_where_they_do_not(core, free, workers, expected):
    for number, gpus in enumerate(free):
        core.node(f"n{number}", 8, gpus=gpus)
    job = core.submit(workers=workers, gpus_per_worker=1)
    assert list(split(job).values()) == expected
    assert ("unequal numbers of ranks" in str(core.notes(job))) == (len(set(expected)) > 1)


def test_an_equal_gang_takes_the_tightest_nodes_and_leaves_whole_ones(core):
    for name, gpus in (("a", 8), ("b", 6), ("c", 8), ("d", 6)):
        core.node(name, 8, gpus=gpus)
    assert split(core.submit(workers=12, gpus_per_worker=1)) == {"b": 6, "d": 6}


def test_a_gang_without_gpus_takes_no_extra_node_to_be_equal(core):
    for name in "abc":
        core.node(name, 2)
    assert split(core.submit(workers=3)) == {"a": 2, "b": 1}


@pytest.mark.parametrize("placement", ["PACK", "SPREAD"])
def test_workers_per_node_waits_for_nodes_that_hold_exactly_that_many(core, placement):
    core.node("a", 7)
    core.node("b", 2)
    job = core.submit(workers=6, workers_per_node=3, placement=placement)
    assert "with 3 on each node" in job.reason
    core.node("c", 4)
    assert split(job) == {"a": 3, "c": 3}


def test_an_elastic_gang_has_whole_nodes_even_under_a_limit(core):
    for name in "abcd":
        core.node(name, 3)
    core.project("default", limit={"CPU": 5})
    assert split(core.submit(workers=8, min_workers=2, workers_per_node=2)) == {"a": 2, "b": 2}


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"workers": 7}, "7 ranks cannot be divided into nodes of 2"),
        ({"workers": "3:8"}, "3 ranks cannot be divided"),
        ({"workers": 4, "placement": "STRICT_PACK"}, "STRICT_PACK puts 4 on a node"),
        ({"workers": 4, "placement": "STRICT_SPREAD"}, "STRICT_SPREAD puts 1 on a node"),
    ],
)
def test_workers_per_node_that_cannot_be_met_is_refused(spec, cause):
    with pytest.raises(SpecError, match=cause):
        parse_spec({"command": ["train"], "workers_per_node": 2, **spec})


def racks(core, **nodes):
    for rack, count in nodes.items():
        for number in range(count):
            core.node(f"{number}{rack}", 8, gpus=8, labels={"topology": rack})


def racks_of(job):
    return "".join(name[-1] for name in split(job))


def test_a_gang_stays_under_the_fullest_switch_that_has_room(core):
    racks(core, x=1, y=4, z=2)
    assert [racks_of(core.submit(workers=count, gpus_per_worker=1)) for count in (16, 32)] == ["zz", "yyyy"]


def test_a_gang_that_no_switch_can_hold_takes_the_fewest_with_each_ones_ranks_consecutive(core):
    racks(core, w=1, x=3, y=1, z=2)
    assert racks_of(core.submit(workers=40, gpus_per_worker=1)) == "xxxzz"


def test_equal_nodes_matter_more_than_one_switch(core):
    for name, gpus, rack in (("a", 5, "x"), ("b", 3, "x"), ("c", 4, "y")):
        core.node(name, 8, gpus=gpus, labels={"topology": rack})
    assert split(core.submit(workers=8, gpus_per_worker=1)) == {"a": 4, "c": 4}


def test_a_withheld_gpu_is_given_to_nobody_and_a_job_that_needs_it_blocks_no_other(core):
    core.node("a", 8, gpus=3, withheld_gpus={"gpu0": "quarantined"})
    whole = core.submit(gpus_per_worker=3, if_unplaceable="fail")
    assert (whole.state, "with 1 GPU withheld" in whole.reason) == ("queued", True)
    small = core.submit(workers=2, gpus_per_worker=1)
    assert cards_of(small) == [[1], [2]]
    core.exit(small, 0, 1)
    core.node("a", 8, gpus=3)
    assert cards_of(whole) == [[0, 1, 2]]


def test_no_job_is_preempted_for_a_card_that_is_withheld(core):
    core.node("a", 8, gpus=2)
    on_bad, on_good = core.submit(gpus_per_worker=1), core.submit(gpus_per_worker=1)
    core.node("a", 8, gpus=2, withheld_gpus={"gpu0": "quarantined"})
    core.submit(gpus_per_worker=1, priority=1)
    assert [bool(job.attempt.order.stop) for job in (on_bad, on_good)] == [False, True]
