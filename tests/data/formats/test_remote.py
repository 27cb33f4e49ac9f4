import gzip
import io
import multiprocessing
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fleet.data.formats import cache, csv, json, parquet, ranges, text
from fleet.data.formats.files import read_bytes
from fleet.model.errors import DataError
from fleet.model.limits import KIB, MIB
from fleet.store.objects.s3 import Bucket
from tests.data.formats.reading import column, part, rows, upload, write

NUMBERS = ("n,s\n" + "".join(f"{n},x\n" for n in range(1000))).encode()


@pytest.fixture
def downloads(monkeypatch):
    """The length of each range that is asked of the server."""
    lengths, real = [], Bucket.get_range

    def get_range(self, key, start, etag, buffer):
        lengths.append(len(buffer))
        return real(self, key, start, etag, buffer)

    monkeypatch.setattr(Bucket, "get_range", get_range)
    return lengths


def parquet_bytes(rows, **options):
    table = pa.table({name: np.arange(rows) for name in "abcd"})
    pq.write_table(table, buffer := io.BytesIO(), compression="none", use_dictionary=False, **options)
    return buffer.getvalue()


def test_every_format_reads_from_s3(s3):
    prefix = s3.prefix()
    upload(s3, f"{prefix}/c/1 +é.csv", NUMBERS)
    upload(s3, f"{prefix}/c/2.csv.gz", gzip.compress(NUMBERS, mtime=0))
    upload(s3, f"{prefix}/c/3.csv", b"")
    upload(s3, f"{prefix}/p/year=2024/1.parquet", parquet_bytes(2))
    assert column(csv.scan(f"{prefix}/c"), "n") == [*range(1000)] * 2
    assert rows(parquet.scan(f"{prefix}/p"), ["a", "year"]) == [{"a": 0, "year": 2024}, {"a": 1, "year": 2024}]
    assert rows(json.scan(upload(s3, f"{prefix}/a.json", b'[{"a": 1}]'))) == [{"a": 1}]


def test_a_rank_downloads_only_its_row_group_and_columns_and_only_once(s3, downloads):
    blocks = parquet.scan(upload(s3, f"{s3.prefix()}/a.parquet", parquet_bytes(40_000, row_group_size=10_000)))
    assert sum(downloads) <= 16 * KIB
    downloads.clear()
    assert part(blocks[2], 0, 10_000, ["d", "b"])[-1] == {"d": 29_999, "b": 29_999}
    assert 160_000 < sum(downloads) < 161_000 + 16 * KIB
    downloads.clear()
    assert part(blocks[2], 5, 6, ["d", "b"]) == [{"d": 20_005, "b": 20_005}]
    assert downloads == []


def test_a_rank_downloads_only_its_part_of_a_csv(s3, downloads, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1000)
    blocks = csv.scan(upload(s3, f"{s3.prefix()}/a.csv", NUMBERS))
    downloads.clear()
    assert rows(blocks[-1:])[-1] == {"n": 999, "s": "x"}
    assert 0 < sum(downloads) <= 1000


def test_a_huge_row_group_gives_rows_long_before_it_is_downloaded(s3, downloads, monkeypatch):
    monkeypatch.setattr(ranges, "REQUEST_BYTES", 128 * KIB)
    monkeypatch.setattr(parquet, "_PIECE_ROWS", 4096)
    content = parquet_bytes(200_000, data_page_size=16 * KIB)
    [block] = parquet.scan(upload(s3, f"{s3.prefix()}/a.parquet", content))
    pieces = block.read(0, block.rows, None)
    first = next(pieces)
    assert sum(downloads) < 1.5 * MIB < len(content) / 4
    assert np.array_equal(np.concatenate([piece["d"] for piece in (first, *pieces)]), np.arange(200_000))
    assert sum(downloads) < len(content) + 32 * KIB


def test_ranges_are_fetched_side_by_side(s3_server, proxy, monkeypatch):
    monkeypatch.setattr(ranges, "REQUEST_BYTES", 10 * KIB)
    [block] = parquet.scan(upload(s3_server, f"{s3_server.prefix()}/a.parquet", parquet_bytes(1000)))
    part(block, 0, 1, ["a"])
    together = threading.Barrier(3, timeout=20)

    def rule(method, path):
        together.wait()

    proxy.rule = rule
    assert part(block, 9, 10) == [dict.fromkeys("abcd", 9)]


def test_rows_are_given_while_their_bytes_are_still_being_cached(s3, downloads, monkeypatch):
    [block] = parquet.scan(upload(s3, f"{s3.prefix()}/a.parquet", parquet_bytes(1000)))
    part(block, 0, 1, ["a"])
    given, store = threading.Event(), cache._store
    monkeypatch.setattr(cache, "_store", lambda *arguments: given.wait(20) and store(*arguments))
    for _ in block.read(0, block.rows, None):
        given.set()
    downloads.clear()
    assert (len(rows([block])), downloads) == (1000, [])


@pytest.mark.parametrize("scan", [csv.scan, parquet.scan])
def test_an_object_that_changed_or_vanished_since_the_scan_is_an_error(s3, scan):
    content = NUMBERS if scan is csv.scan else parquet_bytes(10)
    blocks = scan(url := upload(s3, f"{s3.prefix()}/a", content))
    for replacement in (content[::-1], b"x"):
        upload(s3, url, replacement)
        with pytest.raises(DataError, match=f"{url} has changed since"):
            rows(blocks)
    s3.client.delete_object(Bucket=s3.bucket, Key=url.split("/", 3)[3])
    with pytest.raises(DataError, match=f"{url} no longer exists"):
        rows(blocks)


def test_a_new_version_is_never_served_from_the_cache_of_the_old(s3):
    url = f"{s3.prefix()}/a.csv"
    for value in (1, 2):
        assert rows(csv.scan(upload(s3, url, b"n\n%d\n" % value))) == [{"n": value}]


def test_a_job_waits_out_an_outage_but_a_person_at_a_prompt_is_told(s3_server, proxy, monkeypatch):
    monkeypatch.setattr("fleet.data.formats.files._PROMPT_RETRY_S", 0)
    monkeypatch.setenv("FLEET_JOB_ID", "job")
    blocks = csv.scan(url := upload(s3_server, f"{s3_server.prefix()}/a.csv", NUMBERS))
    proxy.rule = lambda *_: 503 if proxy.refused < 2 else None
    with pytest.warns(UserWarning, match="503.*trying again"):
        assert len(rows(blocks)) == 1000
    proxy.rule = lambda *_: 503 if proxy.refused < 4 else None
    with pytest.warns(UserWarning, match="503.*trying again"):
        assert len(csv.scan(url)) == len(blocks)
    monkeypatch.delenv("FLEET_JOB_ID")
    proxy.rule = lambda *_: 503
    with pytest.raises(DataError, match=r"a.csv.*503"):
        csv.scan(url)


def test_a_refusal_in_the_middle_of_a_row_group_keeps_its_cause(s3_server, proxy):
    [block] = parquet.scan(upload(s3_server, f"{s3_server.prefix()}/a.parquet", parquet_bytes(10)))
    part(block, 0, 1, ["a"])
    proxy.rule = lambda *_: 403
    with pytest.raises(DataError, match=r"^s3://.*a.parquet: .*access was denied"):
        part(block, 0, 1)


def test_immutable_objects_are_read_through_the_cache(s3_server, proxy):
    url = upload(s3_server, f"{s3_server.prefix()}/abc", b"data")
    assert read_bytes(url) == read_bytes(write("abc", b"data")) == b"data"
    proxy.rule = lambda *_: 403
    assert read_bytes(url) == b"data"
    with pytest.raises(DataError, match="does not exist"):
        read_bytes("absent")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_in_the_middle_of_a_read_can_read(s3):
    prefix = s3.prefix()
    blocks = parquet.scan(upload(s3, f"{prefix}/a.parquet", parquet_bytes(20, row_group_size=10)))
    blocks += csv.scan(upload(s3, f"{prefix}/a.csv", NUMBERS))
    unfinished = blocks[0].read(0, 10, None)
    next(unfinished)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(len(rows(blocks)) != 1020), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_process_exits_cleanly_with_reads_unfinished(s3):
    prefix = s3.prefix()
    upload(s3, f"{prefix}/a.parquet", parquet_bytes(100_000))
    upload(s3, f"{prefix}/a.csv.gz", gzip.compress(NUMBERS, mtime=0))
    program = f"""
from fleet.data.formats import csv, parquet
blocks = parquet.scan("{prefix}/a.parquet") + csv.scan("{prefix}/a.csv.gz")
reads = [block.read(0, block.rows, None) for block in blocks]
print(len([next(read) for read in reads]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout, done.stderr) == (0, "2\n", "")
