"""What every kind of storage must do."""

import hashlib
import os
from pathlib import Path

import pytest

from fleet.model.errors import MissingObjectError
from fleet.model.limits import MIB
from fleet.store.objects.storage import check, open_storage


def small_parts(monkeypatch):
    """The smallest that S3 allows."""
    monkeypatch.setattr("fleet.store.objects.s3_uploads.PART_BYTES", 5 * MIB)
    monkeypatch.setattr("fleet.store.objects.s3_uploads.COPY_PART_BYTES", 5 * MIB)


def random_file(size, name="source"):
    Path(name).write_bytes(os.urandom(size))
    return Path(name)


def exercise(url):
    storage = open_storage(url)
    check(storage)
    for size in (0, 1, MIB, 5 * MIB, 11 * MIB):
        data = random_file(size).read_bytes()
        storage.put_file("files/a +é", Path("source"))
        storage.copy("files/a +é", "files/deep/b")
        storage.get_file("files/deep/b", Path("new/target"))
        assert Path("new/target").read_bytes() == data
        storage.put("files/c", data)
        assert storage.get("files/c") == data
        assert storage.sha256("files/c") == hashlib.sha256(data).hexdigest()
        assert storage.stat("files/c") == storage.describe_folder("files")["c"]
        assert {stat.size for stat in storage.describe_folder("files").values()} == {size}
    assert storage.keys("files") == ["a +é", "c", "deep/b"]
    assert storage.children("files") == ["a +é", "c", "deep"]
    storage.put_all({f"many/{number}": b"" for number in range(5)})
    assert storage.keys_after("many", "1", 2) == ["2", "3"]
    assert storage.exists("many/0")
    storage.delete("many/0")
    storage.delete("many/0")
    assert not storage.exists("many/0")
    copies = lambda key: storage.get_file(key, Path("new/no")), lambda key: storage.copy(key, "no")
    for read in (storage.get, storage.stat, storage.sha256, *copies):
        with pytest.raises(MissingObjectError, match="many/0 does not exist"):
            read("many/0")
    assert os.listdir("new") == ["target"]
    assert storage.uploads("files") == storage.probes() == []
    for folder in ("files", "many", "absent"):
        storage.delete_folder(folder)
    assert storage.keys("") == []
