"""One large checkpoint to S3: how long training waits."""

from benchmarks.bench import Bench
from benchmarks.payload import Payload
from benchmarks.table import Row, Series, faster
from benchmarks.workload import Workload


def measure(bench: Bench) -> list[Row]:
    size = bench.size(256, 32)
    payload, s3, fleet, ray = Payload(bench.folder, size), bench.s3, bench.fleet(), bench.ray()

    def under_fleet() -> float:
        workload = bench.workload("save", checkpoint=str(payload.folder))
        with fleet.running(workload) as job:
            workload.wait_for("saved", rank=0)
            workload.stop()
        payload.check_stored(s3, job.checkpoints()[-1]["path"])
        return _blocked(workload)

    def under_ray() -> float:
        workload, url = bench.workload("save", checkpoint=str(payload.folder)), s3.prefix()
        workload.stop()  # Ray's report returns only after the upload, so there is nothing to wait for.
        ray.run(workload, storage=url, variables=s3.env_vars)
        payload.check_stored(s3, url)
        return _blocked(workload)

    ours, rays = bench.rounds(3, under_fleet, under_ray)
    return [faster(f"{size} MiB checkpoint, training blocked", Series(ours), Series(rays, label="Ray"), 5)]


def _blocked(workload: Workload) -> float:
    return max(entry["time"] - entry["began"] for entry in workload.from_every_rank("saved"))
