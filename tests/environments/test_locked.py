import importlib.metadata
import subprocess
import sys
from pathlib import Path

import fleet
from tests.environments.helpers import ends, error_of, says, trains_through_a_kill
from tests.harness import gone, script, until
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
