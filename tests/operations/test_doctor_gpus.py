"""`fleet doctor --gpus` on real workers with declared GPUs. gloo stands in for NCCL."""

import json
import multiprocessing
import subprocess

import torch

from fleet.admin.doctor import nccl_probe
from fleet.client import connection
from fleet.store.redis import keys
from tests.harness import Gate, attempt, cli, start, until
from tests.harness.cluster import FLEET
from tests.harness.nvml import Nvml
from tests.harness.stand_in_gpus import gloo_for_nccl
from tests.operations.test_doctor import leavings


def doctor():
    """It exits with 1 in any case, since its other check finds that the GPUs do not exist."""
    checks = json.loads(cli("doctor", "--gpus", "--json", "--timeout", 60, code=1).stdout)["checks"]
    return [(each["state"], each["detail"]) for each in checks if each["check"].startswith("nccl in default")]


def test_a_slow_a_wrong_and_a_crashing_node_are_named_a_busy_one_is_left_alone_and_nothing_stays(new_cluster, tmp_path):
    own, faults = new_cluster(), tmp_path / "faults"
    own.add_coordinator()
    for name in "abcde":
        own.add_worker(name, "--gpus", 2, "--label", f"name={name}", **gloo_for_nccl(faults))
    own.ready()
    filler = start("wait_for('end')", gpus_per_worker=1, priority=-(10**9), label_selector={"name": "e"})
    attempt(filler)
    (faults / "a").write_text("slow")
    (faults / "c").write_text("wrong")

    busy, slow, wrong, good = doctor()
    assert busy == ("not checked", "e: in use, and no job is preempted for this check")
    assert (slow[0], wrong[0]) == ("failed", "failed")
    assert slow[1].startswith("a is at fault: it failed with b (slow, at 0.6 GB/s where fast pairs reach 6 GB/s) and")
    assert wrong[1].startswith("c is at fault: it failed with d (")
    assert wrong[1].count("a sum came out wrong") >= 2
    assert good == ("ok", "b, d got the right sums, at 6 GB/s")

    for name in "ac":
        connection.current().drain(name, "", None)
    until(lambda: all(own.nodes()[name].get("closure") for name in "ac"))
    (faults / "d").write_text("crash")
    drained, _, (state, detail) = doctor()
    assert drained == ("not checked", "a, c: a node that is drained takes no job")
    assert (state, detail[:11]) == ("failed", "b, d failed")
    assert "of d, the process crashed" in detail
    assert "there are only two nodes" in detail

    Gate.open("end")
    assert (filler.wait(), len(filler.status()["attempts"])) == ("succeeded", 1)
    assert leavings(own) == []
    until(own.is_idle)

    interrupted = subprocess.Popen([*FLEET, "doctor", "--gpus"], stdout=subprocess.DEVNULL)
    until(lambda: own.redis.client.exists(keys.ACTIVE) or interrupted.poll() is not None, "its job")
    interrupted.terminate()
    interrupted.wait()
    assert leavings(own) == []
    until(own.is_idle)


def test_each_kind_of_node_is_checked_on_its_own_and_one_without_cuda_does_not_pass(new_cluster, tmp_path):
    own = new_cluster()
    own.add_coordinator()
    own.add_worker("large", "--gpus", 2, **gloo_for_nccl(tmp_path / "faults"))
    own.add_worker("small", "--gpus", 1, CUDA_VISIBLE_DEVICES="99")
    own.ready()
    large, small = doctor()
    assert (large[0], small[0]) == ("ok", "failed")
    assert large[1].startswith("large got the right sums alone")
    assert small[1].startswith("small failed (on GPU 99 of small, ")


def test_a_node_with_a_quarantined_card_is_checked_on_its_others_beside_sound_nodes(new_cluster, tmp_path):
    own, faults = new_cluster(FLEET_HEALTH_EVERY_S=1), tmp_path / "faults"
    own.add_coordinator()
    cards = {name: Nvml(tmp_path / name, 2) for name in "abc"}
    cards["a"].set(0, ecc=1)
    for name, each in cards.items():
        own.add_worker(name, PYTHONPATH=f"{gloo_for_nccl(faults)['PYTHONPATH']}:{each.folder}")
    own.ready()
    until(lambda: own.nodes()["a"]["info"]["withheld_gpus"])
    (faults / "a").write_text("crash")
    card, crashed, partners, sound = doctor()
    assert card[0] == "not checked"
    assert card[1].startswith("a: GPU 0 is quarantined: ")
    assert (crashed[0], crashed[1][:13]) == ("failed", "a is at fault")
    assert "on GPU 1 of a, the process crashed" in crashed[1]
    assert [(state, detail[:23]) for state, detail in (partners, sound)] == [("ok", "b, c got the right sums")] * 2


def test_a_node_stops_waiting_at_the_deadline_or_when_its_partner_has_failed():
    silent, _open_end = multiprocessing.Pipe()
    results = torch.distributed.HashStore()
    assert "did not finish" in nccl_probe._collect([silent], results, ["a", "b"], "a", 0).problem
    results.set("b", json.dumps([0, "an error"]))
    assert nccl_probe._collect([silent], results, ["a", "b"], "a", 10**6).problem == ""
