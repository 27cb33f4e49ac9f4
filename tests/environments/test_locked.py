import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import fleet
from tests.environments.helpers import ends, error_of, says, shell, trains_through_a_kill
from tests.harness import gone, script, until
from tests.harness.images import PROGRAMS
from tests.harness.jobs import Gate, log_of

_PROJECT = """
    [project]
    name = "own"
    version = "1"
    requires-python = "=={}.{}.*"
    dependencies = {!r}
    scripts = {{ own-command = "own:main" }}

    [build-system]
    requires = ["hatchling"]
    build-backend = "hatchling.build"

    [tool.hatch.metadata]
    allow-direct-references = true
"""
_SHOW = "import own, os; print(own.EDITION, own.__file__.startswith(os.getcwd()))"


def project(*dependencies, edition="first"):
    script(_PROJECT.format(*sys.version_info[:2], list(dependencies)), "pyproject.toml")
    write_package(edition)


def write_package(edition):
    script(f"EDITION = {edition!r}\ndef main(): print('command of the', EDITION)", "src/own/__init__.py")


def lock():
    subprocess.run(["uv", "lock", "--quiet"], check=True)


def slow_dependency(folder):
    """A package outside the project whose build waits for a gate, and fails if there is another."""
    gates = Gate.folder()
    setup = f"""
        import os, time, setuptools
        open({str(gates / "building")!r}, "w").write(str(os.getpid()))
        while not os.path.exists({str(gates / "go")!r}):
            time.sleep(0.05)
        if os.path.exists({str(gates / "fail")!r}):
            raise SystemExit("the compiler is missing")
        setuptools.setup(py_modules=["slow"])
    """
    script(setup, folder / "setup.py")
    script('[project]\nname = "slow"\nversion = "1"', folder / "pyproject.toml")
    script("", folder / "slow.py")
    return f"slow @ {folder.as_uri()}"


def test_training_resumes_warm_in_a_uv_project(nodes, tmp_path):
    wanted = f"torch=={importlib.metadata.version('torch')}"
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", tmp_path, wanted], check=True)
    project(f"torch @ {next(tmp_path.glob('torch-*.whl')).as_uri()}", "numpy")
    lock()
    job, ranks = trains_through_a_kill(uv=True, placement="STRICT_SPREAD")
    assert "/environments/uv-" in ranks["torch"]
    assert log_of(job).count("building the job's environment with uv") == 1
    write_package("second")
    log = ends(fleet.submit(["python", "-c", f"import sys; assert 'torch' in sys.modules; {_SHOW}"], uv=True))
    assert ("second True" in log, "with uv" in log) == (True, False)


def test_the_projects_own_package_is_each_jobs_own_code(nodes):
    project("six")
    lock()
    script("uv.lock", ".gitignore")
    waiting = f"while [ ! -e {Gate.folder()}/go ]; do sleep 0.05; done"
    first = fleet.submit(["sh", "-c", f"echo up; {waiting}; own-command; python -c '{_SHOW}'"], uv=True)
    says(first, "[rank 0] up")
    write_package("second")
    assert "command of the second" in ends(fleet.submit("own-command", uv=True))
    assert "second True" in ends(fleet.submit(["uv", "run", "python", "-c", _SHOW], uv=True))
    Gate.open("go")
    assert "command of the first\n[rank 0] first True" in ends(first)
    assert "first True" in ends(fleet.rerun(first))
    assert "No module named 'celery'" in error_of(fleet.submit(["python", "-c", "import six, celery"], uv=True))


def test_uv_builds_inside_an_image(nodes, torch_image):
    project("six")
    lock()
    source = f"import six, sys; print(sys.base_prefix); {_SHOW}"
    job = fleet.submit(["python", "-c", source], uv=True, image=torch_image, label_selector={"name": "a"})
    assert "/opt/python\n[rank 0] first True" in ends(job)


def test_the_local_fleet_runs_a_project_in_its_own_folder():
    project()
    lock()
    job = fleet.submit(script(_SHOW), uv=True)
    assert "first True" in ends(job)
    assert not Path(".venv").exists()
    write_package("second")
    assert "first True" in ends(fleet.rerun(job))


def test_a_lock_that_is_out_of_date_is_refused_although_it_has_been_built(nodes):
    project()
    lock()
    ends(fleet.submit("true", uv=True))
    project("six")
    job = fleet.submit("true", uv=True)
    assert "uv.lock is out of date" in error_of(job)
    assert len(job.status()["attempts"]) == 1


def test_a_failed_build_shows_its_error_and_a_killed_one_is_never_used(new_cluster, tmp_path):
    own = new_cluster().start("a")
    project(slow_dependency(tmp_path / "slow"))
    lock()
    job = fleet.submit(["python", "-c", "import slow"], uv=True)
    builder = int(until(lambda: (file := Gate.folder() / "building").exists() and file.read_text(), "the build"))
    own.workers["a"].kill()
    until(lambda: gone(builder), "the build to end with its worker")
    assert list(own.folder.glob("home/environments/uv-*/bin/python"))
    Gate.open("fail")
    Gate.open("go")
    own.workers["a"].start()
    assert "the compiler is missing" in error_of(job)
    (Gate.folder() / "fail").unlink()
    ends(fleet.rerun(job))


def test_training_resumes_warm_in_a_conda_environment_whose_python_is_too_old_for_fleet(nodes):
    project("six")
    Path("pyproject.toml").write_text(Path("pyproject.toml").read_text().replace("requires-python", "# "))
    text = """
        channels: [conda-forge]
        dependencies: [python=3.10, "pytorch=*=cpu_generic*", pip, {pip: ["-e ."]}]
        variables: {FROM_THE_FILE: set}
    """
    job, ranks = trains_through_a_kill(conda=script(text, "environment.yml"))
    assert ("/environments/micromamba-" in ranks["torch"], ranks["python"]) == (True, [3, 10])
    write_package("second")
    source = f"import six; {_SHOW}; print(os.environ['FROM_THE_FILE'], os.environ['CONDA_PREFIX']); 1 / 0"
    later = fleet.submit(["python", "-c", source], conda="environment.yml")
    log = ends(later, "failed")
    assert f"second True\n[rank 0] set {nodes.folder}" in log
    assert ("with micromamba" in log_of(job), "with micromamba" in log) == (True, False)
    assert later.status()["error"]["type"] == "ZeroDivisionError"


def test_a_conda_file_that_cannot_be_solved_shows_why(nodes):
    file = script("channels: [conda-forge]\ndependencies: [python=0.1]", "environment.yml")
    assert "python =0.1" in error_of(fleet.submit("true", conda=file))


def test_a_job_that_changes_its_environment_changes_no_later_jobs(nodes):
    project("six", "iniconfig")
    lock()
    ends(shell("uv sync; own-command; ! ls $VIRTUAL_ENV/bin/own-command", uv=True))
    ends(shell("uv pip uninstall six", uv=True))
    assert "has changed the packages" in ends(fleet.submit(["python", "-c", "import six"], uv=True))
    assert "with uv" not in ends(shell("true", uv=True))


def test_a_restart_keeps_its_environment_although_the_job_has_written_requirements(nodes):
    project()
    lock()
    text = "echo in $VIRTUAL_ENV; uv pip freeze > requirements.txt; [ $FLEET_ATTEMPT = 2 ]"
    first, second = (line for line in ends(shell(text, uv=True, max_failures=1)).splitlines() if "] in /" in line)
    assert first == second


def test_uvs_variables_in_the_users_shell_choose_the_environment(monkeypatch):
    project()
    Path("pyproject.toml").write_text(Path("pyproject.toml").read_text() + '[dependency-groups]\ndev = ["cowsay"]')
    lock()
    monkeypatch.setenv("UV_NO_DEV", "1")
    assert "No module named" in error_of(fleet.submit(["python", "-c", "import cowsay"], uv=True))
    monkeypatch.delenv("UV_NO_DEV")
    ends(fleet.submit(["python", "-c", "import cowsay"], uv=True))


def test_a_build_that_is_cancelled_or_whose_files_change_is_not_kept(tmp_path):
    project(slow_dependency(tmp_path / "slow"))
    lock()
    building = Gate.folder() / "building"

    def build():
        building.unlink(missing_ok=True)
        job = fleet.submit(["python", "-c", "import slow"], uv=True)
        return job, int(until(lambda: building.exists() and building.read_text(), "the build"))

    job, builder = build()
    job.cancel()
    ends(job, "cancelled")
    until(lambda: gone(builder), "the build to end with its job")
    job, _ = build()
    script("", "uv.toml")
    Gate.open("go")
    assert "changed while" in error_of(job)
    os.unlink("uv.toml")
    assert "building the job's environment" in ends(fleet.submit(["python", "-c", "import slow"], uv=True))


def small_package():
    return json.loads(next(PROGRAMS.parent.glob("conda-meta/libzlib-*.json")).read_text())


def conda_lock(platform):
    found = small_package()
    package = {name: found[name] for name in ("name", "version", "url")}
    package |= {"manager": "conda", "platform": platform, "dependencies": {}, "category": "main", "optional": False}
    package["hash"] = {name: found[name] for name in ("md5", "sha256")}
    metadata = {"content_hash": {platform: "0"}, "platforms": [platform], "sources": ["environment.yml"]}
    metadata["channels"] = [{"url": "conda-forge", "used_env_vars": []}]
    return yaml.safe_dump({"version": 1, "metadata": metadata, "package": [package]})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_explicit_lists_and_conda_locks_install_whatever_their_name_and_encoding(nodes, encoding):
    found = small_package()
    for name, text in {"list.txt": f"@EXPLICIT\n{found['url']}\n", "locked.yml": conda_lock(found["subdir"])}.items():
        Path(name).write_text(text, encoding, newline="\r\n")
        assert "libzlib-" in ends(shell("ls $CONDA_PREFIX/conda-meta", conda=name))


def test_a_conda_lock_for_another_platform_does_not_leave_the_job_with_the_workers_packages(nodes):
    assert "lists no packages" in error_of(shell("true", conda=script(conda_lock("osx-arm64"), "conda-lock.yml")))
