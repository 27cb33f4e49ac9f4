"""Reading Parquet into batches of tensors on two ranks."""

import os
import shutil
from functools import cached_property, partial
from pathlib import Path

import numpy
import pyarrow
import pyarrow.parquet

from benchmarks.bench import FLEET, RAY, RAY_TUNED, Bench
from benchmarks.launchers.ray import Ray
from benchmarks.table import Row, Series, faster, within
from benchmarks.workload import check

_FILES, _COLUMNS = 4, 32
_NAME = "an epoch of 1M Parquet rows"


def measure(bench: Bench) -> list[Row]:
    files = _Files(bench)
    readers = {FLEET: "fleet", "pyarrow loop": "plain", RAY: "ray", RAY_TUNED: "tuned"}
    took = bench.compare(3, lambda reader: files.epoch(reader, files.small)["took_s"], readers)
    ours = took.pop(FLEET)
    return [faster(_NAME, ours, peer, {"pyarrow loop": 1, RAY_TUNED: 10}.get(label)) for label, peer in took.items()]


def from_s3(bench: Bench) -> list[Row]:
    files, remote = _Files(bench), bench.s3.prefix()
    for path in files.small.iterdir():
        bench.s3.client.upload_file(str(path), bench.s3.bucket, f"{remote.rpartition('/')[2]}/{path.name}")

    def from_the_cache() -> dict[str, float]:
        files.epoch("fleet", remote)
        return files.epoch("fleet", remote, cached=True)

    sides = {
        FLEET: partial(files.epoch, "fleet", remote),
        "pyarrow loop": partial(files.epoch, "plain", remote),
        "cached": from_the_cache,
    }
    took = bench.compare(7, lambda epoch: epoch()["took_s"], sides)
    return [
        faster(f"{_NAME} from S3", took[FLEET], took["pyarrow loop"], 1),
        faster(f"{_NAME} from S3, cached", took["cached"].named(FLEET), took["pyarrow loop"]),
    ]


def variants(bench: Bench) -> list[Row]:
    files = _Files(bench)
    sides = {
        "ours": partial(files.epoch, "fleet", files.small),
        "plain": partial(files.epoch, "plain", files.small),
        "ours shuffled": partial(files.epoch, "fleet", files.small, shuffle=True),
        "ray shuffled": partial(files.epoch, "tuned", files.small, shuffle=True),
        "ours large": partial(files.epoch, "fleet", files.large),
    }
    samples = dict(zip(sides, bench.rounds(3, *sides.values()), strict=True))

    def of(side: str, label: str = "", key: str = "took_s") -> Series:
        if key == "peak_kib":
            return Series([each[key] / 1024 for each in samples[side]], "MiB", label)
        return Series([each[key] for each in samples[side]], label=label)

    return [
        faster(f"{_NAME}, shuffled", of("ours shuffled"), of("ray shuffled", RAY_TUNED), 5),
        within("the first batch", of("ours", key="first_s"), of("plain", "pyarrow loop", "first_s"), 5),
        within("an epoch of 10M rows", of("ours large"), of("ours", "1M rows"), 11),
        within(
            "a rank's peak memory, 10M rows", of("ours large", key="peak_kib"), of("ours", "1M rows", "peak_kib"), 1.2
        ),
    ]


class _Files:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._fleet = bench, bench.fleet()
        self._rows = bench.size(1_000_000, 20_000)
        self.small, self.large = bench.folder / "small", bench.folder / "large"
        self._total = _write(self.small, self.large, self._rows)

    @cached_property
    def _ray(self) -> Ray:
        return self._bench.ray()

    def epoch(self, reader: str, path: object, *, shuffle: bool = False, cached: bool = False) -> dict[str, float]:
        workload = self._bench.workload("ingest", plain=reader == "plain", path=str(path))
        if not cached:
            shutil.rmtree(Path(os.environ["FLEET_HOME"], "data-cache"), ignore_errors=True)
        dataset = None if reader == "plain" else {"path": str(path), "shuffle": shuffle}
        if reader in ("ray", "tuned"):
            self._ray.run(workload, tuned=reader == "tuned", dataset=dataset)
        else:
            self._fleet.fit(workload, dataset)
        ranks, times = workload.from_every_rank("read"), 10 if path == self.large else 1
        got = [sum(rank[key] for rank in ranks) for key in ("rows", "total", "columns")]
        check(got == [self._rows * times, self._total * times, 2 * _COLUMNS], f"{reader} read {got}")
        return {key: max(rank[key] for rank in ranks) for key in ("first_s", "took_s", "peak_kib")}


def _write(small: Path, large: Path, rows: int) -> int:
    """Returns the sum of the first column, which holds small whole numbers so that it is exact in any order."""
    small.mkdir(), large.mkdir()
    dice, total = numpy.random.default_rng(0), 0
    for number in range(_FILES):
        values = dice.random((_COLUMNS, rows // _FILES), numpy.float32)
        values[0] = numpy.floor(values[0] * 1000)
        total += int(values[0].sum(dtype=numpy.float64))
        path = small / f"{number}.parquet"
        pyarrow.parquet.write_table(pyarrow.table({f"c{at}": column for at, column in enumerate(values)}), path)
        for copy in range(10):
            os.link(path, large / f"{copy}-{number}.parquet")
    return total
