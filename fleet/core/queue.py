"""Who goes next: higher priority first, then first come, first served."""

import operator

from fleet.core import lifecycle, placement, story, sweeps
from fleet.model.commands import Decision
from fleet.model.spec import Gang
from fleet.model.state import Job, Node, State

_GANG = operator.attrgetter(*Gang.model_fields)


def admit(state: State, out: Decision) -> None:
    """Start every job that can start.

    A job that has to wait holds the nodes that it could use against the jobs behind it, so small jobs
    never starve a large one. A job that no present node could ever run holds nothing. A job whose
    attempt is failing holds its own nodes, so that it does not lose its place rank by rank.
    """
    state.replan = False
    for job in state.jobs.values():
        lifecycle.start_driver(state, out, job)
    ready = [node for node in state.nodes.values() if node.open]
    held: dict[str, str] = {}
    verdicts: dict[str, str] = {}
    waiting = [
        job
        for job in state.jobs.values()
        if job.outcome is None
        and not job.wanted.sweep
        and (_is_restarting(job) or (job.state == "queued" and job.not_before <= out.now))
    ]
    for job in sorted(waiting, key=lambda job: (-job.wanted.priority, job.sequence)):
        if job.attempt:
            held = {rank.node: job.id for rank in job.attempt.ranks if not rank.lost} | held
            continue
        shape = repr(_GANG(job.wanted))
        reason = verdicts.get(shape) or _try(state, out, job, ready, held)
        if reason:
            verdicts[shape] = reason
            story.explain(out, job, reason)


def _is_restarting(job: Job) -> bool:
    return bool(job.attempt and job.attempt.failures and not job.halted)


def _try(state: State, out: Decision, job: Job, ready: list[Node], held: dict[str, str]) -> str | None:
    """Start the job, or say why it waits."""
    spec = job.wanted
    bundles = spec.bundles()
    nodes = placement.selected(ready, spec)
    open_nodes = [node for node in nodes if node.info.name not in held]
    if ranks := placement.place(bundles, placement.rooms(open_nodes, bundles), spec.placement):
        lifecycle.start(state, out, job, ranks)
        return None
    if not ready:
        return "waiting for a node to join"
    emptied = placement.rooms(nodes, bundles, emptied=True)
    if not placement.place(bundles, emptied, spec.placement):
        reason = f"no present nodes can hold {story.shortfall(spec, ready)}; waiting for more to join"
        sweeps.warn(state, out, job, reason)
        return reason
    usable = [room.name for room in emptied if any(room.capacity(bundle) for bundle in bundles)]
    ahead = next((held[name] for name in usable if name in held), None)
    for name in usable:
        held.setdefault(name, job.id)
    return f"waiting for {story.need(spec)}" + (f", behind job {ahead}" if ahead else " to be free")
