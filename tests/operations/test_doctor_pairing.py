"""The pairing and the verdict of `fleet doctor --gpus`, on made-up fleets."""

import itertools
import random

import pytest

from fleet.admin.doctor import nccl, pairing
from fleet.admin.doctor.pairing import Measurement


def names(count):
    return [f"n{number:03}" for number in range(count)]


def examine(nodes, faults, seed=0):
    """Return the measurements, and how many rounds they took. A fault belongs to a node, or to a sorted pair."""
    noise, measurements = random.Random(seed), []
    for rounds in range(pairing.ROUNDS):
        if not (pairs := pairing.next_round(nodes, measurements)):
            return measurements, rounds
        busy = [node for pair in pairs for node in pair]
        assert len(busy) == len(set(busy))
        for pair in pairs:
            assert set(pair) not in [set(each.nodes) for each in measurements]
            found = {faults.get(key) for key in (*pair, tuple(sorted(pair)))}
            speed = 0.5 if "slow" in found else 3 if "fast" in found else 1
            problem = "a sum came out wrong" if "wrong" in found else ""
            measurements.append(Measurement(pair, 0 if problem else speed * noise.uniform(85e9, 100e9), problem))
    return measurements, pairing.ROUNDS


def said(nodes, faults):
    return [(each.state, each.detail) for each in nccl.explain("nccl", nodes, examine(nodes, faults)[0])]


@pytest.mark.parametrize("count", [*range(2, 20), 127, 128, 1000])
def test_a_healthy_fleet_passes_in_four_rounds_or_five_if_it_is_small(count):
    measurements, rounds = examine(nodes := names(count), {})
    verdict = pairing.judge(nodes, measurements)
    assert (sorted(verdict.good), verdict.unexplained) == (nodes, [])
    assert rounds <= (4 if count > 5 else 5)


@pytest.mark.parametrize("count", range(3, 8))
def test_every_mix_of_faults_in_a_small_fleet_is_found_and_no_good_node_is_blamed(count):
    nodes = names(count)
    for kinds in itertools.product([None, "slow", "wrong"], repeat=count):
        faults = {node: kind for node, kind in zip(nodes, kinds, strict=True) if kind}
        verdict = pairing.judge(nodes, examine(nodes, faults)[0])
        assert verdict.faulty.keys() <= faults.keys(), faults
        assert not any(faults.get(node) == "wrong" for node in verdict.good), faults
        if count - len(faults) >= max(2, count / 2):
            assert (verdict.faulty.keys(), verdict.undecided, verdict.unexplained) == (faults.keys(), [], []), faults


@pytest.mark.parametrize(("bad", "most_rounds"), [(1, 4), (2, 4), (5, 5), (16, 5), (40, 7)])
def test_the_bad_nodes_among_128_are_named_in_a_few_rounds(bad, most_rounds):
    nodes = names(128)
    for seed in range(40):
        chance = random.Random(seed)
        chosen = chance.sample(nodes, bad) if seed % 4 else nodes[seed : seed + bad]  # Or a whole rack.
        faults = {node: chance.choice(["slow", "wrong"]) for node in chosen}
        measurements, rounds = examine(nodes, faults, seed)
        verdict = pairing.judge(nodes, measurements)
        assert (verdict.faulty.keys(), verdict.undecided, verdict.unexplained) == (faults.keys(), [], []), seed
        assert rounds <= most_rounds, seed


def test_one_unusually_fast_pair_condemns_nobody():
    assert [state for state, _ in said(names(128), {("n000", "n001"): "fast"})] == ["ok"]


@pytest.mark.parametrize(("fault", "state"), [("slow", "warning"), ("wrong", "failed")])
def test_a_bad_path_between_two_good_nodes_is_reported_without_blaming_either(fault, state):
    (first, detail), (second, _) = said(names(6), {("n000", "n001"): fault})
    assert (first, second) == (state, "ok")
    assert detail.startswith("n000 and n001 failed together")


def test_what_cannot_be_told_is_said():
    ((state, detail),) = said(["a", "b"], {"b": "wrong"})
    assert (state, detail[:11]) == ("failed", "a, b failed")
    assert "only two nodes" in detail
    ((state, detail),) = said(["a", "b"], {"b": "slow"})
    assert (state, "no other pair shows whether that is slow" in detail) == ("ok", True)
    ((state, detail),) = said(names(128), dict.fromkeys(names(128), "wrong"))
    assert (state, "too few nodes are good" in detail) == ("failed", True)
    assert said(["a"], {"a": "wrong"}) == [("failed", "a failed (a sum came out wrong)")]
    assert "no speed is judged" in said(["a"], {})[0][1]


def record(name, gpus, model="H100", used=0, withheld="", **more):
    info = {"name": name, "gpus": gpus, "labels": {"gpu": model}, "resources": {"CPU": 10_000}, "problem": ""}
    info |= {"address": "", "pid": 0, "warm": True, "withheld_gpus": dict.fromkeys(withheld, "still in use")}
    gpu_used = [used, *[0] * len(gpus)][: len(gpus)]
    return {"info": info, "state": "ready", "reason": "", "used": {}, "gpu_used": gpu_used, "tasks": 0, **more}


def test_a_withheld_card_is_named_and_its_nodes_others_are_checked_with_a_few_partners():
    two = ["0", "1"]
    sound = [record(name, two) for name in "cdef"]
    groups, left_out = nccl.plan("p", [record("a", two, withheld="1"), record("b", two, withheld="01"), *sound])
    assert [(group.check, group.gpus, "".join(group.nodes), group.candidates) for group in groups] == [
        ("nccl in p (1 of 2 x H100)", 1, "acde", 5),
        ("nccl in p (2 x H100)", 2, "cdef", 4),
    ]
    assert [each.detail for each in left_out] == [
        "b: GPU 0 is still in use; GPU 1 is still in use",
        "a: GPU 1 is still in use; only its other GPUs take part",
    ]


def test_only_idle_nodes_of_one_kind_are_compared_and_every_other_gpu_node_is_named():
    two = ["0", "1"]
    groups, left_out = nccl.plan(
        "p",
        [
            *(record("b", two), record("a", two), record("c", ["0"]), record("d", two, "A100"), record("cpu", [])),
            *(record("e", two, used=1), record("f", two, state="lost"), record("g", ["MIG-1"])),
        ],
    )
    assert {group.check: group.nodes for group in groups} == {
        "nccl in p (2 x H100)": ["a", "b"],
        "nccl in p (1 x H100)": ["c"],
        "nccl in p (2 x A100)": ["d"],
    }
    assert [(each.state, each.detail[0]) for each in left_out] == [("not checked", name) for name in "efg"]
