"""Outside a declared range the error says so. `make test-versions` runs the versions inside the ranges."""

import importlib.metadata
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def ranges(requirements):
    found = {}
    for each in map(Requirement, requirements):
        bounds = {bound.operator: bound.version for bound in each.specifier}
        found[each.name] = bounds.pop(">="), bounds.pop("<", None)
        assert not bounds, f"fleet.system.versions cannot express {each}"
    return found


def test_the_ranges_that_are_checked_are_those_that_are_declared():
    from fleet.system import versions

    extras = [each for extra in PROJECT["optional-dependencies"].values() for each in extra]
    assert ranges(PROJECT["dependencies"]) == versions.REQUIRED
    assert ranges(extras) == versions.OPTIONAL | versions.FOR_SWEEPS
    assert ranges([f"python{PROJECT['requires-python']}"]) == {"python": versions.PYTHON}


def test_pre_releases_and_vendors_builds_count_as_their_release():
    from fleet.system import versions

    for version in ("2.7", "2.7.0a0+7c8ec84dab.nv25.03", "2.11.0a0+abc", "2.11.0+cu130", "2.16.9.dev20270101"):
        assert versions.supports("torch", version), version
    for version in ("2.6.0", "2.17.0a0+git1", "3", "1.13.1", "unknown"):
        assert not versions.supports("torch", version), version


def test_a_services_check_names_any_required_library_that_is_out_of_range(monkeypatch):
    from fleet.system import versions

    versions.require_installed()
    real = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "5.6.2" if name == "kombu" else real(name))
    with pytest.raises(versions.UnsupportedVersionError, match=r"supports kombu>=5.7,<.* has kombu 5.6.2; run `pip"):
        versions.require_installed()


@pytest.mark.parametrize(
    ("library", "version", "use"),
    [
        ("torch", "2.6.0", "import fleet.train.torch"),
        ("torch", "2.99.0", "import fleet.train.torch"),
        ("flower", "2.99.0", "import fleet.cli; sys.argv[1:] = ['flower']; fleet.cli.main()"),
    ],
)
def test_a_library_outside_its_range_is_refused_with_the_range(library, version, use):
    code = f"import sys, {library}; {library}.__version__ = {version!r}; {use}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1
    assert f"Fleet supports {library}>=" in done.stderr
    assert f"has {library} {version}" in done.stderr


def test_the_tests_that_run_on_other_versions_exist():
    from tests.versions.__main__ import MAIN_PATHS, environments, node_ids

    listed = {node.partition("::")[0] for _, selection in MAIN_PATHS.values() for node in node_ids(selection)}
    assert [file for file in listed if not (environments.ROOT / file).is_file()] == []
