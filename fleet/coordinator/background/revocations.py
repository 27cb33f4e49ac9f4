"""Listens for Celery's `revoke` broadcasts, and cancels the jobs that they name. Nodes listen too."""

import contextlib
import json
import time
from typing import Any

import redis

from fleet.store.redis import broker
from fleet.store.tasks import messages, revocations

_PING_S = 3.0


def listen(client: Any, channel: str) -> None:
    unsaved: list[object] = []
    while True:
        with contextlib.suppress(redis.RedisError), client.pubsub() as subscription:
            subscription.psubscribe(channel)
            pinged = False
            while (message := subscription.get_message(timeout=_PING_S)) or not pinged:
                if pinged := message is None:  # A server that has vanished closes no connection.
                    subscription.ping()
                elif message["type"] == "pmessage":
                    unsaved += _revoked_ids(message["data"])
                revocations.revoke(client, unsaved)
                unsaved.clear()
        time.sleep(0.5)


def _revoked_ids(data: bytes) -> list[str]:
    """A broadcast that is addressed to certain workers is not for us."""
    with contextlib.suppress(Exception):
        command = messages.decode_body(json.loads(data))
        if command["method"] == "revoke" and not (command.get("destination") or command.get("pattern")):
            ids = command["arguments"]["task_id"]
            return [each for each in ([ids] if isinstance(ids, str) else ids) if not broker.is_rank_id(each)]
    return []
