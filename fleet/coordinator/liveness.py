"""Declares a node lost when its heartbeats stop."""

import time
from typing import Any

from fleet.model.events import NodeForgotten, NodeGone
from fleet.model.state import State
from fleet.store.redis import keys

_SHOWN_LOST_S = 24 * 3600


class Liveness:
    """Counts a node's silence only while this leader is able to hear heartbeats.

    No two hosts' clocks are compared. Time in which this process was frozen, or Redis was down, does not count.
    """

    def __init__(self, redis: Any, timeout_s: float, period_s: float) -> None:
        self._redis, self._timeout_s, self._period_s = redis, timeout_s, period_s
        self._heard: dict[str, tuple[bytes | None, float]] = {}
        self._checked_at = time.monotonic()

    def lost(self, state: State) -> list[NodeGone]:
        beats = self._redis.hgetall(keys.HEARTBEATS)
        now = time.monotonic()
        elapsed, self._checked_at = min(now - self._checked_at, 1.5 * self._period_s), now
        heard, gone = {}, []
        for node in state.nodes.values():
            if node.state == "ready":
                incarnation = node.info.incarnation
                beat = beats.get(incarnation.encode())
                last, silence = self._heard.get(incarnation, (b"", 0.0))
                silence = silence + elapsed if beat == last else 0.0
                if silence < self._timeout_s:
                    heard[incarnation] = beat, silence
                else:  # Should it join again at once, its new count may happen to equal the old one.
                    reason = f"no heartbeat for {self._timeout_s:g} s"
                    gone.append(NodeGone(node.info.name, incarnation, "lost", reason))
        self._heard = heard
        return gone


def long_lost(state: State, now: float) -> list[NodeForgotten]:
    """Events that remove the nodes which have been listed as lost for a day."""
    lost = (node for node in state.nodes.values() if node.state == "lost" and now - node.since > _SHOWN_LOST_S)
    return [NodeForgotten(node.info.name) for node in lost]
