"""S3 for a job that came through a server, and so has no keys.

It reads straight from the bucket, at URLs that its worker signs. What little it may write goes through the worker.
"""

import functools
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import botocore
from botocore.config import Config

from fleet.model import layout, limits
from fleet.model.errors import NotAllowedError, SpecError
from fleet.store.objects import s3_session, transfers
from fleet.store.objects.roots import containing
from fleet.store.objects.s3 import Bucket
from fleet.store.objects.storage import ROOTS_VARIABLE
from fleet.system import worker_calls

SIGNED_ARGUMENTS = {
    "get_object": {"Bucket", "Key"},
    "head_object": {"Bucket", "Key"},
    "list_objects_v2": {"Bucket", "Prefix", "Delimiter", "StartAfter", "MaxKeys", "ContinuationToken", "EncodingType"},
}
"""A byte range is not signed, so one URL serves all of a file."""

_REUSED_S = 60.0
_REMEMBERED = 4096


def open_bucket(location: str, url: str) -> Bucket | None:
    """The storage at `url`, if the job reaches `location` through its worker."""
    return _ConfinedBucket(url, _current) if containing(json.loads(os.environ[ROOTS_VARIABLE]), location) else None


class _ConfinedBucket(Bucket):
    def put(self, key: str, data: bytes) -> None:
        if len(data) > limits.UPLOAD_BYTES:
            raise SpecError(f"{key} is over {limits.size(limits.UPLOAD_BYTES)}, which is the most that a worker takes")
        transfers.retrying(lambda: _worker().call("write_file", layout.join(self.url, key), data))

    def put_file(self, key: str, source: Path) -> None:
        self.put(key, source.read_bytes())


class _Session(s3_session.Session):
    def __init__(self) -> None:
        super().__init__()
        self._url: Callable[..., str] = functools.lru_cache(_REMEMBERED)(_signed_url)

    def renew(self, failed: Any) -> None:
        self._url = functools.lru_cache(_REMEMBERED)(_signed_url)

    def _build(self, connect_s: float, read_s: float) -> Any:
        unsigned = s3_session.config(connect_s, read_s).merge(Config(signature_version=botocore.UNSIGNED))
        client = s3_session.new_session().create_client("s3", config=unsigned)
        client.meta.events.register_last("before-parameter-build.s3", self._ask_for_url)
        client.meta.events.register_last("before-call.s3", _use_url)
        return client

    def _ask_for_url(self, params: dict[str, Any], model: Any, context: dict[str, Any], **_: object) -> None:
        operation = botocore.xform_name(model.name)
        if operation not in SIGNED_ARGUMENTS:
            raise NotAllowedError(f"a job that came through a server may only read storage, and may not {operation}")
        signed = frozenset(item for item in params.items() if item[0] in SIGNED_ARGUMENTS[operation])
        context["fleet_url"] = self._url(operation, signed, time.time() // _REUSED_S)
        context["s3_redirect"] = {"redirected": True}  # The URL is for the right region, so botocore need not look.


def _signed_url(operation: str, arguments: frozenset[tuple[str, str | int]], _period: float) -> str:
    return str(_worker().call("sign_read", operation, dict(arguments)))


def _use_url(params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
    params["url"] = context["fleet_url"]


def _worker() -> worker_calls.Worker:
    if not (address := os.environ.get(worker_calls.SOCKET_VARIABLE)):
        raise NotAllowedError("this process cannot reach its job's worker yet; open storage once the rank has started")
    return worker_calls.connect(address)


def _current() -> s3_session.Session:
    return _session(os.getpid())


@functools.cache
def _session(_pid: int) -> _Session:
    return _Session()
