"""Transfers resume where they stopped, and their clocks measure silence."""

import collections
import errno
import os
import re
import threading
import time
import tracemalloc
from pathlib import Path

import pytest

from fleet.model.errors import StorageError, TransferCancelled
from fleet.model.limits import KIB, MIB
from fleet.store.objects import file_copy, s3_uploads, transfers
from fleet.store.objects.storage import open_storage
from fleet.store.objects.transfers import Transfer, in_parallel, retrying
from fleet.system import files
from tests.harness import until
from tests.store.interface import random_file, small_parts


@pytest.fixture
def bucket(s3_server, proxy, monkeypatch):
    small_parts(monkeypatch)
    return open_storage(s3_server.prefix())


def failing(times):
    tries = []

    def action():
        tries.append(None)
        if len(tries) <= times:
            raise StorageError("down", transient=True)
        return len(tries)

    return action


def step_of(method, path):
    part = re.search(r"partNumber=(\d+)", path)
    if method == "POST":
        return "complete" if "uploadId" in path else "create"
    return f"part {part[1]}" if part else method


def disturb(proxy, **verdicts):
    """Each named step gets its verdicts in turn, and then passes. Returns how often each step was asked for."""
    seen = collections.Counter()

    def rule(method, path):
        seen[step := step_of(method, path)] += 1
        waiting = verdicts.get(step.replace(" ", "_"))
        return waiting.pop(0) if waiting else None

    proxy.rule = rule
    return seen


def test_local_work_does_not_use_up_the_allowance():
    transfer = Transfer(60)

    def hash_then_send():
        transfer.progress_at -= 3600
        return retrying(failing(2))

    assert transfer.run(hash_then_send) == 3


def test_a_step_that_gave_up_does_not_restart_the_work_around_it():
    begun = []
    with pytest.raises(StorageError, match="down"):
        Transfer(0.2).run(lambda: (begun.append(None), retrying(failing(10_000))))
    assert len(begun) == 1


def test_repeating_work_that_is_always_lost_is_not_progress():
    down = failing(10_000)
    with pytest.raises(StorageError, match="down"):
        Transfer(0.5).run(lambda: (retrying(lambda: transfers.record_bytes(MIB)), down()))


def test_one_failure_stops_the_long_work_beside_it_and_is_the_error_raised():
    begun = []

    def work(number):
        begun.append(number)
        if number == 1:
            raise OSError("no room")
        until(lambda: transfers.record_bytes(MIB), "the transfer to stop this thread")

    with pytest.raises(OSError, match="no room"):
        Transfer(60).run(lambda: in_parallel(work, range(100), threads=3))
    assert sorted(begun) == [0, 1, 2]


def test_cancel_ends_a_wait_for_storage():
    transfer = Transfer(3600, lambda _: transfer.cancel())
    with pytest.raises(TransferCancelled):
        transfer.run(failing(10_000))


@pytest.mark.parametrize("size", [10**12, 5 * 2**40, 160_000 * MIB + 1])
def test_the_parts_of_the_largest_files_are_within_the_limits_of_s3(size):
    parts = s3_uploads.split(size, s3_uploads.PART_BYTES)
    assert len(parts) <= 10_000
    assert all(5 * MIB <= len(part) <= 5 * 2**30 for part in parts[:-1])
    assert [0, *(part.stop for part in parts)] == [*(part.start for part in parts), size]


@pytest.mark.parametrize("run", [Transfer(60).run, lambda action: action()], ids=["in a transfer", "outside one"])
def test_only_the_part_that_failed_is_sent_or_copied_again(bucket, proxy, run):
    source = random_file(11 * MIB)
    for action in (lambda: bucket.put_file("a", source), lambda: bucket.copy("a", "b")):
        seen = disturb(proxy, part_2=[503, "drop", 500, 503], complete=[500])
        run(action)
        assert [seen[step] for step in ("create", "part 1", "part 2", "part 3", "complete")] == [1, 1, 5, 1, 2]
    assert bucket.get("b") == source.read_bytes()


def test_a_download_goes_on_from_its_last_byte(bucket, proxy):
    bucket.put("a", data := os.urandom(6 * MIB))
    asked = []

    def cut_the_first_part(method, path):
        first, _ = map(int, re.findall(r"\d+", proxy.request.headers.get("Range", "0-0")))
        asked.append(first)
        return "cut" if first < 5 * MIB - 200 * KIB else None

    proxy.rule = cut_the_first_part
    bucket.get_file("a", Path("target"))
    assert Path("target").read_bytes() == data
    assert sorted(asked) == [5 * MIB - (5 * MIB >> cuts) for cuts in range(6)] + [5 * MIB]
    disturb(proxy, GET=["cut", 503, "cut"])
    assert bucket.get("a") == data


def test_a_download_never_joins_two_versions(bucket, proxy, s3_server):
    bucket.put("a", bytes(MIB))

    def replace():
        s3_server.client.put_object(Bucket="fleet", Key=bucket.url.split("/")[-1] + "/a", Body=b"1" * 700_000)
        return "cut"

    disturb(proxy, GET=[replace])
    bucket.get_file("a", Path("target"))
    assert Path("target").read_bytes() == b"1" * 700_000


def test_a_lost_reply_to_the_completion_sends_nothing_again(bucket, proxy):
    seen = disturb(proxy, complete=["drop", (404, "NoSuchUpload")])
    bucket.put("a", data := os.urandom(6 * MIB))
    assert (seen["create"], seen["part 1"], bucket.get("a")) == (1, 1, data)


def test_an_older_object_does_not_pass_for_an_upload_that_the_server_lost(bucket, proxy):
    bucket.put("a", bytes(6 * MIB))
    seen = disturb(proxy, complete=[(404, "NoSuchUpload")])
    bucket.put("a", data := os.urandom(6 * MIB))
    assert (seen["create"], bucket.get("a"), bucket.uploads("")) == (2, data, [])


def test_a_slow_completion_or_copy_is_progress_and_a_reply_that_never_comes_is_not_awaited(bucket, proxy, monkeypatch):
    monkeypatch.setattr(s3_uploads, "_POLL_S", 0.02)
    transfer, over, marks = Transfer(0), threading.Event(), set()

    def slow(method, path):
        if step_of(method, path) == "complete" or "x-amz-copy-source" in proxy.request.headers:
            marks.clear()
            until(lambda: marks.add(transfer.progress_at) or len(marks) > 3, "progress while the server works", 20)
            return (lambda: over.wait() and None) if method == "POST" else None
        return None

    proxy.rule = slow
    try:
        transfer.run(lambda: bucket.put("a", bytes(6 * MIB)))
        transfer.run(lambda: bucket.copy("a", "b"))
    finally:
        over.set()
    assert bucket.get("b") == bytes(6 * MIB)


def test_a_part_that_always_fails_after_its_body_ends_the_transfer_and_its_upload(bucket, proxy):
    proxy.rule = lambda method, path: 500 if step_of(method, path) == "part 2" else None
    with pytest.raises(StorageError, match="500"):
        Transfer(0.5).run(lambda: bucket.put("a", bytes(6 * MIB)))
    assert bucket.uploads("") == []


@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("kind", ["bucket", "folder"])
def test_progress_shows_and_cancel_acts_within_one_part(bucket, tmp_path, monkeypatch, kind, direction):
    storage = bucket if kind == "bucket" else open_storage(str(tmp_path / "storage"))
    monkeypatch.setattr(file_copy, "CHUNK_BYTES", 256 * KIB)
    storage.put_file("a", source := random_file(4 * MIB))
    transfer, marks, record_bytes = Transfer(60), [], transfers.record_bytes

    def watch(size):
        record_bytes(size)
        marks.append(transfer.progress_at)
        if len(marks) == 3:
            transfer.cancel()

    monkeypatch.setattr(transfers, "record_bytes", watch)
    with pytest.raises(TransferCancelled):
        transfer.run(lambda: storage.put_file("b", source) if direction == "up" else storage.get_file("a", Path("b")))
    assert len(set(marks)) == 3
    assert (storage.keys(""), storage.uploads(""), os.listdir()) == (["a"], [], ["source"])


def test_a_body_that_never_left_is_not_progress():
    transfer = Transfer(0.2)  # Nothing listens at the tests' default endpoint.
    before = transfer.progress_at
    with pytest.raises(StorageError, match="check AWS_ENDPOINT_URL"):
        transfer.run(lambda: open_storage("s3://nowhere/a").put("a", bytes(MIB)))
    assert transfer.progress_at == before


def test_memory_does_not_grow_with_a_part(s3):
    storage, source = open_storage(s3.prefix()), random_file(33 * MIB)
    storage.put_file("a", source)
    tracemalloc.start()
    try:
        storage.put_file("a", source)
        storage.get_file("a", Path("target"))
        assert tracemalloc.get_traced_memory()[1] < 12 * MIB
    finally:
        tracemalloc.stop()


def test_a_copy_into_a_folder_goes_on_from_what_it_had_synced(tmp_path, monkeypatch):
    monkeypatch.setattr(file_copy, "CHUNK_BYTES", KIB)
    monkeypatch.setattr(file_copy, "SYNC_BYTES", 2 * KIB)
    storage, source = open_storage(str(tmp_path / "storage")), random_file(7 * KIB)
    offsets, sendfile, fsync = [], os.sendfile, os.fsync

    def lose_the_second_batch(descriptor):
        if offsets == [0, 1, 2, 3]:
            os.pwrite(descriptor, bytes(2 * KIB), 2 * KIB)
            raise OSError(errno.EIO, "Input/output error")
        fsync(descriptor)

    monkeypatch.setattr(os, "sendfile", lambda *given: offsets.append(given[2] // KIB) or sendfile(*given))
    monkeypatch.setattr(os, "fsync", lose_the_second_batch)
    storage.put_file("a", source)
    assert (offsets, storage.get("a")) == ([0, 1, 2, 3, 2, 3, 4, 5, 6], source.read_bytes())


def test_hashing_can_report_progress_and_be_cancelled():
    transfer, source = Transfer(60), random_file(MIB)
    before = transfer.progress_at = time.monotonic() - 1
    with pytest.raises(TransferCancelled):
        transfer.run(lambda: files.sha256(source, lambda: (transfer.cancel(), transfers.record_progress())))
    assert transfer.progress_at > before
