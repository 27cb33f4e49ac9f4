"""What a worker finds on its machine. The cgroup files are stand-ins."""

import os

import pytest

from tests.harness import script
from workers.node import hardware


@pytest.mark.parametrize(
    "files",
    [
        {"self": "0::/pod/box", "pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000",
         "pod/box/memory.max": "1000000", "pod/memory.max": "max",
         "pod/cpu.stat": "usage_usec 1500000", "pod/box/memory.stat": "anon 30 file 60 shmem 20"},
        {"self": "4:cpu,cpuacct:/box\n3:memory:/box", "cpu/cpu.cfs_quota_us": "250000",
         "cpu/cpu.cfs_period_us": "100000", "cpu/box/cpu.cfs_quota_us": "-1", "cpu/box/cpu.cfs_period_us": "100000",
         "memory/box/memory.limit_in_bytes": "1000000",
         "cpu/cpuacct.usage": "1500000000", "memory/box/memory.stat": "total_rss 30 total_cache 60 total_shmem 20"},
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
    assert (hardware.cpu_seconds(), hardware.used_memory()) == (1.5, 50)
