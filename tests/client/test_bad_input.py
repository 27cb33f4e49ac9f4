"""Each mistake gets one message that names its cause, and leaves no job."""

import hashlib
import io
import json
import os
import zipfile
from pathlib import Path

import pytest
from celery import Celery

import fleet
from fleet.model import layout, limits
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from tests.harness import cli, log_of, script, until
from tests.harness.processes import free_port
from tests.harness.servers import PASSWORD


def refused(*arguments, code=2):
    done = cli(*arguments, code=code)
    assert done.stdout == ""
    assert "Traceback" not in done.stderr
    assert PASSWORD not in done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.py"], "there is no script absent.py"),
        (["run", "absent.yaml"], "cannot read the job file absent.yaml"),
        (["run", "--", "no-such-program"], "cannot run no-such-program"),
        (["run", "--workers", 0, "train.py"], "workers: should be greater than or equal to 1"),
        (["run", "--wrokers", 2, "train.py"], "--workers"),
        (["run", "--gpus-per-worker", 1.5, "train.py"], "a whole number, or a fraction of one GPU"),
        (["run", "--cpus-per-worker", "nan", "train.py"], "(got nan)"),
        (["run", "--env", "X", "train.py"], "--env takes KEY=VALUE"),
        (["run", "--env", "RANK=1", "train.py"], "RANK is set by Fleet"),
        (["run", "--working-dir", "absent", "train.py"], "does not exist"),
        (["run", "--storage-path", "gs://bucket", "train.py"], "a folder or s3://"),
        (["run", "--start-from", "absent", "train.py"], "no checkpoint to start from"),
        (["worker"], "FLEET_REDIS_URL is not set"),
    ],
)
def test_bad_usage_exits_2_and_makes_no_job(arguments, message):
    script("pass")
    assert message in refused(*arguments)
    assert not list(Path("..").glob("home/storage/jobs/*"))


def test_an_unknown_job_is_named():
    assert "there is no job 'nope'" in refused("status", "nope", code=1)


@pytest.mark.parametrize("command", [["run", "train.py"], ["jobs"], ["coordinator"], ["worker"]])
def test_an_unreachable_redis_is_named_without_its_password(monkeypatch, command):
    script("pass")
    port = free_port()
    monkeypatch.setenv("FLEET_REDIS_URL", f"redis://:{PASSWORD}@127.0.0.1:{port}/0")
    assert f"cannot reach Redis at redis://127.0.0.1:{port}/0" in refused(*command, code=1)


def test_a_wrong_password_is_named(cluster, monkeypatch):
    monkeypatch.setenv("FLEET_REDIS_URL", cluster.redis.url.replace(PASSWORD, "wrong"))
    assert "refused the password" in refused("jobs", code=1)


@pytest.mark.parametrize(
    ("answer", "message"),
    [(403, "access was denied"), (404, "the bucket does not exist"), (None, "check AWS_ENDPOINT_URL")],
)
def test_a_bucket_that_cannot_be_used_is_named_and_no_job_is_made(cluster, proxy, monkeypatch, answer, message):
    proxy.rule = lambda *_: answer
    if answer is None:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    before = cluster.redis.client.zrange(keys.JOBS, 0, -1)
    assert message in refused("run", script("pass"), code=1)
    assert cluster.redis.client.zrange(keys.JOBS, 0, -1) == before


def test_oversized_code_names_what_to_leave_out(cluster):
    script("import os; print(sorted(os.listdir()))")
    Path("data").mkdir()
    with Path("data/big.bin").open("wb") as file:
        file.truncate(limits.CODE_BYTES + 1)
    message = refused("run", "train.py")
    assert "the most is in data" in message
    assert ".fleetignore" in message
    script("data/", ".fleetignore")
    script("*.log\n!keep.log", ".gitignore")
    script("", "run.log"), script("", "keep.log")
    assert cli("run", "train.py").stdout == "[rank 0] ['.fleetignore', '.gitignore', 'keep.log', 'train.py']\n"


@pytest.mark.parametrize("name", ["../../../../escaped", "{outside}/escaped", "link/escaped"])
def test_a_code_archive_cannot_unpack_outside_its_folder(cluster, tmp_path, name):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        link = zipfile.ZipInfo("link")
        link.external_attr = 0o120777 << 16
        archive.writestr(link, str(tmp_path))
        archive.writestr(name.format(outside=tmp_path), "x")
    digest = hashlib.sha256(data.getvalue()).hexdigest()
    open_storage(cluster.storage).put(layout.blob(digest), data.getvalue())
    with Celery(broker=cluster.redis.url, set_as_current=False) as app:
        job_id = app.send_task("fleet.submit", [{"command": ["true"], "code": digest}], queue="fleet").id
    until(lambda: cluster.redis.client.exists(keys.record(job_id)))
    job = fleet.get_job(job_id)
    assert job.wait(60) == "failed"
    assert "code cannot be unpacked" in log_of(job)
    # Unlike rglob, os.walk passes over the folders that the worker is deleting meanwhile.
    assert not [names for top in (tmp_path, cluster.folder) for _, _, names in os.walk(top) if "escaped" in names]


def test_a_bad_job_file_is_explained():
    assert "line 2: unknown key 'workres'" in refused("validate", script("command: [a]\nworkres: 2", "job.yaml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["job.yaml", "job.json"])
def test_job_files_load_as_editors_save_them(encoding, name):
    Path(name).write_bytes('{"command": ["echo", "é"],\r\n "workers": 2}\r\n'.encode(encoding))
    assert json.loads(cli("validate", name).stdout)["command"] == ["echo", "é"]
