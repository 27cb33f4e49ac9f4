"""The leader's record of drained and quarantined nodes, including those that have yet to join."""

from typing import Any

from fleet.coordinator.dead_letters import Received
from fleet.model import events
from fleet.model.commands import Decision
from fleet.model.state import Closure, State
from fleet.store import node_closures
from fleet.store.jobs import requests
from fleet.store.node_closures import Entry

_ABSENT_S = 30 * 24 * 3600
"""A node that comes back after it has been off the list for this long is a new node."""

_Change = events.Drained | events.Undrained | events.ClosureFound | events.NodeForgotten


class Closures:
    """Lasts for as long as the state that was loaded with it."""

    def __init__(self, client: Any, state: State, now: float) -> None:
        self._redis, self._state = client, state
        self._known = node_closures.known(client)
        self._changed: dict[str, tuple[int, Closure | None]] = {}
        self._unseen = list(state.nodes)
        """An earlier leader may have died before it recorded their changes."""
        for entry in list(self._known.values()):
            if entry.name not in state.nodes and now - entry.time > _ABSENT_S:
                node_closures.drop(client, self._known.pop(entry.name))

    def admit(self, received: Received) -> list[events.Event]:
        """What the core should hear for this event: nothing of a change that a later one has overtaken."""
        event = received.event
        if isinstance(event, events.NodeJoined) and event.info.name not in self._state.nodes:
            if closure := self._latest(event.info.name)[1]:
                return [event, events.ClosureFound(event.info.name, closure)]
        elif isinstance(event, _Change):
            stamp, closure = self._latest(event.name)
            if received.entry is not None:  # Otherwise the node has only been lost for long, and stays closed.
                given = requests.stamp_of(received.entry)
                if given and given <= stamp:
                    return []
                stamp = given or stamp
                if not isinstance(event, events.Drained):  # The core makes a drain's closure.
                    closure = event.closure if isinstance(event, events.ClosureFound) else None
            self._changed[event.name] = stamp + 1, closure
        return [event]

    def after_commit(self, decision: Decision) -> bool:
        """Says whether there is now something to store."""
        for name in (*self._unseen, *decision.nodes, *self._changed):
            stamp, closure = self._latest(name)
            if (node := self._state.nodes.get(name)) and node.closure != closure:
                self._changed[name] = stamp + (name not in self._changed), node.closure
        entries = [
            Entry(name, stamp, closure, decision.now)
            for name, (stamp, closure) in self._changed.items()
            if closure or name in self._known or stamp > 1
        ]
        self._changed, self._unseen = {}, []
        if entries:
            node_closures.record(self._redis, entries)
            self._known |= {entry.name: entry for entry in entries}
        return bool(entries)

    def _latest(self, name: str) -> tuple[int, Closure | None]:
        entry = self._known.get(name)
        return self._changed.get(name) or ((entry.stamp, entry.closure) if entry else (0, None))
