"""A job records its owner, its tags and its Git state, and stores no change that an upload would leave behind."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import fleet
from fleet import train, tune
from fleet.client.submission import git_state, patches
from fleet.model import codec, limits
from fleet.model.errors import SpecError
from fleet.model.jobs import Plan
from fleet.model.provenance import GitState, Provenance
from fleet.store.redis import keys
from tests.formats.test_plans import READ, run_release
from tests.harness import Gate, attempt, cli, gone, log_of, run, script, start, until

TOKEN = "hf_" + "a1" * 20


def git(*arguments):
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *arguments]
    return subprocess.check_output(command, text=True).strip()


def commit(files):
    for name, text in files.items():
        script(text, name)
    git("init", "-q"), git("add", "-f", "."), git("commit", "-q", "-m", "first")
    return git("rev-parse", "HEAD")


def asked(folder=".", **options):
    return git_state.Inquiry(Path(folder), **options).result()


def test_a_job_records_its_owner_tags_commit_and_a_patch_that_applies(cluster, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ada")
    head = commit({"train.py": "print(1)\n"})
    git("remote", "add", "origin", "https://example.invalid/private.git")
    script("print('é')\n")
    job = fleet.get_job(cli("submit", "--tag", "v=1.10", "--tag", "note=a=b \x1b[2Jé", "train.py").stdout.strip())
    assert job.wait(100) == "succeeded"

    status = json.loads(cli("status", job.id, "--json").stdout)
    assert (status["owner"], status["git"]) == ("ada", {"commit": head, "dirty": True})
    assert status["tags"] == status["spec"]["tags"] == {"v": "1.10", "note": "a=b \x1b[2Jé"}
    assert "v=1.10, note=a=b é" in cli("status", job.id).stdout
    assert "example.invalid" not in f"{job._record()}{job.diff()}"
    git("checkout", "-q", ".")
    subprocess.run(["git", "apply"], input=cli("diff", job.id).stdout, text=True, check=True)
    assert Path("train.py").read_text() == "print('é')\n"


def test_a_worker_of_the_first_release_can_read_a_tagged_jobs_plan(cluster):
    script("command: [sleep, '100']\ntags: {v: 1.10, n: 7}", "job.yaml")
    job = fleet.submit("job.yaml", tags={"more": "yes"})
    attempt(job)
    (plan,) = cluster.redis.client.hvals(keys.PLANS)
    assert json.loads(run_release(READ, plan))["command"] == codec.decode(Plan, plan).spec.command
    assert (job.status()["tags"], job.status()["git"]) == ({"v": "1.10", "n": "7", "more": "yes"}, None)


def test_trials_and_the_jobs_that_a_rank_submits_have_their_parents_owner(cluster, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ada")
    expected = {"commit": commit({"child.py": ""}), "dirty": True}
    script("# edited\n", "child.py")
    sweep = tune.Tuner(lambda _: {"x": 1}, run_config=train.RunConfig(tags={"k": "v"})).submit()
    parent = start("import fleet; train.report({'child': fleet.submit('child.py').id})")
    sweep.wait(100)
    trial, child = fleet.get_job(sweep.trials()[0]["job"]), fleet.get_job(parent.result(100).metrics["child"])
    for job, tags in ((trial, {"k": "v"}), (child, {})):
        assert [job.status()[key] for key in ("owner", "tags", "git")] == ["ada", tags, expected]
        assert b"+# edited" in job.diff()


def test_a_named_run_resumes_under_another_owner_tag_and_commit(cluster, monkeypatch, tmp_path):
    source = "print('loaded', load('w')); save({'step': 1}, {'w': 'first'})"
    options = {"name": "kept", "storage_path": tmp_path / "runs"}
    run(source, tags={"try": "1"}, **options)
    commit({"notes.txt": ""})
    monkeypatch.setenv("LOGNAME", "grace")
    assert "loaded first" in log_of(run(source, tags={"try": "2"}, **options))


@pytest.mark.parametrize(
    ("tags", "complaint"),
    [
        ({"": "v"}, "a key is 1 to 100"),
        ({"a=b": "v"}, "other than ="),
        ({"k": "v" * 501}, "over 500 characters"),
        (dict.fromkeys(map(str, range(51)), ""), "a job may have 50"),
        ({"k": TOKEN}, "tags holds a token"),
        (["k"], "valid dictionary"),
    ],
)
def test_bad_tags_are_refused_before_any_fleet_is_reached(tags, complaint):
    with pytest.raises(SpecError, match=complaint):
        fleet.submit(["true"], tags=tags)


def test_the_patch_has_nothing_that_an_upload_would_leave_behind_and_no_credential(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "a-value-of-no-known-form")
    left_out = {
        "outside.py": "",
        "job/.env": "A=1\n",
        "job/.ssh/config": "",
        "job/private/notes.txt": "",
        "job/.gitmodules": "# url = git@example.invalid:private\n",
        "job/token.py": f"login('{TOKEN}')\n",
        "job/variable.py": "login('a-value-of-no-known-form')\n",
        "job/settings.yaml": "db_password: hunter2hunter2\n",
        "job/large.txt": "x" * limits.PATCH_BYTES,
        "job/weights.bin": "\0",
    }
    kept = {"job/a b*.py": "token = tokenizer(text)\n", "job/config.yaml": "eos_token: '<|endoftext|>'\n"}
    commit({**left_out, **kept, "job/.fleetignore": "private/\n", "job/gone.py": "1\n", "job/old.py": f"'{TOKEN}'\n"})
    for name, text in {**left_out, **kept}.items():
        script(f"{text}# edited\n", name)
    Path("job/gone.py").unlink(), Path("job/old.py").unlink(), script("", "job/untracked.py")

    def names(patch):
        return {line[6:].strip() for line in patch.decode().splitlines() if line.startswith("--- a/")}

    assert names(asked("job").patch) == names(asked("job", in_place=True).patch) == {*kept, "job/gone.py"}
    assert asked("job", in_place=True).patch.startswith(b"# Fleet left out 11 of the 14 changed files.\n")
    assert names(asked("job", source_only=True).patch) == {"job/a b*.py", "job/gone.py"}


@pytest.mark.parametrize(
    ("line", "is_left_out"),
    [
        ('API_KEY: str = "typed1234567890"', True),
        ("api-key: yaml1234567890  # for production", True),
        ("password: pw!2024xyz", True),
        ("machine example.invalid login me password hunter2hunter2", True),
        ("export WANDB_API_KEY=sh1234567890abcdef && python train.py", True),
        (r'"os.environ[\"WANDB_API_KEY\"] = \"notebookvalue\"\n",', True),
        ('os.getenv("API_KEY", "adefaultvalue")', True),
        ('wandb.login(key="somethingprivate")', True),
        ("0123456789abcdef" * 2 + "01234567", True),
        ('token = os.environ["HUGGING_FACE_TOKEN"]', False),
        ("token = tokenizer(text)[position]", False),
        ('pad_token = "<|endoftext|>"', False),
    ],
)
def test_a_credential_is_recognised_in_any_syntax(line, is_left_out):
    diff = f"diff --git a/a b/a\nindex {'a1' * 20}..{'b2' * 20}\n--- a/a\n+++ b/a\n@@ -1 +0,0 @@\n-{line}\n".encode()
    assert (patches.storable_text(diff, 1) != diff) == is_left_out


def test_every_state_of_a_repository_has_an_answer(monkeypatch):
    assert asked() == Provenance()
    git("init", "-q"), script("")
    assert asked().git == GitState(None, True)
    head = commit({})
    git("worktree", "add", "-q", "--detach", "../tree")
    assert asked() == asked("../tree") == Provenance(GitState(head, False))
    for name, value in (("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1"), ("PATH", "/absent")):
        with monkeypatch.context() as patched:
            patched.setenv("GIT_CONFIG_GLOBAL", os.devnull), patched.setenv("GIT_CONFIG_NOSYSTEM", "1")
            patched.setenv(name, value)
            assert asked() == Provenance()


def test_a_git_that_hangs_is_ended_and_the_commit_is_still_recorded():
    head, pid = commit({"train.py": "1\n", ".gitattributes": "*.py filter=stuck\n"}), Gate.folder() / "pid"
    git("config", "filter.stuck.clean", f"echo $$ >{pid}; exec sleep 600")
    script("2\n")
    assert asked() == Provenance(GitState(head, None))
    until(lambda: gone(int(pid.read_text())))
