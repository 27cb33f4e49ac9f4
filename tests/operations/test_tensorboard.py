"""`fleet tensorboard`, read back with TensorBoard's own reader."""

import math
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.hparams import metadata
from tensorboard.util.tensor_util import make_ndarray

from fleet import tune
from fleet.cli import viewers
from fleet.model.errors import FleetError
from tests.harness import Gate, Process, cli, run, start, until
from tests.harness.cluster import FLEET
from tests.tune import helpers


class Board:
    """Keeps its place in each file, as a TensorBoard that is running does."""

    def __init__(self, folder):
        self.folder, self.reader = str(folder), EventMultiplexer(tensor_size_guidance={"scalars": 0})

    def curves(self):
        self.reader.AddRunsFromDirectory(self.folder).Reload()
        return {
            name: {
                tag: [(each.step, make_ndarray(each.tensor_proto).item()) for each in self.reader.Tensors(name, tag)]
                for tag in tags
            }
            for name, tags in self.reader.PluginRunToTagToContent("scalars").items()
        }

    def parameters(self, name):
        content = self.reader.PluginRunToTagToContent("hparams")[name][metadata.SESSION_START_INFO_TAG]
        given = metadata.parse_session_start_info_plugin_data(content).hparams
        return {key: getattr(value, value.WhichOneof("kind")) for key, value in given.items()}


def exported(job):
    return Board(cli("tensorboard", job.id).stdout.strip())


def test_a_followed_job_loses_its_superseded_steps_and_a_second_export_doubles_nothing(cluster, tmp_path):
    job = start(
        """
        for step in range(int(load("step", 0)) + 1, 6 if ATTEMPT == 1 else 5):
            metrics = {"loss": ATTEMPT, **({"step": 10 * step} if RANK else {})}
            save(metrics, {"step": step}) if step == 2 else train.report(metrics)
            if RANK:
                train.log({"lag": step})
        if ATTEMPT == 1:
            wait_for("crash")
            sys.exit(1)
        """,
        workers=2,
        max_failures=1,
    )
    following = Process([*FLEET, "tensorboard", job.id, "--follow"], tmp_path / "follow.log").start()
    try:
        following.wait_until(lambda: "--logdir" in following.output(), "the first export")
        live = Board(following.output().splitlines()[0])
        until(lambda: job.checkpoints() and len(live.curves().get("rank1-log", {}).get("lag", ())) == 5, "five steps")
        assert "another export is writing" in cli("tensorboard", job.id, code=1).stderr
        Gate.open("crash")
        assert following.popen.wait(100) == 0
    finally:
        following.kill()
    expected = {
        ".": {"loss": [(1, 1), (2, 1), (3, 2), (4, 2)]},
        "rank1": {"loss": [(10, 1), (20, 1), (30, 2), (40, 2)]},
        "rank1-log": {"lag": [(1, 1), (2, 3), (3, 4)]},
    }
    assert live.curves() == expected
    before = {path: path.read_bytes() for path in Path("tensorboard").rglob("*tfevents*")}
    assert exported(job).curves() == live.curves() == expected
    assert {path: path.read_bytes() for path in Path("tensorboard").rglob("*tfevents*")} == before


def test_odd_values_do_no_harm_and_a_named_run_counts_on_from_its_checkpoint(cluster, tmp_path):
    source = """
        train.report({"val": {"top": {"1": 0.5}}, "nan": float("nan"), "huge": 10**400, "half \\ud800": 1, "step": "x",
                      "text": "1", "list": [1, 2], "flag": True, "none": None, "empty": {}})
        save({"loss": 2}, {"w": 1})
    """
    for before in (0, 2, 4):
        job = run(source, name="kept", storage_path=str(tmp_path / "runs"))
        if before != 2:
            curves = exported(job).curves()["."]
            assert math.isnan(curves.pop("nan")[0][1])
            first = {"val/top/1": 0.5, "huge": math.inf, "half ?": 1}
            assert curves == {"loss": [(before + 2, 2)], **{tag: [(before + 1, v)] for tag, v in first.items()}}
    Path("taken").touch()
    assert "cannot write in taken" in cli("tensorboard", job.id, "taken", code=1).stderr


def test_a_sweep_has_a_run_for_each_trial_with_its_parameters_whatever_its_name(cluster):
    desk = helpers.Desk()

    def trainable(config):
        again = desk.is_open(f"failed{config['x']}")
        for step in range(2 if again else 3):
            tune.report({"score": config["x"] * step + again})
        if config["x"] == 2 and not again:
            desk.open("failed2")
            raise ValueError

    space = {**helpers.over(1, 2), "net": {"layers": [3, 4], "kind": "wide"}}
    options = {"trial_name_creator": lambda trial: "../../up", "failure_config": tune.FailureConfig(max_failures=1)}
    job = helpers.tuner(trainable, space, **options).submit()
    helpers.finished(job)
    board = exported(job)
    found = {name: (board.parameters(name), curves["score"]) for name, curves in board.curves().items()}
    net = {"net/layers": "[3, 4]", "net/kind": "wide"}
    assert [found[name] for name in sorted(found)] == [
        ({"x": 1, **net}, [(1, 0), (2, 1), (3, 2)]),
        ({"x": 2, **net}, [(1, 1), (2, 3)]),
    ]
    assert all(name.startswith("up_") and "/" not in name for name in found)


def test_without_tensorboard_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(FleetError, match=r'pip install "\.\[tensorboard\]"'):
        viewers.tensorboard("any")
