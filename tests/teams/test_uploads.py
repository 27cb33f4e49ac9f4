"""Weights on a user's own machine, and operators' commands, through a server."""

import hashlib
import json
import os
import tarfile
import time
from pathlib import Path
from urllib.parse import urlencode

import pytest

import fleet
from fleet.client.submission import uploading
from fleet.model import limits
from fleet.model.errors import SpecError
from fleet.store import users
from fleet.store.objects.storage import open_storage
from tests.harness import cli, log_of, run, until


@pytest.fixture
def weights(tmp_path):
    """As a model hub's cache has them, behind a link."""
    (folder := tmp_path / "weights" / "a ü").mkdir(parents=True)
    (tmp_path / "blob").write_bytes(os.urandom(20 * limits.MIB + 1))
    (folder / "model.bin").symlink_to(tmp_path / "blob")
    (tmp_path / "tokenizer").mkdir(), (tmp_path / "tokenizer/vocab").write_text("words")
    (folder.parent / "tokenizer").symlink_to("../tokenizer"), (folder.parent / "last").symlink_to("a ü")
    (folder.parent / "w").write_text("mine")
    (folder.parent / "empty").touch()
    (folder.parent / ".env").write_text("HF_TOKEN=secret")
    return folder.parent


def test_a_job_starts_from_a_folder_of_this_machine_which_is_sent_once(team, weights, tmp_path, capsys):
    first = run("print(load('w'))", start_from=weights)
    assert "mine" in log_of(first)
    assert "uploading 20" in capsys.readouterr().err
    model = fleet.add_model(tmp_path.name, weights)
    assert "uploading" not in capsys.readouterr().err
    copy = Path(model.checkpoint.to_directory())
    assert sorted(os.listdir(copy)) == ["a ü", "empty", "last", "tokenizer", "w"]
    assert ((copy / "tokenizer/vocab").read_text(), os.readlink(copy / "last"), model.job) == ("words", "a ü", None)
    assert (copy / "a ü/model.bin").read_bytes() == (tmp_path / "blob").read_bytes()
    assert f"as in {model}" in cli("download", tmp_path.name, code=1).stderr
    (weights / "w").write_text("changed")
    assert "changed" in log_of(run("print(load('w'))", start_from=weights))
    (again := fleet.rerun(first)).result(100)
    assert "mine" in log_of(again)


@pytest.mark.parametrize("backend", ["direct", "server"])
@pytest.mark.parametrize(
    ("names", "newest"),
    [(["loss0.90", "loss0.10"], "loss0.10"), (["e10-loss0.5", "e9-loss0.6"], "e10-loss0.5")],
    ids=["as saved", "as copied"],
)
def test_a_plain_folder_keeps_its_links_and_resumes_from_its_newest_save(
    team, weights, monkeypatch, backend, names, newest
):
    if backend == "direct":
        monkeypatch.delenv("FLEET_URL")
        team.cluster.export(monkeypatch)
    for age, name in enumerate(names):
        (weights / f"{name}.pt").touch(), os.utime(weights / f"{name}.pt", (age, age))
    source = "import sys; print(sys.argv[1], Path('out/tokenizer/vocab').read_text(), os.listdir('out/last'))"
    job = run(source, start_from=weights, checkpoint_dir="out", resume_args=["out/*.pt"])
    assert f"out/{newest}.pt words ['model.bin']" in log_of(job)


def test_a_folder_that_cannot_be_uploaded_whole_is_refused_by_name(team, weights):
    for given, why in ((weights / "absent", "is not on this machine"), (weights / "w", "give its folder")):
        with pytest.raises(SpecError, match=why):
            fleet.submit(["true"], start_from=given)
    for target, why in (("nowhere", "odd is a link that leads nowhere"), ("..", "a link to a folder that holds it")):
        (weights / "odd").symlink_to(target)
        with pytest.raises(fleet.FleetError, match=why):
            fleet.submit(["true"], start_from=weights)
        (weights / "odd").unlink()


def test_a_run_in_a_folder_of_this_machine_gives_its_best_checkpoint(team, tmp_path, monkeypatch):
    monkeypatch.delenv("FLEET_URL")
    team.cluster.export(monkeypatch)
    source = "save({'loss': 1}, {'w': 'best'}); save({'loss': 2}, {'w': 'last'})"
    run(source, name="r", storage_path=str(tmp_path), checkpoint_score="loss", checkpoint_order="min").result()
    team.become("ada")
    assert "best" in log_of(run("print(load('w'))", start_from=f"{tmp_path}/r:best"))
    assert fleet.add_model(tmp_path.name, tmp_path / "r").metrics == {"loss": 2}


def test_a_file_that_changes_on_its_way_is_refused_and_leaves_no_job(team, weights, monkeypatch):
    def send(*arguments, real=uploading._send):
        (weights / "w").write_text("no")
        real(*arguments)

    before = len(fleet.find_jobs())
    monkeypatch.setattr(uploading, "_send", send)
    with pytest.raises(SpecError, match="w has changed"):
        fleet.submit(["true"], start_from=weights)
    assert len(fleet.find_jobs()) == before


def test_an_upload_stays_in_its_users_own_folder_and_is_committed_only_when_whole(team):
    digest, sha256 = os.urandom(16).hex(), hashlib.sha256(b"x").hexdigest()

    def put(path, user="ada"):
        query = urlencode({"digest": digest, "path": path, "sha256": sha256})
        return team.server.ask("PUT", f"/v1/uploads?{query}", team.tokens[user], b"x").status

    def commit(user, *names):
        body = {"digest": digest, "files": [[name, 1, sha256] for name in names], "metrics": "{}"}
        return team.server.ask("POST", "/v1/uploads/commit", team.tokens[user], body).status

    assert [put(path) for path in ("../../../../grace/x", "/x", "", "a/", "a")] == [400] * 4 + [204]
    assert [commit("ada", "a", "b"), commit("ada", "../a"), commit("grace", "a"), commit("ada", "a")] == [400] * 3 + [
        200
    ]


def test_gc_removes_an_upload_once_no_job_names_it(team, weights):
    job = run("", start_from=weights)
    path = job.status()["spec"]["start_from"]
    team.become("root")
    until(lambda: time.time() > job.status()["finished_at"] + 2)
    cli("gc", "--min-age", "1s")
    assert open_storage(path).keys("")
    cli("rm", job.id), cli("gc", "--min-age", "1s")
    assert not open_storage(path).keys("")


def test_an_admin_saves_the_users_recovers_jobs_and_makes_a_support_bundle(team, s3_server):
    job, redis = run(""), team.cluster.redis.client
    job.result()
    assert "admin" in cli("users", "export", code=1).stderr
    team.become("root")
    Path("users.json").write_text(cli("users", "export").stdout)
    users.remove(redis, "vera")
    assert cli("users", "import", "users.json").stdout == "added vera\n"

    redis.delete(f"fleet:record:{job.id}"), redis.zrem("fleet:jobs", job.id)
    assert "listed again" in cli("recover").stdout
    assert redis.exists(f"fleet:record:{job.id}")

    cli("support-bundle", "bundle.tar.gz", "--job", job.id)
    with tarfile.open("bundle.tar.gz") as archive:
        parts = {each.name: archive.extractfile(each).read().decode() for each in archive}
    assert json.loads(parts[f"fleet-support/jobs/{job.id}/status.json"])["owner"] == "ada"
    assert not any(s3_server.env_vars["AWS_SECRET_ACCESS_KEY"] in text for text in parts.values())
    team.cluster.redis.client.acl_log_reset()
