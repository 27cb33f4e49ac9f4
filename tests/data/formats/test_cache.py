import multiprocessing
import os
import resource
import signal
from pathlib import Path
from unittest import mock

import pytest

from fleet.data.formats import cache
from fleet.data.formats.cache import cached
from fleet.model.limits import KIB, MIB
from fleet.system.settings import Settings
from tests.harness import until

FORK = multiprocessing.get_context("fork")

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def folder(monkeypatch):
    monkeypatch.setenv("FLEET_DATA_CACHE_MIB", "1")
    return Settings.load().home / "data-cache"


def test_it_leaves_the_disk_the_room_that_the_nodes_health_check_asks_for(folder, monkeypatch):
    monkeypatch.setenv("FLEET_MIN_FREE_DISK_MIB", str(10**12))
    assert cached("key", lambda: b"data") == b"data"
    assert cached("key", lambda: b"fetched again") == b"fetched again"


def content(key, size=100 * KIB):
    return str(key).encode().ljust(size, b".")


def hit(key, size=100 * KIB):
    download = mock.Mock(return_value=content(key, size))
    assert cached(str(key), download) == content(key, size)
    return not download.called


def used(folder):
    with cache._locked(folder / ".lock", 60):
        return sum(path.stat().st_size for path in folder.iterdir() if path.suffix != ".claim")


def in_processes(action, count):
    processes = [FORK.Process(target=action, args=[number]) for number in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_processes_that_want_the_same_bytes_download_them_once(folder):
    asking, downloads = FORK.Barrier(3), FORK.Value("i", 0)
    waiting = FORK.Semaphore(0)

    def download():
        downloads.value += 1
        waiting.acquire(timeout=20)
        return b"data"

    def ask(_):
        asking.wait()
        with mock.patch.object(cache.time, "sleep", side_effect=lambda _: waiting.release()):
            assert cached("key", download) == b"data"

    assert in_processes(ask, 3) == [0, 0, 0]
    assert downloads.value == 1


def test_the_limit_holds_and_reads_stay_right_while_processes_evict_each_other(folder):
    def churn(number):
        for step in range(60):
            hit((step * (number + 1)) % 25)
            assert used(folder) <= MIB

    assert in_processes(churn, 3) == [0, 0, 0]
    assert used(folder) > MIB / 2


def test_what_was_used_least_recently_goes_first(folder):
    for key in range(9):
        hit(key)
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    assert hit(0)
    for key in range(9, 14):
        hit(key)
    assert hit(0)
    assert not all(hit(key) for key in range(1, 9))


def test_something_larger_than_the_cache_does_not_empty_it(folder):
    assert [hit("small"), hit("large", 2 * MIB), hit("large", 2 * MIB), hit("small")] == [False, False, False, True]


def test_a_kill_in_mid_write_leaves_nothing_that_harms_others(folder):
    def die(_):
        with mock.patch.object(Path, "replace", side_effect=lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
            hit("key")

    assert in_processes(die, 1) == [-signal.SIGKILL]
    assert [hit("key"), hit("key")] == [False, True]
    assert used(folder) < 101 * KIB


def test_a_frozen_downloader_does_not_hold_others_for_ever(folder, monkeypatch):
    monkeypatch.setattr(cache, "_DOWNLOAD_WAIT_S", 0.05)
    frozen = FORK.Process(target=cached, args=["key", lambda: (Path("started").touch(), signal.pause())])
    frozen.start()
    try:
        until(Path("started").exists, "the other download to start")
        assert not hit("key")
    finally:
        frozen.kill()
        frozen.join()


@pytest.mark.parametrize("keep", [0, 1000, None])
def test_a_damaged_entry_is_downloaded_again(folder, keep):
    hit("key")
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:keep].replace(b"key", b"\0\0\0"))
    assert [hit("key"), hit("key")] == [False, True]


def test_reading_goes_on_when_the_disk_is_full(folder):
    def fill(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (KIB, KIB))
        assert [hit("key"), hit("key")] == [False, False]

    assert in_processes(fill, 1) == [0]
    assert used(folder) < KIB


def test_reading_goes_on_when_the_folder_cannot_be_made(folder):
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.touch()
    assert [hit("key"), hit("key")] == [False, False]
