"""Reading a checkpoint whole or by range, from a folder and from a bucket."""

import json
import os
import random
from pathlib import Path

import pytest

from fleet.model.errors import DamagedCheckpointError
from fleet.model.limits import MIB
from fleet.store.checkpoints import block_hashes, restoring
from fleet.store.objects.storage import open_storage

DATA = random.Random(0).randbytes(21 * MIB + 5)
KEY = "checkpoints/j.1.000001/c/large"


@pytest.fixture(params=["folder", "bucket"])
def root(request, tmp_path, monkeypatch):
    url = str(tmp_path / "storage") if request.param == "folder" else request.getfixturevalue("s3").prefix()
    storage = open_storage(url)
    Path("large").write_bytes(DATA)
    digest, hashes = block_hashes.of_file(Path("large"), lambda: None)
    storage.put(KEY, DATA), storage.put(block_hashes.key("checkpoints/j.1.000001", digest), hashes)
    files = [{"path": "large", "size": len(DATA), "sha256": digest, "key": "c/large"}]
    manifest = {"version": 1, "id": "j.1.000001", "folder": "c", "metrics": "{}", "ranks": [0], "files": files}
    storage.put("manifests/j.1.000001.json", json.dumps(manifest).encode())
    storage.hashes_key, storage.spans = block_hashes.key("checkpoints/j.1.000001", digest), []
    read_span = storage.read_span
    monkeypatch.setattr(storage, "read_span", lambda *given: storage.spans.append(given[1]) or read_span(*given))
    return storage


def begin(root):
    return restoring.begin(f"{root.url}/checkpoints/j.1.000001/c", Path("target").absolute(), committed=True)


def read(restore, *spans):
    with open(restore.fetch_spans({"large": list(spans)})["large"], "rb") as file:
        return [os.pread(file.fileno(), size, start) for start, size in spans]


def test_spans_cost_only_their_blocks_and_no_block_is_read_twice(root):
    restore, spans = begin(root), [(1, 10), (5 * MIB - 1, 2), (len(DATA) - 7, 7)]
    for _ in range(2):
        assert read(restore, *spans) == [DATA[start : start + size] for start, size in spans]
    assert sum(map(len, root.spans)) == 4 * block_hashes.BLOCK_BYTES + 5
    assert os.listdir("target") == []
    restore.fetch(["large"])
    assert (os.listdir("target"), Path("target/large").read_bytes() == DATA) == (["large"], True)
    assert restore.is_in_place("large") or sum(map(len, root.spans)) == len(DATA)


@pytest.mark.parametrize("hashes", [None, b"", b"wrong", bytes(8 * 85)], ids=["absent", "empty", "short", "zeros"])
def test_a_sound_file_is_restored_whatever_has_happened_to_its_block_hashes(root, hashes):
    root.delete(root.hashes_key) if hashes is None else root.put(root.hashes_key, hashes)
    assert read(begin(root), (7 * MIB, 9)) == [DATA[7 * MIB :][:9]]
    begin(root).fetch(["large"])
    assert Path("target/large").read_bytes() == DATA


@pytest.mark.parametrize("how", ["whole", "span"])
@pytest.mark.parametrize("problem", ["does not match its hash", "bytes instead of", "is missing"])
def test_damage_is_found_and_named_and_leaves_no_file(root, problem, how):
    damaged = {"does not match its hash": DATA[: 9 * MIB] + b"!!" + DATA[9 * MIB + 2 :], "bytes instead of": DATA[:-1]}
    root.put(KEY, damaged[problem]) if problem in damaged else root.delete(KEY)
    restore = begin(root)
    with pytest.raises(DamagedCheckpointError, match=f"large.* {problem}"):
        restore.fetch(["large"]) if how == "whole" else read(restore, (9 * MIB - 100, 101))
    assert os.listdir("target") == []
