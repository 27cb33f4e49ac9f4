"""The process's S3 clients, and the credentials that they share."""

import base64
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import botocore.exceptions as boto_errors
import botocore.loaders
import botocore.session
from botocore.config import Config

from fleet.store.objects import credentials


class CredentialsFailure(Exception):
    """Credentials could not be loaded or refreshed. botocore raises errors of many kinds for that."""


class Session:
    """Building a client takes 100 ms, so all buckets share them until the credentials fail."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._clients: dict[tuple[float, float], Any] = {}
        self._signers: dict[str | None, Any] = {}
        self._session: Any = None

    def client(self, connect_s: float, read_s: float) -> Any:
        """urllib3 also applies `connect_s` to each write of a request's body."""
        if client := self._clients.get((connect_s, read_s)):
            return client
        with self._lock, credentials.reading():
            if (connect_s, read_s) not in self._clients:
                self._clients[connect_s, read_s] = self._build(connect_s, read_s)
            return self._clients[connect_s, read_s]

    def signer(self, region: str | None) -> Any:
        """A client that only presigns URLs."""
        with self._lock, credentials.reading():
            if region not in self._signers:
                self._session = self._session or new_session()
                version = Config(signature_version="s3v4")
                self._signers[region] = self._session.create_client("s3", region_name=region, config=version)
            return self._signers[region]

    def renew(self, failed: Any) -> None:
        """Reload credentials at the next request, unless that was done after the `failed` client was built."""
        with self._lock:
            if failed in self._clients.values():
                self._session, self._clients, self._signers = None, {}, {}

    def _build(self, connect_s: float, read_s: float) -> Any:
        session = self._session or new_session()
        client = session.create_client("s3", config=config(connect_s, read_s))
        client.meta.events.register("before-sign.s3.DeleteObjects", _use_content_md5)
        client.meta.events.register("before-send.s3", _announce_sending)
        client.fleet_credentials = session.get_credentials()
        self._session = session
        return client


def config(connect_s: float, read_s: float) -> Any:
    return Config(
        connect_timeout=connect_s,
        read_timeout=read_s,
        retries={"mode": "standard", "total_max_attempts": 1},  # The transfer retries.
        max_pool_connections=128,
        # Servers differ over checksum headers; manifests carry our own hashes.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )


def current() -> Session:
    settings = tuple(sorted((name, os.environ.get(name)) for name in list(os.environ) if name.startswith("AWS_")))
    return _session(os.getpid(), settings)


def load_models() -> None:
    """Parse what every client is built from, in a process that is about to be forked. No credentials are read."""
    models = _service_models()
    for kind in ("service-2", "endpoint-rule-set-1"):
        models.load_service_model("s3", kind, api_version=None)
    models.load_data_with_path("endpoints")


def keys_of(client: Any) -> Any:
    """The `access_key`, `secret_key` and `token` with which the client signs now."""
    return client.fleet_credentials.get_frozen_credentials()


def content_md5(chunks: Iterable[bytes]) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for chunk in chunks:
        digest.update(chunk)
    return base64.b64encode(digest.digest()).decode()


@functools.cache
def _session(_pid: int, _settings: object) -> Session:
    return Session()


@functools.cache
def _service_models() -> Any:
    """Shared, so that a renewed session does not parse them again."""
    return botocore.loaders.create_loader()


def new_session() -> Any:
    session = botocore.session.get_session()
    session.register_component("data_loader", _service_models())
    session.register_component("credential_provider", _Provider(session.get_component("credential_provider")))
    return session


class _Provider:
    def __init__(self, chain: Any) -> None:
        self._chain = chain

    def load_credentials(self) -> "_Credentials":
        found = _guarded(self._chain.load_credentials)
        if found is None:
            raise boto_errors.NoCredentialsError  # A client that was built with none would never look again.
        return _Credentials(found)


class _Credentials:
    """Wraps botocore's credentials, which may refresh themselves whenever they are read."""

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def get_frozen_credentials(self) -> Any:
        return _guarded(self._wrapped.get_frozen_credentials)

    def __getattr__(self, name: str) -> Any:
        with credentials.reading():
            return getattr(self._wrapped, name)


def _guarded(read: Callable[[], Any]) -> Any:
    try:
        with credentials.reading():
            return read()
    except (boto_errors.PartialCredentialsError, boto_errors.ProfileNotFound):
        raise
    except Exception as error:
        raise CredentialsFailure(str(error) or type(error).__name__) from error


def _use_content_md5(request: Any, **_: object) -> None:
    """Replace botocore's CRC32 header with Content-MD5, since older servers do not accept the CRC32."""
    for name in list(request.headers):
        if name.lower().startswith(("x-amz-checksum-", "x-amz-sdk-checksum-", "content-md5")):
            del request.headers[name]
    request.headers["Content-MD5"] = content_md5([request.body])


def _announce_sending(request: Any, **_: object) -> None:
    """Tell the body that it is being sent. botocore also reads it earlier to sign it, which is not progress."""
    if hasattr(request.body, "sending"):
        request.body.sending = True
