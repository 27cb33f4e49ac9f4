"""A folder of several numbered saves: which is the newest, and which have been deleted."""

import shutil

import pytest

from workers.checkpoints import folders
from workers.checkpoints.folders import Entry
from workers.checkpoints.resume_args import ResumeArgs
from workers.checkpoints.rotation import Rotation
from workers.checkpoints.snapshot_parts import NodeFiles, SnapshotLayout

TIMES = {"epoch_9/w.pt": 2, "epoch_10/w.pt": 2, "epoch_50/w.pt": 1, "epoch_50/train.log": 9, "epoch=3.ckpt": 1}


@pytest.mark.parametrize(
    ("folder", "word", "expanded", "absent"),
    [
        ("out", "out/epoch_*", "out/epoch_10", None),
        ("out", "--resume=./out/epoch_?/w.pt", "--resume=out/epoch_9/w.pt", None),
        ("out", "ckpt=out/epoch=*.ckpt", "ckpt=out/epoch=3.ckpt", None),
        (".", "--resume=epoch=*.ckpt", "--resume=epoch=3.ckpt", None),
        ("out", "--resume=out/step_*", "--resume=out/step_*", "out/step_*"),
        ("out", "out/epoch_*/absent.pt", "out/epoch_*/absent.pt", "out/epoch_*/absent.pt"),
        ("out", "data/*.bin", "data/*.bin", None),
        (".", "--freeze=layer.*", "--freeze=layer.*", None),
    ],
)
def test_a_wildcard_stands_for_the_newest_match_in_the_checkpoint(tmp_path, folder, word, expanded, absent):
    for name in TIMES:
        (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / name).touch()
    arguments = ResumeArgs(tmp_path, tmp_path / folder, TIMES)
    assert (arguments.expand(word), arguments.absent([expanded])) == (expanded, absent)


def test_only_a_numbered_save_that_was_deleted_and_has_a_successor_counts_as_deleted(tmp_path):
    for name in ("step1", "step2", "step3", "scratch"):
        (tmp_path / name).mkdir(), (tmp_path / name / "w.pt").write_text(name)
    rotation = Rotation(folders.scan(tmp_path))
    shutil.rmtree(tmp_path / "step1"), shutil.rmtree(tmp_path / "scratch")
    (tmp_path / "step2").rename(tmp_path / "best")
    rotation.observe(survey := folders.scan(tmp_path))
    assert rotation.deleted_saves(survey) == ["step1"]


@pytest.mark.parametrize(("file", "is_kept"), [("shard1.pt", False), ("model.pt", True)])
def test_another_nodes_part_of_a_deleted_save_is_dropped_unless_it_has_whole_saves_of_its_own(file, is_kept):
    lead = NodeFiles(0, {"step2/model.pt": Entry(1, 1, 1, "a")}, folders={"step2": 1}, deleted_saves=["step1"])
    written = {f"step{step}/{file}": Entry(1, 1, 1, str(step)) for step in (1, 2)}
    layout = SnapshotLayout({0: lead, 1: NodeFiles(1, written, folders={"step1": 1, "step2": 1})})
    assert (f"step1/{file}" in layout.names, "step1" in layout.details.folders) == (is_kept, is_kept)
