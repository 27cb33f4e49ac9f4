"""What a worker finds on its machine. The cgroup files and NVML are stand-ins."""

import os

import pytest

from fleet.model.errors import SpecError
from tests.harness import script
from workers.node import hardware


@pytest.mark.parametrize(
    "files",
    [
        {"self": "0::/pod/box", "pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000",
         "pod/box/memory.max": "1000000", "pod/memory.max": "max"},
        {"self": "4:cpu,cpuacct:/box\n3:memory:/box", "cpu/cpu.cfs_quota_us": "250000",
         "cpu/cpu.cfs_period_us": "100000", "cpu/box/cpu.cfs_quota_us": "-1", "cpu/box/cpu.cfs_period_us": "100000",
         "memory/box/memory.limit_in_bytes": "1000000"},
    ],
    ids=["v2", "v1"],
)  # fmt: skip
def test_a_limit_on_any_enclosing_cgroup_is_respected(monkeypatch, tmp_path, files):
    for name, text in files.items():
        script(text, tmp_path / name)
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (hardware.find_cpus(), hardware.find_memory()) == (2.5, 1_000_000)


@pytest.fixture
def four_gpus(monkeypatch):
    import pynvml

    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 4,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetName": lambda handle: "NVIDIA A100-SXM4-80GB",
        "nvmlDeviceGetHandleByUUID": lambda uuid: uuid,
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle}abc",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, "0 1 2 3"), ("3, 1", "3 1"), ("", ""), ("-1", ""), ("0,9,1", "0"), ("GPU-2a", "GPU-2a")],
)
def test_gpus_are_found_within_the_inherited_list(four_gpus, monkeypatch, visible, expected):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert hardware.find_gpus(None) == expected.split()


def test_declaring_more_gpus_than_are_visible_is_refused(four_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(SpecError, match="more than CUDA_VISIBLE_DEVICES=1 allows"):
        hardware.find_gpus(2)
