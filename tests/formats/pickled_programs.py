"""The user's code in the recorded pickles, which hold all of it by value."""

import io
import os
import tempfile
import time
from pathlib import Path

import numpy
import PIL.Image
import pyarrow
import pyarrow.parquet
import torch

from fleet import data, train, tune
from fleet.train.torch import TorchConfig, TorchTrainer, load_state, prepare_data_loader, prepare_model, save_state
from fleet.tune import schedulers, search, stopper
from fleet.tune.search.optuna import OptunaSearch

# A training function, with callbacks and datasets.


class Tally:
    def __init__(self, batches):
        self.batches = batches


class Announcer(train.UserCallback, train.ControllerCallback):
    def after_controller_start(self, train_run_context):
        scaling, config = train_run_context.scaling_config, train_run_context.train_loop_config
        print("the callback sees", scaling.num_workers, "ranks and a rate of", config["lr"], flush=True)


class RankError(Exception):
    pass


def train_loop(config):
    """Saves after its first batch, and returns what it saw and learnt from then on."""
    torch.manual_seed(0)
    model = prepare_model(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9)
    loader = prepare_data_loader(torch.utils.data.DataLoader(torch.arange(12.0), batch_size=2, shuffle=True))
    shard = train.get_dataset_shard("shuffled")
    objects = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        "loader": loader,
        "shard": shard,
    }
    tally = load_state(**objects, tally=Tally(0))["tally"]
    resumed_at, seen = tally.batches, []
    for batch, rows in zip(loader, shard.iter_batches(batch_size=2), strict=False):
        optimizer.zero_grad()
        model(batch[:, None]).square().mean().backward()
        optimizer.step()
        objects["scheduler"].step()
        tally.batches += 1
        if tally.batches == 1:
            save_state({"step": 1}, **objects, tally=tally, origin=train.Checkpoint("s3://fleet/origin"))
        else:
            seen.append([batch.tolist(), rows["id"].tolist(), torch.randint(1000, ()).item()])
    tables = {
        name: [{key: numpy.asarray(value).tolist() for key, value in row.items()} for row in rows.iter_rows()]
        for name in config["tables"]
        if (rows := train.get_dataset_shard(name))
    }
    return {
        "resumed_at": resumed_at,
        "seen": seen,
        "tables": tables,
        "tally": tally,
        "weights": torch.nn.utils.parameters_to_vector(model.parameters()).detach(),
        "checkpoint": train.Checkpoint("s3://fleet/origin"),
        "dataset": config["captured"].limit(2),
    }


def data_files():
    parquet, image = io.BytesIO(), io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"a": [1, 2, 3, 4]}), parquet, row_group_size=2)
    PIL.Image.new("RGB", (1, 1), (1, 2, 3)).save(image, "PNG")
    return {
        "parquet/year=2020/part.parquet": parquet.getvalue(),
        "table.csv": b"a,b\n1,x\n2,y\n",
        "table.jsonl": b'{"a": 1, "b": [1.5]}\n{"a": 2, "b": [2.5]}\n',
        "images/one.png": image.getvalue(),
    }


def trainer(folder):
    class Shift:
        def __call__(self, batch):
            return {"id": batch["id"] + 100}

    tables = {
        "parquet": data.read_parquet(f"{folder}/parquet"),
        "csv": data.read_csv(f"{folder}/table.csv").select_columns("b"),
        "json": data.read_json(f"{folder}/table.jsonl").drop_columns("a"),
        "images": data.read_images(f"{folder}/images"),
        "items": data.from_items([{"text": "é"}, {"text": "b"}]),
        "numpy": data.from_numpy(numpy.eye(2)),
        "torch": data.from_torch(torch.utils.data.Subset(range(10), [7, 3])),
        "mapped": data.range(4).map(lambda row: {"id": row["id"] * 2}).map_batches(Shift, concurrency=1),
        "filtered": data.range(6).filter(lambda row: row["id"] % 2).flat_map(lambda row: [row, row]),
        "split": data.range(8, override_num_blocks=4).train_test_split(0.5, shuffle=True, seed=0)[1],
        "joined": data.from_numpy([numpy.ones(1), numpy.zeros(1)]).randomize_block_order(seed=0),
    }
    return TorchTrainer(
        train_loop,
        train_loop_config={"lr": 0.01, "tables": list(tables), "captured": data.from_items([5, 6, 7])},
        torch_config=TorchConfig(backend="gloo"),
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(callbacks=[Announcer()], failure_config=train.FailureConfig()),
        datasets={"shuffled": data.range(12).random_shuffle(seed=0), **tables},
        dataset_config=train.DataConfig(["shuffled"], data.ExecutionOptions(preserve_order=True), exact_resume=True),
    )


# Sweeps.


def metrics_of(config, step):
    """Later trials score better, so every scheduler lets the third reach the step at which the recorder holds it."""
    number = int(tune.get_context().get_trial_id()[-5:])
    while (number, step) == (2, 2) and os.path.exists(os.environ.get("HOLD", "")):
        time.sleep(0.01)
    return {"score": number + step / 10, "step": step, "x": config["x"], "done": step == 3}


def function_trial(config, offset=0):
    checkpoint = tune.get_checkpoint()
    for step in range(int(Path(checkpoint.path, "step").read_text()) + 1 if checkpoint else 1, 4):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            train.report({**metrics_of(config, step), "offset": offset}, tune.Checkpoint(folder))


class ClassTrial(tune.Trainable):
    def setup(self, config, offset):
        self.tally = Tally(offset)

    def step(self):
        self.tally.batches += 1
        return metrics_of(self.config, self.tally.batches)

    def save_checkpoint(self, checkpoint_dir):
        return {"tally": self.tally, "resources": self.trial_resources}

    def load_checkpoint(self, checkpoint):
        self.tally = checkpoint["tally"]


class Counter(tune.Callback):
    """Only a snapshot holds a callback's state, so the line that this prints shows that one was loaded."""

    results = 0

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.results += 1

    def get_state(self):
        return Tally(self.results)

    def set_state(self, state):
        self.results = state.batches
        print("the snapshot had counted", self.results, "results", flush=True)


class OwnSearcher(search.Searcher):
    made = 0

    def suggest(self, trial_id):
        self.made += 1
        return {"x": self.made / 8}

    def on_trial_complete(self, trial_id, result=None, error=False):
        pass


class OwnScheduler(schedulers.FIFOScheduler):
    def on_trial_result(self, tune_controller, trial, result):
        return self.STOP if result["score"] == 0.2 else self.CONTINUE


class OwnStopper(tune.Stopper):
    def __call__(self, trial_id, result):
        return result["score"] == 3.2

    def stop_all(self):
        return False


def searchers():
    return {
        "basic": search.BasicVariantGenerator([{"x": 0.5}], random_state=0),
        "limiter": search.ConcurrencyLimiter(search.BasicVariantGenerator(random_state=1), 4),
        "repeater": search.Repeater(search.BasicVariantGenerator(random_state=2), 2),
        "optuna": OptunaSearch(seed=3),
    }


def tuners(storage_path):
    """Between them, they have every searcher, scheduler, stopper, distribution and kind of trainable."""
    plain = {"x": tune.uniform(0, 1)}
    rich = {
        **plain,
        "grid": tune.grid_search([(1, 2)]),
        "floats": [tune.loguniform(1, 9), tune.quniform(0, 4, 2), tune.qloguniform(1, 8, 1), tune.qrandn(0, 1, 1)],
        "integers": [tune.randint(0, 9), tune.lograndint(1, 9), tune.qrandint(0, 8, 2), tune.qlograndint(2, 8, 2)],
        "activation": tune.choice([lambda x: x + 1]),
        "derived": tune.sample_from(lambda config: Tally(len(tune.search.__all__) and int(config["x"] * 100))),
    }
    by_steps, found = {"time_attr": "step"}, searchers()
    sweeps = {
        "asha": (
            tune.with_resources(tune.with_parameters(function_trial, offset=7), lambda config: {"cpu": 0.5}),
            rich,
            found["basic"],
            schedulers.ASHAScheduler(**by_steps, max_t=3, reduction_factor=2),
            lambda trial_id, result: result["score"] == 3.1,
        ),
        "hyperband": (
            tune.with_resources(function_trial, tune.PlacementGroupFactory([{"CPU": 0.5}])),
            plain,
            found["limiter"],
            schedulers.HyperBandScheduler(**by_steps, max_t=3),
            stopper.CombinedStopper(stopper.TimeoutStopper(10**6), stopper.NoopStopper()),
        ),
        "median": (
            function_trial,
            plain,
            found["optuna"],
            schedulers.MedianStoppingRule(**by_steps, grace_period=1, min_samples_required=1),
            stopper.TrialPlateauStopper("score", num_results=2, grace_period=2),
        ),
        "pbt": (
            tune.with_parameters(ClassTrial, offset=0),
            plain,
            search.BasicVariantGenerator(random_state=4),
            schedulers.PopulationBasedTraining(
                **by_steps,
                perturbation_interval=1,
                hyperparam_mutations={"x": tune.uniform(0, 1), "y": lambda: 1, "z": [1, 2]},
                custom_explore_fn=lambda config: {**config, "x": round(config["x"], 3)},
                synch=True,
                seed=0,
            ),
            stopper.ExperimentPlateauStopper("score", mode="max"),
        ),
        "own": (function_trial, plain, OwnSearcher(), OwnScheduler(), OwnStopper()),
        "trainer": (
            train.DataParallelTrainer(function_trial, train_loop_config={"x": 0}),
            {"train_loop_config": plain},
            found["repeater"],
            schedulers.FIFOScheduler(),
            stopper.MaximumIterationStopper(2),
        ),
    }
    return {
        name: tune.Tuner(
            trainable,
            param_space=space,
            tune_config=tune.TuneConfig(
                "max", "score", searcher, scheduler, 4, max_concurrent_trials=1, trial_name_creator=lambda trial: "t"
            ),
            run_config=tune.RunConfig(name=name, storage_path=storage_path, stop=stop, callbacks=[Counter()]),
        )
        for name, (trainable, space, searcher, scheduler, stop) in sweeps.items()
    }
