"""Trial classes, on real ranks."""

import importlib
import math
import os
import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy
import pytest
import torch

import fleet
from fleet.launch import pytorch
from fleet.model.errors import FormatError
from fleet.train import Session
from tests.harness import Gate, cli, log_of, reported, script, until
from tests.launch.trials import experiment, finished, weights, write

EXAMPLE = Path(__file__).parents[2] / "examples/classifier"


def test_an_experiment_trains_a_classifier_whose_checkpoint_loads_as_a_model(cluster):
    shutil.copytree(EXAMPLE, "classifier")
    done = cli("run", "--set", "searcher.max_length.batches=100", "classifier/const.yaml")
    job = fleet.get_job(re.search(r"job-\w+", done.stderr)[0])
    shutil.rmtree("classifier")

    (trial,) = job.trials()
    assert (trial["state"], trial["config"]["model"]) == ("succeeded", {"width": 16, "dropout": 0.1})
    assert [result["batches"] for result in reported(job) if "accuracy" in result] == [46, 92, 100]
    assert "ClassifierTrial runs on DDP over 2 ranks" in log_of(job)
    assert "job succeeded" in list(job.logs())[-1]
    kept = {each["path"]: each["metrics"] for each in job.checkpoints()}
    assert kept[job.checkpoint().path]["batches"] == 100
    assert kept[job.checkpoint("best").path]["validation_loss"] == min(
        result["validation_loss"] for result in reported(job) if "accuracy" in result
    )
    loaded = pytorch.load_trial_from_checkpoint_path(job.checkpoint(), map_location="cpu")
    images, labels = loaded.validation.tensors
    right = (pytorch.load_model(job.checkpoint(), map_location="cpu")(images).argmax(1) == labels).double().mean()
    assert right.item() == pytest.approx(trial["metrics"]["accuracy"], abs=1e-6)
    assert right > 0.85
    assert "model_def" not in sys.modules
    assert len(job.profile()["ranks"]) == 2


@pytest.mark.parametrize("version", ["python", "binary"])
def test_the_classifier_reads_cifar_10(version, monkeypatch):
    rows = numpy.random.default_rng(0).integers(0, 10, (6, 3073), dtype=numpy.uint8)
    Path("cifar/batches").mkdir(parents=True)
    for name, part in (("data_batch_1", rows[:2]), ("data_batch_2", rows[2:4]), ("test_batch", rows[4:])):
        if version == "binary":
            part.tofile(f"cifar/batches/{name}.bin")
        else:
            batch = {b"labels": part[:, 0].tolist(), b"data": part[:, 1:]}
            Path(f"cifar/batches/{name}").write_bytes(pickle.dumps(batch))
    hparams = {"global_batch_size": 2, "learning_rate": 0.01, "model": {"width": 4, "dropout": 0}}
    config = {"data": {"folder": "cifar"}}
    trial, results = here(monkeypatch, EXAMPLE, "ClassifierTrial", hparams, config, max_length=pytorch.Epoch(1))
    assert trial.training.tensors[0][3].flatten().tolist() == rows[3, 1:].tolist()
    assert trial.validation.tensors[1].tolist() == rows[4:, 0].tolist()
    assert results[-1]["batches"] == 2


def test_weights_and_metrics_are_the_same_at_any_world_size(cluster):
    # 22 records in batches of 7: the ranks divide no batch, and the last has a record for only one of them.
    write("""
        class Trial(Base):
            def __init__(self, context):
                super().__init__(context)
                self.ids = context.wrap_reducer(sorted, "ids", for_training=False)
                self.trained = context.wrap_reducer(sum, "trained", for_validation=False)

            def train_batch(self, batch, epoch_idx, batch_idx):
                self.trained.update(len(batch[2]))
                train.log({"at": [batch_idx, epoch_idx]})
                return super().train_batch(batch, epoch_idx, batch_idx)

            def evaluate_batch(self, batch):
                for each in batch[2].tolist():
                    self.ids.update(each)
                return {"loss": self.loss(batch), "count": len(batch[2]), "top": batch[2].max(), "low": batch[2].min()}

            def evaluation_reducer(self):
                R = pytorch.Reducer
                return {"loss": R.AVG, "count": R.SUM, "top": R.MAX, "low": R.MIN}
    """)
    one, three = (experiment(slots, {"epochs": 3}) for slots in (1, 3))
    torch.testing.assert_close(weights(three), weights(one), rtol=0, atol=1e-12)
    alone, together = reported(one)[-1], reported(three)[-1]
    assert (together.pop("ids"), alone.pop("ids")) == ([*range(15)],) * 2
    assert together == pytest.approx(alone, abs=1e-12)
    assert together["train/trained"] == 3 * 22
    assert (together["count"], together["top"], together["low"], together["epochs"]) == (15, 14, 0, 3)
    for rank in range(3):
        seen = [row["at"] for row in reported(three, rank) if "at" in row]
        assert seen == [[batch, batch // math.ceil(22 / 7)] for batch in range(12)]


def test_streams_and_samplers_that_divide_the_data_give_each_record_once(cluster):
    write("""
        from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

        class Stream(IterableDataset):
            def __iter__(self):
                return iter(records(9))

        class Trial(Base):
            def build_training_data_loader(self):
                self.trained = self.context.wrap_reducer(lambda ids: torch.cat(ids).bincount(), "trained", True, False)
                return self.build_validation_data_loader()

            def build_validation_data_loader(self):
                data, rank = records(9), self.context.distributed.rank
                return {
                    "stream": DataLoader(Stream(), 2),
                    "indices": DataLoader(data, 2, sampler=range(rank, 9, 2)),
                    "batches": DataLoader(data, batch_sampler=BatchSampler(DistributedSampler(data), 2, False)),
                }[self.context.get_hparam("kind")]

            def train_batch(self, batch, epoch_idx, batch_idx):
                self.trained.update(batch[2])
                return super().train_batch(batch, epoch_idx, batch_idx)

            def evaluation_reducer(self):
                return pytorch.Reducer.SUM

            def evaluate_batch(self, batch):
                return {"loss": 0, "seen": batch[2].bincount(minlength=9)}

        class Whole(Trial):
            evaluate_batch = pytorch.PyTorchTrial.evaluate_batch

            def evaluate_full_dataset(self, loader):
                return {"loss": 0, "seen": torch.cat([batch[2] for batch in loader]).bincount()}
    """)
    kinds = [("Trial", "stream"), ("Trial", "indices"), ("Trial", "batches"), ("Whole", "batches")]
    jobs = [
        experiment(2, 2, {"kind": kind, "global_batch_size": 4}, entrypoint=f"model_def:{name}") for name, kind in kinds
    ]
    for job in jobs:
        metrics = finished(job).result().metrics
        assert (metrics["seen"], sum(metrics["train/trained"]), max(metrics["train/trained"])) == ([1] * 9, 8, 1)


def test_accumulated_batches_equal_one_large_batch(cluster):
    write()
    large = experiment(1, 3, {"global_batch_size": 12, "count": 24})
    small = experiment(2, 9, {"global_batch_size": 4, "count": 24}, optimizations={"aggregation_frequency": 3})
    torch.testing.assert_close(weights(small), weights(large), rtol=0, atol=1e-12)


def test_gradients_that_ddp_does_not_see_are_averaged_too(cluster):
    write("""
        class Trial(Base):
            def loss(self, batch):
                hidden = batch[0]
                for layer in (self.model.module if self.context.distributed.size > 1 else self.model):
                    hidden = layer(hidden)
                return (hidden - batch[1]).square().mean()
    """)
    one, two = experiment(1), experiment(2)
    torch.testing.assert_close(weights(two), weights(one), rtol=0, atol=1e-12)


RESUMABLE = """
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 30

        def __getitem__(self, at):
            inputs, target, _ = records(30)[at]
            return inputs + torch.randn(4) / 10, target

    class Counter(pytorch.PyTorchCallback):
        epochs = ()

        def on_training_start(self):
            torch.rand(3)

        def on_training_epoch_end(self, epoch_idx):
            self.epochs = [*self.epochs, epoch_idx]

        def on_validation_end(self, metrics):
            metrics["ended"] = list(self.epochs)

        def on_trial_shutdown(self):
            print(f"closed in attempt {ATTEMPT}")

        def state_dict(self):
            return {"epochs": self.epochs}

        def load_state_dict(self, state):
            self.epochs = state["epochs"]

    class Trial(Base):
        def __init__(self, context):
            super().__init__(context)
            decay = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
            context.wrap_lr_scheduler(decay, pytorch.LRScheduler.StepMode.STEP_EVERY_BATCH)

        def build(self):
            return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))

        def build_training_data_loader(self):
            return pytorch.DataLoader(Noisy(), 3, shuffle=True, num_workers=self.context.get_hparam("workers"))

        def build_callbacks(self):
            return {"counter": Counter()}

        def train_batch(self, batch, epoch_idx, batch_idx):
            if (batch_idx, ATTEMPT, RANK) == (9, 1, 1) and os.getenv("FAULT") == "kill":
                wait_for("kill")
                os.kill(os.getpid(), signal.SIGKILL)
            if batch_idx >= 7 and ATTEMPT == 1 and os.getenv("FAULT") == "pause":
                print("dawdling")
                wait_for("pause")
                time.sleep(0.05)
            return super().train_batch(batch, epoch_idx, batch_idx)
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_a_killed_trial_ends_with_the_weights_of_an_undisturbed_one(cluster, workers):
    write(RESUMABLE)
    options = {"hparams": {"global_batch_size": 6, "workers": workers}, "min_checkpoint_period": {"batches": 7}}
    calm, killed = experiment(2, 16, **options), experiment(2, 16, **options, max_restarts=1, env={"FAULT": "kill"})
    until(killed.checkpoints)
    Gate.open("kill")
    assert torch.equal(weights(killed), weights(calm))
    # Its replacement is in the same attempt, and so is killed too. The restart that follows costs no more.
    assert "has failed in the same step" in log_of(killed)
    assert "resuming at 7" in log_of(killed)
    assert reported(killed) == reported(calm)
    assert reported(killed)[-1]["ended"] == [0, 1, 2]


def test_a_paused_trial_saves_closes_and_goes_on(cluster):
    write(RESUMABLE)
    job = experiment(2, 10**6, {"global_batch_size": 6, "workers": 0}, env={"FAULT": "pause"})
    until(lambda: "dawdling" in log_of(job))
    job.pause()
    Gate.open("pause")
    until(lambda: job.status()["state"] == "paused" and job.checkpoints())
    at = job.checkpoints()[-1]["metrics"]["batches"]
    assert log_of(job).count("closed in attempt 1") == 2
    job.resume()
    until(lambda: f"resuming at {at}" in log_of(job))
    assert job.status()["failures"] == 0


def test_with_8_ranks_the_close_callback_and_every_ranks_output_are_in_the_log(cluster):
    write("""
        class Closing(pytorch.PyTorchCallback):
            def on_trial_shutdown(self):
                print(f"rank {RANK} has closed the trial")

        class Trial(Base):
            def build_callbacks(self):
                return {"closing": Closing()}
    """)
    job = finished(experiment(8, 2, {"global_batch_size": 8}))
    lines = cli("logs", job.id).stdout.splitlines()
    assert all(f"[rank {rank}] rank {rank} has closed the trial" in lines for rank in range(8))


def test_one_rank_can_stop_the_trial(cluster):
    write("""
        class Trial(Base):
            def train_batch(self, batch, epoch_idx, batch_idx):
                self.context.set_stop_requested(RANK == 1 and batch_idx >= 4)
                return super().train_batch(batch, epoch_idx, batch_idx)
    """)
    job = finished(experiment(2, 1000, scheduling_unit=3))
    assert [(result["batches"], "loss" in result) for result in reported(job)] == [(3, False), (6, True)]
    assert [each["metrics"]["batches"] for each in job.checkpoints()] == [6]


@pytest.mark.parametrize("stop_once", [True, False])
def test_halving_validates_at_its_rungs_and_closes_every_rank(cluster, stop_once):
    write("""
        class Closing(pytorch.PyTorchCallback):
            def on_trial_shutdown(self):
                print("closed")

        class Trial(Base):
            def evaluate_batch(self, batch):
                return {"loss": int(self.context.get_trial_id()[-1]) + 1 / self.context.current_train_batch()}

            def build_callbacks(self):
                return {"closing": Closing()}
    """)
    search = {"name": "async_halving", "num_rungs": 2, "divisor": 3, "max_trials": 3, "max_concurrent_trials": 1}
    job = finished(experiment(2, 9, searcher={**search, "stop_once": stop_once}, scheduling_unit=2))
    trials = [fleet.get_job(trial["job"]) for trial in job.trials()]
    validated = [[result["batches"] for result in reported(trial) if "loss" in result] for trial in trials]
    assert validated == [[3, 9], [3], [3]]
    for trial in trials:
        assert log_of(trial).count("closed") == 2 * len(trial.status()["attempts"]), log_of(trial)
    assert len(trials[0].status()["attempts"]) == (1 if stop_once else 2)
    assert job.checkpoint("best") == trials[0].checkpoint()
    assert "warning" not in log_of(job)


def test_a_search_whose_trials_all_fail_has_failed(cluster):
    write()
    job = finished(experiment(searcher={"name": "random", "max_trials": 2, "metric": "error"}), "failed")
    assert "all 2 trials failed" in job.status()["error"]["message"]
    assert job.trials()[0]["error"]["message"] == "searcher.metric is 'error', but validation gave loss"


def test_a_misspelt_metric_costs_no_training_and_no_retry(cluster):
    write()
    job = finished(experiment(2, searcher={"metric": "los"}, max_restarts=5), "failed")
    assert len(job.status()["attempts"]) == 1
    assert [each["metrics"]["batches"] for each in job.checkpoints()] == [6]


def test_retention_keeps_the_best_and_the_latest(cluster):
    write("""
        class Trial(Base):
            def evaluate_batch(self, batch):
                return {"loss": abs(self.context.current_train_batch() - 2)}
    """)
    storage = {"type": "shared_fs", "host_path": os.path.abspath("../shared"), "save_trial_latest": 2}
    keys = {"name": "kept", "min_validation_period": {"batches": 1}, "checkpoint_policy": "all"}
    for _ in range(2):  # The second is a new experiment, and does not resume the first.
        job = finished(experiment(checkpoint_storage=storage, **keys))
        until(lambda job=job: [each["metrics"]["batches"] for each in job.checkpoints()] == [2, 5, 6])
        assert len(reported(job)) == 6
        assert job.checkpoint().path.startswith(storage["host_path"])


def test_a_script_that_builds_its_own_trainer_loads_back(cluster):
    source = Path(write("")).read_text()
    script(
        source
        + """
class Trial(Base):
    def __init__(self, context, hparams, width):
        self.width = width
        super().__init__(context)

    def build(self):
        return nn.Linear(4, self.width)

if __name__ == "__main__":
    with pytorch.init() as context:
        pytorch.Trainer(Trial(context, context.get_hparams(), width=3), context).fit(max_length=pytorch.Batch(2))
"""
    )
    job = experiment(2, None, entrypoint="python3 -m determined.launch.torch_distributed python3 train.py")
    assert pytorch.load_model(finished(job).checkpoint()).out_features == 3
    tuned = finished(experiment(1, 1, {"lr": 0}, entrypoint="python3 train.py", start_from=job.checkpoint().path))
    assert torch.equal(weights(tuned), weights(job))
    assert reported(tuned)[-1]["batches"] == 1


def here(monkeypatch, folder=".", name="Trial", hparams=(), config=None, *, stay=None, **fit):
    """Trains in this process, and gives the trial and its results. `stay` is called before its checkpoints go."""
    monkeypatch.syspath_prepend(os.path.abspath(folder))
    try:
        kind = getattr(importlib.import_module("model_def"), name)
    finally:
        for module in ("model_def", "data"):
            sys.modules.pop(module, None)

    def train():
        with pytorch.init(hparams={"global_batch_size": 7, **dict(hparams)}, exp_conf=config) as context:
            pytorch.Trainer(trial := kind(context), context).fit(**{"max_length": pytorch.Batch(8), **fit})
        return trial

    with Session(train) as session:
        trial, results = session.run(), list(iter(session.poll, None))
        if stay:
            stay(results)
        return trial, [{**result.metrics, "saved": bool(result.checkpoint)} for result in results]


def test_periods_in_each_unit_come_round_on_time(monkeypatch):
    write()
    config = {
        "searcher": {"max_length": {"records": 75}},
        "min_validation_period": {"epochs": 1},
        "min_checkpoint_period": {"records": 21},
        "checkpoint_policy": "none",
        "perform_initial_validation": True,
    }
    _, results = here(monkeypatch, config=config)
    assert [each["batches"] for each in results if "loss" in each] == [0, 4, 8, 10]
    assert [each["batches"] for each in results if each["saved"]] == [3, 6, 9, 10]


@pytest.mark.parametrize(
    ("mode", "steps"),
    [("STEP_EVERY_EPOCH", 1), ("STEP_EVERY_BATCH", 5), ("STEP_EVERY_OPTIMIZER_STEP", 2), ("MANUAL_STEP", 0)],
)
def test_schedulers_step_as_often_as_asked(monkeypatch, mode, steps):
    write(f"""
        class Trial(Base):
            def __init__(self, context):
                super().__init__(context)
                decay = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
                self.decay = context.wrap_lr_scheduler(decay, pytorch.LRScheduler.StepMode.{mode}, frequency=2)
    """)
    trial, _ = here(monkeypatch, config={"optimizations": {"aggregation_frequency": 2}}, max_length=pytorch.Batch(10))
    assert trial.decay.last_epoch == steps


@pytest.mark.parametrize(("precision", "dtype"), [("O1", torch.bfloat16), ("fp16", torch.float16), ("O0", torch.float)])
def test_mixed_precision_runs_the_model_in_it_and_clips_unscaled_gradients(monkeypatch, precision, dtype):
    write("""
        class Trial(Base):
            def __init__(self, context):
                super().__init__(context)
                self.model.float()[0].register_forward_hook(lambda _, __, out: setattr(self, "dtype", out.dtype))
                self.norms = []

            def loss(self, batch):
                return super().loss([each.float() for each in batch])

            def train_batch(self, batch, epoch_idx, batch_idx):
                self.context.backward(loss := self.loss(batch))
                self.context.step_optimizer(self.optimizer, lambda p: self.norms.append(nn.utils.clip_grad_norm_(p, 1)))
                return loss
    """)
    config = {"optimizations": {"mixed_precision": precision}, "perform_initial_validation": True}
    trial, results = here(monkeypatch, config=config, max_length=pytorch.Epoch(10))
    assert trial.dtype == dtype
    assert max(filter(torch.isfinite, trial.norms)) < 100
    assert results[-1]["loss"] < results[0]["loss"]


def test_a_stream_goes_on_from_its_place(monkeypatch):
    write("""
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(records(17))

        class Trial(Base):
            def build_training_data_loader(self):
                self.seen = []
                return pytorch.DataLoader(Stream(), 7)

            def build_validation_data_loader(self):
                return pytorch.DataLoader(Stream(), 7)

            def train_batch(self, batch, epoch_idx, batch_idx):
                self.seen.append(batch[2][0].item())
                return super().train_batch(batch, epoch_idx, batch_idx)

            def evaluate_batch(self, batch):
                return {"mean": batch[2].double().mean()}
    """)
    first, results = here(monkeypatch, max_length=4, stay=lambda results: results[-1].checkpoint.to_directory("saved"))
    second, _ = here(monkeypatch, max_length=8, latest_checkpoint="saved")
    assert first.seen + second.seen == [0, 7, 14, 0, 7, 14, 0, 7]
    assert results[-1]["mean"] == 8
    with pytest.raises(ValueError, match="give lengths in batches, or set records_per_epoch"):
        here(monkeypatch, max_length=pytorch.Epoch(1))


def test_callbacks_hear_each_event_in_order(monkeypatch):
    write("""
        class Listener(pytorch.PyTorchCallback):
            heard = []

            def on_checkpoint_write_end(self, checkpoint_dir):
                Path(checkpoint_dir, "card.md").touch()

        for hook in dir(Listener):
            if hook.startswith("on_") and hook not in vars(Listener):
                setattr(Listener, hook, lambda self, *_, hook=hook: self.heard.append(hook[3:]))

        class Trial(Base):
            listener = Listener()

            def build_callbacks(self):
                return {"listener": self.listener}
    """)
    files = []
    trial, _ = here(
        monkeypatch, max_length=4, stay=lambda results: files.extend(os.listdir(results[0].checkpoint.path))
    )
    assert " ".join(trial.listener.heard) == (
        "trial_startup training_start training_epoch_start training_epoch_end training_workload_end validation_start "
        "validation_epoch_start validation_epoch_end validation_end checkpoint_save_start checkpoint_upload_end "
        "trial_shutdown"
    )
    assert "card.md" in files


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def train_batch(self, *_): return [1]", "must return the loss or a dict of metrics, not list"),
        ("def evaluate_batch(self, batch): return 1.0", r"evaluate_batch\(\) must return a dict"),
        ("def evaluate_batch(self, batch): return {'ids': batch[2]}", "'ids' should be a number, or an array of one"),
        ("def evaluate_full_dataset(self, loader): pass", "one of evaluate_batch and evaluate_full_dataset"),
        ("def build_training_data_loader(self): return [1]", "must return a DataLoader, not list"),
        ("def build_validation_data_loader(self): return pytorch.DataLoader([])", "has no batches"),
        ("def __init__(self, context): pass", "has no model"),
        ("def build(self): return self.context.get_hparam('depth')", "no hyperparameter 'depth'; there are global"),
        (
            "def build_callbacks(self): return {'a': type('A', (pytorch.PyTorchCallback,), {'on_validate_end': 0})()}",
            "unknown hook 'on_validate_end' .did you mean 'on_validation_end'",
        ),
    ],
)
def test_a_trials_mistakes_are_named(monkeypatch, body, message):
    write(f"class Trial(Base):\n    {body}")
    with pytest.raises((TypeError, ValueError), match=message):
        here(monkeypatch)


def test_a_trials_metrics_may_be_nested_or_arrays_and_a_whole_evaluation_may_hold_text(monkeypatch):
    write("""
        import numpy

        class Trial(Base):
            evaluate_batch = pytorch.PyTorchTrial.evaluate_batch

            def train_batch(self, *_):
                return {"norm": numpy.array([2.0]), "head": {"loss": torch.tensor([3.0])}}

            def evaluate_full_dataset(self, loader):
                return {"val": {"loss": torch.tensor([0.5])}, "worst": "cat", "by_class": {"cat": 0.25}}
    """)
    _, (result,) = here(monkeypatch, config={"searcher": {"metric": "val/loss"}})
    expected = {"train/norm": 2, "train/head/loss": 3, "worst": "cat", "by_class": {"cat": 0.25}, "saved": True}
    assert {name: result[name] for name in expected} == expected


def test_only_a_trials_checkpoint_loads_as_a_model():
    Path("weights.pt").touch()
    with pytest.raises(FormatError, match="was not made by a Trial"):
        pytorch.load_model(".")


def test_the_manuals_trial_learns_its_line(cluster):
    source = re.search(r"```python\n(.*?)```", (EXAMPLE.parents[1] / "docs/trials.md").read_text(), re.DOTALL)[1]
    job = finished(fleet.submit(script(source, "line.py"), workers=2))
    assert pytorch.load_model(job.checkpoint()).weight.item() == pytest.approx(3, abs=0.01)


def test_a_version_1_checkpoint_loads_as_a_model_and_trains_on():
    saved = Path(__file__).with_name("trial_v1")
    assert pytorch.load_model(saved).weight.item() == pytest.approx(3, abs=0.01)
    kind = type(pytorch.load_trial_from_checkpoint_path(saved))

    def train():
        with pytorch.init(hparams={"lr": 0.2, "global_batch_size": 10}) as context:
            pytorch.Trainer(kind(context), context).fit(max_length=pytorch.Batch(51), latest_checkpoint=saved)

    with Session(train) as session:
        session.run()
        assert session.poll().metrics["train/loss"] < 1e-4
