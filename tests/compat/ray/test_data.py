"""The parts of Ray Data that programs use around training, and `put` and `get`."""

import gzip
from pathlib import Path

import cloudpickle
import numpy
import pytest

from fleet import data
from fleet.store.checkpoints.deletion_notices import blobs_within
from tests.tune.helpers import sweep


def ids(dataset):
    return [row["id"] for row in dataset.take_all()]


@pytest.mark.parametrize("batch_format", ["pandas", "numpy", "pyarrow"])
def test_columns_are_added_and_renamed(batch_format):
    rows = data.range(3).add_column("twice", lambda batch: numpy.array(batch["id"]) * 2, batch_format=batch_format)
    swapped = rows.rename_columns({"id": "twice", "twice": "id"})
    assert swapped.filter(lambda row: row["id"] > 2).take_all() == [{"twice": 2, "id": 4}]
    assert rows.rename_columns(["a", "b"]).select_columns("b").take_all() == [{"b": 0}, {"b": 2}, {"b": 4}]
    with pytest.raises(ValueError, match="the same name"):
        rows.rename_columns({"id": "twice"})
    with pytest.raises(data.DataError, match="no column 'nope'"):
        rows.rename_columns({"nope": "a"})


@pytest.mark.parametrize(("options", "blocks"), [((1,), 1), ((7,), 7), ((500,), 67), ((None, 30), 3)])
def test_repartition_keeps_the_rows_and_their_order(options, blocks):
    rows = data.range(100).filter(lambda row: row["id"] % 3 != 1).repartition(*options)
    assert (rows.num_blocks(), ids(rows)) == (blocks, [number for number in range(100) if number % 3 != 1])


def test_an_added_series_is_taken_in_its_order_whatever_its_labels():
    rows = data.range(3).add_column("back", lambda batch: batch["id"][::-1])
    rows = rows.add_column("by_name", lambda batch: batch.set_index(batch["id"].astype(str))["id"])
    assert [(row["back"], row["by_name"]) for row in rows.take_all()] == [(2, 0), (1, 1), (0, 2)]


def test_after_repartition_a_function_is_given_whole_blocks():
    def lengths(rows, **options):
        return ids(rows.map_batches(lambda batch: {"id": [len(batch["id"])]}, **options))

    rows = data.range(6000).filter(lambda row: row["id"] % 2)
    assert lengths(rows.repartition(1)) == [3000]
    assert lengths(rows.repartition(2)) == [1500, 1500]
    assert lengths(rows.repartition(1), batch_size=2000) == [2000, 1000]
    assert lengths(data.range(6000).repartition(1).filter(lambda row: row["id"] % 2)) == [3000]
    numbered = rows.repartition(1).add_column("id", lambda batch: range(len(batch)))
    assert ids(numbered) == list(range(3000))
    with pytest.raises(data.DataError, match="give map_batches a batch_size"):
        lengths(data.range(10**10).repartition(1))


def test_a_method_that_is_absent_says_what_to_use_instead():
    with pytest.raises(AttributeError, match=r"has no groupby\. Do that on to_pandas"):
        data.range(1).groupby("id")
    with pytest.raises(TypeError, match="has no partition_cols"):
        data.range(1).write_parquet("out", partition_cols=["id"])


def test_gaps_are_written_as_json_that_any_parser_reads():
    rows = data.from_numpy({"x": numpy.array([[numpy.nan, 1.0]]), "text": numpy.array(["NaN"])})
    rows.write_json(f"local://{Path.cwd()}/out")
    (file,) = Path("out").iterdir()
    assert file.read_text() == '{"x": [null, 1.0], "text": "NaN"}\n'


def test_splits_share_no_row_and_lose_none():
    assert list(map(ids, data.range(7).split(3))) == [[0, 1, 2], [3, 4], [5, 6]]
    assert list(map(ids, data.range(7).split(3, equal=True))) == [[0, 1], [2, 3], [4, 5]]
    assert list(map(ids, data.range(1).split(2))) == [[0], []]
    assert list(map(ids, data.range(5).split_at_indices([1, 1, 9]))) == [[0], [], [1, 2, 3, 4], []]
    runs = [[sorted(ids(part)) for part in data.range(103).random_shuffle().split(5)] for _ in range(2)]
    assert runs[0] == runs[1]
    assert sorted(number for part in runs[0] for number in part) == list(range(103))
    assert runs[0][0] != list(range(21))
    assert sum(part.count() for part in data.range(3000).random_shuffle().split(1024)) == 3000


def test_text_is_read_by_lines_across_blocks_endings_and_encodings():
    Path("texts").mkdir()
    Path("texts/a.txt").write_bytes("\ufeffé\r\n\n  \nb\u2028c\rd".encode())
    Path("texts/b.log.gz").write_bytes(gzip.compress("ü\n".encode("utf-16")))
    assert [row["text"] for row in data.read_text("texts").take_all()] == ["é", "b\u2028c", "d", "ü"]
    assert data.read_text("texts/a.txt", drop_empty_lines=False).count() == 5
    Path("long").write_text("".join(f"{number:0999}\n" for number in range(9000)))
    rows = data.read_text("long", include_paths=True)
    assert rows.num_blocks() > 1
    assert [int(row["text"]) for row in rows.take_all()] == list(range(9000))


@pytest.mark.parametrize("kind", ["parquet", "csv", "json"])
def test_what_is_written_to_s3_reads_back(s3, kind):
    rows, folder = [{"id": n, "text": f'"é,\n{n}', "x": n / 4} for n in range(10)], s3.prefix()
    write, read = f"write_{kind}", getattr(data, f"read_{kind}")
    getattr(data.from_items(rows).repartition(3), write)(folder)
    assert (read(folder).take_all(), read(folder).num_blocks()) == (rows, 3)
    getattr(data.from_items(rows[:2]), write)(folder, min_rows_per_file=5)
    assert read(folder).take_all() == rows + rows[:2]
    getattr(read(folder).limit(4), write)(folder, mode="overwrite")
    assert read(folder).take_all() == rows[:4]


def test_arrays_and_images_are_written():
    pixels = numpy.arange(2 * 4 * 4 * 3, dtype="uint8").reshape(2, 4, 4, 3)
    data.from_numpy(pixels).repartition(1).write_numpy("arrays", column="data")
    (file,) = Path("arrays").iterdir()
    assert (numpy.load(file) == pixels).all()
    data.from_numpy(pixels).write_images("images", "data")
    assert (data.read_images("images").take_batch()["image"] == pixels).all()


def test_a_write_that_fails_or_is_refused_leaves_the_folder_as_it_was():
    data.range(2).write_json("out")
    before = sorted(Path("out").iterdir())
    failing = data.from_items([{"x": 1}, {"x": b"bytes"}])
    with pytest.raises(data.DataError, match="JSON cannot hold a bytes"):
        failing.write_json("out", mode="overwrite")
    with pytest.raises(data.DataError, match="already holds files"):
        data.range(2).write_json("out", mode="error")
    data.range(2).write_json("out", mode="ignore")
    assert sorted(Path("out").iterdir()) == before
    Path("out/mine.json").write_text("{}")
    with pytest.raises(data.DataError, match=r"mine\.json, which no dataset wrote"):
        data.range(2).write_json("out", mode="overwrite")


def test_values_reach_trials_as_they_were_put_and_large_ones_travel_by_name(cluster):
    small, large = [1], numpy.ones(100_000)
    in_config, captured = data.put(small), data.put({"inner": data.put(large), "padding": large * 2})
    small.append(2)
    assert len(pickled := cloudpickle.dumps(captured)) < 1000
    assert len(blobs_within(pickled)) == 2

    def trial(config):
        first, outer = data.get([config["small"], captured])
        return {"small": len(first), "sum": data.get(outer["inner"]).sum()}

    (result,) = sweep(trial, {"small": in_config})
    assert (result.metrics["small"], result.metrics["sum"]) == (1, 100_000)
    with pytest.raises(TypeError, match="not a str"):
        data.get("text")
