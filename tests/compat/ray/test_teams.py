"""A job that came through a server has no keys to the storage."""

import numpy

from fleet import data, train, tune
from fleet.store.objects.storage import open_storage
from fleet.tune.logger import CSVLoggerCallback, TBXLoggerCallback
from tests.teams.conftest import _shared_team, team  # noqa: F401
from tests.tune.helpers import finished, save, tuner


def test_values_and_checkpoints_are_read_and_loggers_write_their_files(team):  # noqa: F811
    large = data.put(numpy.ones(100_000))

    def trial(config):
        save(1)
        tune.report({"sum": data.get(large).sum(), "kept": len(train.get_all_reported_checkpoints())})

    (result,) = finished(tuner(trial, callbacks=[CSVLoggerCallback(), TBXLoggerCallback()]).submit())
    assert (result.metrics["sum"], result.metrics["kept"]) == (100_000, 1)
    assert b"100000" in (folder := open_storage(result.path)).get("progress.csv")
    assert any("tfevents" in name for name in folder.children(""))


def test_a_trial_runs_a_trainer_of_its_own(team):  # noqa: F811
    def trial(config):
        return train.DataParallelTrainer(lambda: train.report({"score": 1})).fit().metrics

    (result,) = finished(tuner(trial).submit())
    assert result.metrics["score"] == 1
