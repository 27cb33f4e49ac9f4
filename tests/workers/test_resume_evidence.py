"""Which reads of a restored folder show that a script has gone on from it."""

import contextlib
import os

import pytest

from workers.checkpoints import folders
from workers.checkpoints.file_use import Reads

SAVED = ["vocab.json", "vocab.pkl", "dataset.pt", "step1/model.pt", "step1/rng_state.pth", "best.pt", "args.json"]


@pytest.mark.parametrize(
    ("read", "written", "resumed"),
    [
        (["vocab.json", "vocab.pkl", "dataset.pt", "best.pt"], "step2/model.pt", False),
        (["args.json"], "args.json", False),
        (["step1/rng_state.pth"], "train.log", True),
        (["step1/model.pt"], "step2/model.pt", True),
    ],
)
def test_only_reading_the_state_that_a_script_saves_counts_as_resuming(tmp_path, read, written, resumed):
    (tmp_path / "step1").mkdir(), (tmp_path / "step2").mkdir()
    for second, name in enumerate(SAVED, 1_500_000_000):
        (tmp_path / name).write_text("saved"), os.utime(tmp_path / name, (second, second))
    with contextlib.closing(Reads(tmp_path, folders.scan(tmp_path).entries)) as reads:
        for name in read:
            (tmp_path / name).read_text()
        (tmp_path / written).write_text("new")
        assert reads.show_resume(folders.scan(tmp_path).entries) is resumed
