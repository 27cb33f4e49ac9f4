"""A checkpoint of a given size, and the proof that it reached S3 whole."""

import hashlib
import os
from pathlib import Path

from benchmarks.workload import check
from tests.harness import S3

MIB = 2**20


class Payload:
    def __init__(self, parent: Path, mebibytes: int) -> None:
        self.folder = parent / f"payload-{mebibytes}"
        self.folder.mkdir()
        self.file = self.folder / "weights.bin"
        digest = hashlib.sha256()
        with self.file.open("wb") as file:
            for _ in range(mebibytes):
                block = os.urandom(MIB)  # So that no server can compress it.
                file.write(block)
                digest.update(block)
        self._digest = digest.digest()

    def check_stored(self, s3: S3, url: str) -> None:
        keys = [key for key in s3.keys(url) if key.endswith(self.file.name)]
        check(len(keys) == 1, f"{url} should hold one {self.file.name}, and holds {keys}")
        digest = hashlib.sha256()
        for block in s3.client.get_object(Bucket=s3.bucket, Key=keys[0])["Body"].iter_chunks(MIB):
            digest.update(block)
        check(digest.digest() == self._digest, f"{keys[0]} differs from the file that was saved")
