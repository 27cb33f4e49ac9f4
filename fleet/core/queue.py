"""Who goes next: higher priority first, then first come, first served."""

from fleet.core import lifecycle, placement, story
from fleet.model import resources
from fleet.model.commands import Decision
from fleet.model.state import Job, Node, State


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
        if job.outcome is None and (_is_restarting(job) or (job.state == "queued" and job.not_before <= out.now))
    ]
    for job in sorted(waiting, key=lambda job: (-job.wanted.priority, job.sequence)):
        if job.attempt:
            held = {rank.node: job.id for rank in job.attempt.ranks if not rank.lost} | held
            continue
        spec = job.wanted
        shape = repr((spec.bundles()[0], spec.workers, spec.placement, spec.label_selector))
        reason = verdicts.get(shape) or _try(state, out, job, ready, held)
        if reason:
            verdicts[shape] = reason
            story.explain(out, job, reason)


def _is_restarting(job: Job) -> bool:
    return bool(job.attempt and job.attempt.failures and not job.paused)


def _try(state: State, out: Decision, job: Job, ready: list[Node], held: dict[str, str]) -> str | None:
    """Start the job, or say why it waits."""
    spec = job.wanted
    bundles = spec.bundles()
    nodes = [node for node in ready if spec.label_selector.items() <= node.info.labels.items()]
    open_nodes = [node for node in nodes if node.info.name not in held]
    if ranks := placement.place(bundles, placement.rooms(open_nodes, bundles), spec.placement):
        lifecycle.start(state, out, job, ranks)
        return None
    if not ready:
        return "waiting for a node to join"
    need = f"{spec.workers} x ({resources.describe(bundles[0])})"
    emptied = placement.rooms(nodes, bundles, emptied=True)
    if not placement.place(bundles, emptied, spec.placement):
        return f"no present nodes can hold {need}{_constraints(job)}: {_supply(ready)}; waiting for more to join"
    usable = [room.name for room in emptied if any(room.capacity(bundle) for bundle in bundles)]
    ahead = next((held[name] for name in usable if name in held), None)
    for name in usable:
        held.setdefault(name, job.id)
    return f"waiting for {need}" + (f", behind job {ahead}" if ahead else " to be free")


def _constraints(job: Job) -> str:
    spec = job.wanted
    labels = ", ".join(f"{key}={value}" for key, value in spec.label_selector.items())
    return (f" with {spec.placement}" if spec.placement.startswith("STRICT") else "") + (
        f" on nodes labelled {labels}" if labels else ""
    )


def _supply(ready: list[Node]) -> str:
    total: resources.Resources = {}
    for node in ready:
        total = resources.add(total, node.info.resources)
    return f"the fleet has {resources.describe(total)} on {story.count(len(ready), 'node')}"
