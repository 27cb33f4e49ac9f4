"""The Redis stream on which an attempt's nodes and its driver send each other messages.

A message has a topic, a sender and a text. Readers wait until a topic has as many senders as they expect.
"""

import json
from collections import defaultdict
from typing import Any

DRIVER = -1


def encode(topic: str, sender: int, text: str) -> bytes:
    return json.dumps([topic, sender, text]).encode()


def length_limit(world_size: int) -> int:
    """No topic completes until every rank has posted, so no reader is more than a few rounds behind."""
    return 4 * world_size + 64


class Messages:
    """The messages that a reader has received so far, by topic and sender."""

    def __init__(self) -> None:
        self.cursor = b"0-0"
        self.topics: dict[str, dict[int, str]] = defaultdict(dict)

    def add(self, reply: Any) -> None:
        for self.cursor, fields in reply[0][1] if reply else []:
            topic, sender, text = json.loads(fields[b"d"])
            self.topics[topic][sender] = text
