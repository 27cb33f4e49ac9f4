"""Reading Parquet into batches of tensors on two ranks."""

import os
import shutil
from functools import partial
from pathlib import Path

import numpy
import pyarrow
import pyarrow.parquet

from benchmarks.bench import Bench
from benchmarks.table import Row, Series, Target, faster, ratios, within
from benchmarks.workload import check

_FILES, _COLUMNS = 4, 32


def measure(bench: Bench) -> list[Row]:
    fleet, ray = bench.fleet(), bench.ray()
    rows = bench.size(1_000_000, 20_000)
    small, large, remote = bench.folder / "small", bench.folder / "large", bench.s3.prefix()
    total = _write(small, large, rows)
    for path in small.iterdir():
        bench.s3.client.upload_file(str(path), bench.s3.bucket, f"{remote.rpartition('/')[2]}/{path.name}")

    def sample(
        reader: str, path: object, shuffle: bool = False, times: int = 1, cached: bool = False
    ) -> dict[str, float]:
        workload = bench.workload("ingest", plain=reader == "plain", path=str(path))
        if not cached:
            shutil.rmtree(Path(os.environ["FLEET_HOME"], "data-cache"), ignore_errors=True)
        dataset = None if reader == "plain" else {"path": str(path), "shuffle": shuffle}
        ray.run(workload, dataset=dataset) if reader == "ray" else fleet.fit(workload, dataset)
        ranks = workload.from_every_rank("read")
        got = [sum(rank[key] for rank in ranks) for key in ("rows", "total", "columns")]
        check(got == [rows * times, total * times, 2 * _COLUMNS], f"{reader} read {got}")
        return {key: max(rank[key] for rank in ranks) for key in ("first_s", "took_s", "peak_kib")}

    def from_the_cache() -> dict[str, float]:
        sample("fleet", remote)
        return sample("fleet", remote, cached=True)

    sides = {
        "ours": partial(sample, "fleet", small),
        "plain": partial(sample, "plain", small),
        "ray": partial(sample, "ray", small),
        "ours shuffled": partial(sample, "fleet", small, True),
        "ray shuffled": partial(sample, "ray", small, True),
        "ours large": partial(sample, "fleet", large, times=10),
        "ours s3": partial(sample, "fleet", remote),
        "plain s3": partial(sample, "plain", remote),
        "ours cached": from_the_cache,
    }
    samples = dict(zip(sides, bench.rounds(3, *sides.values()), strict=True))

    def of(side: str, label: str = "", key: str = "took_s") -> Series:
        if key == "peak_kib":
            return Series([each[key] / 1024 for each in samples[side]], "MiB", label)
        return Series([each[key] for each in samples[side]], label=label)

    name, ours, plain = "an epoch of 1M rows", of("ours"), of("plain", "pyarrow loop")
    return [
        Row(name, ours, plain, ratios(plain, ours), Target("at least 0.7x as fast", least=0.7)),
        faster(name, ours, of("ray", "Ray Data, tuned,"), 10),
        faster(f"{name}, shuffled", of("ours shuffled"), of("ray shuffled", "Ray Data, tuned,"), 5),
        within("the first batch", of("ours", key="first_s"), of("plain", "pyarrow loop", "first_s"), 5),
        within("an epoch of 10M rows", of("ours large"), of("ours", "1M rows"), 11),
        within(
            "a rank's peak memory, 10M rows", of("ours large", key="peak_kib"), of("ours", "1M rows", "peak_kib"), 1.2
        ),
        faster(f"{name} from S3", of("ours s3"), of("plain s3", "pyarrow loop")),
        faster(f"{name} from S3, cached", of("ours cached"), of("plain s3", "pyarrow loop")),
    ]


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
