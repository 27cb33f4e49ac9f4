import os
import sys
from datetime import datetime
from pathlib import Path
from unittest import mock

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fleet import data
from fleet.data.formats import parquet
from fleet.model.errors import DataError
from tests.data.formats.reading import column, part, rows, types, write
from tests.data.helpers import run_without_pandas


def save(name, columns, **options):
    pq.write_table(pa.table(columns), path := write(name), **options)
    return path


def test_each_row_group_is_a_block_and_any_of_its_rows_can_be_read(monkeypatch):
    monkeypatch.setattr(parquet, "_PIECE_ROWS", 7)
    save("d/a.parquet", {"n": range(100), "s": ["x"] * 100}, row_group_size=40)
    save("d/empty.parquet", {"other": pa.array([], pa.int8())})
    blocks = parquet.scan("d")
    assert [block.rows for block in blocks] == [40, 40, 20]
    assert len({block.identity for block in blocks}) == 3
    for start, stop in ((0, 40), (7, 14), (6, 15), (39, 40)):
        assert [row["n"] for row in part(blocks[1], start, stop)] == list(range(40 + start, 40 + stop))


def test_a_huge_row_group_streams_in_flat_memory():
    [block] = parquet.scan(save("a.parquet", {"a": np.arange(6_000_000)}, row_group_size=10**7, use_dictionary=False))
    before = pa.total_allocated_bytes()
    peak = max(pa.total_allocated_bytes() for _ in block.read(0, block.rows, None))
    assert block.size == 48_000_000
    assert peak - before < block.size / 4


def test_the_footer_is_parsed_once_for_all_of_a_files_blocks():
    blocks = parquet.scan(save("a.parquet", {"n": range(2000)}, row_group_size=5))
    with mock.patch.object(pq, "read_metadata", wraps=pq.read_metadata) as parse:
        assert column(blocks, "n") == list(range(2000))
    assert parse.call_count == 1


def test_columns_are_picked_and_ordered():
    path = save("a.parquet", {"a": [1], "b.c": [2], "d": [{"e": [3]}]})
    assert list(rows(parquet.scan(path, columns=["d", "b.c"]))[0].items()) == [("d", {"e": [3]}), ("b.c", 2)]
    assert rows(parquet.scan(path, columns=["a"], include_paths=True)) == [{"a": 1, "path": path}]
    for attempt in (lambda: parquet.scan(path, columns=["x"]), lambda: rows(parquet.scan(path), ["x"])):
        with pytest.raises(DataError, match=r"no column 'x'; its columns are \['a', 'b.c', 'd'\]"):
            attempt()


def test_partition_folders_become_columns():
    save("lr=0.1/d/year=2024/city=New%20York/zip=01/part-0.parquet", {"n": [1]})
    save("lr=0.1/d/year=__HIVE_DEFAULT_PARTITION__/city=Oslo/zip=2/part-0.parquet", {"n": [2]})
    first = {"n": 1, "year": 2024, "city": "New York", "zip": "01"}
    assert rows(parquet.scan("lr=0.1/d")) == [first, {"n": 2, "year": None, "city": "Oslo", "zip": "2"}]
    assert rows(parquet.scan("lr=0.1/d/year=2024")) == [first]
    assert column(parquet.scan("lr=0.1/d", columns=["year"]), "year") == [2024, None]


def test_an_unnamed_pandas_index_is_not_a_column():
    assert rows(parquet.scan(save("a.parquet", {"a": [1], "__index_level_0__": [7]}))) == [{"a": 1}]


@pytest.mark.parametrize(
    ("one", "other", "agreed"),
    [
        (pa.array([None]), pa.array([1.5]), pa.float64()),
        (pa.array(["a"]), pa.array(["b"], pa.large_string()), pa.large_string()),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"]), pa.string()),
        (pa.array([200], pa.uint8()), pa.array([-1], pa.int8()), pa.int16()),
        (pa.array([2**24 + 1], pa.int32()), pa.array([0.5], pa.float32()), pa.float64()),
        (pa.array([1]), pa.array([0.5]), pa.float64()),
        (pa.array([[]]), pa.array([[1]]), pa.list_(pa.int64())),
        (pa.array([1], pa.timestamp("ms")), pa.array([1], pa.timestamp("us")), pa.timestamp("us")),
        (pa.array([{"x": 1, "y": None}]), pa.array([{"y": "a", "x": 2}]), pa.struct({"x": "int64", "y": "string"})),
    ],
)
def test_harmless_differences_between_files_are_reconciled(one, other, agreed):
    blocks = parquet.scan([save("1.parquet", {"k": [1], "v": one}), save("2.parquet", {"v": other, "k": [2]})])
    assert list(types(blocks).items()) == [("k", pa.int64()), ("v", agreed)]
    assert column(blocks, "v") == one.to_pylist() + other.to_pylist()


@pytest.mark.parametrize(
    "other", [{"v": ["a"]}, {"v": [True]}, {"v": [0.5]}, {"v": pa.array([1], pa.uint64())}, {"v": [[1]]}, {}]
)
def test_a_conflict_names_both_files_and_the_column_and_can_be_left_out(other):
    paths = [save("1.parquet", {"k": [1], "v": [2**60 + 1]}), save("2.parquet", {"k": [2], **other})]
    with pytest.raises(DataError) as caught:
        parquet.scan(paths)
    assert all(word in str(caught.value) for word in (*paths, "'v'"))
    assert column(parquet.scan(paths, columns=["k"]), "k") == [1, 2]


def test_a_damaged_file_is_named():
    content = Path(save("a.parquet", {"n": range(1000)}, write_page_checksum=True, compression="none")).read_bytes()
    for damaged in (b"", content[:-20], content[:100] + b"oops" + content[104:]):
        with pytest.raises(DataError, match=r"cannot read .*b.parquet as Parquet"):
            rows(parquet.scan(write("b.parquet", damaged)))


def test_a_file_that_changed_or_vanished_since_the_scan_is_an_error():
    blocks = parquet.scan(path := save("a.parquet", {"n": [1]}))
    assert rows(blocks) == [{"n": 1}]
    save("a.parquet", {"n": [2, 3]})
    with pytest.raises(DataError, match=r"a.parquet has changed since"):
        rows(blocks)
    os.remove(path)
    with pytest.raises(DataError, match=r"a.parquet does not exist.*same path.*s3://.*materialize"):
        rows(blocks)


def test_times_that_spark_wrote_as_int96_keep_their_year():
    times = [datetime(9999, 12, 31, 23, 59, 59, 999_999), datetime(1, 1, 1), None]
    path = save("a.parquet", {"t": times, "all": [times] * 3}, use_deprecated_int96_timestamps=True, store_schema=False)
    assert rows(parquet.scan(path)) == [{"t": each, "all": times} for each in times]


def test_a_column_with_a_dot_is_not_the_field_of_another():
    row = {"a": {"b": 1, "c": 2}, "a.b": 3, "a.c.d": 4}
    path = save("a.parquet", {name: [value] for name, value in row.items()})
    assert rows(parquet.scan(path)) == [row]
    for name, value in row.items():
        assert rows(parquet.scan(path, columns=[name])) == [{name: value}]


def test_views_of_text_inside_other_types_can_be_shuffled():
    view = pa.string_view()
    columns = {
        "list": pa.array([["a", None], None], pa.list_(view)),
        "struct": pa.array([{"s": ["b"]}, None], pa.struct({"s": pa.large_list(view)})),
        "map": pa.array([[("k", "v")], None], pa.map_(pa.string(), view)),
    }
    shuffled = data.read_parquet(save("a.parquet", columns)).random_shuffle().take_batch(batch_format="pyarrow")
    assert sorted(shuffled.to_pylist(), key=str) == sorted(pa.table(columns).to_pylist(), key=str)


def test_nanosecond_times_are_read_without_pandas():
    path = save("a.parquet", {"t": pa.array([1_700_000_000_123_456_789], pa.timestamp("ns"))})
    program = f"from fleet import data; print(data.read_parquet({path!r}).take(1)[0]['t'])"
    assert run_without_pandas(program) == "2023-11-14T22:13:20.123456789\n"


def test_a_named_pandas_index_is_a_column_even_if_it_is_stored_as_a_range():
    for name, index in (("a", pandas.RangeIndex(10, 0, -2)), ("b", pandas.Index([7, 1, 30, 5, 9]))):
        pandas.DataFrame({"x": range(5)}, index.rename("id")).to_parquet(f"{name}.parquet", row_group_size=2)
    ids = [10, 8, 6, 4, 2, 7, 1, 30, 5, 9]
    assert rows(parquet.scan("*.parquet")) == [{"x": n % 5, "id": each} for n, each in enumerate(ids)]
    assert column(parquet.scan("*.parquet", columns=["id"]), "id") == ids
    assert rows(parquet.scan("a.parquet", columns=["x"])) == [{"x": n} for n in range(5)]


def test_pandas_periods_are_the_times_at_which_they_start(monkeypatch):
    periods = {name: pandas.PeriodIndex(["2024-05-15", None], freq=name) for name in ("M", "Q-MAR", "W", "h")}
    pandas.DataFrame(periods, pandas.period_range("1969", periods=2, freq="Y", name="Y")).to_parquet("a.parquet")
    starts = [datetime(2024, 5, 1), datetime(2024, 4, 1), datetime(2024, 5, 13), datetime(2024, 5, 15)]
    assert rows(parquet.scan("a.parquet")) == [
        {**dict(zip(periods, starts, strict=True)), "Y": datetime(1969, 1, 1)},
        {**dict.fromkeys(periods), "Y": datetime(1970, 1, 1)},
    ]
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(DataError, match=r"a.parquet has a column of pandas Periods.*install pandas"):
        parquet.scan("a.parquet")
