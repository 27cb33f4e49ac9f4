"""Datasets on real ranks."""

import ast
import hashlib
import itertools
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy
import pyarrow
import pyarrow.parquet
import pytest
import torch

from fleet import data, train
from fleet.store.redis import keys
from fleet.train import DataConfig, DataParallelTrainer, FailureConfig, RunConfig, ScalingConfig, collective
from fleet.train.torch import TorchTrainer, load_state, prepare_model, save_state
from tests.harness import log_of, reported


def ids(shard, **options):
    return [int(value) for batch in shard.iter_batches(**options) for value in batch["id"]]


def on_ranks(function, ranks, datasets=None, config=None, trainer=DataParallelTrainer, **run):
    """What the function returned on each rank, and the job."""
    job = trainer(
        lambda: train.log({"value": function()}),
        scaling_config=ScalingConfig(ranks),
        run_config=RunConfig(**run),
        datasets=datasets,
        dataset_config=config,
    ).submit()
    job.result(100)
    return [reported(job, rank)[-1]["value"] for rank in range(ranks)], job


def save(**metrics):
    Path(folder := f"checkpoint{os.environ['RANK']}").mkdir(exist_ok=True)
    Path(folder, "model").touch()
    first = train.get_context().get_world_rank() == 0
    train.report(metrics, train.Checkpoint(folder) if first else None)


def die_once():
    collective.barrier()
    if os.environ["FLEET_ATTEMPT"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)


def test_every_named_dataset_is_split_into_data_iterators(cluster):
    def look():
        assert isinstance(train.get_dataset_shard("train"), data.DataIterator)
        assert train.get_dataset_shard("absent") is None
        return [ids(train.get_dataset_shard(name)) for name in ("train", "val")]

    datasets = {"train": data.range(10), "val": data.from_items([{"id": -n} for n in range(10)])}
    assert on_ranks(look, 1, datasets)[0] == [[list(range(10)), list(range(0, -10, -1))]]
    halves = [[[0, 1, 2, 3, 4], [0, -1, -2, -3, -4]], [[5, 6, 7, 8, 9], [-5, -6, -7, -8, -9]]]
    assert on_ranks(look, 2, datasets)[0] == halves
    assert on_ranks(lambda: ids(train.get_dataset_shard()), 2, {"only": data.range(2)})[0] == [[0], [1]]


@pytest.mark.parametrize(
    ("config", "counts"),
    [
        (DataConfig(), [[3, 4], [3, 4], [3, 3]]),
        (DataConfig(datasets_to_split=["train"]), [[3, 11]] * 3),
        (DataConfig(datasets_to_split=[]), [[11, 11]] * 3),
        (DataConfig(unequal_split_datasets=["train"]), [[4, 4], [4, 4], [3, 3]]),
    ],
)
def test_the_config_says_which_datasets_are_split_and_how(cluster, config, counts):
    datasets = {"train": data.range(11), "val": data.range(11).random_shuffle()}
    seen, _ = on_ranks(lambda: [ids(train.get_dataset_shard(name)) for name in ("train", "val")], 3, datasets, config)
    assert [list(map(len, rank)) for rank in seen] == counts
    assert len({row for rank in seen for row in rank[1]}) == min(11, sum(count[1] for count in counts))
    assert TorchTrainer(lambda: None, datasets=datasets, dataset_config=config).get_dataset_config() is config


@pytest.mark.parametrize("wrong", ["train", {"train": True}])
def test_datasets_to_split_must_be_all_or_a_list(wrong):
    with pytest.raises(TypeError, match="datasets_to_split"):
        DataConfig(datasets_to_split=wrong)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"datasets": {"train": data.range(0)}}, "dataset 'train' has no rows"),
        ({"datasets": {"train": data.range(1)}}, "dataset 'train': 1 rows cannot be divided equally among 2"),
        ({"datasets": {"train": [1, 2]}}, "dataset 'train' is a list"),
        ({"datasets": {"train": data.range(2)}, "dataset_config": DataConfig(["trian"])}, r"names \['trian'\]"),
    ],
)
def test_a_dataset_that_cannot_be_used_is_refused_before_any_fleet_starts(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TorchTrainer(lambda: None, scaling_config=ScalingConfig(2), **options).fit()
    assert not os.path.exists(os.environ["FLEET_HOME"])


@pytest.mark.parametrize(("locality", "hints"), [(True, ["a", "b"]), (False, None)])
def test_splitting_is_an_equal_streaming_split_with_the_ranks_nodes_as_hints(monkeypatch, locality, hints):
    calls, split = [], data.Dataset.streaming_split
    monkeypatch.setattr(data.Dataset, "streaming_split", lambda *a, **k: calls.append((a[1], k)) or split(*a, **k))
    DataConfig(enable_shard_locality=locality).configure({"train": data.range(4)}, 2, None, ["a", "b"])
    assert calls == [(2, {"equal": True, "locality_hints": hints})]


def test_a_bare_subclass_may_give_each_rank_its_own_iterators(cluster):
    class Own(DataConfig):
        def __init__(self):
            pass

        def configure(self, datasets, world_size, worker_handles, worker_node_ids, **kwargs):
            assert (datasets, world_size, worker_node_ids) == ({}, 3, ["a", "a", "b"])
            return [{"train": shard} for shard in data.range(40).random_shuffle().streaming_split(4, equal=True)]

    seen, _ = on_ranks(lambda: ids(train.get_dataset_shard("train")), 3, config=Own())
    assert len({row for rank in seen for row in rank}) == 30


def test_ranks_that_hold_7_and_10_batches_both_stop_after_7(cluster):
    class Skewed(DataConfig):
        def configure(self, datasets, *_, **__):
            return [{"train": data.range(rows).iterator()} for rows in (28, 40)]

    def count_steps():
        model, steps = prepare_model(torch.nn.Linear(4, 1)), 0
        for _ in range(2):
            for batch in train.get_dataset_shard().iter_torch_batches(batch_size=4, dtypes=torch.float32):
                model(batch["id"]).backward()
                steps += 1
        return steps

    seen, job = on_ranks(count_steps, 2, config=Skewed(), trainer=TorchTrainer)
    assert seen == [14, 14]
    assert "ends after 7 of this rank's 10 batches" in log_of(job)


def test_the_contexts_options_reach_the_ranks_and_take_effect(cluster, monkeypatch):
    monkeypatch.setattr(data.DataContext, "_current", None)
    options = data.DataContext.get_current().execution_options
    options.preserve_order = options.verbose_progress = True
    defaults = DataConfig.default_ingest_options()
    assert (defaults.preserve_order, defaults.verbose_progress) == (True, True)

    def look():
        shard = train.get_dataset_shard()
        return len(ids(shard)), shard.get_context().execution_options.preserve_order

    seen, job = on_ranks(look, 1, {"train": data.range(10)})
    assert seen == [[10, True]]
    assert "dataset 'train': epoch 0, 10 rows" in log_of(job)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (data.ExecutionOptions(), [math.inf, 1, 0, 1]),
        (data.ExecutionOptions(exclude_resources=data.ExecutionResources(cpu=2, gpu=3)), [math.inf, 3, 3, 1]),
        (data.ExecutionOptions(resource_limits=data.ExecutionResources(cpu=3)), [3, 0, 0, 3]),
    ],
)
def test_what_training_holds_is_excluded_from_readers_unless_limits_are_explicit(cluster, options, expected):
    def look():
        shard = train.get_dataset_shard()
        given = shard.get_context().execution_options
        excluded = given.exclude_resources
        return given.resource_limits.cpu, excluded.cpu, excluded.gpu, len(set(ids(shard)))

    dataset = data.range(2000).map(lambda row: {"id": os.getpid()}, concurrency=8)
    assert on_ranks(look, 1, {"train": dataset}, DataConfig(execution_options=options))[0] == [expected]


def test_data_in_memory_goes_to_storage_once_and_not_through_redis(cluster, s3):
    def total():
        return sum(float(batch["data"].sum()) for batch in train.get_dataset_shard().iter_batches(batch_size=4096))

    def large_objects():
        found = s3.client.list_objects_v2(Bucket=s3.bucket, Prefix=cluster.storage.split("/")[-1] + "/blobs/")
        return {(item["Key"], item["LastModified"]) for item in found.get("Contents", []) if item["Size"] > 2**20}

    array, before = numpy.random.default_rng().integers(9, size=(200_000, 8)), large_objects()
    sums, job = on_ranks(total, 4, {"train": data.from_numpy(array)})
    assert sum(sums) == array.sum()
    assert len((stored := large_objects()) - before) == 2
    assert cluster.redis.client.strlen(keys.record(job.id)) < 10_000
    on_ranks(total, 1, {"train": data.from_numpy(array.copy())})
    assert large_objects() == stored


def test_a_kill_in_mid_epoch_with_shuffling_and_dropout_gives_the_undisturbed_weights(cluster, s3):
    def training(kill):
        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.Dropout(0.3), torch.nn.Linear(16, 1))
        model = prepare_model(network)
        optimizer = torch.optim.Adam(model.parameters())
        saved = load_state(model=model, optimizer=optimizer, epoch=0, step=0)
        step, shard = saved["step"], train.get_dataset_shard("train")
        for epoch in range(saved["epoch"], 3):
            for batch in shard.iter_torch_batches(batch_size=16, dtypes=torch.float32, local_shuffle_buffer_size=40):
                optimizer.zero_grad()
                (model(batch["x"]).squeeze(1) - batch["y"]).square().mean().backward()
                optimizer.step()
                if (step := step + 1) % 5 == 0:
                    save_state({}, model=model, optimizer=optimizer, epoch=epoch, step=step)
                if kill and step == 17:
                    die_once()
        return step, hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in network.parameters())).hexdigest()

    url, dice = s3.prefix(), numpy.random.default_rng(0)
    for number, rows in enumerate((300, 41)):
        table = pyarrow.table({"x": dice.random((rows, 2)).tolist(), "y": dice.random(rows)})
        pyarrow.parquet.write_table(table, "part", row_group_size=100)
        s3.client.upload_file("part", s3.bucket, f"{url.split('/')[-1]}/{number}.parquet")
    noisy = (
        data.read_parquet(url).random_shuffle(seed=1).map_batches(lambda b: {**b, "y": b["y"] + numpy.random.rand()})
    )
    arguments = 2, {"train": noisy}, None, TorchTrainer
    undisturbed, _ = on_ranks(lambda: training(False), *arguments)
    resumed, job = on_ranks(lambda: training(True), *arguments, failure_config=FailureConfig(1))
    assert len(job.status()["attempts"]) == 2
    assert resumed == undisturbed
    assert resumed[0][0] == 33


def test_with_exact_resume_off_a_restart_gives_the_interrupted_epoch_whole_and_in_its_order(cluster):
    def training():
        shard = train.get_dataset_shard()
        if train.get_checkpoint():
            return ids(shard)
        ids(shard)
        for step, batch in enumerate(shard.iter_batches(batch_size=5)):
            print(*batch["id"])
            if step == 1:
                save()
        return die_once()

    datasets, config = {"train": data.range(20).random_shuffle()}, DataConfig(exact_resume=False)
    [again], job = on_ranks(training, 1, datasets, config, failure_config=FailureConfig(1))
    assert again == [int(word) for line in job.logs(0) for word in line.split()[2:]]


def test_a_script_that_skips_batches_itself_and_ranks_with_their_own_data_resume_in_step(cluster):
    class Own(DataConfig):
        def configure(self, datasets, *arguments):
            shards = super().configure(datasets, *arguments)
            return [
                {**own, "own": data.range(n).random_shuffle(seed=n).iterator()}
                for own, n in zip(shards, (8, 10), strict=True)
            ]

    def training():
        saved = load_state(step=0, skipped=[], own=[])
        skipping = itertools.islice(train.get_dataset_shard("train").iter_batches(batch_size=2), saved["step"], None)
        for first, second in zip(skipping, train.get_dataset_shard("own").iter_batches(batch_size=2), strict=False):
            saved["skipped"] += first["id"].tolist()
            saved["own"] += second["id"].tolist()
            saved["step"] += 1
            save_state({}, checkpoint_upload_mode=train.CheckpointUploadMode.SYNC, **saved)
            if saved["step"] == 2:
                die_once()
        return saved["skipped"], saved["own"]

    seen, _ = on_ranks(training, 2, {"train": data.range(17)}, Own(), TorchTrainer, failure_config=FailureConfig(1))
    assert [skipped for skipped, _ in seen] == [list(range(8)), list(range(8, 16))]
    assert [own for _, own in seen] == [ids(data.range(n).random_shuffle(seed=n))[:8] for n in (8, 10)]


def test_ddp_trains_without_a_hang_and_scores_every_sample_once(cluster):
    def program():
        model = prepare_model(torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1)).eval())
        optimizer, steps, scored = torch.optim.SGD(model.parameters(), 0.1), [], {}

        def batches(name, size):
            return train.get_dataset_shard(name).iter_torch_batches(batch_size=size, dtypes=torch.float32)

        for name, size in (("val", 2), ("val", 1), ("photos", 4), ("test", 2)):
            for training_size in (1, 4):
                for batch in batches("photos", training_size):
                    model(batch["id"][:, None]).sum().backward()
                    optimizer.step()
                    steps.append(len(batch["id"]))
            seen = torch.zeros(9)
            with torch.no_grad():
                for batch in batches(name, size):
                    loss = model(batch["id"][:, None]).sum()
                    if size > 1 and name != "test":
                        torch.distributed.all_reduce(loss)
                    seen[batch["id"].long()] += 1
            torch.distributed.all_reduce(seen)
            scored[f"{name} {size}"] = seen.tolist()
        return steps, scored

    datasets = {"photos": data.range(9), "val": data.range(9), "test": data.range(1)}
    expected = {"val 2": [1] * 9, "val 1": [1] * 9, "photos 4": [1] * 9, "test 2": [1] + [0] * 8}
    assert on_ranks(program, 2, datasets, trainer=TorchTrainer)[0] == [[[1, 1, 1, 1, 4] * 4, expected]] * 2


def test_an_evaluation_that_needs_a_rank_with_no_rows_fails_and_does_not_hang(cluster):
    def evaluate():
        for batch in train.get_dataset_shard().iter_torch_batches():
            torch.distributed.all_reduce(batch["id"])

    with pytest.raises(train.TrainingFailedError, match="'val' has fewer rows than there are ranks"):
        on_ranks(evaluate, 2, {"val": data.range(1)}, trainer=TorchTrainer)


def test_a_run_goes_on_at_another_world_size_but_not_in_other_data_or_another_run(cluster, tmp_path):
    def two_steps():
        batches = iter(train.get_dataset_shard().iter_batches(batch_size=3))
        rows = [int(row) for _ in range(2) for row in next(batches)["id"]]
        save()
        return rows

    def rest():
        return ids(train.get_dataset_shard())

    def shuffled(rows):
        return {"train": data.range(rows).random_shuffle()}

    exact, run = DataConfig(), {"name": "run", "storage_path": tmp_path, "resume": True}
    before, first = on_ranks(two_steps, 2, shuffled(30), exact, **run)
    after, _ = on_ranks(rest, 3, shuffled(30), exact, **run)
    assert sorted(row for rank in (*before, *after) for row in rank) == list(range(30))

    [other], job = on_ranks(rest, 1, shuffled(31), exact, **run)
    assert len(other) == 31
    assert "dataset 'train' has other data" in log_of(job)
    origin = first.result().checkpoint
    tuned = DataParallelTrainer(rest, datasets=shuffled(30), dataset_config=exact, resume_from_checkpoint=origin)
    assert len(tuned.fit().return_value) == 30


def test_the_manuals_program_and_the_example_run(cluster):
    root = Path(__file__).parents[2]
    exec((root / "docs/data.md").read_text().split("```python")[1].split("```")[0], {"__name__": "__main__"})
    shown = subprocess.run([sys.executable, root / "examples/resume_dataset.py"], capture_output=True, text=True)
    assert "SIGKILL" in shown.stderr
    undisturbed, killed = (line.partition(": ")[2] for line in shown.stdout.splitlines())
    assert undisturbed == killed
    assert ast.literal_eval(killed)["accuracy"] > 0.9
