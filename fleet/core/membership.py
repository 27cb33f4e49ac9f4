"""Nodes coming and going."""

from fleet.core import attempts, checkpoints, story
from fleet.model.commands import Decision, Dismiss
from fleet.model.events import NodeGone
from fleet.model.state import Failure, Node, NodeInfo, State

_SHOWN_LOST_S = 24 * 3600


def join(state: State, out: Decision, info: NodeInfo) -> None:
    node = state.nodes.get(info.name)
    if node and node.state == "ready" and node.info.incarnation == info.incarnation:
        node.info = info
    else:
        if node:
            leave(state, out, NodeGone(info.name, node.info.incarnation, "lost", "its worker restarted"))
        node = state.nodes[info.name] = Node(info, since=out.now, gpu_used=[0] * len(info.gpus))
    out.nodes[info.name] = node
    state.replan = True


def leave(state: State, out: Decision, event: NodeGone) -> None:
    node = state.nodes.get(event.name)
    if node is None or node.state != "ready" or node.info.incarnation != event.incarnation:
        return
    for job in state.jobs.values():
        for attempt in job.live:
            here = [(number, rank) for number, rank in enumerate(attempt.ranks) if rank.node == event.name]
            if not here:
                continue
            running = [number for number, rank in here if rank.state != "exited"]
            uploading = checkpoints.abandon_uploads(attempt, event.name)
            if running or uploading:
                message = f"node {event.name} is gone: {event.reason}"
                attempts.record_failure(attempt, Failure("node", "NodeLost", message, node=event.name))
            for _, rank in here:
                rank.lost = True
                rank.interrupted |= rank.state != "exited"
                attempts.release(state, out, rank)
            story.touch(state, out, job)
    node.state, node.reason, node.since = event.state, event.reason, out.now
    out.nodes[event.name] = node
    out.writes.append(Dismiss(event.incarnation))
    # A lost node stays on show for a day; one that said goodbye does not.
    for other in list(state.nodes.values()):
        if other.state == "left" or (other.state == "lost" and out.now - other.since > _SHOWN_LOST_S):
            other.state = "left"
            out.nodes[other.info.name] = state.nodes.pop(other.info.name)
    state.replan = True
