"""A job's own interpreter, packages, warm imports and secrets."""

import argparse
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import fleet
from fleet import train, tune
from fleet.model.errors import SpecError
from fleet.model.spec import parse_spec
from fleet.system.requirements import requirements
from fleet.train.trainer import DataParallelTrainer
from tests.harness import log_of, reported, run, script

TOKEN = 'hunter2-"and"-more'
ISSUED = "hf_" + "hunter2" * 5


def wheel(name, source):
    """pip's lines for a package that is made here."""
    folder = Path.cwd().parent / "wheels"
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}.py", source)
        archive.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        archive.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{name}-1.dist-info/RECORD", "")
    return ["--no-index", f"--find-links {folder}", name]


def test_requirements_are_installed_once_and_a_preloaded_module_outlasts_restarts_and_jobs(new_cluster):
    new_cluster().start("a")
    lines = wheel("heavy", "import os\nLOADED_BY, MODE = os.getpid(), os.environ['MODE']")
    options = {"pip": lines, "preload": ["heavy"], "env": {"MODE": "fast", "PYTHONPATH": "src"}}
    script("", "src/by_relative_path.py")
    source = """
        import by_relative_path, heavy
        train.report({"by": heavy.LOADED_BY, "me": os.getpid(), "mode": heavy.MODE})
        sys.exit(ATTEMPT == 1)
    """
    job = run(source, max_failures=1, **options)
    first, second = (row["metrics"] for row in job.metrics())
    assert first["by"] == second["by"] not in (first["me"], second["me"])
    assert (first["mode"], log_of(job).count("installing the job's requirements")) == ("fast", 1)

    def loop():
        import heavy

        return heavy.LOADED_BY

    environment = {"pip": {"packages": lines}, "preload": ["heavy"], "env_vars": job.status()["spec"]["env"]}
    later = train.DataParallelTrainer(loop, run_config=train.RunConfig(worker_runtime_env=environment)).submit()
    assert later.result(100).return_value == first["by"]
    assert "installing" not in log_of(later)
    script("import heavy\ndef test_it(): pass", "test_it.py")
    command = fleet.submit("pytest test_it.py", pip=lines, env={"MODE": "any", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert command.wait(100) == "succeeded", log_of(command)
    assert "No module named 'heavy'" in log_of(run("import heavy", "failed"))

    absent = run("pass", "failed", pip=[*lines[:2], "absent"], max_failures=3).status()
    assert "No matching distribution found for absent" in absent["reason"]
    assert len(absent["attempts"]) == 1


def test_a_module_that_cannot_be_preloaded_is_named(cluster):
    assert "cannot preload absent: ModuleNotFoundError" in run("pass", "failed", preload=["absent"]).status()["reason"]


def test_a_plain_script_runs_in_an_interpreter_without_fleet(cluster, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    python = str(tmp_path / "bare/bin/python")
    name = script("import importlib.util as u, os, sys; print(sys.prefix, u.find_spec('torch'), os.environ['RANK'])")
    job = fleet.submit(name, python=python, workers=2)
    assert job.wait(100) == "succeeded", log_of(job)
    assert f"[rank 1] {tmp_path / 'bare'} None 1" in log_of(job)
    for options, reason in (
        ({"preload": ["json"]}, "lacks this version of fleet"),
        ({"python": "/no"}, "no interpreter /no"),
    ):
        job = fleet.submit(name, **{"python": python, **options})
        assert job.wait(100) == "failed"
        assert reason in job.status()["reason"]


def test_a_secret_reaches_only_jobs_that_name_it_and_is_stored_nowhere(new_cluster):
    own = new_cluster()
    own.add_coordinator()
    own.add_worker("a", FLEET_SECRET_TOKEN=TOKEN, HF_TOKEN="hunter2-for-the-hub", DB="pg://me:hunter2-database@db/x")
    own.ready()
    source = """
        token = os.environ["TOKEN"]
        print("it is", token, os.environ["HF_TOKEN"])
        print("x" * 65530 + token, json.dumps(token))
        train.report({"length": len(token), "url": ["https://" + token]})
        save({"token": token}, {"file": "x"})
        Path(".netrc").write_text(f"machine hub password {token}")
        raise ValueError(token)
    """
    job = run(source, "failed", secrets=["TOKEN", "HF_TOKEN"])
    assert reported(job)[0] == {"length": len(TOKEN), "url": ["https://[secret TOKEN]"]}
    assert "it is [secret TOKEN] [secret HF_TOKEN]" in log_of(job)
    assert "not kept as outputs: .netrc" in log_of(job)
    assert "[secret TOKEN]" in repr(job.result(raise_on_error=False).error.worker_failures[0])
    other = run("train.report({'seen': 'hunter2' in str(os.environ) + Path('/proc/self/environ').read_text()})")
    assert reported(other) == [{"seen": False}]
    assert "a gives these only to jobs that ask with --secret: DB, HF_TOKEN" in log_of(other)
    assert "the secret OTHER is not set on a" in run("pass", "failed", secrets=["OTHER"]).status()["reason"]
    own.coordinators[0].stop()  # It stores all that is left.
    stored = [path for root in (own.storage, own.redis.folder) for path in Path(root).rglob("*") if path.is_file()]
    assert any(b"[secret TOKEN]" in path.read_bytes() for path in stored)
    assert not [path for path in stored if b"hunter" in path.read_bytes()]


def test_requirement_files_are_read_as_people_keep_them():
    Path("more").mkdir()
    Path("requirements.txt").write_bytes(
        "\ufeff# pinned\r\na==1 \\\r\n  --hash=x  # why\r\n\r\n-r more/b.txt\r\n".encode()
    )
    Path("more/b.txt").write_bytes("b @ https://host/b.whl#egg=b\n".encode("utf-16"))
    found = requirements(["requirements.txt", "c"], Path.cwd())
    assert [line.split() for line in found] == [["a==1", "--hash=x"], ["b", "@", "https://host/b.whl#egg=b"], ["c"]]
    script("-r loop.txt", "loop.txt")
    with pytest.raises(SpecError, match="include themselves"):
        requirements("loop.txt", Path.cwd())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pip": ["-e ."]}, "depends on a local file"),
        ({"pip": ["--index-url https://me:hunter2@host/simple"]}, "would be stored"),
        ({"secrets": ["TOKEN=hunter2"]}, "should be a name"),
        ({"secrets": ["TOKEN"], "env": {"TOKEN": "hunter2"}}, "cannot have a value"),
        ({"env": {"WANDB_API_KEY": "hunter2"}}, "--secret WANDB_API_KEY"),
        ({"env": {"db_password": "hunter2"}}, "in secrets"),
        ({"env": {"HUB": ISSUED}}, "in secrets"),
        ({"env": {"DATABASE": "postgres://me:hunter2@host/runs"}}, "in secrets"),
        ({"command": ["true", f"--hub={ISSUED}"]}, "command holds a token"),
        ({"params": {"hub": {"login": ISSUED}}}, "params holds a token"),
        ({"pip": [f"git+https://{ISSUED}@host/repo"]}, "pip holds a token"),
        ({"preload": ["import os"]}, "should be a name"),
    ],
)
def test_what_would_leak_or_differ_between_nodes_is_refused(options, message):
    with pytest.raises(SpecError, match=message) as raised:
        fleet.submit(["true"], **options)
    assert "hunter2" not in str(raised.value)


def loop(config, hub=None):
    pass


@pytest.mark.parametrize(
    ("make", "where"),
    [
        (lambda: DataParallelTrainer(loop, train_loop_config={"hub": [ISSUED]}), "train_loop_config"),
        (lambda: DataParallelTrainer(loop, train_loop_config={"a": argparse.Namespace(t=ISSUED)}), "train_loop_config"),
        (lambda: tune.Tuner(DataParallelTrainer(loop, train_loop_config={"hub": ISSUED})), "train_loop_config"),
        (lambda: tune.Tuner(loop, param_space={"db": tune.choice(["", "db://me:hunter2@host"])}), "param_space"),
        (lambda: tune.Tuner(tune.with_parameters(loop, hub=ISSUED)), "with_parameters"),
    ],
)
def test_a_token_in_a_config_or_a_search_space_is_refused(make, where):
    with pytest.raises(SpecError, match=f"{where} holds a token") as raised:
        make().submit()
    assert "hunter2" not in str(raised.value)


def test_settings_that_only_sound_like_credentials_are_accepted():
    env = {
        "TOKENIZERS_PARALLELISM": "false",
        "MAX_TOKENS": "1000000",
        "EOS_TOKEN": "endoftext",
        "USE_AUTH_TOKEN": "true",
        "HF_TOKEN": "",
        "HF_TOKEN_PATH": "/mnt/token",
        "GOOGLE_APPLICATION_CREDENTIALS": "/opt/keys/account.json",
        "SORT_KEY": "validation_loss",
        "COMMIT": "0a1b2c3d" * 5,
        "IMAGE": "docker://ubuntu:22.04@sha256:0a1b",
    }
    command = ["sh", "-c", "train --model hf_bert --db pg://me:$PASSWORD@host/runs"]
    assert parse_spec({"command": command, "env": env}).env == env


PYPROJECT = """
    [project]
    name = "My_Model"
    dependencies = ["a>=1", "b; python_version > '3'"]
    optional-dependencies = {gpu = ["c"], docs = ["d"], all = ["my-model[gpu,all]"]}
"""


def test_a_file_named_for_pip_gives_its_requirements_and_is_never_taken_for_a_package():
    here = Path.cwd()
    script(PYPROJECT, "pyproject.toml")
    assert requirements("pyproject.toml", here) == ["a>=1", "b; python_version > '3'"]
    assert requirements("./pyproject.toml[all]", here)[2:] == ["c"]
    script("e==1", "requirements.lock")
    script("", "wandb/run.log")
    assert requirements(["requirements.lock", "wandb", "ruamel.yaml"], here) == ["e==1", "wandb", "ruamel.yaml"]
    script('[project]\ndependencies = ["a"]\n[tool.uv.sources]\na = {workspace = true}', "own/pyproject.toml")
    script("[tool.poetry]", "old/pyproject.toml")
    script("", "packages.list")
    for name, cause in {
        "pyproject.toml[absent]": "has no extra 'absent'",
        "absent/pyproject.toml": "cannot read",
        "own/pyproject.toml": "a source of its own",
        "old/pyproject.toml": "lists no dependencies",
        "own": "is a project",
        "packages.list": "is a file here",
        **dict.fromkeys(("setup.py", "uv.lock", "Pipfile", "environment.yml"), "would take for a package"),
    }.items():
        with pytest.raises(SpecError, match=cause):
            requirements(name, here)
    for name in ("pyproject.toml", "requirements.txt"):
        with pytest.raises(SpecError, match="brings no files"):
            parse_spec({"command": ["true"], "pip": [name]})
