"""What CSV and JSON files have in common: compression, partition folders, and files that are something else."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib

import pyarrow as pa
import pytest

from fleet.data.formats import csv, json, parquet
from fleet.model.errors import DataError
from tests.data.formats.reading import column, rows, write

FORMATS = [(csv.scan, "csv", b"x,y\n1,2\n"), (json.scan, "jsonl", b'{"x": 1, "y": 2}\n')]
both_formats = pytest.mark.parametrize(("scan", "extension", "content"), FORMATS, ids=["csv", "json"])


def zipped(*contents):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for number, content in enumerate(contents):
            archive.writestr(f"folder/{number}", content)
    return buffer.getvalue()


COMPRESSORS = {
    "GZ": lambda content: gzip.compress(content[:3]) + gzip.compress(content[3:]),
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zip": zipped,
    "deflate": zlib.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "lz4": lambda content: pa.compress(content, "lz4", asbytes=True),
}


@both_formats
def test_every_shard_of_a_folder_is_read_however_it_is_compressed(scan, extension, content):
    for number, (name, compress) in enumerate(COMPRESSORS.items()):
        write(f"d/{number}.{extension}.{name}", compress(content))
        write(f"d/part-0000{number}.{name}", compress(content))
    assert rows(scan("d")) == [{"x": 1, "y": 2}] * 2 * len(COMPRESSORS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, compress(b"x,y\n" + b"1,2\n" * 99)[:-5]) for name, compress in COMPRESSORS.items()),
        ("zip", zipped(b"x,y\n", b"x,y\n")),
        ("snappy", b"x,y\n"),
        ("tar.gz", gzip.compress(b"x,y\n")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_shard_that_cannot_be_decompressed_is_refused_and_not_skipped(name, content):
    write("d/0.csv", "x,y\n1,2\n")
    write(f"d/1.csv.{name}", content)
    with pytest.raises(DataError, match=f"1.csv.{name} is .*unpack it"):
        csv.scan("d")


@both_formats
def test_partition_folders_become_columns(scan, extension, content):
    write(f"d/label=a%2Fb/year=2024/x=7/part.{extension}", content)
    write(f"d/label=dog/year=__HIVE_DEFAULT_PARTITION__/x=7/part.{extension}", content)
    assert rows(scan("d")) == [
        {"x": 1, "y": 2, "label": "a/b", "year": 2024},
        {"x": 1, "y": 2, "label": "dog", "year": None},
    ]
    assert column(scan("d/label=dog"), "label") == ["dog"]


@pytest.mark.parametrize(
    ("content", "what"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "a Git LFS pointer"),
        ("\n\n<!DOCTYPE html>\n<html lang='en'>\n", "a web page"),
        ('<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "a web page or XML"),
        ("Entry not found", "a server's error"),
        (zipped(b"<workbook/>"), "a zip archive or an Excel workbook"),
        (b"\xff\xff\xff\xff\x78\0\0\0", "in a binary format"),
    ],
    ids=lambda value: repr(value)[:16] if isinstance(value, str) else "",
)
def test_a_file_that_is_no_table_is_refused_by_name(content, what):
    for scan in (csv.scan, json.scan, parquet.scan):
        with pytest.raises(DataError, match=f"train is {what}"):
            scan(write("train", content))


@both_formats
def test_a_compressed_file_without_its_extension_is_told_to_have_one(scan, extension, content):
    with pytest.raises(DataError, match=r"not UTF-8 text.*needs its extension"):
        scan(write(f"a.{extension}", gzip.compress(content)))
