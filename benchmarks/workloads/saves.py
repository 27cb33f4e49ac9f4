"""Rank 0 reports several versions of one file, each once the last is stored, as when saves are minutes apart."""

import os
from pathlib import Path

from common import CONFIG, RANK, train_module


def main() -> None:
    train, file = train_module(), Path(CONFIG["file"])
    for step in range(CONFIG["count"] if RANK == 0 else 0):
        with file.open("r+b") as opened:
            opened.write(os.urandom(16))
        checkpoint, mode = train.Checkpoint.from_directory(file.parent), train.CheckpointUploadMode.SYNC
        train.report({"step": step}, checkpoint, checkpoint_upload_mode=mode, complete=True)


if __name__ == "__main__":
    main()
