"""Handles nodes that join, leave, are lost, or are drained."""

from fleet.core import attempts, changes, checkpoints, index, memory_snapshots
from fleet.model.commands import ClearOrders, Decision
from fleet.model.events import ClosureFound, Drained, NodeGone
from fleet.model.failures import Failure
from fleet.model.jobs import Job
from fleet.model.nodes import Closure, Node, NodeInfo
from fleet.model.state import State


def join(state: State, out: Decision, info: NodeInfo) -> None:
    node = state.nodes.get(info.name)
    if node and node.state == "ready" and node.info.incarnation == info.incarnation:
        was_open, node.info = node.open, info
        node.since = out.now if node.open and not was_open else node.since
    else:
        if node:
            leave(state, out, NodeGone(info.name, node.info.incarnation, "lost", "its worker restarted"))
        closure = node.closure if node else None
        node = state.nodes[info.name] = Node(info, since=out.now, gpu_used=[0] * len(info.gpus), closure=closure)
    _changed(state, out, node)


def drain(state: State, out: Decision, event: Drained) -> None:
    if node := state.nodes.get(event.name):
        deadline = None if event.deadline_s is None else out.now + event.deadline_s
        node.closure = Closure("drained", event.reason or (node.closure.reason if node.closure else ""), deadline)
        _changed(state, out, node)


def undrain(state: State, out: Decision, name: str) -> None:
    if node := state.nodes.get(name):
        node.since = out.now if node.closure else node.since
        node.closure, node.faults = None, []
        _changed(state, out, node)


def restore_closure(state: State, out: Decision, event: ClosureFound) -> None:
    if node := state.nodes.get(event.name):
        node.closure = event.closure
        _changed(state, out, node)


def forget(state: State, out: Decision, name: str) -> None:
    if (node := state.nodes.get(name)) and node.state != "ready":
        node.state = "left"
        changes.mark_node_dirty(state, out, state.nodes.pop(name))
        state.replan = True


def leave(state: State, out: Decision, event: NodeGone) -> None:
    node = state.nodes.get(event.name)
    if node is None or node.state != "ready" or node.info.incarnation != event.incarnation:
        return
    for job in _jobs_on(state, event.name):
        for attempt in job.live:
            here = [rank for rank in attempt.ranks if rank.node == event.name]
            uploading = here and checkpoints.abandon_uploads(attempt, event.name)
            if uploading or any(not rank.status.has_ended for rank in here):
                message = f"node {event.name} is gone: {event.reason}"
                attempts.record_failure(attempt, Failure("node", "NodeLost", message, node=event.name))
            for rank in here:
                attempts.release(state, out, rank, rank.status.after_node_loss())
    for entry in index.of(state).snapshots_on.get(event.name, {}).values():
        memory_snapshots.forget_node(out, entry.job, event.name)
    # A closed node is remembered, so that it is still closed when it comes back.
    node.state, node.reason, node.since = "lost" if node.closure else event.state, event.reason, out.now
    _changed(state, out, node)
    out.writes.append(ClearOrders(event.incarnation))
    if node.state == "left":  # A lost node stays listed, until `NodeForgotten` comes for it.
        forget(state, out, event.name)


def _changed(state: State, out: Decision, node: Node) -> None:
    changes.mark_node_dirty(state, out, node)
    state.replan = True
    for job in _jobs_on(state, node.info.name):
        changes.mark_dirty(state, out, job)


def _jobs_on(state: State, name: str) -> list[Job]:
    tables = index.of(state)
    return [entry.job for entry in (tables.on_node.get(name, {}) | tables.snapshots_on.get(name, {})).values()]
