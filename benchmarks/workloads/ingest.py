"""One epoch over Parquet files, as batches of tensors: from the trainer's dataset, or by a plain pyarrow loop."""

import os
import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import pyarrow.fs
import pyarrow.parquet
import torch
import torch.distributed as dist
from common import CONFIG, RANK, note, process_group, train_module

BATCH = 1024


def plain_loop() -> Iterator[dict[str, torch.Tensor]]:
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    filesystem = pyarrow.fs.LocalFileSystem()
    if CONFIG["path"].startswith("s3://"):
        filesystem = pyarrow.fs.S3FileSystem(region="us-east-1", endpoint_override=os.environ["AWS_ENDPOINT_URL"])
    found = filesystem.get_file_info(pyarrow.fs.FileSelector(CONFIG["path"].removeprefix("s3://")))
    for path in sorted(file.path for file in found)[RANK :: dist.get_world_size()]:
        for batch in pyarrow.parquet.ParquetFile(path, filesystem=filesystem).iter_batches(BATCH):
            yield dict(zip(batch.column_names, (torch.from_numpy(c.to_numpy()) for c in batch.columns), strict=True))


def main() -> None:
    train = train_module()
    if CONFIG["plain"]:
        pyarrow.array([0]).to_numpy()  # Untimed, since the first one imports pandas.
    with process_group():
        dist.barrier()
        began, first_s, rows, total = time.monotonic(), None, 0, 0.0
        batches = (
            plain_loop() if CONFIG["plain"] else train.get_dataset_shard("train").iter_torch_batches(batch_size=BATCH)
        )
        for batch in batches:
            first_s = first_s or time.monotonic() - began
            rows, total = rows + len(batch["c0"]), total + batch["c0"].sum().item()
        took_s = time.monotonic() - began
        peak_kib = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        note("read", first_s=first_s, took_s=took_s, rows=rows, total=total, columns=len(batch), peak_kib=peak_kib)
