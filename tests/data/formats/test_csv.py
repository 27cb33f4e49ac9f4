import contextlib
import csv as standard_csv
import gzip
import io
import os
import pickle
from datetime import date
from unittest import mock

import pandas
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fleet.data.formats import csv, text
from fleet.model.errors import DataError
from tests.data.formats.reading import column, named, part, rows, types, write

CLEAN = "id,name,price\n1,Zoë,1234.5\n2,NA,0.25\n3,b,\n"
ROWS = [
    {"id": 1, "name": "Zoë", "price": 1234.5},
    {"id": 2, "name": "NA", "price": 0.25},
    {"id": 3, "name": "b", "price": None},
]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "pipes": CLEAN.replace(",", "|"),
    "sep line": "sep=:\r\n" + CLEAN.replace(",", ":"),
    "decimal commas": GERMAN,
    "quoted decimal commas": CLEAN.replace("1234.5", '"1234,5"').replace("0.25", '"0,25"'),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "german thousands": GERMAN.replace("1234", "1.234"),
    "blank rows": "\n,,\n" * 70 + CLEAN.replace("\n", "\n\n,,\n") + "  \n,\n",
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "trailing delimiter on rows": CLEAN.replace("\n", ",\n").replace("price,", "price"),
    "trailing delimiter on header": CLEAN.replace("price", "price,"),
    "trailing delimiter on one row": CLEAN.replace("0.25", "0.25,"),
    "empty first column": "".join("," + line for line in CLEAN.splitlines(True)),
    "spaces": CLEAN.replace(",", ", "),
    "spaces before quotes": CLEAN.replace("Zoë", '"Zoë"').replace("name", '"name"').replace(",", ", "),
    "joined files": CLEAN.replace("2,NA", "id,name,price\n2,NA"),
    "no final newline": CLEAN.rstrip(),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "gzip of utf-16": gzip.compress(CLEAN.encode("utf-16"), mtime=0),
}


def scan(content, **options):
    return csv.scan(write(named("a.csv", content), content), **options)


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_rows(form):
    with pytest.warns(UserWarning, match="only empty cells") if form == "blank rows" else contextlib.nullcontext():
        blocks = scan(SAVED[form])
    assert rows(blocks) == ROWS
    assert types(blocks) == {"id": pa.int64(), "name": pa.string(), "price": pa.float64()}


def test_files_saved_in_different_ways_make_one_dataset():
    for number, content in enumerate(SAVED.values()):
        write(named(f"all/{number}.CSV", content), content)
    write("all/reordered.csv.gz", gzip.compress(b"price,id,name\n1,2,c\n", mtime=0))
    write("all/empty.csv")
    write("all/header.csv", "id,name,price\n")
    with pytest.warns(UserWarning, match="only empty cells"):
        assert rows(csv.scan("all")) == [*ROWS * len(SAVED), {"id": 2, "name": "c", "price": 1.0}]


@pytest.mark.parametrize(
    ("title", "table"),
    [("Sales\n", CLEAN), ("Sales,,\n,,\n", CLEAN), ("Sales, March\n\n", CLEAN), ("Umsatz, 2024\n# x\n", GERMAN)],
)
def test_a_title_is_skipped_with_a_warning_that_says_how_to_confirm_it(title, table):
    lines = title.count("\n")
    with pytest.warns(UserWarning, match=rf"a.csv, line {lines + 1} is taken as the header.*skip_rows={lines}"):
        assert rows(scan(title + table)) == ROWS
    assert rows(scan(title + table, skip_rows=lines)) == ROWS


def test_a_file_without_a_header_does_not_lose_its_first_row_in_silence():
    with pytest.raises(DataError, match=r"line 1 looks like data.*column_names"):
        scan("1.5,2\n3.5,4\n")
    with pytest.warns(UserWarning, match="looks like data"):
        assert column(scan("1.5,cat\n3.5,dog\n"), "column_1") == [1.5, 3.5]
    assert column(scan("1.5;2\n3.5;4\n", column_names=["x", "y"]), "x") == [1.5, 3.5]
    assert rows(scan("2020,2021\n1,2\n", skip_rows=0)) == [{"2020": 1, "2021": 2}]
    assert rows(scan("0,1\n0,1\n")) == [{"0": 0, "1": 1}]
    assert rows(scan(",0,1\n0,5,6\n")) == [{"column_1": 0, "0": 5, "1": 6}]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["007", "12"], ["007", "12"]),
        (["+49301234", "", "4930555"], ["+49301234", "", "4930555"]),
        (["+49301234", "-5"], [49301234, -5]),
        (["+1", "+2"], [1, 2]),
        (["1", "9223372036854775807"], [1, 2**63 - 1]),
        (["1", "9223372036854775808"], ["1", "9223372036854775808"]),
        (["0.5", "9007199254740993"], ["0.5", "9007199254740993"]),
        (["1", "NA", "null"], [1, None, None]),
        (["NA", "NA"], ["NA", "NA"]),
        (["TRUE", "false", ""], [True, False, None]),
        (["+1", " 2 ", "1e3", "-inf"], [1.0, 2.0, 1000.0, float("-inf")]),
        (["1.234", "5.678"], [1.234, 5.678]),
        (['"1,234,567"', "8"], [1234567, 8]),
        (["192.168.100.200", "a", "b"], ["192.168.100.200", "a", "b"]),
        (["2024-01-31", "0x1F"], ["2024-01-31", "0x1F"]),
        (['5" disk', '"a ""b"""'], ['5" disk', 'a "b"']),
    ],
)
def test_a_column_is_typed_only_if_no_value_changes(cells, values):
    found = column(scan("k,v\n" + "".join(f"k,{cell}\n" for cell in cells)), "v")
    assert repr(found) == repr(values)


@pytest.mark.parametrize("later_file", [False, True])
def test_a_type_that_shows_late_holds_for_every_block(small_blocks, later_file):
    header, early, late = "a,b,c\n", "1,,1\n" * 50, "2.5,7,oops\n"
    write("d/1.csv", header + early + ("" if later_file else late))
    write("d/2.csv", header + (late if later_file else ""))
    where = "2.csv, line 2" if later_file else "1.csv, line 52"
    with pytest.warns(UserWarning, match=f"{where}: 'oops' in column 'c' is not a number"):
        blocks = csv.scan("d")
    assert len(blocks) > 3
    assert types(blocks) == {"a": pa.float64(), "b": pa.int64(), "c": pa.string()}
    assert rows(blocks) == [{"a": 1.0, "b": None, "c": "1"}] * 50 + [{"a": 2.5, "b": 7, "c": "oops"}]


def test_a_message_counts_lines_as_an_editor_does(small_blocks):
    with pytest.warns(UserWarning, match="line 62: 'x'"):
        scan("a,b\r\n" + '"two\r\nlines",1\r\n\r\n' * 20 + "c,x\r\n")


def test_a_number_that_could_be_read_two_ways_needs_something_to_decide_it():
    with pytest.raises(DataError, match=r"a.csv, line 2: '1,234' in column 'a' is ambiguous.*decimal="):
        scan("a;b\n1,234;1\n")
    assert column(scan("a;b\n1,234;1\n", decimal=","), "a") == [1.234]
    assert column(scan("a;b\n1,234;1\n", decimal="."), "a") == [1234]
    assert column(scan("a;b\n1,234;0,5\n"), "a") == [1.234]
    assert column(scan("a;b\n1,234;0.5\n"), "a") == [1234]
    assert column(scan("a;b\n1,234;1\n", column_types={"a": str}), "a") == ["1,234"]


def test_one_column_is_not_split():
    assert column(scan(";;\nname\nann\n"), "name") == ["ann"]
    assert column(scan("price\n1,5\n2,25\n"), "price") == [1.5, 2.25]
    assert column(scan('text\nplain\n"a, b"\nc; d\nmore\n'), "text") == ["plain", "a, b", "c; d", "more"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,c\n1,2,3\n4,5,6\n7,8", r"line 4: expected 3 cell\(s\) but found 2"),
        ("a,b\nx,split\nin two\ny,z\n", r"line 3: expected 2 cell\(s\) but found 1"),
        ("a,b,c\n1,2\n4,5\n", r"line 2: expected 3 cell\(s\) but found 2"),
        (
            "n,text,y\n1,split\nin two,0\n2,b,1\n",
            "line 3: 'in two' in column 'n' is not a number, and its row has too few",
        ),
        ('a,b\n1,"Hi" he said\n', "line 2: a quote opens here"),
        ('a,b\n1,"say \\"hi\\""\n2,x,y\n', "line 3: expected 2"),
        ("a,b\n1,2\n3,4\n5,6,7\n", r"line 4: expected 2 cell\(s\) but found 3"),
        ("a,b\nr1,1,2\nr2,3,4\n", r"line 2: expected 2 cell\(s\) but found 3"),
        ("a;b\n1,5;2\n2,5;3\n3,5\n", r"line 4: expected 2"),
        ('a,b\n1,x\n2,"cut\n3,y\n', "line 3: a quote opens here"),
        ('a,b\n1,"stray\n2,x\n3,"y"\n', "line 2: a quote opens here"),
        ("a,b,a\n1,2,3\n", "line 1: two columns are named 'a'"),
        ("a,b;c\nx,y;z\n", "could be separated by ',' or by ';'; pass delimiter="),
        (CLEAN.encode("cp1252"), "line 2: this is not UTF-8 text; pass encoding=.*cp1252"),
        (CLEAN.encode("utf-16")[:-1], "line 4: this is not UTF-16 text"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "is cut short"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_damaged_or_ambiguous_file_is_refused_with_its_name_and_the_cause(content, message):
    with pytest.raises(DataError, match=f"a.csv.*{message}"):
        scan(content)


def test_an_open_quote_does_not_make_the_scan_hold_the_whole_file(small_blocks, monkeypatch):
    monkeypatch.setattr(text, "ROW_BYTES", 256)
    with pytest.raises(DataError, match="line 2: a quote opens here"):
        scan('a,b\n1,"x\n' + "2,y\n" * 200_000 + 'z"\n')


def test_conflicting_headers_name_both_files():
    with pytest.raises(DataError, match=r"1.csv has a column 'b' that .*2.csv lacks"):
        csv.scan([write("1.csv", "a,b\n1,2\n"), write("2.csv", "a,c\n1,2\n")])


def test_another_encoding_is_read_when_asked_for():
    assert rows(scan(CLEAN.encode("cp1252"), encoding="windows-1252")) == ROWS


def test_given_types_are_used_and_checked_in_the_scan():
    content = "a,b,c,d\n007,1,2024-01-31,1\n8,300,,2\n"
    blocks = scan(content, column_types={"a": int, "b": "float32", "c": pa.date32(), "d": str})
    assert rows(blocks)[0] == {"a": 7, "b": 1.0, "c": date(2024, 1, 31), "d": "1"}
    assert types(blocks)["b"] == pa.float32()
    with pytest.raises(DataError, match="line 3: '300' in column 'b' cannot be read as int8"):
        scan(content, column_types={"b": "int8"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delimiter": "\\t"}, "one ASCII character"),
        ({"decimal": ";"}, "decimal should be"),
        ({"quoting": "yes"}, "quoting should be"),
        ({"encoding": "klingon"}, "encoding should be"),
        ({"keep_empty_rows": "yes"}, "keep_empty_rows should be"),
        ({"skip_rows": -1}, "skip_rows should be"),
        ({"column_names": "abc"}, "list of names"),
        ({"column_types": {"id": "nope"}}, "cannot be 'nope'"),
        ({"column_types": {"nope": int}}, r"no column 'nope'; its columns are \['id', 'name', 'price'\]"),
    ],
)
def test_a_bad_option_is_explained(options, message):
    with pytest.raises(DataError, match=message):
        scan(CLEAN, **options)


def test_names_pick_and_order_columns():
    [block] = scan(CLEAN, include_paths=True)
    assert list(part(block, 1, 2, ["path", "id"])[0].items()) == [("path", os.path.abspath("a.csv")), ("id", 2)]
    with pytest.raises(DataError, match="no column 'x'; its columns are"):
        part(block, 0, 1, ["x"])
    with pytest.raises(DataError, match="already has a column 'path'"):
        scan("path,b\nx,1\n", include_paths=True)


def test_identity_follows_the_file_the_place_and_the_options(small_blocks):
    path = write("a.csv", "a,b\n" + "1,2\n" * 40)

    def identities(**options):
        return {block.identity for block in csv.scan(path, **options)}

    first = identities()
    assert len(first) == 3
    assert identities() == first
    assert not first & identities(column_types={"a": str})
    os.utime(path, (0, 0))
    assert not first & identities()


@settings(max_examples=100, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    table=st.lists(
        st.tuples(
            st.text('ab é\ufeff,;|\t"\r\n', max_size=8),
            st.integers(-(2**63), 2**63 - 1),
            st.none() | st.floats(allow_nan=False),
        ),
        max_size=12,
    ),
    delimiter=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    quoting=st.sampled_from([standard_csv.QUOTE_MINIMAL, standard_csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16"]),
    packed=st.booleans(),
    block_bytes=st.integers(1, 100),
    data=st.data(),
)
def test_any_dialect_and_any_block_size_give_back_what_was_written(
    table, delimiter, decimal, newline, quoting, encoding, packed, block_bytes, data
):
    table = [*table, ("z", 0, 0.05)]
    lines = []
    for cells in [("s", "i", "f"), *((s, i, "" if f is None else repr(f).replace(".", decimal)) for s, i, f in table)]:
        standard_csv.writer(line := io.StringIO(), delimiter=delimiter, quoting=quoting).writerow(cells)
        lines.append(line.getvalue().removesuffix("\r\n"))
    content = (newline.join(lines) + data.draw(st.sampled_from(["", newline]))).encode(encoding)
    with mock.patch.object(text, "BLOCK_BYTES", block_bytes):
        blocks = scan(gzip.compress(content, mtime=0) if packed else content, quoting=True)
    expected = [dict(zip("sif", row, strict=True)) for row in table]
    assert rows(blocks) == expected
    start = data.draw(st.integers(0, blocks[0].rows - 1))
    stop = data.draw(st.integers(start + 1, blocks[0].rows))
    assert part(blocks[0], start, stop) == expected[start:stop]


def test_a_long_gzip_is_read_from_any_row(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 100_000)
    [block] = scan(gzip.compress(("n,s\n" + "".join(f"{n},{'x' * 50}\n" for n in range(20_000))).encode(), 1, mtime=0))
    assert [row["n"] for row in part(block, 9_000, 19_000, ["n"])] == list(range(9_000, 19_000))


@pytest.mark.parametrize("texts", [['"open', "mid", 'close"'], ['"hi" he said', "x"]])
def test_quotes_that_may_be_plain_text_between_tabs_are_not_guessed_at(texts):
    path = write("a.tsv", "text\tlabel\n" + "".join(f"{each}\t1\n" for each in texts))
    with pytest.raises(DataError, match=r"a\.tsv, line 2.*quoting=False"):
        csv.scan(path)
    assert rows(csv.scan(path, quoting=False)) == [{"text": each, "label": 1} for each in texts]


def test_a_lone_columns_missing_value_is_a_row_and_a_blank_line_is_not():
    assert rows(csv.scan(write("a.csv", 'y\n1\n""\n\n3\n'))) == [{"y": 1}, {"y": None}, {"y": 3}]


@pytest.mark.parametrize("delimiter", ",\t;")
@pytest.mark.parametrize("labels", [["1,2", "1,20", "4"], ["3,7", "12,5", "1,20"]])
def test_lists_of_labels_are_not_taken_for_decimals(delimiter, labels):
    content = f"text{delimiter}labels\n" + "".join(f'fine{delimiter}"{each}"\n' for each in labels)
    with pytest.warns(UserWarning, match="line 2: .* in column 'labels' may be a list or a number"):
        assert column(scan(content), "labels") == labels
    assert column(scan(content, column_types={"labels": str}), "labels") == labels
    assert column(scan(content, decimal=","), "labels")[1] == float(labels[1].replace(",", "."))


def test_a_comma_is_part_of_a_number_where_no_list_would_be_written_so():
    assert rows(scan("a\tb\n1,05\t2,5\n3\t7,25\n")) == [{"a": 1.05, "b": 2.5}, {"a": 3.0, "b": 7.25}]
    assert column(scan('a,b\n"120,000",0.5\n"101,102",1\n'), "a") == [120_000, 101_102]
    with pytest.warns(UserWarning, match="may be a list"):
        assert column(scan('a,b\n"101,102,103",0.5\n"204,205",1\n'), "a") == ["101,102,103", "204,205"]


TEXTS = ["plain"] * 150 + [
    'say "hi"',
    'a "b", c',
    '5"',
    "C:\\data",
    "\\\\host\\x, y",
    "two\nlines",
    '{"k": "\\""}',
    "end\\",
]


def as_spark_writes(value):
    quoted = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{quoted}"' if set(value) & set('",\n') else value


@pytest.mark.parametrize(
    "dialect",
    [
        {},
        None,
        {"escapechar": "\\", "doublequote": False},
        {"escapechar": "\\", "doublequote": False, "quoting": standard_csv.QUOTE_ALL},
        {"escapechar": "\\", "quoting": standard_csv.QUOTE_NONE},
    ],
    ids=["excel", "spark", "escapechar", "escapechar in quotes", "no quotes"],
)
def test_quotes_come_back_however_their_writer_escaped_them(dialect, small_blocks):
    table, file = [("text", "n"), *((each, number) for number, each in enumerate(TEXTS))], io.StringIO()
    if dialect is None:
        file.writelines(f"{as_spark_writes(each)},{number}\n" for each, number in table)
    else:
        standard_csv.writer(file, **dialect).writerows(table)
    assert column(scan(file.getvalue()), "text") == TEXTS


def test_a_backslash_that_spark_escaped_is_one_although_no_quote_shows_it():
    texts = ["C:\\data, old", "\\\\host\\x", "plain"]
    content = "text,n\n" + "".join(f"{as_spark_writes(each)},1\n" for each in texts)
    path = write("out/part-00000-5d2f0c1e-8f4b-4c3a-9d57-0a1b2c3d4e5f-c000.csv", content)
    assert column(csv.scan(path), "text") == column(scan(content, quoting="backslash"), "text") == texts
    with pytest.warns(UserWarning, match="pairs of backslashes.*quoting='backslash'"):
        assert column(scan(content), "text")[0] == "C:\\\\data, old"
    assert column(csv.scan(path, quoting=True), "text")[0] == "C:\\\\data, old"
    assert column(csv.scan(write(path, 'text,n\n"a ""b""",1\n')), "text") == ['a "b"']


def test_backslashes_in_raw_text_are_kept():
    assert column(scan('n\tjson\n1\t{"k": "a \\"b\\""}\n'), "json") == ['{"k": "a \\"b\\""}']


def test_a_table_from_hive_has_its_delimiter_and_nulls():
    write("hive/day=1/000000_0", "1\x01a, b\n\\N\x01\\N\n")
    assert rows(csv.scan("hive", column_names=["n", "s"])) == [
        {"n": 1, "s": "a, b", "day": 1},
        {"n": None, "s": None, "day": 1},
    ]


def test_rows_that_leave_out_their_last_cells_are_filled_up(small_blocks):
    with pytest.warns(UserWarning, match=r"line 3: this row has too few cells.*40 such"):
        blocks = scan("a,b,c\n" + '1,x,3\n4,"y\nz"\n6\n' * 20)
    assert [tuple(row.values()) for row in rows(blocks)] == [(1, "x", 3), (4, "y\nz", None), (6, "", None)] * 20
    with pytest.warns(UserWarning, match="line 3: this row has too few cells"):
        assert column(scan("a,b,c\n1,2,3\n4,5\n"), "c") == [3, None]


@pytest.mark.parametrize(
    "content",
    [
        "shop,sales\n" + "north,1.5\n" * 40 + "Total,60\n",
        "id;shop;sales\r\n" + "7;north;1,5\r\n" * 40 + ";;\r\nGesamtergebnis;;60,0\r\n;;\r\n",
        "id,shop,sales,mean\n" + "7,north,1.5,2\n" * 40 + ",Grand total:,60.00,2",
    ],
    ids=["plain", "in a column of numbers", "beside a mean"],
)
def test_a_row_of_totals_is_no_sample(content, small_blocks):
    with pytest.warns(UserWarning, match="line 4[23] is left out, since it holds the totals"):
        assert column(scan(content), "sales") == [1.5] * 40


def test_a_last_row_that_is_only_called_total_is_kept():
    with pytest.warns(UserWarning, match="line 4 is labelled 'Total' but holds no column's sum"):
        assert column(scan("firm,sales\nShell,3\nBP,2\nTotal,4\n"), "sales") == [3, 2, 4]


@pytest.mark.parametrize(
    "content",
    [
        "ham\tSee you, at six\n" + "spam\tFree entry\nham\tOn my way\n" * 20,
        "Fine film,positive\n" + "Good,positive\n" * 40,
        "0,Dull\n" + "1,Good\n0,Bad\n" * 20,
        "user,hi\n" + "bot,hello\nuser,bye\n" * 20,
    ],
    ids=["labels first", "sorted labels", "numbered labels", "a label that is a usual name"],
)
def test_a_first_row_whose_label_recurs_is_a_sample(content):
    with pytest.warns(UserWarning, match="line 1 looks like data.*read as a row.*column_names"):
        assert len(column(scan(content), "column_2")) == 41


@pytest.mark.parametrize(
    "content",
    [
        "text,spam\n" + "a,spam\nb,ham\n" * 9,
        "country,2019,2020\n" + "a,1,2\n" * 18,
        "city,30,7\n" + "oslo,30,7\nrome,12,3\n" * 9,
        "branch,30,7\n" + "Oslo,41,9\nRome,12,7\n" * 9,
        "branch,30,7\n" + "oslo,4.1,0.9\n" * 18,
        "fruit,colour\n" + "apple,red\n" * 18,
    ],
    ids=lambda content: content[:24],
)
def test_a_header_that_only_resembles_data_stays_the_header(content):
    with pytest.warns(UserWarning, match="read as the header all the same"):
        assert len(rows(scan(content))) == 18


@pytest.mark.parametrize("header", ["en,de", "review_body,mood_tag", "Question,Answer"])
def test_names_above_words_are_a_header_without_a_warning(header):
    assert len(rows(scan(f"{header}\n" + "It is late now.,Es ist schon spät.\n" * 3))) == 3


def test_a_first_row_that_is_as_likely_a_sample_as_a_header_is_refused():
    content = "bolts,30,7\nnuts,25,3\nnails,41,9\n"
    with pytest.raises(DataError, match=r"line 1 looks like data.*column_names.*skip_rows=0"):
        scan(content)
    assert column(scan(content, skip_rows=0), "30") == [25, 41]


def test_a_wide_table_is_examined_in_no_more_calls_to_arrow_than_a_narrow_one():
    def calls(columns):
        content = ",".join(f"gene{n}" for n in range(columns)) + "\n" + (",".join(["0.5"] * columns) + "\n") * 3
        with mock.patch.object(pc, "match_substring_regex", wraps=pc.match_substring_regex) as search:
            assert rows(scan(content))[2][f"gene{columns - 1}"] == 0.5
        return search.call_count

    assert calls(1000) == calls(2) > 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "img_001.jpg,cat\nimg_002.jpg,dog\nimg_010.jpg,owl\n"),
        ("a.csv", "2024-01-31,rain\n2024-02-01,sun\n2024-02-02,snow\n"),
        ("a.csv", "7,ann,NA\n8,bob,1.5\n9,cy,2.5\n"),
        ("a.csv", "Go.\tVa !\nRun!\tCours !\nI see.\tJe vois.\n"),
        ("a.csv", "who wrote it?,Ann\nwhere is it?,Oslo\nhow old?,Old\n"),
        ("a.csv", "thanks for the message,good\nit broke in a day,bad\nso so,fair\n"),
        ("a.csv", "Ann,ann@a.org\nBob,bob@b.org\nCy,cy@c.org\n"),
        ("a.csv", "pets/tom.jpg,cat\npets/rex.jpg,dog\nowl.png,owl\n"),
        ("000000_0", "ann\x01Oslo\nbob\x01Rome\ncy\x01Bern\n"),
        ("000000_0", "1,2\n3,4\n5,6\n"),
        ("20240131_120000_00007_ab3de_bucket-00000", "ann,Oslo\nbob,Rome\ncy,Bern\n"),
        ("part-r-00000", "ann\tOslo\nbob\tRome\ncy\tBern\n"),
        ("a.csv", "ann,bob\nbob,cy\ncy,ann\n"),
        ("a.csv", "ACGTACGTACGTACGTAC,yeast\nTTGTACGAACGTACGTACG,fly\nGGGTACGTACGTACCTA,mouse\n"),
        ("a.csv", "I am 5.\tIch bin 5.\nGo away.\tGeh weg.\nI see.\tAch so.\n"),
    ],
    ids=lambda value: value[:16],
)
def test_a_first_row_that_is_written_like_the_others_is_a_sample(name, content):
    with pytest.warns(UserWarning, match="line 1 looks like data.*read as a row"):
        assert len(rows(csv.scan(write(name, content)))) == 3


def test_floats_between_spaces_are_columns_but_lists_of_integers_are_not():
    assert rows(scan("x y\n1.5 2\n3.5 4\n")) == [{"x": 1.5, "y": 2}, {"x": 3.5, "y": 4}]
    with pytest.raises(DataError, match=r"line 1 looks like data.*column_names"):
        scan("1.0e+00 2.0e+00\n3.0e+00 4.0e+00\n")
    assert column(scan("1.0e+00 2.0e+00\n3.0e+00 4.0e+00\n", column_names=["x", "y"]), "y") == [2, 4]
    assert column(scan("# x y\n1.0e+00 2.0e+00\n3.0e+00 4.0e+00\n"), "y") == [2, 4]
    assert column(scan("token ids\n1 2\n3 4\n"), "token ids") == ["1 2", "3 4"]


SPARK_PART = "out/part-0000{}-5d2f0c1e-8f4b-4c3a-9d57-0a1b2c3d4e5f-c000.csv"


@pytest.mark.parametrize("quoting", [standard_csv.QUOTE_MINIMAL, standard_csv.QUOTE_ALL])
def test_a_row_of_nulls_is_a_sample_on_request(quoting, small_blocks):
    values = [None, 1.5, *[None] * 80, 2.5]
    blocks = scan(
        pandas.DataFrame({"x": values, "y": values}).to_csv(index=False, quoting=quoting), keep_empty_rows=True
    )
    assert rows(blocks) == [{"x": value, "y": value} for value in values]


def test_a_file_without_a_header_may_start_with_a_row_of_nulls():
    assert column(scan("\n,\n1,2\n", column_names=["x", "y"], keep_empty_rows=True), "x") == [None, 1]
    with pytest.warns(UserWarning, match="read as a row"):
        assert column(scan(",\n1.5,cat\n3.5,dog\n", keep_empty_rows=True), "column_1") == [None, 1.5, 3.5]


@pytest.mark.parametrize("count", [1, 100])
def test_empty_rows_below_a_table_are_left_out_with_a_warning(count, small_blocks):
    content = (CLEAN + ",,\n" * count).replace("\n", "\r\n")
    with pytest.warns(UserWarning, match=rf"a.csv has {count} row.*left out; pass keep_empty_rows=True"):
        assert rows(scan(content)) == ROWS
    assert rows(scan(content, keep_empty_rows=False)) == ROWS
    assert rows(scan(content, keep_empty_rows=True)) == ROWS + [{"id": None, "name": "", "price": None}] * count


def test_a_gap_in_a_spreadsheets_table_is_left_out_and_pointed_out():
    content = "x,y\r\n1,2\r\n,\r\n3,4\r\n"
    with pytest.warns(UserWarning, match="has 1 row.*left out"):
        assert column(scan(content), "x") == [1, 3]
    assert column(scan(content, keep_empty_rows=True), "x") == [1, None, 3]


def test_every_row_of_nulls_from_spark_is_a_sample():
    write(SPARK_PART.format(0), "1,2\n,\n")
    write(SPARK_PART.format(1), ",\n,\n")
    assert column(csv.scan("out", column_names=["x", "y"]), "x") == [1, None, None, None]


def test_a_stored_plan_that_left_out_empty_rows_still_does():
    [block] = scan("x,y\n1,2\n,\n3,4\n", keep_empty_rows=False)
    del vars(block.parser)["keep_empty_rows"]
    assert column(pickle.loads(pickle.dumps([block])), "x") == [1, 3]


def test_a_table_below_more_blank_lines_than_are_sniffed_is_not_taken_for_an_empty_file():
    content = "\n" * 600_000 + CLEAN
    with pytest.raises(DataError, match=r"a.csv is blank up to line.*skip_rows="):
        scan(content)
    assert rows(scan(content, skip_rows=600_000)) == ROWS


@pytest.mark.parametrize(
    "parts",
    [
        ["apple,red\nplum,blue\n", "lime,green\nfig,brown\n"],
        ["apple,red\nplum,blue\ncherry,red\n", "lime,green\nfig,brown\n", "pear,tan\nkiwi,grey\n"],
        ["apple\nplum\n", "lime\nfig\n"],
    ],
    ids=["words", "one with a label that recurs", "one column"],
)
def test_files_that_start_with_different_words_have_no_header(parts):
    for number, content in enumerate(parts):
        write(SPARK_PART.format(number), content)
    with pytest.warns(UserWarning, match="start with different rows.*column_names"):
        blocks = csv.scan("out")
    assert [",".join(row.values()) for row in rows(blocks)] == "".join(parts).splitlines()


def test_files_that_start_with_the_same_words_have_a_header():
    write(SPARK_PART.format(0), "fruit,colour\napple,red\n")
    write(SPARK_PART.format(1), "colour,fruit\nblue,plum\n")
    with pytest.warns(UserWarning, match="read as the header all the same"):
        assert column(csv.scan("out"), "fruit") == ["apple", "plum"]
    write(SPARK_PART.format(2), "fruit,color\nlime,green\n")
    with pytest.raises(DataError, match=r"has a column 'colour' that .* lacks"):
        csv.scan("out")


def test_a_first_row_is_a_sample_if_it_has_one_of_many_labels():
    words = [first + second for first in "bcdfghjklm" for second in ("an", "et", "ix")]
    with pytest.warns(UserWarning, match="read as a row"):
        assert len(rows(scan("".join(f"{word}{end},{word}\n" for end in "aeo" for word in words)))) == 90


@pytest.mark.parametrize("first", ["Austin,USA", "Mexico City,Mexico", "iPhone,Apple"])
def test_one_odd_cell_does_not_make_a_row_the_header_in_silence(first):
    with pytest.warns(UserWarning, match="read as the header all the same.*column_names"):
        scan(f"{first}\nParis,France\nLima,Peru\n")


@pytest.mark.parametrize("content", ["a,b\nx,y\n", "q,a\nwho,me\n", "name,town\nann,oslo\n", "Fruit,Colour\nfig,red\n"])
def test_an_ordinary_header_above_words_needs_no_warning(content):
    assert list(rows(scan(content))[0]) == content.split()[0].split(",")
