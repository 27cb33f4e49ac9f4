"""What a pool's new nodes really offer, which may be less than its file declares. Only a node can show that."""

from collections.abc import Collection
from dataclasses import replace

from fleet.capacity.demand import Need
from fleet.model import resources
from fleet.model.jobs import Job
from fleet.model.nodes import NodeInfo
from fleet.model.state import State

_BELIEVED_S = 3600.0


class Lessons:
    """New jobs get the benefit of the doubt after an hour, since the machines' image or disks may have been mended.

    A job that has been ruled out does not: nothing more is rented for it until a node shows that things have changed.
    """

    def __init__(self, declared: NodeInfo) -> None:
        self._declared = declared
        self._offered = declared, 0.0
        """What the last node to join really offered, and until when that is believed."""
        self._trusts_next = True
        """Whether the next node is believed even if it offers less: it is the first, or the last one did too."""
        self._missing: dict[str, tuple[list[str], float]] = {}
        """The paths that each node has found missing as it tried jobs, and until when that holds for new nodes."""
        self.ruled_out: dict[str, None] = {}
        """The waiting jobs that new nodes have been shown unable to run."""
        self.lacked: list[str] = []
        """The paths that nodes have lately lacked, or lacked when those jobs were ruled out."""

    def note_join(self, info: NodeInfo, now: float) -> None:
        """One node that offers less than those before it may be faulty, so it takes a second to show a change."""
        offered, is_worse = _lesser(self._declared, info), _lesser(self._offered[0], info) != self._offered[0]
        if is_worse and not self._trusts_next:
            self._trusts_next = True
            return
        self._trusts_next = False
        if offered != self._offered[0]:
            self.ruled_out.clear()
        self._offered = offered, now + _BELIEVED_S

    def note_paths(self, info: NodeInfo, now: float) -> None:
        before, _ = self._missing.get(info.name, ([], 0))
        if info.missing_paths != before:
            self._missing[info.name] = list(info.missing_paths), now + _BELIEVED_S
        if not set(before) <= set(info.missing_paths):
            self.ruled_out.clear()

    def rule_out(self, need: Need, new_node: NodeInfo, most_nodes: int) -> list[str]:
        """Returns all the jobs that new nodes could not run. Those that the file alone excludes are judged afresh."""
        unfit, anyway = need.unfit(new_node, most_nodes), set(need.unfit(self._declared, most_nodes))
        self.ruled_out |= dict.fromkeys(job_id for job_id in unfit if job_id not in anyway)
        self.lacked = new_node.missing_paths or (self.lacked if self.ruled_out else [])
        return list(dict.fromkeys([*self.ruled_out, *unfit]))

    def without_ruled_out(self, state: State) -> State:
        jobs = state.jobs
        self.ruled_out = {each: None for each in self.ruled_out if each in jobs and _stays_ruled_out(jobs[each])}
        others = {job_id: job for job_id, job in jobs.items() if job_id not in self.ruled_out}
        return State(others, state.nodes, projects=state.projects)

    def new_node(self, machines: Collection[str], now: float) -> NodeInfo:
        """What a new node is expected to offer."""
        self._missing = {name: each for name, each in self._missing.items() if now < each[1] or name in machines}
        paths = {path for found, until in self._missing.values() if now < until for path in found}
        return replace(self._offered[0] if now < self._offered[1] else self._declared, missing_paths=sorted(paths))


def _stays_ruled_out(job: Job) -> bool:
    """Not if it has left the queue. Nor if it has trained here before, since then only one machine may be at fault."""
    return not (job.attempt or job.halted or any(attempt.has_saved for attempt in job.attempts))


def _lesser(declared: NodeInfo, real: NodeInfo) -> NodeInfo:
    """What a node has of what was declared."""
    amounts = {name: min(amount, real.resources.get(name, 0)) for name, amount in declared.resources.items()}
    return replace(
        declared,
        resources=resources.add({}, amounts),
        gpus=declared.gpus[: len(real.gpus)],
        labels=dict(declared.labels.items() & real.labels.items()),
        features=[name for name in declared.features if name in real.features],
        lacks=sorted({*declared.lacks, *real.lacks}),
        mount_roots=real.mount_roots if declared.mount_roots else {},
    )
