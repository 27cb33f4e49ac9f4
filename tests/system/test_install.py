"""The package works when installed away from its checkout."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.harness import script

ROOT = Path(__file__).parents[2]


def call(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def needed(requirements, seen, extra=""):
    """The distributions that pip would install for these."""
    for wanted in map(Requirement, requirements):
        if wanted.marker is None or wanted.marker.evaluate({"extra": extra}):
            yield (found := importlib.metadata.distribution(wanted.name))
            for option in {"", *wanted.extras}:
                if (found.name, option) not in seen:
                    seen.add((found.name, option))
                    yield from needed(found.requires or (), seen, option)


def lend_only_what_is_declared(folder):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["ui"]
    distributions = {found.name: found for found in needed(requirements, set())}.values()
    folder.mkdir()
    for name in {file.parts[0] for found in distributions for file in found.files} - {"..", "__pycache__"}:
        (folder / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    return str(folder)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_job_with_only_its_declared_dependencies(tmp_path, monkeypatch, source):
    monkeypatch.delenv("PYTHONPATH", raising=False)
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
    (packages / "borrowed.pth").write_text(lend_only_what_is_declared(tmp_path / "declared"))
    call(venv / "bin/python", "-c", "import fleet.data, fleet.train.torch, fleet.tune, fleet.server.app, uvicorn")

    script("import fleet.train; fleet.train.report({'ok': 1}); print(fleet.__file__)")
    shown = call(venv / "bin/fleet", "run", "--workers", 2, "train.py")
    assert sorted(shown.splitlines()) == [f"[rank {rank}] {packages}/fleet/__init__.py" for rank in (0, 1)]
