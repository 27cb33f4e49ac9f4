"""Which GPUs a worker finds, and which it withholds. NVML is a stand-in."""

import os
import subprocess

import pynvml
import pytest

from fleet.model.errors import SpecError
from tests.harness import script
from tests.harness.nvml import Nvml
from workers.node import gpus, hardware, nvml
from workers.node.gpus import Gpus


@pytest.fixture
def cards(monkeypatch, tmp_path):
    made = Nvml(tmp_path / "nvml", 4)
    for name, function in made.functions().items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    nvml.handle_of.cache_clear()
    yield made
    nvml.handle_of.cache_clear()


def offer(**given):
    fields = {"cpus": 1, "gpus": None, "memory": 1, "custom": {}, "labels": {}, "stretch": False}
    return hardware.NodeResources.detect(**{**fields, **given})


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, "0 1 2 3"), ("3, 1", "3 1"), ("", ""), ("-1", ""), ("0,9,1", "0"), ("GPU-2a", "GPU-2a")],
)
def test_gpus_are_found_within_the_inherited_list(cards, monkeypatch, visible, expected):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert offer().gpus == expected.split()


def test_declaring_more_gpus_than_are_visible_is_refused(cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(SpecError, match="more than CUDA_VISIBLE_DEVICES=1 allows"):
        offer(gpus=2)


@pytest.mark.parametrize(
    ("names", "declared", "label"),
    [
        (["NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe"], {}, "A100"),
        (["Tesla T4"] * 2, {}, "T4"),
        (["NVIDIA L40S"] * 2, {}, "L40S"),
        (["NVIDIA GeForce RTX 4090"] * 2, {}, "RTX-4090"),
        (["Tesla T4", "NVIDIA H100 80GB HBM3"], {}, None),
        (["Tesla T4"] * 2, {"gpu": "old"}, "old"),
    ],
)
def test_a_node_whose_gpus_are_of_one_model_has_it_as_a_label(cards, names, declared, label):
    for position, name in enumerate(names):
        cards.set(position, name=name)
    assert offer(gpus=2, labels=declared).labels.get("gpu") == label


def test_mig_slices_are_offered_in_place_of_their_gpu_and_share_its_faults(cards, tmp_path):
    cards.set(0, slices=2)
    assert (offer().gpus, offer().labels) == (["MIG-0-0", "MIG-0-1", "GPU-1abc", "GPU-2abc", "GPU-3abc"], {})
    assert offer(gpus=2).labels == {"gpu": "A100-1g.10gb"}
    node = Gpus(offer().gpus, tmp_path)
    cards.set(0, ecc=1)
    node.check()
    assert list(node.withheld) == ["MIG-0-0", "MIG-0-1"]


@pytest.mark.parametrize(
    ("error", "vendor", "refused"),
    [
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "0x10de", True),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "0x10de", True),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "0x8086", False),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "0x10de", False),
    ],
)
def test_a_node_with_gpus_and_a_broken_driver_does_not_pass_for_one_without(
    cards, monkeypatch, tmp_path, error, vendor, refused
):
    script(vendor, tmp_path / "pci/card/vendor"), script("0x030200", tmp_path / "pci/card/class")
    monkeypatch.setattr(nvml, "PCI_DEVICES", tmp_path / "pci")
    cards.set(0, init_error=error)
    assert offer(gpus=0).gpus == []
    if refused:
        with pytest.raises(SpecError, match="has GPUs, but NVML does not start"):
            offer()
    else:
        assert offer().gpus == []


@pytest.mark.parametrize(
    ("state", "fault"),
    [
        ({"ecc": 2}, "uncorrectable memory errors"),
        ({"xids": [31, 48]}, "Xid 48, a double-bit"),
        ({"xids": [74]}, "Xid 74, an NVLink error"),
        ({"links": [1, 0, 0]}, "its NVLink 1 has gone down"),
        ({"remap_pending": 1}, "only a reset"),
        ({"remap_failed": 1}, "could not be remapped"),
        ({"xids": [13, 31, 43, 45]}, None),
        ({"ecc_error": pynvml.NVML_ERROR_NOT_SUPPORTED}, None),
    ],
    ids=str,
)
def test_a_hardware_fault_withholds_its_card_and_a_programs_bug_does_not(cards, tmp_path, state, fault):
    node = Gpus(["0", "1"], tmp_path)
    node.check()
    cards.set(1, **state)
    node.check(), node.check()
    assert list(node.withheld) == (["1"] if fault else [])
    assert not fault or fault in node.withheld["1"]


def test_a_lost_gpu_is_the_whole_nodes_problem(cards, tmp_path):
    cards.set(1, ecc_error=pynvml.NVML_ERROR_GPU_IS_LOST)
    Gpus(["0"], tmp_path).check()
    with pytest.raises(nvml.GpuLostError, match="GPU 1: GPU is lost"):
        Gpus(["0", "1"], tmp_path).check()


@pytest.mark.parametrize("cure", ["reboot", "operator"])
def test_an_xid_outlasts_the_worker_until_a_reboot_or_an_operator_clears_it(cards, tmp_path, monkeypatch, cure):
    first = Gpus(["0"], tmp_path)
    first.check(), cards.set(0, xids=[95]), first.check()
    second = Gpus(["0"], tmp_path)
    second.check()
    assert "Xid 95" in second.withheld["0"]
    if cure == "reboot":
        monkeypatch.setattr(gpus, "_boot", lambda: "another")
    else:
        (tmp_path / gpus.FAULTS_FILE).unlink()
    second.check()
    assert second.withheld == {}


def test_only_a_ranks_own_leftovers_keep_its_card_from_the_next(cards, tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "_FREED_WITHIN_S", 0)
    node, unseen = Gpus(["0"], tmp_path), 2**22 + 1
    cards.set(0, processes=[unseen])
    node.acquire(["0"]), node.acquire(["0"])
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        cards.set(0, processes=[unseen, os.getppid(), child.pid, unseen + 1])
        node.release(["0"])
        assert node.withheld == {}  # The processes may be the other rank's.
        node.release(["0"])
        assert node.withheld == {"0": f"still in use by process {child.pid}"}
    cards.set(0, processes=[unseen, os.getppid(), unseen + 1])
    node.check()
    assert node.withheld == {"0": f"still in use by process {unseen + 1}"}
    monkeypatch.setattr(gpus, "_UNSEEN_FOR_S", 0)
    node.check()
    assert node.withheld == {}
