"""Keeps a stamped record of each node's drain or quarantine, including nodes that are not in the state now."""

from typing import Any

from fleet.coordinator.dead_letters import Received
from fleet.model import events
from fleet.model.commands import Decision
from fleet.model.nodes import Closure
from fleet.model.state import State
from fleet.store import node_closures
from fleet.store.jobs import requests
from fleet.store.node_closures import ClosureRecord

_ABSENT_S = 30 * 24 * 3600
"""A node that comes back after it has been off the list for this long is a new node."""


class ClosureTracker:
    """A new one is made each time that the state is loaded, as it is after any commit that fails."""

    def __init__(self, client: Any, state: State, now: float) -> None:
        self._state = state
        self._known = node_closures.known(client)
        self._changed: dict[str, tuple[int, Closure | None]] = {}
        self._unchecked = list(state.nodes)
        """A leader of the first release closes nodes without recording it, so each node is compared once."""
        for record in list(self._known.values()):
            if record.name not in state.nodes and now - record.time > _ABSENT_S:
                node_closures.drop(client, self._known.pop(record.name))

    def admit(self, received: Received) -> list[events.Event]:
        """The events to give the core for this one. A change that a later one has overtaken gives none."""
        event = received.event
        if isinstance(event, events.NodeJoined) and event.info.name not in self._state.nodes:
            if closure := self._latest(event.info.name)[1]:
                return [event, events.ClosureFound(event.info.name, closure)]
        elif isinstance(event, node_closures.Change):
            stamp, closure = self._latest(event.name)
            if received.entry is not None:  # Otherwise the node has only been lost for long, and stays closed.
                given = requests.stamp_of(received.entry)
                if given and given <= stamp:
                    return []
                if given and isinstance(event, events.ClosureFound):
                    # It keeps its stamp, since the next one may belong to a quarantine that is still being stored.
                    self._changed[event.name] = given, event.closure
                    return [event]
                stamp = given or stamp
                if not isinstance(event, events.Drained):  # The core makes a drain's closure.
                    closure = event.closure if isinstance(event, events.ClosureFound) else None
            self._changed[event.name] = stamp + 1, closure
        return [event]

    def take_changes(self, decision: Decision) -> list[ClosureRecord]:
        """The records that must be committed together with this decision."""
        for name in (*self._unchecked, *decision.nodes, *self._changed):
            stamp, closure = self._latest(name)
            if (node := self._state.nodes.get(name)) and node.closure != closure:
                self._changed[name] = stamp + (name not in self._changed), node.closure
        records = [
            ClosureRecord(name, stamp, closure, decision.now)
            for name, (stamp, closure) in self._changed.items()
            if closure or name in self._known or stamp > 1
        ]
        self._changed, self._unchecked = {}, []
        self._known |= {record.name: record for record in records}
        return records

    def _latest(self, name: str) -> tuple[int, Closure | None]:
        record = self._known.get(name)
        return self._changed.get(name) or ((record.stamp, record.closure) if record else (0, None))
