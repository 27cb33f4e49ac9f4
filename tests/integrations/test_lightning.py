# ruff: noqa: F811
"""Lightning scripts with nothing added but the callback, and Ray Train's programs."""

import inspect
import shutil
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

import fleet
import fleet.data
from fleet import train, tune
from fleet.train import lightning
from fleet.train.torch import TorchTrainer
from fleet.tune.integration.pytorch_lightning import TuneReportCheckpointCallback
from tests.harness import log_of
from tests.integrations.frameworks import _nodes, finish, kill_at, logged, nodes, pause_at, submit, weights  # noqa: F401

PRELOAD = ["fleet.train.lightning"]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def build(pl, on_step=lambda step: None):
    """A module whose weights depend on the data's order, the random streams and a plateau scheduler, and its data."""

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))

        def training_step(self, batch, _):
            on_step(self.global_step + 1)
            return self.layers(batch).square().mean()

        def validation_step(self, batch, _):
            self.log("val_loss", self.layers(batch).square().mean(), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
            never_better = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=1)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": never_better, "monitor": "val_loss"}}

    pl.seed_everything(0, verbose=False)
    rows, loader = torch.randn(32, 4), torch.utils.data.DataLoader
    return Module(), loader(rows, batch_size=4, shuffle=True), loader(rows, batch_size=16)


def program(trainer="max_epochs=3", callback="", package="lightning.pytorch"):
    """On two ranks an epoch has four steps."""
    return f"""
from fleet.train.lightning import *
import {package} as pl
{inspect.getsource(build)}
module, *loaders = build(pl, at_step)
pl.Trainer({trainer}, callbacks=[FleetTrainReportCallback({callback})], **{QUIET}).fit(module, *loaders)
assert not list(session.current().link.folder.glob("lightning-*"))
train.log({{"weights": digest(module)}})
"""


@pytest.mark.parametrize(
    ("trainer", "package", "placement"),
    [
        ("max_epochs=3", "lightning.pytorch", "PACK"),
        ("strategy='ddp', devices=2, max_steps=12", "pytorch_lightning", "STRICT_SPREAD"),
    ],
)
def test_a_killed_script_resumes_from_its_last_epoch_and_ends_as_if_undisturbed(nodes, trainer, package, placement):
    source = program(trainer, package=package)
    job = submit(source, [7], preload=PRELOAD, placement=placement, max_failures=1)
    kill_at(job, 7, checkpoints=1)
    assert weights(job) == weights(submit(source, preload=PRELOAD))
    assert logged(job, "did", attempt=2) == list(range(5, 13))
    history = job.result().metrics_history
    assert [(each["epoch"], each["step"]) for each in history] == [(0, 4), (1, 8), (2, 12)]
    assert len({each["val_loss"] for each in history}) == 3


@pytest.mark.parametrize("workers", [1, 2])
def test_pauses_and_step_checkpoints_repeat_no_step_and_change_no_weight(nodes, workers):
    source = program("max_steps=16", "every_n_train_steps=5")
    job = submit(source, [2, 8, 11], preload=PRELOAD, workers=workers, max_failures=1)
    pause_at(job, 2)
    pause_at(job, 8, attempt=2)  # An epoch's last step.
    kill_at(job, 11, checkpoints=4 if workers == 1 else 5, attempt=3)
    assert weights(job) == weights(submit(source, preload=PRELOAD, workers=workers))
    steps = [logged(job, "did", attempt) for attempt in (1, 2, 3, 4)]
    assert steps == [[1, 2], [3, 4, 5, 6, 7, 8], [9, 10, 11], [11, 12, 13, 14, 15, 16]]
    assert len(logged(job, "weights")) == 1  # A paused attempt does not run what follows `fit`.


def test_a_ray_program_that_passes_ckpt_path_resumes_once(nodes):
    def loop():
        import os

        import pytorch_lightning

        from fleet.train.lightning import RayDDPStrategy, RayLightningEnvironment, RayTrainReportCallback

        def crash(step):
            steps.append(step)
            if step == 6 and os.environ["FLEET_ATTEMPT"] == "1":
                raise RuntimeError("crash")

        steps, loads = [], []
        module, *loaders = build(pytorch_lightning, crash)
        module.on_load_checkpoint = loads.append
        trainer = pytorch_lightning.Trainer(
            max_epochs=2,
            devices="auto",
            strategy=RayDDPStrategy(find_unused_parameters=True),
            plugins=[RayLightningEnvironment()],
            callbacks=[RayTrainReportCallback()],
            **QUIET,
        )
        checkpoint = train.get_checkpoint()
        path = checkpoint and os.path.join(checkpoint.path, RayTrainReportCallback.CHECKPOINT_NAME)
        lightning.prepare_trainer(trainer).fit(module, *loaders, ckpt_path=path)
        return steps, len(loads), trainer.strategy._ddp_kwargs

    run = train.RunConfig(failure_config=train.FailureConfig(1), worker_runtime_env={"preload": PRELOAD})
    result = TorchTrainer(loop, scaling_config=train.ScalingConfig(2), run_config=run).fit()
    assert result.return_value == ([5, 6, 7, 8], 1, {"find_unused_parameters": True})
    assert torch.load(Path(result.checkpoint.path, "checkpoint.ckpt"))["global_step"] == 8


def test_a_sharded_checkpoint_is_gathered_from_nodes_that_share_no_folder(nodes):
    source = program("max_epochs=2, strategy=pl.strategies.ModelParallelStrategy(2, 1)").replace(
        "pl.Trainer(",
        """from torch.distributed.fsdp import fully_shard
type(module).configure_model = lambda self: fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])
digest = lambda _: module.layers[0].weight.full_tensor().sum().item()
pl.Trainer(""",
    )
    job = submit(source, [6], preload=PRELOAD, placement="STRICT_SPREAD", max_failures=1)
    kill_at(job, 6, checkpoints=1)
    assert weights(job) == weights(submit(source, preload=PRELOAD))
    assert logged(job, "did", attempt=2) == [5, 6, 7, 8]
    assert len(list(Path(job.result().checkpoint.path, "checkpoint.ckpt").glob("*.distcp"))) == 2


def test_a_trainer_that_would_train_alone_on_each_rank_is_refused(nodes):
    job = submit(
        "import lightning, fleet.train.lightning as l\nl.prepare_trainer(lightning.Trainer())", preload=PRELOAD
    )
    assert job.wait(200) == "failed"
    assert "the job has 2 ranks, but this Trainer's SingleDeviceStrategy spans 1" in log_of(job)


def test_a_sweep_stops_its_trials_at_the_epoch_that_it_chooses(nodes):
    def trial(config):
        renaming = TuneReportCheckpointCallback({"loss": "val_loss"}, filename="model.ckpt")
        callback = renaming if config["tune"] else lightning.FleetTrainReportCallback()
        pl.Trainer(max_epochs=50, callbacks=[callback], **QUIET).fit(*build(pl))

    fleet.init(runtime_env={"preload": PRELOAD})
    run = tune.RunConfig(stop={"training_iteration": 2})
    grid = tune.Tuner(trial, param_space={"tune": tune.grid_search([False, True])}, run_config=run).fit()
    for result, metric, name in zip(grid, ("val_loss", "loss"), ("checkpoint.ckpt", "model.ckpt"), strict=True):
        assert (result.error, result.metrics["training_iteration"]) == (None, 2)
        assert result.metrics[metric] > 0
        assert torch.load(Path(result.checkpoint.path, name))["global_step"] == 16


def test_only_the_fit_that_saved_a_checkpoint_resumes_from_it(tmp_path):
    def two_fits():
        steps = [], []
        for own, epochs in zip(steps, (1, 2), strict=True):
            callbacks = [lightning.FleetTrainReportCallback()]
            plugins = [pl.plugins.AsyncCheckpointIO()]
            pl.Trainer(max_epochs=epochs, callbacks=callbacks, plugins=plugins, **QUIET).fit(*build(pl, own.append))
        return steps

    with train.Session(two_fits) as first:
        first.run()
        shutil.copytree([*iter(first.poll, None)][1].checkpoint.path, tmp_path / "saved")
    with train.Session(two_fits, checkpoint=train.Checkpoint(tmp_path / "saved")) as second:
        assert second.run() == (list(range(1, 9)), list(range(9, 17)))


def test_outside_fleet_the_callback_changes_nothing():
    def fit(*callbacks):
        module, *loaders = build(pl)
        lightning.prepare_trainer(pl.Trainer(max_epochs=2, callbacks=list(callbacks), **QUIET)).fit(module, *loaders)
        return module.layers[0].weight

    assert torch.equal(fit(lightning.FleetTrainReportCallback()), fit())
    assert not list(Path.cwd().iterdir())
    for bad in ({"checkpoint_frequency": 0}, {"every_n_train_steps": 1.5}, {"validation": True}):
        with pytest.raises(ValueError, match=r"whole number|does not validate"):
            lightning.FleetTrainReportCallback(**bad)


def test_the_example_learns_its_digits(nodes):
    example = shutil.copy(Path(__file__).parents[2] / "examples/lightning_digits.py", ".")
    job = finish(fleet.submit(example, workers=2, preload=PRELOAD))
    assert job.result().metrics["accuracy"] > 0.85


def test_lightning_resumes_a_dataset_shard_in_mid_epoch_and_validates_on_every_row(nodes):
    def loop():
        import os

        class Module(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch, _):
                if self.global_step == 2 and os.environ["FLEET_ATTEMPT"] == "1":
                    raise RuntimeError("crash")
                train.log({"rows": batch["id"]})
                return self.layer(batch["id"][:, None].float()).sum()

            def validation_step(self, batch, _):
                train.log({"scored": batch["id"]})

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.01)

        callback = lightning.FleetTrainReportCallback(every_n_train_steps=2)
        trainer = pl.Trainer(max_epochs=1, num_sanity_val_steps=0, callbacks=[callback], **QUIET)
        trainer.fit(
            Module(), *(train.get_dataset_shard(name).iter_torch_batches(batch_size=2) for name in ("train", "val"))
        )

    job = TorchTrainer(
        loop,
        scaling_config=train.ScalingConfig(2),
        run_config=train.RunConfig(failure_config=train.FailureConfig(1), worker_runtime_env={"preload": PRELOAD}),
        datasets={"train": fleet.data.range(16), "val": fleet.data.range(5)},
    ).submit()
    finish(job)
    for name, count in (("rows", 16), ("scored", 5)):
        batches = [batch for rank in (0, 1) for attempt in (1, 2) for batch in logged(job, name, attempt, rank)]
        assert [row for batch in batches for row in batch] == list(range(count))
