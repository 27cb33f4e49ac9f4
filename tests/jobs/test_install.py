"""The package works when installed away from its checkout."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.harness import script

ROOT = Path(__file__).parents[2]


def call(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_job(tmp_path, source):
    copy, venv = tmp_path / "copy", tmp_path / "venv"
    for name in ("fleet", "workers"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--no-isolation", copy)
        wanted = next(copy.glob("dist/fleet_train-*.whl"))
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=0"]
        for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
            call(*git, *step)
        wanted = f"git+file://{copy}"

    # The new environment borrows our dependencies, but not the .pth file that points at the checkout.
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    packages = next(venv.glob("lib/python*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    call(venv / "bin/python", "-m", "pip", "install", "--no-index", "--no-build-isolation", wanted)
    shutil.rmtree(copy)

    script("import fleet.train; fleet.train.report({'ok': 1}); print(fleet.__file__)")
    shown = call(venv / "bin/fleet", "run", "--workers", 2, "train.py")
    assert sorted(shown.splitlines()) == [f"[rank {rank}] {packages}/fleet/__init__.py" for rank in (0, 1)]
