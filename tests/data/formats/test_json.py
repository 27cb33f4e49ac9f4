import gzip
import json as standard_json
import math
from unittest import mock

import pandas
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fleet import data
from fleet.data.formats import json, text
from fleet.model.errors import DataError
from tests.data.formats.reading import column, named, rows, types, write

ROWS = [{"n": n, "day": "2024-01-31", "name": "Zoë }{\n", "box": {"at": [n / 2]}} for n in range(4)]
LINES = "".join(standard_json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "lines": LINES,
    "array": standard_json.dumps(ROWS, ensure_ascii=False),
    "pretty array": standard_json.dumps(ROWS, indent=2),
    "pretty objects": "\n".join(standard_json.dumps(row, indent=2) for row in ROWS),
    "bom": LINES.encode("utf-8-sig"),
    "utf-16": standard_json.dumps(ROWS).encode("utf-16"),
    "crlf and blank lines": "\r\n" + LINES.replace("\n", "\r\n  \r\n"),
    "cr": LINES.replace("\n", "\r"),
    "no final newline": LINES.rstrip(),
    "gzip": gzip.compress(LINES.encode(), mtime=0),
}


def scan(content, **options):
    return json.scan(write(named("a.json", content), content), **options)


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_rows(form, small_blocks):
    blocks = scan(SAVED[form])
    assert rows(blocks) == ROWS
    assert len(blocks) == (1 if form in ("gzip", "utf-16") else 4)


def test_keys_and_types_that_show_late_hold_for_every_block(small_blocks):
    write("d/1.jsonl", '{"a": 1, "b": null, "c": [], "d": {"x": 1}}\n' * 5)
    write("d/2.json", '[{"a": NaN, "b": true, "c": [null, 2], "d": {"y": "z"}, "e": 1}, {}]')
    write("d/3.json", "[]")
    blocks = json.scan("d")
    assert types(blocks) == {
        "a": pa.float64(),
        "b": pa.bool_(),
        "c": pa.list_(pa.int64()),
        "d": pa.struct({"x": pa.int64(), "y": pa.string()}),
        "e": pa.int64(),
    }
    found = rows(blocks)
    assert found[0] == {"a": 1.0, "b": None, "c": [], "d": {"x": 1, "y": None}, "e": None}
    assert math.isnan(found[5]["a"])
    assert found[6] == dict.fromkeys("abcde")


def test_numbers_among_text_become_text_with_a_warning():
    with pytest.warns(UserWarning, match=r"'a' is text in .*a.json, line 3, but an integer in .*a.json, line 1"):
        assert column(scan('{"a": 1}\n{"a": null}\n{"a": "x"}\n'), "a") == ["1", None, "x"]


def test_no_integer_is_rounded():
    assert column(scan('{"a": 9007199254740993}\n{"a": 1}\n'), "a") == [2**53 + 1, 1]
    assert column(scan('{"a": 18446744073709551617}\n{"a": 1}\n'), "a") == ["18446744073709551617", "1"]
    with pytest.warns(UserWarning, match="too large for a float"):
        assert column(scan('{"a": 9007199254740993}\n{"a": 0.5}\n'), "a") == ["9007199254740993", "0.5"]


def test_rows_wrapped_in_one_object_are_pointed_out():
    with pytest.warns(UserWarning, match="holds one object, so it is one row"):
        assert len(rows(scan('{"data": [{"a": 1}, {"a": 2}]}'))) == 1


def test_the_path_can_be_a_column():
    assert rows(json.scan(path := write("a.json", '{"a": 1}'), include_paths=True)) == [{"a": 1, "path": path}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n{"a": 2,\n{"a": 3}\n', "line 2: not valid"),
        ('{"a": 1}\n' * 20 + '{"a": "cut', "line 21: not valid"),
        ('[\n{"a": 1},\n{"a": oops},\n{"a": 3}]', "line 3: not valid"),
        ('[{"a": 1},\n{"a": 2},', "line 2: the array never ends"),
        ('{"a": 1}\n{"a": [1\n2]}\n{"a": 3}\n', "line [23]: not valid"),
        ("[1, 2]", "line 1: .*each row should be an object"),
        ('{"a": 1}\nnull\n', "line 2: .*each row should be an object"),
        ('{"a": 1}\n{"a": 1} null\n', "line 2: .*each row should be an object"),
        ('{"a": 1}\n{"a": {"b": 1, "b": 2}}\n', "line 2: .*the key 'b' twice"),
        ('{"a": 1}\n{"a": 1, "a": 2}\n', "line 2: .*the key 'a' twice"),
        ("".join(f'{{"doc{n}": 1}}\n' for n in range(1100)), "most keys are in only a few rows"),
        ('{"a": 1}\n{"a": "\\ud800"}\n', "line 2: half of a"),
        ('{"a": 1}\n{"a": "é"}\n'.encode("cp1252"), "line 2: this is not UTF-8"),
        ("{}\n{}\n", "no keys"),
    ],
    ids=lambda value: repr(value)[-24:],
)
def test_a_damaged_file_is_refused_with_its_name_and_line(content, message, small_blocks):
    with pytest.raises(DataError, match=f"a.json.*{message}"):
        scan(content)


def test_damage_early_in_a_long_array_is_found_without_holding_the_rest(small_blocks, monkeypatch):
    monkeypatch.setattr(text, "ROW_BYTES", 256)
    with pytest.raises(DataError, match="line 2: not valid"):
        scan('[{"a": 1},\n{"a": oops},\n' + '{"a": 1},\n' * 100 + "]")


def test_an_array_may_be_followed_by_chunks_of_blank_lines_but_must_be_closed(small_blocks):
    assert rows(scan('[{"a": 1}]' + "\n" * 300)) == [{"a": 1}]
    with pytest.raises(DataError, match="the array never ends"):
        scan('[{"a": 1},' + "\n" * 300)


def _or_null(values):
    return st.none() | values


@settings(max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    table=st.lists(
        st.fixed_dictionaries(
            {
                "s": _or_null(st.text(max_size=4)),
                "f": _or_null(st.floats(allow_nan=False)),
                "l": _or_null(st.lists(_or_null(st.lists(_or_null(st.integers(-9, 9)), max_size=2)), max_size=2)),
                "o": _or_null(st.lists(_or_null(st.fixed_dictionaries({"b": _or_null(st.booleans())})), max_size=2)),
            }
        ),
        min_size=2,
        max_size=6,
    ),
    in_lines=st.booleans(),
    block_bytes=st.integers(1, 300),
)
def test_nested_values_and_nulls_come_back_at_any_block_size(table, in_lines, block_bytes):
    lines = [standard_json.dumps(row, ensure_ascii=False) for row in table]
    with mock.patch.object(text, "BLOCK_BYTES", block_bytes):
        assert rows(scan("\n".join(lines) if in_lines else f"[{','.join(lines)}]")) == table


def as_lines(table):
    return "".join(standard_json.dumps(row) + "\n" for row in table)


@pytest.mark.parametrize(
    "values",
    [
        [[{"role": "system", "content": "Be brief."}], [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]],
        [[1], 2, None, "three", {"n": 4}],
        [{"arguments": {"x": 1}}, {"arguments": '{"x": 1}'}],
        [[1, [2, [3]]], []],
    ],
    ids=["chat", "any", "tool calls", "tree"],
)
def test_values_of_mixed_shapes_come_back_as_written(values, small_blocks):
    table = [{"n": number, "v": value} for number, value in enumerate(values)]
    assert rows(scan(as_lines(table))) == table
    assert list(data.read_json("a.json").take_batch(9)["v"]) == values


@pytest.mark.parametrize("block_bytes", [64, 2**22])
def test_keys_that_are_data_stay_with_their_own_rows(block_bytes, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", block_bytes)
    table = [{"hits": [{"scores": {f"doc{row}_{n}": 1.5 for n in range(3)}}], "box": {"x": row}} for row in range(100)]
    blocks = scan(as_lines(table))
    assert rows(blocks) == table
    assert next(blocks[0].read(0, 1, None))["box"].type == pa.struct({"x": pa.int64()})


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_a_dataframe_has_its_rows_however_pandas_wrote_it(orient):
    frame = pandas.DataFrame({"n": [1, 2, 3], "s": ["a", "b", "c"]})
    assert rows(scan(frame.to_json(orient=orient)), ["n", "s"]) == frame.to_dict("records")


def test_a_dataframes_index_is_a_column_unless_it_only_numbers_the_rows():
    assert rows(scan('{"s": {"0": "a", "1": "b"}}')) == [{"s": "a"}, {"s": "b"}]
    assert rows(scan('{"17": {"s": "a"}, "40": {"s": "b"}}')) == [{"index": "17", "s": "a"}, {"index": "40", "s": "b"}]


def test_a_wide_table_is_typed_as_a_narrow_one_is():
    table = [{f"c{n}": (row + 300, row + 0.5, f"s{row}")[n % 3] for n in range(3000)} for row in range(5)]
    table[3] |= {"c0": 2**64, "c3": 0.5}
    found = rows(scan(as_lines(table)))
    assert repr([found[4][name] for name in ("c0", "c3", "c6")]) == "['304', 304.0, 304]"
    assert found == [{**row, "c0": str(row["c0"])} for row in table]


def test_a_shard_of_one_line_is_not_taken_for_a_dataframe():
    row = {"scores": {"0": 0.5, "1": 0.25}}
    assert rows(json.scan([write(f"{name}.jsonl", as_lines([row])) for name in "ab"])) == [row, row]


def test_short_lines_are_parsed_many_at_a_time_and_other_rows_among_them_are_kept():
    table = [{"n": number, "s": "\U0001f600\\ud800"} for number in range(5000)]
    content = as_lines(table[:2500]) + standard_json.dumps(table[2500], indent=1) + as_lines(table[2501:])
    assert rows(scan(content)) == table
    decoder = standard_json.JSONDecoder
    with mock.patch.object(decoder, "raw_decode", autospec=True, side_effect=decoder.raw_decode) as parse:
        assert rows(scan(as_lines(table))) == table
    assert parse.call_count < 50
