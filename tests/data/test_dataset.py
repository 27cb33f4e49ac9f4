"""Sources, transforms and batches, in the test's own process."""

import concurrent.futures
import multiprocessing
import os
import pickle
import random

import numpy
import pandas
import psutil
import pyarrow
import pytest
import torch

from fleet import data
from fleet.data import DataError
from tests.harness import until


def ids(source, **options):
    return [int(value) for batch in source.iter_batches(**options) for value in batch["id"]]


ROWS = [
    {"id": 2**60 + 1, "x": 0.5, "text": "é", "tokens": [1, 2], "gap": None},
    {"id": 2, "x": 1.5, "text": "", "tokens": [3], "gap": 2**60 + 1},
]


def from_huggingface():
    import datasets

    return data.from_huggingface(datasets.Dataset.from_list(ROWS[::-1]).select([1, 0]))


@pytest.mark.parametrize(
    "make",
    [
        lambda: data.from_items(ROWS),
        lambda: data.from_arrow([pyarrow.Table.from_pylist([row]) for row in ROWS]),
        lambda: data.from_pandas(pandas.DataFrame(ROWS).assign(gap=pandas.array([None, 2**60 + 1], "Int64"))),
        from_huggingface,
    ],
    ids=["items", "arrow", "pandas", "huggingface"],
)
def test_rows_keep_their_values_through_every_source_and_transform(make):
    dataset = make()
    changed = [dataset.map(lambda row: row), dataset.filter(lambda _: True), dataset.materialize()]
    changed += [dataset.map_batches(lambda batch: batch, batch_format=kind) for kind in ("pandas", "pyarrow", "numpy")]
    for each in (dataset, pickle.loads(pickle.dumps(dataset)), *changed):
        assert [{**row, "tokens": list(row["tokens"])} for row in each.take_all()] == ROWS
    assert (dataset.count(), dataset.schema().names) == (2, list(ROWS[0]))
    assert next(iter(dataset.iter_batches()))["gap"].tolist() == [None, 2**60 + 1]


def test_arrays_keep_their_shape_and_become_tensors_of_the_dtypes_asked_for():
    images = numpy.arange(120, dtype="uint8").reshape(10, 3, 4)
    dataset = data.from_numpy([images[:3], images[3:]]).map(lambda row: {**row, "sum": int(row["data"].sum())})
    batches = list(dataset.iter_torch_batches(batch_size=4, dtypes={"data": torch.float32}))
    assert [len(batch["sum"]) for batch in batches] == [4, 4, 2]
    assert torch.equal(torch.cat([batch["data"] for batch in batches]), torch.tensor(images).float())
    assert batches[0]["sum"].dtype == torch.int64
    assert list(dataset.iter_torch_batches(batch_size=4, drop_last=True, collate_fn=lambda b: len(b["sum"]))) == [4, 4]
    assert next(iter(dataset.iter_torch_batches(device="meta")))["data"].is_meta
    assert dataset.schema().types == [pyarrow.fixed_shape_tensor(pyarrow.uint8(), [3, 4]), pyarrow.int64()]


def test_a_torch_datasets_items_are_collated_as_a_loader_would():
    source = torch.utils.data.TensorDataset(torch.rand(5, 2), torch.arange(5))
    inputs, labels = next(iter(data.from_torch(source).iter_torch_batches()))["item"]
    assert torch.equal(inputs, source.tensors[0])
    assert labels.tolist() == [0, 1, 2, 3, 4]


def test_changing_a_batch_in_place_harms_no_later_epoch():
    def spoil(batch):
        batch["id"] += 1
        return batch

    dataset = data.from_numpy({"id": numpy.arange(5)}).random_shuffle().map_batches(spoil, concurrency=0)
    for _ in range(2):
        assert sorted(ids(dataset)) == [1, 2, 3, 4, 5]
    held = dataset.materialize()
    next(iter(held.iter_torch_batches()))["id"].zero_()
    assert sorted(ids(held)) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "vary",
    [
        lambda dataset: dataset.randomize_block_order(),
        lambda dataset: dataset.random_shuffle(seed=1),
        lambda dataset: dataset.map(lambda row: {"id": random.randrange(10**9)}),
        lambda dataset: dataset.map_batches(lambda batch: {"id": torch.randint(10**9, batch["id"].shape)}),
    ],
)
def test_epochs_differ_until_the_dataset_is_materialized(vary):
    dataset = vary(data.range(100))
    shard = dataset.streaming_split(2, equal=True)[0]
    assert ids(dataset) != ids(dataset)
    assert ids(shard) != ids(shard)
    fixed = dataset.materialize()
    assert ids(fixed) == ids(fixed) != list(range(100))


def test_a_seed_repeats_every_epoch_and_transforms_leave_the_callers_random_numbers_alone():
    def epochs():
        dataset = (
            data.range(300).random_shuffle(seed=3).map(lambda row: {"id": row["id"] + torch.randint(99, ()).item()})
        )
        return ids(dataset), ids(dataset)

    before = torch.get_rng_state()
    assert epochs() == epochs()
    assert torch.equal(torch.get_rng_state(), before)


def test_a_random_split_is_drawn_once_and_its_sides_never_meet():
    train, test = data.range(1000).train_test_split(0.2, shuffle=True)
    first, second, held_out = ids(train), ids(train), ids(test)
    assert first != second
    assert sorted(first + held_out) == sorted(second + ids(test)) == list(range(1000))
    assert len(held_out) == 200
    assert min(held_out) < 500
    assert [ids(side) for side in data.range(5).train_test_split(2)] == [[0, 1, 2], [3, 4]]


def test_transforms_compose():
    dataset = (
        data.range(5000)
        .map(lambda row, by: {"id": row["id"], "twice": row["id"] * by}, fn_args=[2])
        .filter(lambda row: row["twice"] % 3 == 0)
        .map_batches(lambda batch: {name: numpy.repeat(values, 2) for name, values in batch.items()})
        .select_columns("twice")
        .limit(3001)
    )
    assert dataset.count() == 3001
    assert dataset.take_all() == [{"twice": at // 2 * 6} for at in range(3001)]
    assert dataset.take(1) == [{"twice": 0}]
    assert list(data.from_items(ROWS).drop_columns(["id", "gap"]).take_batch(1)) == ["x", "text", "tokens"]


def test_take_runs_a_filter_only_as_far_as_it_must():
    assert data.range(10_000).filter(lambda row: 1 / (9999 - row["id"]) and row["id"] % 2).take(2) == [
        {"id": 1},
        {"id": 3},
    ]


def test_slow_transforms_use_several_processes_each_with_one_instance_and_leave_none():
    class Tagger:
        def __init__(self, base):
            self.tag = base + os.getpid()

        def __call__(self, batch):
            return {**batch, "tag": [self.tag] * len(batch["id"])}

    before = psutil.Process().children()
    dataset = data.range(8192).map_batches(Tagger, fn_constructor_args=[0], concurrency=3)
    dataset.context.execution_options.resource_limits = data.ExecutionResources(cpu=3)
    epochs = [{row["tag"] for row in dataset.iter_rows()} for _ in range(2)]
    assert epochs[0] == epochs[1]
    assert len(epochs[0] - {os.getpid()}) == 3
    next(iter(dataset.iter_rows()))
    until(lambda: psutil.Process().children() == before)


def test_a_transform_may_start_processes_and_none_outlives_it():
    class Predictor:
        def __init__(self):
            self.helpers = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))

        def __call__(self, batch):
            loader = torch.utils.data.DataLoader(batch["id"], num_workers=1)
            return {"id": torch.cat(list(loader)), "helper": [self.helpers.submit(os.getpid).result()] * len(loader)}

    rows = data.range(3).map_batches(Predictor).take_all()
    assert [row["id"] for row in rows] == [0, 1, 2]
    helper = rows[0]["helper"]
    until(lambda: not psutil.pid_exists(helper) or psutil.Process(helper).status() == psutil.STATUS_ZOMBIE)


def test_the_death_of_a_transform_is_noticed_while_its_child_lives():
    reading, writing = os.pipe()

    def die(row):
        os.close(writing)
        multiprocessing.get_context("fork").Process(target=os.read, args=[reading, 1]).start()
        os._exit(9)

    try:
        with pytest.raises(DataError, match="ended with code 9"):
            data.range(1).map(die).take_all()
    finally:
        os.close(writing)  # This ends the child.
        os.close(reading)


def test_a_transforms_error_arrives_with_its_own_traceback():
    def broken(row):
        return {"id": row["absent"]}

    with pytest.raises(KeyError, match="absent") as caught:
        data.range(3).map(broken).take_all()
    assert 'row["absent"]' in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda d: d.map(lambda row: 3).take(), "must return a dict"),
        (lambda d: d.map(lambda row: os._exit(9)).take(), "ended with code 9"),
        (lambda d: d.map_batches(lambda b: {"a": [1], "b": []}).take(), "differ in length"),
        (lambda d: d.map_batches(lambda b: b["id"]).take(), "a batch is a dict"),
        (lambda d: d.select_columns(["nope"]).take(), "no column 'nope'; the columns are ['id']"),
        (lambda d: list(d.map(lambda r: {"t": "x"}).iter_torch_batches()), "column 't' has text"),
        (lambda d: d.streaming_split(4, equal=True), "3 rows cannot be divided equally among 4"),
        (lambda d: d.train_test_split(3), "must leave some"),
        (lambda d: d.iter_batches(batch_size=0), "batch_size must be"),
        (lambda d: d.iter_batches(batch_format="arrow"), "batch_format must be"),
        (lambda d: d.map_batches(lambda b: {"id": [1]}, changes_row_count=False).take(), "changes_row_count=True"),
    ],
)
def test_mistakes_are_named(use, message):
    with pytest.raises((DataError, ValueError)) as caught:
        use(data.range(3))
    assert message in str(caught.value)


def test_an_empty_dataset_has_no_rows_and_no_schema():
    for empty in (data.range(0), data.from_items([]), data.range(9).filter(lambda _: False).random_shuffle()):
        assert (empty.count(), empty.schema(), empty.take(), ids(empty.materialize())) == (0, None, [], [])


def test_a_transform_gets_the_same_whole_batches_whether_or_not_its_rows_are_counted():
    def pack(batch):
        tokens = numpy.concatenate(batch["t"])
        return {"x": tokens[: len(tokens) // 128 * 128].reshape(-1, 128)}

    assert data.from_items([{"t": [1] * 10}] * 1000).map_batches(pack, batch_size=500).count() == 2 * 39
    centred = data.range(3000).map_batches(lambda batch: {"id": batch["id"] - batch["id"].min()})
    for each in (centred, centred.filter(lambda _: True), centred.map(lambda row: row)):
        assert ids(each) == [row % 1024 for row in range(3000)]
    assert data.range(3).flat_map(lambda row: [row] * row["id"]).to_pandas()["id"].tolist() == [1, 2, 2]


def test_an_unseeded_split_is_the_same_in_every_run():
    def test_rows(**seed):
        return sorted(ids(data.range(100).random_shuffle(**seed).train_test_split(30)[1]))

    assert test_rows() == test_rows() != test_rows(seed=1)


def test_a_torch_datasets_augmentations_and_a_functions_own_generator_vary_between_epochs():
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 9

        def __getitem__(self, index):
            return index, random.randrange(10**9)

    dice = numpy.random.default_rng()
    odd = data.from_torch(Noisy()).filter(lambda row: row["item"][0] % 2).map(lambda row: {"id": row["item"][1]})
    for dataset in (odd, data.range(4).map(lambda _: {"id": dice.integers(10**9)})):
        assert len({*ids(dataset), *ids(dataset)}) == 8
