# ruff: noqa: F811
"""What a resumed Trainer has to show at the end, its best model and its metrics, is what an undisturbed one has."""

import contextlib
import shutil
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
import transformers

from fleet import train
from fleet.train import lightning
from fleet.train.huggingface.transformers import FleetTrainReportCallback
from tests.integrations.frameworks import _nodes, finish, kill_at, logged, nodes, submit, weights  # noqa: F401
from tests.integrations.test_transformers import PRELOAD, program, tiny

BEST_IS_FIRST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "loss",
    "greater_is_better": True,
}


def attempts(loop, saves, tmp_path):
    """What the loop returns undisturbed, and then in attempts that each start from that save of the one before."""
    returned, checkpoint = [], None
    for number, save in enumerate([*saves, None]):
        (folder := tmp_path / f"node{number}").mkdir()
        with contextlib.chdir(folder), train.Session(loop, checkpoint=checkpoint) as session:
            returned.append(session.run())
            made = [result.checkpoint for result in iter(session.poll, None) if result.checkpoint]
            checkpoint = save and train.Checkpoint(shutil.copytree(made[save - 1].path, tmp_path / f"saved{number}"))
        shutil.rmtree(folder)
    return returned


def test_transformers_ends_with_an_earlier_attempts_best_model_and_keeps_its_patience(tmp_path):
    def loop():
        callbacks = [transformers.EarlyStoppingCallback(3), FleetTrainReportCallback()]
        trainer = tiny(callbacks=callbacks, max_steps=16, save_total_limit=1, **BEST_IS_FIRST)
        trainer.train()
        total = sum(parameter.sum().item() for parameter in trainer.model.parameters())
        return trainer.state.global_step, trainer.state.best_model_checkpoint, total

    calm, *resumed = attempts(loop, [1, 2], tmp_path)
    assert calm[:2] == (8, "out/checkpoint-2")
    assert resumed == [calm, calm]


def test_every_rank_of_a_transformers_job_gets_the_best_model_back(nodes):
    source = program(f"max_steps=8, **{BEST_IS_FIRST}").replace(
        "tempfile.mkdtemp()", "train.collective.broadcast_from_rank_zero(tempfile.mkdtemp())"
    )
    job = submit(f"import fleet.train.collective\n{source}", [5], preload=PRELOAD, max_failures=1)
    kill_at(job, 5, checkpoints=2)
    assert weights(job) == weights(submit(f"import fleet.train.collective\n{source}", preload=PRELOAD))


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.total, self.history = torch.nn.Linear(1, 1), torchmetrics.SumMetric(), []

    def training_step(self, batch, _):
        self.log("mean", batch.mean(), on_step=False, on_epoch=True)
        self.log("least", batch.min(), on_step=True, on_epoch=True, reduce_fx="min")
        self.total.update(batch)
        self.log("total", self.total, on_step=False, on_epoch=True)
        return self.layer(batch).mean()

    def on_train_epoch_end(self):
        self.log("worse", float(self.current_epoch))
        self.history.append({name: self.trainer.callback_metrics[name].item() for name in ("mean", "least", "total")})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit():
    pl.seed_everything(0, verbose=False)
    best, module = pl.callbacks.ModelCheckpoint(monitor="worse"), Module()
    callbacks = [best, lightning.FleetTrainReportCallback(every_n_train_steps=1)]
    trainer = pl.Trainer(max_epochs=3, callbacks=callbacks, logger=False, enable_progress_bar=False)
    trainer.fit(module, torch.utils.data.DataLoader(torch.arange(7.0).view(7, 1), 2))
    return module.history, Path(best.best_model_path).name, torch.load(best.best_model_path)["global_step"]


def test_lightnings_epoch_metrics_cover_the_whole_of_a_resumed_epoch(tmp_path):
    for history, *_ in attempts(fit, [1, 2], tmp_path):
        assert history == [{"mean": 3, "least": 0, "total": 21}] * 3


def test_lightning_counts_each_validation_and_test_sample_once(nodes):
    job = submit(
        """
        import lightning.pytorch as pl, torchmetrics
        from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
        from fleet.train.lightning import FleetTrainReportCallback
        from fleet.train.torch import prepare_data_loader

        class ByParity(BatchSampler):
            def __iter__(self):
                for parity in (0, 1):
                    yield from BatchSampler([i for i in self.sampler if i % 2 == parity], self.batch_size, False)

        class Module(pl.LightningModule):
            on_step = False

            def training_step(self, batch, _):
                return self.weight.sum()

            def validation_step(self, batch, _):
                self.log("mean", batch.mean(), sync_dist=True)
                if self.on_step:
                    self.log("latest", batch.mean(), sync_dist=True, on_step=True)
                self.total.update(batch)
                self.log("total", self.total)

            test_step = validation_step

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        module, five = Module(), torch.arange(1.0, 6.0)
        module.weight, module.total = torch.nn.Parameter(torch.ones(1)), torchmetrics.SumMetric()
        trainer = pl.Trainer(max_epochs=2, callbacks=[FleetTrainReportCallback()], logger=False)
        trainer.fit(module, DataLoader(five, 2), DataLoader(five))
        for module.on_step in (False, True):
            for loader in (
                *(DataLoader(five, size) for size in (1, 2, 3)),
                DataLoader(five, 2, sampler=DistributedSampler(five)),
                DataLoader(five, 2, sampler=[4, 3, 2, 1, 0]),
                prepare_data_loader(DataLoader(five)),
                *(DataLoader(five, batch_sampler=ByParity(range(5), size, False)) for size in (1, 2, 3)),
                DataLoader(five, batch_sampler=ByParity(DistributedSampler(five), 2, False)),
                DataLoader(five, drop_last=True),
                DataLoader(five[2:3]),
                DataLoader(five[2:3], batch_sampler=ByParity(range(1), 2, False)),
                DataLoader(five, 3, drop_last=True),  # Rank 1 has no full batch.
                DataLoader(torch.arange(1.0, 8.0), 2, drop_last=True),  # Rank 1 drops the 6.
                prepare_data_loader(DataLoader(torch.arange(1.0, 8.0), 2, drop_last=True)),
            ):
                (scores,) = trainer.test(module, loader, verbose=False)
                train.log({"tested": [scores["mean"], scores["total"]]})
        """,
        preload=["fleet.train.lightning"],
    )
    assert [(each["mean"], each["total"]) for each in finish(job).result().metrics_history] == [(3, 15)] * 2
    expected = [*[[3, 15]] * 11, [3, 3], [3, 3], [3, 9], *[[pytest.approx(22 / 6), 22]] * 2]
    assert logged(job, "tested") == expected * 2


@pytest.mark.parametrize("saves", [[4, 3], [12]], ids=["twice", "finished"])
def test_lightning_finds_an_earlier_attempts_best_model(saves, tmp_path):
    assert {(name, step) for _, name, step in attempts(fit, saves, tmp_path)} == {("epoch=0-step=4.ckpt", 4)}
