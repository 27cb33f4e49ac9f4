"""Real jobs on a second S3 server, with the manual's policy."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from fleet.model.errors import StorageError
from fleet.model.limits import MIB
from fleet.store.objects import storage
from tests.harness import cli, log_of, pids, reported, start, until
from tests.harness.servers import MinIO
from tests.harness.team import Server, add_users
from tests.store.interface import exercise, small_parts

PAGE = (Path(__file__).parents[2] / "docs/storage.md").read_text()
POLICY = re.search(r"```json\n(.*?)```", PAGE, re.DOTALL)[1]
ACTIONS = [action for statement in json.loads(POLICY)["Statement"] for action in statement["Action"]]


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    server = MinIO(tmp_path_factory.mktemp("minio"))
    try:
        yield server.start()
    finally:
        server.kill()


def sign_in(minio, monkeypatch, url, without=None):
    """As a new user with the manual's policy."""
    policy = json.loads(POLICY.replace("my-bucket", url.split("/")[2]))
    for statement in policy["Statement"]:
        statement["Action"] = [action for action in statement["Action"] if action != without]
    variables = minio.user(policy)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


@pytest.mark.parametrize("locked", [False, True], ids=["plain", "locked"])
def test_minio_keeps_what_it_is_given(minio, monkeypatch, locked):
    url = minio.locked_bucket() if locked else "s3://fleet/fleet/interface"
    sign_in(minio, monkeypatch, url)
    small_parts(monkeypatch)
    storage.check_at_start(storage.open_storage(url))
    exercise(url)


@pytest.mark.parametrize("action", ACTIONS)
def test_the_check_at_start_names_each_action_that_the_policy_lacks(minio, monkeypatch, action):
    url = f"s3://fleet/fleet/{os.urandom(4).hex()}"
    sign_in(minio, monkeypatch, url, without=action)
    with pytest.raises(StorageError, match=rf"policy allows {action}\b"):
        storage.check_at_start(storage.open_storage(url))


@pytest.mark.parametrize("locked", [False, True], ids=["plain", "locked"])
def test_a_job_with_retention_a_resume_and_gc_runs_on_minio(minio, new_cluster, monkeypatch, locked):
    url = minio.locked_bucket() if locked else "s3://fleet/fleet/jobs"
    new_cluster(url, **sign_in(minio, monkeypatch, url)).start("a")
    source = """
        first = int(load("step", 0))
        train.log({"from": first})
        for step in range(first + 1, first + 4):
            save({"step": step}, {"step": step, f"shard{RANK}": bytes([step]) * (17 << 20 if RANK else 10)})
        if ATTEMPT == 1:
            signal.pause()
    """
    job, bucket = start(source, workers=2, max_failures=1, keep_checkpoints=2), storage.open_storage(url)
    until(lambda: {"step": 3} in [each["metrics"] for each in job.checkpoints()])
    os.kill(pids(job)[1], signal.SIGKILL)
    assert job.wait(120) == "succeeded", log_of(job)
    assert {"from": 3} in reported(job)

    def shards():
        return [key for key in bucket.keys("") if key.endswith("shard1")]

    until(lambda: len(shards()) == 2, "retention")
    assert [each["metrics"]["step"] for each in job.checkpoints()] == [5, 6]
    until(lambda: cli("gc", "--older-than", "1s", "--keep", "latest", "--yes") and len(shards()) == 1, "gc")
    cli("gc", "--yes")
    cli("download", job.id, "out")
    assert next(Path("out").rglob("shard1")).read_bytes() == bytes([6]) * 17 * MIB


def test_unfinished_uploads_on_minio_are_found_and_only_those_in_the_folder_are_discarded(minio, monkeypatch):
    sign_in(minio, monkeypatch, url := "s3://fleet/fleet/uploads")
    bucket = storage.open_storage(url)
    for key in ("a/x", "ab/x"):
        minio.client.create_multipart_upload(Bucket="fleet", Key=f"fleet/uploads/{key}")
    assert [stray.key for stray in bucket.uploads("a")] == ["a/x"]
    bucket.delete_folder("a")
    assert [stray.key for stray in bucket.uploads("")] == ["ab/x"]


def test_a_job_with_no_keys_reads_odd_names_and_long_listings_at_signed_urls(minio, new_cluster, monkeypatch):
    url, names = "s3://fleet/fleet/signed", ["a b+c/ü?#%&=.txt", *(f"many/{number}" for number in range(1001))]
    cluster = new_cluster(url, **sign_in(minio, monkeypatch, url)).start("a")
    storage.open_storage(url).put_all({f"data/{name}": b"0123" for name in names})
    with Server(cluster) as server:
        server.sign_in(monkeypatch, add_users(cluster)["ada"])
        job = start(f"""
            from fleet.store.objects.storage import open_storage
            assert "AWS_SECRET_ACCESS_KEY" not in os.environ
            data, name, part = open_storage({url + "/data"!r}), {names[0]!r}, bytearray(2)
            assert data.get_range(name, 1, data.describe(name)[1], memoryview(part)) and not data.exists("absent")
            print(len(data.keys("")), data.keys("a b+c"), data.children(""), data.get(name), bytes(part))
        """)
        assert job.wait(100) == "succeeded", log_of(job)
        assert "1002 ['ü?#%&=.txt'] ['a b+c', 'many'] b'0123' b'12'" in log_of(job)
