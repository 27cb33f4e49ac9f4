"""Posts a message to FLEET_WEBHOOK_URL when a job ends: in order, and at least once.

The URL is often the only credential that a chat service asks for, so no part of it goes into a log or an error.
"""

import base64
import contextlib
import hmac
import json
import os
import ssl
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
import structlog

from fleet.coordinator.supervision import Supervisor
from fleet.model.errors import SpecError
from fleet.model.version import VERSION
from fleet.store.redis import keys

log = structlog.get_logger()

_TIMEOUT_S = 10.0
_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.5, 60.0
_GIVE_UP_S = 24 * 3600
_SHUTDOWN_S = 10.0
_SHUTDOWN_TRIES = 3
_REJECTED = (400, 413, 422)
"""With these statuses the receiver rejects the message itself, which must not hold up later ones."""


class Webhook:
    def __init__(self, url: str, secret: str | None) -> None:
        self._secret = secret
        self._headers = {"Content-Type": "application/json", "User-Agent": f"fleet/{VERSION}"}
        try:
            parts = urlsplit(url)
            plain = url.isascii() and url.isprintable() and " " not in url
            valid = plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise SpecError("FLEET_WEBHOOK_URL should look like https://HOST/PATH, with odd characters percent-encoded")
        self._url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        if parts.username is not None:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            self._headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        self._opener = urllib.request.build_opener(_NoRedirects)

    def post(self, body: bytes) -> int | str:
        """The answer's status, or why there was none."""
        headers = dict(self._headers)
        if self._secret:
            now = str(int(time.time()))
            digest = hmac.new(os.fsencode(self._secret), now.encode() + b"." + body, "sha256").hexdigest()
            headers |= {"Fleet-Timestamp": now, "Fleet-Signature": f"sha256={digest}"}
        try:
            with self._opener.open(urllib.request.Request(self._url, body, headers), timeout=_TIMEOUT_S) as reply:
                return int(reply.status)
        except urllib.error.HTTPError as error:
            error.close()
            return error.code
        except (OSError, HTTPException, ValueError) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            told = cause.reason if isinstance(cause, ssl.SSLError) else getattr(cause, "strerror", None)
            return told or type(cause).__name__


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow a redirect with an empty GET, and call that a success."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class WebhookSender:
    def __init__(self, client: Any, webhook: Webhook, supervisor: Supervisor) -> None:
        self._redis, self._webhook = client, webhook
        self._wakeup, self._stopping, self._leading = threading.Event(), threading.Event(), False
        self._thread = supervisor.start("webhook", self._run)

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        self._leading = True
        self.wake()
        try:
            yield
        except BaseException:
            self._leading = False  # A leader that is only stopping still delivers what it has queued.
            raise

    def wake(self) -> None:
        self._wakeup.set()

    def finish(self) -> None:
        """What cannot be delivered soon stays in Redis, for the next leader."""
        self._stopping.set()
        self.wake()
        self._thread.join(_SHUTDOWN_S)

    def _run(self) -> None:
        delay_s, tries_left = _FIRST_DELAY_S, _SHUTDOWN_TRIES
        while tries_left:
            self._wakeup.clear()
            stopping = self._stopping.is_set()
            if self._deliver_all():
                if stopping:
                    return
                delay_s = _FIRST_DELAY_S
                self._wakeup.wait()
            elif stopping:
                tries_left -= 1
                time.sleep(_FIRST_DELAY_S if tries_left else 0)
            else:
                self._stopping.wait(delay_s)
                delay_s = min(2 * delay_s, _LONGEST_DELAY_S)

    def _deliver_all(self) -> bool:
        """Returns whether nothing is left for this coordinator to deliver."""
        try:
            while self._leading and (entries := self._redis.xrange(keys.WEBHOOKS, count=1)):
                entry, fields = entries[0]
                if not self._deliver(fields.get(b"d", b"")):
                    return False
                self._redis.xdel(keys.WEBHOOKS, entry)
        except redis.RedisError:
            return False
        return True

    def _deliver(self, body: bytes) -> bool:
        """Returns False if the message should be tried again."""
        try:
            job = json.loads(body)["job"]
        except (ValueError, LookupError, TypeError):
            log.error("dropped a message for the webhook that cannot be read", begins=repr(body[:60]))
            return True
        answer = self._webhook.post(body)
        if isinstance(answer, int) and 200 <= answer < 300:
            return True
        if answer in _REJECTED or time.time() - job["finished_at"] > _GIVE_UP_S:
            log.error("the webhook did not take a job's end; giving up on it", job=job["id"], answer=answer)
            return True
        log.warning("the webhook did not take a job's end; retrying", job=job["id"], answer=answer)
        return False
