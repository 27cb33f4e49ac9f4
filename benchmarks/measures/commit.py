"""What a commit to S3 costs beyond the upload itself: time for one large file and for many small ones, and disk."""

import contextlib
import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from boto3.s3.transfer import TransferConfig

from benchmarks.bench import Bench
from benchmarks.launchers.fleet import Fleet
from benchmarks.payload import MIB, Payload
from benchmarks.table import Row, Series, within
from benchmarks.workload import TIMEOUT_S, check

# The CRT client, where it is installed, would ignore our endpoint.
_TRANSFER = TransferConfig(preferred_transfer_client="classic")
_SAVES = 4


def measure(bench: Bench) -> list[Row]:
    fleet, size = bench.fleet(), bench.size(256, 32)
    payload = Payload(bench.folder, size)
    times = [_one_large_file(bench, fleet, payload, size), _small_files(bench, fleet)]
    fleet.close()  # Its cache holds those jobs' checkpoints.
    return [*times, _disk(bench, payload, size)]


def _one_large_file(bench: Bench, fleet: Fleet, payload: Payload, size: int) -> Row:
    s3 = bench.s3

    def under_fleet() -> float:
        elapsed, url = _commit(bench, fleet, payload.folder)
        payload.check_stored(s3, url)
        return elapsed

    def bare_upload() -> float:
        url, began = s3.prefix(), time.monotonic()
        key = f"{url.rpartition('/')[2]}/{payload.file.name}"
        s3.client.upload_file(str(payload.file), s3.bucket, key, Config=_TRANSFER)
        elapsed = time.monotonic() - began
        payload.check_stored(s3, url)
        return elapsed

    bare_upload()  # Untimed: the server allocates its volumes during the first one.
    ours, bare = bench.rounds(3, under_fleet, bare_upload)
    return within(f"{size} MiB checkpoint, committed", Series(ours), Series(bare, label="boto3"), 1.2)


def _small_files(bench: Bench, fleet: Fleet) -> Row:
    s3, count, folder = bench.s3, bench.size(10_000, 300), bench.folder / "small"
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.bin").write_bytes(os.urandom(1024))

    def under_fleet() -> float:
        elapsed, url = _commit(bench, fleet, folder)
        check(sum(key.endswith(".bin") for key in s3.keys(url)) == count, f"{url} lacks some files")
        return elapsed

    def put(prefix: str, path: Path) -> None:
        s3.client.put_object(Bucket=s3.bucket, Key=f"{prefix}/{path.name}", Body=path.read_bytes())

    def bare_upload() -> float:
        url, began = s3.prefix(), time.monotonic()
        with ThreadPoolExecutor(_TRANSFER.max_request_concurrency) as pool:
            list(pool.map(functools.partial(put, url.rpartition("/")[2]), folder.iterdir()))
        return time.monotonic() - began

    ours, bare = bench.rounds(3, under_fleet, bare_upload)
    return within(f"{count:,} files of 1 KiB, committed", Series(ours), Series(bare, label="boto3"), 1.5)


def _commit(bench: Bench, fleet: Fleet, folder: Path) -> tuple[float, str]:
    """How long a report of the folder takes to be committed, and where it is then."""
    workload = bench.workload("save", checkpoint=str(folder))
    with fleet.running(workload) as job:
        deadline = time.monotonic() + TIMEOUT_S
        while not fleet.has_committed(job):
            check(time.monotonic() < deadline, "the checkpoint was never committed")
            time.sleep(0.01)
        elapsed = time.monotonic() - workload.wait_for("saved", rank=0)["began"]
        workload.stop()
    return elapsed, job.checkpoints()[-1]["path"]


def _disk(bench: Bench, payload: Payload, size: int) -> Row:
    def peak() -> float:
        most, deadline = 0, time.monotonic() + TIMEOUT_S
        with contextlib.closing(bench.fleet()) as fleet:
            workload = bench.workload("saves", file=str(payload.file), count=_SAVES)
            with fleet.running(workload, keep_checkpoints=1) as job:
                while not job.status()["finished_at"]:
                    check(time.monotonic() < deadline, "the job never ended")
                    most = max(most, _bytes_in(fleet.cluster.folder / "home/nodes"))
                    time.sleep(0.01)
        check(most >= size * MIB, "no staged checkpoint was seen")
        return most / MIB

    (peaks,) = bench.rounds(2, peak)
    share = Series([size] * len(peaks), "MiB", "the checkpoint")
    return within(f"node's peak disk over {_SAVES} checkpoints", Series(peaks, "MiB"), share, 1.2)


def _bytes_in(folder: Path) -> int:
    """A file with several hard links counts once, and one that was deleted while the others were listed not at all."""
    sizes = {}
    for path in [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]:
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(path)
            sizes[status.st_ino] = status.st_size
    return sum(sizes.values())
