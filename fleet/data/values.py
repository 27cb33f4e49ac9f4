"""`put` and `get`: a value that many functions use, behind a reference that is cheap to send."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from fleet.model import layout, limits
from fleet.model.errors import DataError
from fleet.system import pickles

_INLINE_BYTES = 256 * limits.KIB


@dataclass(frozen=True)
class ObjectRef:
    """Holds a small value itself. A larger one is in the fleet's storage."""

    _digest: str
    _data: bytes | None = field(default=None, compare=False)
    _url: str | None = field(default=None, compare=False)
    _within: tuple[str, ...] = field(default=(), compare=False)
    """The stored values that this one refers to. `fleet gc` keeps those that it finds named in a job's pickle."""

    def hex(self) -> str:
        return self._digest

    def __repr__(self) -> str:
        return f"ObjectRef({self._digest[:16]})"


def put(value: Any) -> ObjectRef:
    """A reference to the value as it is now, which a function may capture or a config may hold."""
    try:
        data = cloudpickle.dumps(value)
    except Exception as error:
        raise TypeError(
            f"put needs a value that can be pickled, and this {type(value).__name__} cannot: {error}"
        ) from error
    digest = hashlib.sha256(data).hexdigest()
    if len(data) <= _INLINE_BYTES:
        return ObjectRef(digest, data)
    from fleet.client import connection
    from fleet.store.checkpoints.deletion_notices import blobs_within
    from fleet.store.objects.storage import open_storage

    backend = connection.current()
    backend.connect()
    storage, key = open_storage(backend.storage_url()), layout.blob(digest)
    if not storage.exists(key):
        storage.put(key, data)
    return ObjectRef(digest, None, layout.join(storage.url, key), tuple(sorted(blobs_within(data))))


def get(object_refs: ObjectRef | Sequence[ObjectRef], *, timeout: float | None = None) -> Any:
    """A new copy of the value, or a list of them. A value is there once `put` returns, so `timeout` never expires."""
    if isinstance(object_refs, list | tuple):
        return [get(each) for each in object_refs]
    if not isinstance(ref := object_refs, ObjectRef):
        raise TypeError(f"get takes what put returned, or a list of those, not a {type(ref).__name__}")
    if ref._data is not None:
        return pickles.loads(ref._data)
    from fleet.data.formats import files

    data = files.read_bytes(str(ref._url))
    if hashlib.sha256(data).hexdigest() != ref._digest:
        raise DataError(f"{ref._url} is damaged: it does not match its hash; delete it, and put the value again")
    return pickles.loads(data)
