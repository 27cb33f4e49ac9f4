import json
import os
from pathlib import Path

import pytest

from fleet.data.formats import parquet
from fleet.data.formats.listing import FileFormat, find
from fleet.model.errors import DataError
from tests.data.formats.reading import upload, write

CSV = FileFormat("CSV", ("csv",))
DATA = ["B.CSV", "_mine.csv", "a.csv", "odd[1]/x*.csv", "sub/deep/c.csv.gz", "sub/part-00000"]
CLUTTER = [
    *("_SUCCESS", "_metadata", ".hidden.csv", ".git/x.csv", "a.csv.crc", "__MACOSX/a.csv", "Thumbs.db"),
    *("_temporary/0/part-00001.csv", "~$a.csv", "README.txt"),
]


@pytest.fixture(params=["local", "s3"])
def root(request):
    if request.param == "local":
        for name in DATA + CLUTTER:
            write(f"data/{name}", b"x")
        write("data2/other.csv", b"x")
        return os.path.abspath("data")
    s3 = request.getfixturevalue("s3")
    prefix = s3.prefix()
    upload(s3, f"{prefix}/sub/", b"")
    for name in DATA + CLUTTER:
        upload(s3, f"{prefix}/{name}", b"x")
    upload(s3, f"{prefix}2/other.csv", b"x")
    return prefix


def urls(paths, extensions=None):
    return [file.url for file, _ in find(paths, CSV, extensions)]


def test_folders_globs_and_files_give_the_data_in_order_and_no_clutter(root):
    expected = {
        "": DATA,
        "/": DATA,
        "/*": DATA,
        "/**": DATA,
        "/*.csv": ["_mine.csv", "a.csv"],
        "/**/*.csv": ["_mine.csv", "a.csv", "odd[1]/x*.csv"],
        "/sub": DATA[-2:],
        "/s?b/*/*": ["sub/deep/c.csv.gz"],
        "/*.txt": ["README.txt"],
        "/odd[1]": ["odd[1]/x*.csv"],
        "/odd[1]/*": ["odd[1]/x*.csv"],
        "/odd[1]/x*.csv": ["odd[1]/x*.csv"],
        "/README.txt": ["README.txt"],
        "/.hidden.csv": [".hidden.csv"],
    }
    assert {path: [url.removeprefix(f"{root}/") for url in urls(root + path)] for path in expected} == expected
    assert urls(root, [".TXT"]) == [f"{root}/README.txt"]


def test_finding_nothing_is_an_error(root):
    for path in ("absent", "absent.csv", "*.nope"):
        with pytest.raises(DataError, match="check the path"):
            urls(f"{root}/{path}")
    with pytest.raises(DataError, match=r"found no CSV files \(.tsv\).*such as .*file_extensions"):
        urls(root, ["tsv"])


def test_a_list_keeps_its_order_and_paths_become_absolute():
    second, first = write("a.csv"), write("b.csv")
    assert urls([Path("b.csv"), "./a.csv"]) == [first, second]


def test_a_skipped_file_that_looks_like_data_is_pointed_out():
    kept = write("d/a.csv")
    write("d/b.xlsx")
    with pytest.warns(UserWarning, match=r"skipped 1 file.*b.xlsx"):
        assert urls("d") == [kept]


def test_links_are_followed_but_not_in_circles():
    write("elsewhere/a.csv")
    os.mkdir("d")
    os.symlink("../elsewhere", "d/linked")
    os.symlink("../d", "elsewhere/back")
    assert urls("d") == [os.path.abspath("d/linked/a.csv")]


@pytest.mark.parametrize(
    ("paths", "message"),
    [([], "none was given"), ("", "empty"), (None, "should be a path"), ("gs://b/x", "s3://"), ("s3://", "bucket")],
)
def test_what_is_not_a_path_is_explained(paths, message):
    with pytest.raises(DataError, match=message):
        urls(paths)


@pytest.mark.parametrize("name", ["part-1.csv", "year=2024"])
def test_a_dead_link_to_a_shard_or_a_folder_is_refused(name):
    kept = write("d/part-0.csv")
    os.symlink("../unmounted/notes", "d/README.md")
    assert urls("d") == [kept]
    os.symlink("../unmounted/data", f"d/{name}")
    with pytest.raises(DataError, match=f"d/{name} is a link to ../unmounted/data, which is missing"):
        urls("d")


def test_a_file_that_was_unpacked_in_place_is_read_once():
    write("d/a.csv.zip")
    kept = [write("d/a.csv"), write("d/b.csv.gz")]
    with pytest.warns(UserWarning, match=r"skipped 1 file.*a.csv.zip"):
        assert urls("d") == kept


def test_shards_without_an_extension_are_all_found():
    names = ["000000_0", "000000_0_copy_1", "20240131_120000_00007_ab3de_bucket-00000", "part-00000-5f-a1.c000"]
    written = [write(f"d/{name}") for name in names]
    assert urls("d") == written


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("kind", "log", "folder"),
    [
        ("Delta Lake", "_delta_log/00000000000000000000.json", "day=1"),
        ("Hudi", ".hoodie/hoodie.properties", "day=1"),
        ("Iceberg", "metadata/v1.metadata.json", "data/day=1"),
    ],
)
def test_a_table_that_keeps_deleted_rows_is_refused_unless_its_files_are_named(request, remote, kind, log, folder):
    s3 = request.getfixturevalue("s3") if remote else None
    lake = s3.prefix() if remote else os.path.abspath("lake")
    for name in (f"t/{log}", f"t/{folder}/a.parquet", "plain/a.parquet", "plain/metadata/notes.txt"):
        upload(s3, f"{lake}/{name}", b"x") if remote else write(f"{lake}/{name}", b"x")
    for path in ("", "/t", f"/t/{folder}", "/t/**/*.parquet"):
        with pytest.raises(DataError, match=f"/t is a table of {kind}"):
            parquet.scan(lake + path)
    assert len(find([f"{lake}/t/{folder}/a.parquet", f"{lake}/plain"], FileFormat("Parquet", ("parquet",)), None)) == 2


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_only_the_files_that_a_spark_stream_committed_are_read(request, remote, extension):
    s3 = request.getfixturevalue("s3") if remote else None
    sink = s3.prefix() if remote else os.path.abspath("sink")

    def put(name, content=b"x"):
        return upload(s3, f"{sink}/{name}", content) if remote else write(f"{sink}/{name}", content)

    def log(name, *numbers):
        records = [{"path": f"hdfs://elsewhere/day=1/part-{n}.{extension}", "action": "add"} for n in numbers]
        put(f"_spark_metadata/{name}", "\n".join(["v1", *map(json.dumps, records)]).encode())

    parts = [put(f"day=1/part-{number}.{extension}") for number in range(5)]
    log("8", 0)
    log("9.compact", 1, 2)
    log("10", 3)
    log(".11.tmp", 4)
    for path in ("", "/day=1", f"/*/*.{extension}"):
        assert [file.url for file, _ in find(sink + path, FileFormat("any", (extension,)), None)] == parts[1:4]
    log("12", 4)
    with pytest.raises(DataError, match="record of batch 11 is missing"):
        find(sink, FileFormat("any", (extension,)), None)
