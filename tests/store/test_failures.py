"""What each failure of a bucket, a folder, the credentials or the local disk turns into."""

import base64
import datetime
import errno
import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fleet.model.errors import StorageError
from fleet.model.limits import MIB
from fleet.store.objects.storage import open_storage
from tests.harness import cli, run, script
from tests.harness.servers import AWS
from tests.store.interface import random_file


@pytest.fixture
def bucket(s3_server, proxy):
    return open_storage(s3_server.prefix())


@pytest.fixture
def folder(tmp_path):
    return open_storage(str(tmp_path / "storage"))


@pytest.fixture
def keys_file(tmp_path, monkeypatch):
    """Credentials come from this file alone, which does not exist yet."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    return tmp_path / "keys"


def keys(name=AWS["AWS_ACCESS_KEY_ID"]):
    return f"[default]\naws_access_key_id={name}\naws_secret_access_key={AWS['AWS_SECRET_ACCESS_KEY']}\n"


def in_minutes(minutes):
    return (datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=minutes)).isoformat()


def raising(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def failure(action):
    with pytest.raises(StorageError) as caught:
        action()
    return caught.value


def test_small_requests_survive_a_few_failures_but_do_not_wait_out_an_outage(bucket, proxy):
    proxy.rule = lambda *_: 503 if proxy.refused < 2 else None
    bucket.put("a", b"1")
    proxy.rule, proxy.refused = lambda *_: 503, 0
    for action in (lambda: bucket.get("a"), lambda: bucket.put_file("b", random_file(MIB))):
        assert failure(action).transient
    assert proxy.refused <= 8


def test_credentials_that_appear_later_are_found(bucket, keys_file):
    error = failure(lambda: bucket.put("a", b"1"))
    keys_file.write_text(keys())
    bucket.put("a", b"1")
    assert error.transient
    assert "no credentials" in str(error)


def test_credentials_that_stay_expired_are_a_passing_failure(bucket, keys_file, monkeypatch):
    def issue(minutes):
        pair = {"AccessKeyId": AWS["AWS_ACCESS_KEY_ID"], "SecretAccessKey": AWS["AWS_SECRET_ACCESS_KEY"]}
        Path("issued").write_text(json.dumps({"Version": 1, **pair, "Expiration": in_minutes(minutes)}))

    keys_file.write_text(f"[default]\ncredential_process=cat {Path('issued').absolute()}\n")
    issue(-1)
    error = failure(lambda: bucket.put("a", b"1"))
    assert error.transient
    assert "expired" in str(error)
    issue(60)
    bucket.put("a", b"1")


@pytest.mark.parametrize("answer", [(400, "ExpiredToken"), (403, "InvalidAccessKeyId")])
@pytest.mark.parametrize("request_name", ["get", "exists"])
def test_keys_that_the_server_no_longer_takes_are_read_again(bucket, proxy, keys_file, answer, request_name):
    keys_file.write_text(keys("old"))
    proxy.rule = lambda *_: b""
    bucket.put("a", b"1")
    keys_file.write_text(keys())
    proxy.rule = lambda *_: answer if "Credential=old/" in proxy.request.headers["Authorization"] else b"1"
    assert getattr(bucket, request_name)("a")


@pytest.mark.parametrize(
    ("answer", "words", "transient"),
    [
        ((400, "ExpiredToken"), "credentials have expired", True),
        ((403, "RequestTimeTooSkewed"), "clock", True),
        ((403, "InvalidAccessKeyId"), "check AWS_ACCESS_KEY_ID", False),
        ((403, "AccessDenied"), "s3:GetObject", False),
    ],
)
def test_a_refusal_names_its_cause_even_where_the_answer_has_no_body(bucket, proxy, answer, words, transient):
    proxy.rule = lambda *_: answer
    error = failure(lambda: bucket.exists("a"))
    assert (words in str(error), error.transient) == (True, transient)


def test_an_answer_that_is_not_s3_is_a_storage_error(bucket, proxy):
    proxy.rule = lambda *_: b"<html>Please sign in"
    failure(lambda: bucket.describe("a"))
    failure(lambda: bucket.keys("a"))


def test_a_worker_that_has_dropped_its_rights_refreshes_a_token_that_only_root_reads(bucket, proxy, keys_file):
    assert os.geteuid() == 0, "only root can test --run-as"
    tokens = []

    def token_service(method, path):
        if method != "POST":
            return b""
        tokens.append(re.search(rb"WebIdentityToken=(\w+)", proxy.request.body)[1])
        return (
            "<Response><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>a</AccessKeyId>"
            "<SecretAccessKey>b</SecretAccessKey><SessionToken>c</SessionToken>"
            f"<Expiration>{in_minutes(0.9)}</Expiration></Credentials></AssumeRoleWithWebIdentityResult></Response>"
        ).encode()

    proxy.rule = token_service
    Path("token").touch(0o600)
    source = f"""
        import os, pathlib, pwd
        from fleet.store.objects import credentials, storage
        from workers.node import run_as as account

        bucket, token = storage.open_storage("{bucket.url}"), pathlib.Path("token")
        credentials.read_with(account.own_files)
        token.write_text("first")
        bucket.put("a", b"1")
        token.write_text("rotated")
        account._user = pwd.getpwuid(0)
        os.setresuid(0, 54321, 0)
        bucket.put("a", b"1")
        assert not os.access(token, os.R_OK, effective_ids=True)
    """
    role = {"AWS_ROLE_ARN": "arn:aws:iam::000000000000:role/fleet", "AWS_WEB_IDENTITY_TOKEN_FILE": "token"}
    subprocess.run([sys.executable, script(source)], env={**os.environ, **role}, check=True)
    assert (tokens[0], tokens[-1]) == (b"first", b"rotated")


def test_deleting_a_folder_sends_content_md5_and_repeats_only_the_keys_that_failed(bucket, proxy):
    bucket.put_all({"f/a": b"", "f/b": b""})
    asked = []

    def rule(method, path):
        if method != "POST":
            return None
        if proxy.request.headers["Content-MD5"] != base64.b64encode(hashlib.md5(proxy.request.body).digest()).decode():
            return 400, "MissingContentMD5"
        asked.append(named := re.findall(rb"<Key>(.*?)</Key>", proxy.request.body))
        failed = b"<DeleteResult><Error><Key>%s</Key><Code>InternalError</Code></Error></DeleteResult>" % named[-1]
        return failed if len(asked) == 1 else None

    proxy.rule = rule
    bucket.delete_folder("f")
    assert asked[1:] == [asked[0][1:]]
    assert not bucket.exists("f/b")


@pytest.mark.parametrize("size", [1, MIB, 17 * MIB])
def test_a_bucket_that_demands_content_md5_gets_it(bucket, proxy, size):
    def rule(method, path):
        return (400, "InvalidRequest") if method == "PUT" and "Content-MD5" not in proxy.request.headers else None

    proxy.rule = rule
    bucket.put_file("a", source := random_file(size))
    assert bucket.get("a") == source.read_bytes()


@pytest.mark.parametrize("kind", ["bucket", "folder"])
def test_the_local_disk_is_not_taken_for_storage(request, monkeypatch, kind):
    storage = request.getfixturevalue(kind)
    storage.put_file("a", source := random_file(MIB))
    with pytest.raises(FileNotFoundError, match="absent"):
        storage.put_file("b", Path("absent"))
    with pytest.raises(FileExistsError):
        storage.get_file("a", source / "target")
    monkeypatch.setattr(os, "sendfile", raising(errno.EIO))
    monkeypatch.setattr(os, "pwrite", raising(errno.ENOSPC))
    with pytest.raises(OSError, match="No space left on device: 'target'"):
        storage.get_file("a", Path("target"))
    monkeypatch.setattr(os, "pread", raising(errno.EIO))
    with pytest.raises(OSError, match="Input/output error: 'source'"):
        storage.put_file("b", source)
    assert (os.listdir(), storage.keys("")) == (["source"], ["a"])


def test_download_names_the_file_that_it_could_not_write(cluster):
    job = run("save({}, {'weights': bytes(1 << 20)})")
    limited = ["prlimit", "--fsize=100000", sys.executable, "-m", "fleet", "download", job.id, "out"]
    done = subprocess.run(limited, capture_output=True, text=True)
    assert re.fullmatch(r"fleet: cannot write \S*out\S*/weights: File too large\n", done.stderr)
    cli("download", job.id, "out")


def test_gc_goes_on_when_it_may_not_list_uploads(cluster, proxy):
    proxy.rule = lambda method, path: 403 if "?uploads" in path else None
    shown = cli("gc", "--dry-run", "--json", code=1).stdout
    assert "s3:ListBucketMultipartUploads" in shown


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES])
def test_a_folder_that_cannot_be_read_does_not_look_empty(folder, monkeypatch, code):
    folder.put("f/a", b"1")
    listings = (folder.keys, folder.describe_folder, folder.uploads)
    for broken, actions in {
        "stat": (folder.exists, *listings),
        "scandir": listings,
        "listdir": [folder.children],
    }.items():
        for action in actions:
            with monkeypatch.context() as patch:
                patch.setattr(os, broken, raising(code))
                error = failure(lambda action=action: action("f"))
            assert error.transient == (code == errno.EIO)


def test_a_copy_that_fails_leaves_the_target_as_it_was(folder, monkeypatch):
    folder.put_all({"a": b"new", "b": b"old"})
    monkeypatch.setattr(os, "link", raising(errno.EXDEV))
    with monkeypatch.context() as patch:
        patch.setattr(os, "sendfile", raising(errno.ENOSPC))
        patch.setattr(os, "pwrite", raising(errno.ENOSPC))
        failure(lambda: folder.copy("a", "b"))
    assert (folder.get("b"), sorted(os.listdir(folder.url))) == (b"old", ["a", "b"])
    folder.copy("a", "b")
    assert folder.get("b") == b"new"


@pytest.mark.parametrize("write", ["put", "put_all", "put_file", "link", "copy"])
def test_a_write_syncs_its_file_and_every_folder_that_it_changed(folder, monkeypatch, write):
    folder.put("a", b"1")
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino) or fsync(descriptor))
    if write == "copy":
        monkeypatch.setattr(os, "link", raising(errno.EXDEV))
    {
        "put": lambda: folder.put("x/y/b", b"1"),
        "put_all": lambda: folder.put_all({"x/y/b": b"1"}),
        "put_file": lambda: folder.put_file("x/y/b", random_file(1)),
    }.get(write, lambda: folder.copy("a", "x/y/b"))()
    changed = ["", "x", "x/y"] if write == "link" else ["", "x", "x/y", "x/y/b"]
    assert synced == {Path(folder.url, name).stat().st_ino for name in changed}
