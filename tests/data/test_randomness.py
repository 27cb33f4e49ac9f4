"""Shuffles mix sorted data in bounded memory, and random transforms draw anew wherever they are written."""

import itertools
import random
import subprocess
import sys
import tempfile
from collections import Counter

import numpy
import psutil
import pyarrow
import pyarrow.parquet
import pytest
import torch

from fleet import data
from tests.data.test_dataset import ids
from tests.data.test_shares import watched


@pytest.mark.parametrize("blocks", [1, 10, 500])
def test_every_batch_of_sorted_data_is_mixed_and_each_block_is_read_once(blocks):
    dataset, reads = watched([50_000 // blocks] * blocks)
    shuffled = dataset.random_shuffle(seed=0, window_mib=1 / 64)
    shuffled.count()
    reads.clear()
    epochs = [[batch["id"] for batch in shuffled.iter_batches(batch_size=250)] for _ in range(2)]
    assert min(len(set(batch // 5000)) for batch in epochs[0]) == 10
    assert sorted(numpy.concatenate(epochs[0])) == sorted(numpy.concatenate(epochs[1])) == list(range(50_000))
    assert len(set(epochs[0][0]) & set(epochs[1][0])) < 50
    assert Counter(reads) == dict.fromkeys(range(50_000), 2)


def test_a_shuffle_through_a_file_has_one_order_for_any_ranks_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    rows = data.range(300_000, override_num_blocks=70).random_shuffle(window_mib=0.25)
    shares = [ids(shard, batch_size=None) for shard in rows.streaming_split(3)]
    assert list(itertools.chain(*shares)) == ids(rows, batch_size=None)
    next(iter(rows.iter_batches()))
    assert [file for file in psutil.Process().open_files() if "fleet-shuffle" in file.path] == []
    assert list(tmp_path.glob("fleet-shuffle*")) == []


def test_the_window_counts_repeated_text_as_it_is_in_memory():
    texts = pyarrow.array([str(number) * 2000 for number in range(10)])
    group = pyarrow.table({"text": texts.take(numpy.arange(25_000) % 10)})
    with pyarrow.parquet.ParquetWriter("texts.parquet", group.schema) as writer:
        for _ in range(2):
            writer.write_table(group)
    program = """
import pyarrow
from fleet import data
rows = data.read_parquet("texts.parquet").random_shuffle(window_mib=8)
assert sum(map(len, rows.iter_batches(batch_format="pyarrow", prefetch_batches=0))) == 50_000
print(pyarrow.default_memory_pool().max_memory())
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 3 * 8 * 2**20  # The data is 95 MiB.


def test_a_place_in_a_shuffle_whose_order_has_changed_starts_its_epoch_again():
    first, second = (data.range(1000).random_shuffle(window_mib=0.001).iterator() for _ in range(2))
    batches = iter(first.iter_batches(batch_size=10))
    next(batches)
    state = first.state_dict()
    del state["grouping"]  # The first release ordered such shuffles in another way, and did not record this.
    with pytest.warns(UserWarning, match="epoch 0 starts again"):
        second.load_state_dict(state)
    assert sorted(ids(second)) == list(range(1000))


def noisy(row):
    return {**row, "noise": random.random()}


def noisy_batch(batch):
    return {**batch, "noise": torch.rand(len(batch["id"]), dtype=torch.float64)}


def draws(source):
    return [(int(row["id"]), float(row["noise"])) for row in source.iter_rows()]


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: rows.map(noisy).filter(lambda row: row["id"] % 3),
        lambda rows: rows.map_batches(noisy_batch).filter(lambda row: row["id"] % 3).random_shuffle(),
        lambda rows: rows.map(noisy).map_batches(lambda b: {name: v[b["id"] % 3 > 0] for name, v in b.items()}),
        lambda rows: rows.map(noisy).filter(lambda row: row["id"] % 3).limit(100),
        lambda rows: rows.flat_map(lambda row: [{**row, "noise": numpy.random.rand()} for _ in range(2)]),
        lambda rows: rows.map(noisy).filter(lambda row: row["id"] % 3).train_test_split(0.5, shuffle=True)[0],
    ],
    ids=["filter", "batches", "dropping batches", "limit", "flat_map", "split"],
)
def test_random_transforms_draw_anew_in_each_epoch_and_alike_after_a_restart(make):
    dataset = make(data.range(300, override_num_blocks=2))
    shard, restarted = dataset.iterator(), dataset.iterator()
    first = draws(shard)
    restarted.load_state_dict(shard.state_dict())
    second = draws(shard)
    assert sorted(row for row, _ in first) == sorted(row for row, _ in second)
    assert len({noise for _, noise in first + second}) == 2 * dataset.count()
    assert draws(restarted) == second


class Holder:
    def __init__(self):
        self.parts = [{"torch": torch.Generator(), "python": random.Random(0)}]

    def __call__(self, row):
        own = self.parts[0]
        return {**row, "noise": own["python"].random() + torch.rand((), generator=own["torch"]).item()}


DICE = numpy.random.default_rng(0)


@pytest.mark.parametrize("function", [Holder, lambda row: {**row, "noise": DICE.random()}], ids=["attribute", "global"])
@pytest.mark.parametrize("filtered", [False, True])
def test_a_functions_own_generator_differs_between_ranks_and_epochs_and_repeats_after_a_restart(function, filtered):
    rows = data.range(512, override_num_blocks=2).map(function)
    rows = rows.filter(lambda row: row["id"] % 2) if filtered else rows
    shards, restarted = rows.streaming_split(2), rows.streaming_split(2)[1]
    epochs = [[draws(shard) for shard in shards] for _ in range(2)]
    assert len({noise for epoch in epochs for share in epoch for _, noise in share}) == 2 * rows.count()
    restarted.set_epoch(1)
    assert draws(restarted) == epochs[1][1]


@pytest.mark.parametrize("concurrency", [1, 0])
def test_filters_on_random_values_hold_for_every_new_draw(concurrency):
    rows = data.range(300).map(noisy).filter(lambda row: row["noise"] > 0.3, concurrency=concurrency)
    rows = rows.filter(lambda row: row["noise"] < 0.9) if concurrency else rows
    first, second = draws(rows), draws(rows)
    assert all(0.3 < noise < (0.9 if concurrency else 1) for _, noise in first + second)
    assert [row for row, _ in first] == [row for row, _ in second]
    assert len(set(first) & set(second)) < len(first) / 4


def test_a_random_choice_of_rows_keeps_its_count_and_never_crosses_a_split():
    def half(batch):
        return {"id": numpy.random.permutation(batch["id"])[: len(batch["id"]) // 2]}

    halved = data.range(200).map_batches(half)
    assert set(ids(halved)) != set(ids(halved))
    with pytest.warns(UserWarning, match="the two sides never meet"):
        train, test = halved.train_test_split(0.5)
    assert not {*ids(train), *ids(train)} & {*ids(test), *ids(test)}
    thinned = data.range(200).map_batches(lambda b: {"id": b["id"][numpy.random.rand(len(b["id"])) < 0.5]})
    assert thinned.count() == len(set(ids(thinned))) == len(set(ids(thinned)))


def test_a_filter_after_maps_that_draw_nothing_is_asked_only_once():
    asked = []
    rows = data.range(9).map(lambda row: row, concurrency=0).filter(lambda row: not asked.append(row), concurrency=0)
    assert ids(rows) == ids(rows) == [row["id"] for row in asked]
