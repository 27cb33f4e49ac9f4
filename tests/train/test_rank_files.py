"""Which ranks' files make a checkpoint, and which of them each rank gets back."""

import os
from pathlib import Path

import pytest

from fleet import train
from fleet.store.checkpoints import restoring
from tests.train.helpers import by_rank, contents, finished, rank, report_files, trainer


@pytest.fixture(params=["s3", "folder"])
def storage_path(request, tmp_path):
    return str(tmp_path / "runs") if request.param == "folder" else None


def test_ranks_that_report_files_of_one_name_each_get_their_own_back(cluster, storage_path, tmp_path):
    def save():
        report_files({}, {"deep/expert": rank() % 2, "same": "x", f"shard{rank()}": ""})

    def load(config):
        offered, given = train.get_checkpoint(), config["given"]
        copy = train.Checkpoint(given.to_directory(tmp_path / f"copy{rank()}"))
        others = [contents(checkpoint)["deep/expert"] for checkpoint in (given, copy)]
        train.log({"offered": contents(offered), "experts": [Path(offered.path, "deep/expert").read_text(), *others]})

    saved = finished(trainer(save, 3, spread=True, storage_path=storage_path).submit()).result().checkpoint
    loading = finished(trainer(load, 4, spread=True, start=saved, config={"given": saved}).submit())
    common = {"same": "x", "shard0": "", "shard1": "", "shard2": ""}
    assert by_rank(loading, "log") == [
        [{"offered": {**common, "deep/expert": expert}, "experts": [expert] * 3}] for expert in "0100"
    ]
    assert contents(saved) == {**common, "deep/expert": "0", ".fleet-ranks/1/deep/expert": "1"}

    restoring.fetch(saved.path, tmp_path / "node", ranks=[0, 2])
    assert not (tmp_path / "node/.fleet-ranks").exists()


@pytest.mark.parametrize("givers", [(1, 3), (2,)])
def test_a_checkpoint_needs_no_files_from_rank_0(cluster, givers):
    def loop():
        for step in range(2):
            report_files({"step": step}, {f"shard{rank()}": step}) if rank() in givers else train.report({"step": step})

    job = finished(trainer(loop, 4).submit())
    assert [contents(checkpoint) for checkpoint, _ in job.result().best_checkpoints] == [
        {f"shard{giver}": step for giver in givers} for step in "01"
    ]
    assert job.status()["warnings"] == []


def test_an_empty_checkpoint_is_committed_and_offered_like_any_other(cluster, storage_path):
    def loop():
        if offered := train.get_checkpoint():
            return os.listdir(offered.path)
        report_files({"step": 1}, {}, checkpoint_upload_mode=train.CheckpointUploadMode.SYNC)
        train.collective.barrier()
        raise RuntimeError("a passing fault")

    retry = train.FailureConfig(max_failures=1)
    result = finished(trainer(loop, 2, storage_path=storage_path, failure_config=retry).submit()).result()
    assert (result.return_value, contents(result.checkpoint)) == ([], {})
    assert trainer(loop, start=result.checkpoint).fit().return_value == []
    result.checkpoint.set_metadata({"note": 1})
    assert result.checkpoint.get_metadata() == {"note": 1}
