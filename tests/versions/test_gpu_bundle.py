"""The GPU bundle runs offline, without root, on a machine that has only what it is allowed to assume."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.versions import environments
from tests.versions.environments import ROOT


def call(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


@pytest.fixture(scope="module")
def on_bare_machine(tmp_path_factory):
    """Runs that machine's Python, in a folder where the bundle has been unpacked."""
    python, home = environments.bare(), tmp_path_factory.mktemp("machine")
    archive = home / "fleet-gpu-tests.tar.gz"
    built = call(sys.executable, ROOT / "scripts/gpu_bundle.py", archive)
    assert built.returncode == 0, built.stdout
    assert archive.stat().st_size < 50 * 2**20
    call("tar", "xf", archive, cwd=home, check=True)
    offline = ("unshare", "--map-root-user", "--net", sys.executable, "-P", Path(__file__).with_name("offline.py"))
    variables = (f"PATH={python.parent}", f"HOME={home}")
    return lambda *words, also=(): call(*offline, *variables, *also, "python3", *words, cwd=home)


def test_the_machine_has_torch_for_cuda_but_no_redis_celery_pip_or_root(on_bare_machine):
    source = """if True:
        import importlib.util, os, shutil, sys, torch
        assert sys.version.startswith("3.12.") and torch.__version__.startswith("2.11.") and torch.version.cuda
        assert not any(map(importlib.util.find_spec, ["redis", "celery", "pip", "fleet"]))
        assert not shutil.which("redis-server") and os.getuid() != 0
    """
    done = on_bare_machine("-c", source)
    assert done.returncode == 0, done.stdout


def test_every_gpu_test_passes_on_cpu_ranks(on_bare_machine):
    done = on_bare_machine("fleet-gpu-tests", "--cpu-ranks")
    assert done.returncode == 0, done.stdout
    written = sum(file.read_text().count("\ndef test_") for file in (ROOT / "tests/gpu").glob("test_*.py"))
    assert int(re.search(r"= (\d+) passed", done.stdout)[1]) >= written > 0
    assert "The ranks ran on CPUs" in done.stdout


def test_without_the_switch_the_tests_fail_where_there_is_no_gpu(on_bare_machine):
    done = on_bare_machine("fleet-gpu-tests", also=["CUDA_VISIBLE_DEVICES="])
    assert done.returncode == 1
    assert "NVML finds no GPU here" in done.stdout
    assert not re.search(r"\d+ (passed|skipped)", done.stdout)


def test_a_bundle_over_the_limit_fails_the_build_and_leaves_no_archive():
    Path("old.tar.gz").touch()
    done = call(sys.executable, ROOT / "scripts/gpu_bundle.py", "old.tar.gz", "1")
    assert done.returncode == 1
    assert "must be under 1 MiB" in done.stdout
    assert not Path("old.tar.gz").exists()
