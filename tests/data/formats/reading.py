"""Writing sample files, and reading blocks as a rank would."""

import pickle
from pathlib import Path


def write(name, content=b""):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def named(stem, content):
    """With the extension that a gzip file needs."""
    return f"{stem}.gz" if content[:2] == b"\x1f\x8b" else stem


def upload(s3, url, content):
    s3.client.put_object(Bucket=s3.bucket, Key=url.removeprefix(f"s3://{s3.bucket}/"), Body=content)
    return url


def part(block, start, stop, names=None):
    rows = []
    for piece in block.read(start, stop, names):
        rows += [dict(zip(piece, row, strict=True)) for row in zip(*(c.tolist() for c in piece.values()), strict=True)]
    assert len(rows) == stop - start > 0
    return rows


def rows(blocks, names=None):
    return [row for block in pickle.loads(pickle.dumps(blocks)) for row in part(block, 0, block.rows, names)]


def column(blocks, name):
    return [row[name] for row in rows(blocks, [name])]


def types(blocks):
    """The one schema that every block gives."""
    pieces = [piece for block in blocks for piece in block.read(0, block.rows, None)]
    first, *others = [[(name, values.type) for name, values in piece.items()] for piece in pieces]
    assert all(other == first for other in others)
    return dict(first)
