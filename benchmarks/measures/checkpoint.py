"""One large checkpoint to S3: how long training waits, and how long until it is committed."""

import time

from boto3.s3.transfer import TransferConfig

from benchmarks.bench import Bench
from benchmarks.payload import Payload
from benchmarks.table import Row, Series, faster, within
from benchmarks.workload import TIMEOUT_S, Workload, check

# The CRT client, where it is installed, would ignore our endpoint.
_TRANSFER = TransferConfig(preferred_transfer_client="classic")


def measure(bench: Bench) -> list[Row]:
    size = bench.size(256, 32)
    payload, s3, fleet, ray = Payload(bench.folder, size), bench.s3, bench.fleet(), bench.ray()
    commits: list[float] = []

    def under_fleet() -> float:
        workload = bench.workload("save", checkpoint=str(payload.folder))
        with fleet.running(workload) as job:
            deadline = time.monotonic() + TIMEOUT_S
            while not fleet.has_committed(job):
                check(time.monotonic() < deadline, "the checkpoint was never committed")
                time.sleep(0.01)
            commits.append(time.monotonic() - workload.wait_for("saved", rank=0)["began"])
            workload.stop()
        payload.check_stored(s3, job.checkpoints()[-1]["path"])
        return _blocked(workload)

    def under_ray() -> float:
        workload, url = bench.workload("save", checkpoint=str(payload.folder)), s3.prefix()
        workload.stop()  # Ray's report returns only after the upload, so there is nothing to wait for.
        ray.run(workload, storage=url, variables=s3.env_vars)
        payload.check_stored(s3, url)
        return _blocked(workload)

    def bare_upload() -> float:
        url, began = s3.prefix(), time.monotonic()
        key = f"{url.rpartition('/')[2]}/{payload.file.name}"
        s3.client.upload_file(str(payload.file), s3.bucket, key, Config=_TRANSFER)
        elapsed = time.monotonic() - began
        payload.check_stored(s3, url)
        return elapsed

    bare_upload()  # Untimed: the server allocates its volumes during the first one.
    ours, rays, bare = bench.rounds(3, under_fleet, under_ray, bare_upload)
    return [
        faster(f"{size} MiB checkpoint, training blocked", Series(ours), Series(rays, label="Ray"), 5),
        within(f"{size} MiB checkpoint, committed", Series(commits), Series(bare, label="boto3"), 1.3),
    ]


def _blocked(workload: Workload) -> float:
    return max(entry["time"] - entry["began"] for entry in workload.from_every_rank("saved"))
