"""Gaps, times, views, and ragged or nested values keep their meaning in every transform and batch format."""

import datetime
import pickle

import numpy
import pandas
import pyarrow
import pytest
import torch

from fleet import data
from fleet.data import DataError
from tests.data.helpers import run_without_pandas

NANOS = 1_700_000_000_123_456_789
TIME, VIEW = pyarrow.timestamp("ns"), pyarrow.string_view()
ARROW = {
    "view": pyarrow.array(["a long text, beyond twelve bytes", None, "é"], VIEW),
    "bytes view": pyarrow.array([b"a", b"", b"\xff"], pyarrow.binary_view()),
    "views in a list": pyarrow.array([["a", "b"], [], ["c"]], pyarrow.list_(VIEW)),
    "views in a struct": pyarrow.array([{"a": "x"}, {"a": None}, None], pyarrow.struct({"a": VIEW})),
    "list view": pyarrow.array([[1, 2], [], [3]], pyarrow.list_view(pyarrow.int64())),
    "times": pyarrow.array([NANOS, None, 1], TIME),
    "durations": pyarrow.array([1, 2, None], pyarrow.duration("ns")),
    "times in a list": pyarrow.array([[NANOS, 1], [], [2]], pyarrow.list_(TIME)),
    "times in a struct": pyarrow.array([{"at": NANOS}, {"at": None}, {"at": 1}], pyarrow.struct({"at": TIME})),
    "gaps in a list": pyarrow.array([[2**60 + 1, None], None, [3]]),
    "gaps in a struct": pyarrow.array([{"n": 2**60 + 1}, {"n": None}, {"n": 3}]),
    "ragged twice": pyarrow.array([[[1], [2, 3]], [[4, 5], []], [[6], [7]]]),
    "empty lists": pyarrow.array([[], [], []], pyarrow.list_(pyarrow.int64())),
    "equal lists of text": pyarrow.array([["a", "b"], ["c", "d"], ["e", "f"]]),
    "equal lists of flags": pyarrow.array([[True], [False], [True]]),
    "boxes": pyarrow.array([[{"box": [1, 2]}], [{"box": [3]}], [{"box": []}]]),
}
PYTHON = {
    "chat": [[{"content": "hi"}, {"content": [{"text": "a"}]}], [{"content": "b"}], []],
    "text or list": ["ab", ["c"], None],
    "number or text": [1, "1", 2.5],
    "images": [numpy.ones((2, 3), "uint8"), numpy.ones((1, 2), "uint8"), numpy.ones((2, 3), "uint8")],
    "ragged": [[1, 2], [], [3]],
}


def plain(value):
    """The value without the containers and scalar types that each format has of its own."""
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, list | numpy.ndarray | pandas.Series):
        return [plain(each) for each in value]
    if value is None or pandas.isna(value):
        return None
    if isinstance(value, numpy.datetime64 | datetime.datetime):
        return "time", pandas.Timestamp(value).value
    if isinstance(value, numpy.timedelta64 | datetime.timedelta):
        return "duration", pandas.Timedelta(value).value
    return value.item() if isinstance(value, numpy.generic) else value


@pytest.mark.parametrize("name", [*ARROW, *PYTHON])
def test_values_survive_every_transform_and_batch_format(name):
    if name in ARROW:
        source, expected = data.from_arrow(pyarrow.table({"n": range(3), "x": ARROW[name]})), ARROW[name].to_pylist()
    else:
        source, expected = data.from_items({"n": n, "x": x} for n, x in enumerate(PYTHON[name])), PYTHON[name]
    formats, here = ("numpy", "pandas", "pyarrow"), {"concurrency": 0}
    datasets = {
        "source": source,
        "pickled": pickle.loads(pickle.dumps(source.random_shuffle())),
        "filter": source.filter(lambda _: True, **here),
        "map": source.map(lambda row: row, **here).random_shuffle(),
        "flat_map": source.flat_map(lambda row: [row], **here),
        **{kind: source.map_batches(lambda batch: batch, batch_format=kind, batch_size=2, **here) for kind in formats},
    }
    for how, dataset in datasets.items():
        found = {"rows": [(row["n"], row["x"]) for row in dataset.take_all()]}
        for kind in formats:
            batch = dataset.take_batch(batch_format=kind)
            batch = batch.to_pydict() if kind == "pyarrow" else batch
            found[kind] = list(zip(batch["n"], batch["x"], strict=True))
        for kind, rows in found.items():
            assert plain([x for _, x in sorted(rows, key=lambda row: row[0])]) == plain(expected), (how, kind)


def test_floats_with_gaps_and_times_keep_their_dtypes_after_a_map():
    heights = [1.5, None, *[None] * 300, 2.5]  # Some batches are nothing but gaps.
    table = pyarrow.table({"height": heights, "at": pyarrow.array([NANOS] * len(heights), TIME)})
    mapped = data.from_arrow(table).map(lambda row: {**row, "label": 1})
    for batch in mapped.iter_batches(batch_size=100):
        assert (batch["height"].dtype, batch["at"].dtype) == ("float64", "datetime64[ns]")
    assert [row["height"] for row in mapped.take_all()] == heights
    assert next(iter(mapped.iter_torch_batches(batch_size=2)))["height"].nan_to_num().tolist() == [1.5, 0]
    made = data.range(3).map(lambda row: {"x": [0.5, None, 2][row["id"]], "big": [0.5, None, 2**60 + 1][row["id"]]})
    assert numpy.nan_to_num(made.take_batch()["x"]).tolist() == [0.5, 0, 2]
    assert made.take_batch()["big"].tolist() == [0.5, None, 2**60 + 1]


def test_ragged_and_nested_numbers_and_times_become_tensors():
    table = pyarrow.table(
        {
            "tokens": [[1, 2], []],
            "target": [{"box": [1.0, 2.0], "tags": [1], "name": "a"}, {"box": [3.0, 4.0], "tags": [2, 3], "name": "b"}],
            "at": pyarrow.array([NANOS, 1], TIME),
            "words": pyarrow.array([["a"], ["b", "c"]], pyarrow.list_(VIEW)),
        }
    )
    for dataset in (data.from_arrow(table), data.from_arrow(table).map(lambda row: row, concurrency=0)):
        [batch] = dataset.iter_torch_batches(dtypes={"tokens": torch.int32})
        assert [(row.tolist(), row.dtype) for row in batch["tokens"]] == [([1, 2], torch.int32), ([], torch.int32)]
        assert batch["target"]["box"].tolist() == [[1, 2], [3, 4]]
        assert [row.tolist() for row in batch["target"]["tags"]] == [[1], [2, 3]]
        assert (batch["target"]["name"], plain(batch["words"])) == (["a", "b"], [["a"], ["b", "c"]])
        assert batch["at"].tolist() == [NANOS, 1]
    with pytest.raises(DataError, match="'at' has dates or times"):
        list(data.from_arrow(table).iter_torch_batches(dtypes=torch.float32))


def test_nanosecond_times_need_no_pandas():
    program = f"""
import numpy, pyarrow as pa
from fleet import data

time, at = pa.timestamp("ns"), numpy.datetime64({NANOS}, "ns")
table = pa.table({{
    "at": pa.array([{NANOS}, None], time),
    "span": pa.array([1, 2], pa.duration("ns")),
    "clock": pa.array([1, 2], pa.time64("ns")),
    "nested": pa.array([{{"all": [{NANOS}]}}, None], pa.struct({{"all": pa.list_(time)}})),
    "named": pa.array([[("a", {NANOS})], None], pa.map_(pa.string(), time)),
}})
rows = data.from_arrow(table)
for dataset in (rows, rows.map(lambda row: row), rows.filter(lambda row: True)):
    first, second = dataset.take_all()
    tick = numpy.timedelta64(1, "ns")
    assert first == {{"at": at, "span": tick, "clock": tick, "nested": {{"all": [at]}}, "named": [("a", at)]}}, first
    assert second["at"] is second["nested"] is None
    assert dataset.take_batch()["at"][0] == dataset.take_batch()["nested"][0]["all"][0] == at
    assert dataset.select_columns("at").take_batch(batch_format="pyarrow")["at"] == table["at"]
"""
    run_without_pandas(program)
