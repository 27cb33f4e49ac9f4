"""A block that `override_num_blocks` cuts into many is not decoded again for each."""

import gzip
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fleet import data
from fleet.data.formats import parquet, text
from fleet.system.settings import Settings
from tests.data.formats.reading import part, write

ROWS = 2000


@pytest.fixture
def decoded(monkeypatch):
    """The number of rows in each piece that is decoded. Pieces are small, so that a block has many."""
    counts = []
    monkeypatch.setattr(parquet, "_PIECE_ROWS", 150)
    monkeypatch.setattr(text, "BLOCK_BYTES", 2000)
    for kind in (parquet.RowGroup, text.TextBlock):

        def decode(block, start, names, real=kind.decode):
            for piece in real(block, 0, names):
                counts.append(piece.stop - piece.start)
                if piece.stop > start:
                    yield piece

        monkeypatch.setattr(kind, "decode", decode)
    pq.write_table(pa.table({"n": range(ROWS)}), "a.parquet")
    write("a.csv.gz", gzip.compress("".join(f"{n}\n" for n in ["n", *range(ROWS)]).encode()))
    write("a.jsonl", "".join(f'{{"n": {n}}}\n' for n in range(ROWS)))
    return counts


@pytest.mark.parametrize("shuffle", [None, "files"])
@pytest.mark.parametrize(
    ("read", "name"), [(data.read_parquet, "a.parquet"), (data.read_csv, "a.csv.gz"), (data.read_json, "a.jsonl")]
)
def test_many_blocks_decode_each_row_only_a_few_times(decoded, read, name, shuffle):
    found = [row["n"] for row in read(name, override_num_blocks=200, shuffle=shuffle).take_all()]
    assert (sorted(found) if shuffle else found) == list(range(ROWS))
    assert ROWS <= sum(decoded) <= 5 * ROWS


def test_slices_are_right_when_the_cache_forgets_them(decoded):
    [block] = parquet.scan("a.parquet")
    for start in range(ROWS - 400, 0, -100):
        assert [row["n"] for row in part(block, start, start + 400)] == list(range(start, start + 400))
        shutil.rmtree(Settings.load().home / "data-cache", ignore_errors=True)
    assert sum(decoded) > 5 * ROWS
