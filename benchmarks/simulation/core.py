"""The real core, with nodes that claim every task at once and run it for exactly its job's time."""

import heapq
import time

from benchmarks.simulation.jobs import GPUS_PER_NODE, Work
from benchmarks.workload import check
from fleet.core import decide
from fleet.model import commands, events, resources
from fleet.model.jobs import Job
from fleet.model.nodes import NodeInfo
from fleet.model.spec import JobSpec, parse_spec
from fleet.model.state import State


def node_info(number: int) -> NodeInfo:
    name, amounts = f"node{number:04d}", resources.to_units({"CPU": 64, "GPU": GPUS_PER_NODE})
    return NodeInfo(name, f"{name}.1", "127.0.0.1", amounts, [f"gpu{n}" for n in range(GPUS_PER_NODE)], warm=True)


def spec_of(gpus: int, limit_s: float | None = None) -> JobSpec:
    return parse_spec({"command": ["train"], "workers": gpus, "gpus_per_worker": 1, "time_limit_s": limit_s})


class Simulation:
    def __init__(self, work: list[Work], nodes: int) -> None:
        self._work, self._nodes = work, nodes
        self._jobs = [Job(str(n), spec_of(w.gpus, w.limit_s), "/s", "/s", f"/s/{n}", 0) for n, w in enumerate(work)]
        self._state, self._now, self._steps = State(), 0.0, 0
        self._starts: dict[int, float] = {}
        self._ends: list[tuple[float, int]] = []
        self._busy: set[tuple[str, int]] = set()
        self.cpu_s, self.completions = 0.0, 0
        """The core's time, and the jobs that ended, from when the fleet was first full until no job waited."""

    def run(self) -> list[float]:
        """When each job starts."""
        self._settle([*(events.NodeJoined(node_info(n)) for n in range(self._nodes))])
        self._settle([*map(events.Submitted, self._jobs)])
        while self._ends:
            due, batch = min(self._state.due.values(), default=float("inf")), []
            if due < self._ends[0][0]:
                self._now = due
            else:
                self._now, number = heapq.heappop(self._ends)
                batch = self._end(self._jobs[number])
            waiting = len(self._starts) < len(self._jobs)
            cpu_s = self._settle(batch)
            if waiting:
                self.cpu_s, self.completions = self.cpu_s + cpu_s, self.completions + bool(batch)
        ran = sum(job.state == "succeeded" and len(job.attempts) == 1 for job in self._jobs)
        check(ran == len(self._jobs), f"of {len(self._jobs)} jobs, {ran} succeeded in one attempt")
        return [self._starts[number] for number in range(len(self._jobs))]

    def _settle(self, batch: list[events.Event]) -> float:
        """Tell the core of these, and of the claims that follow. Returns its CPU time."""
        cpu_s = 0.0
        while True:
            self._steps += 1
            decision, began = commands.Decision(self._now, str(self._steps)), time.process_time()
            for event in (*batch, events.Tick(drained=True)):
                decide(self._state, event, decision)
            cpu_s += time.process_time() - began
            batch = [self._claim(send) for send in decision.sends if isinstance(send, commands.StartRank)]
            if not (batch or self._state.replan):
                return cpu_s

    def _claim(self, task: commands.StartRank) -> events.Event:
        number = int(task.job_id)
        ranks, work = self._jobs[number].attempts[-1].ranks, self._work[number]
        if task.rank == 0:
            check(number not in self._starts and len(ranks) == work.gpus, f"job {number} started twice, or in part")
            self._starts[number] = self._now
            heapq.heappush(self._ends, (self._now + work.run_s, number))
        (gpu,) = ranks[task.rank].gpus
        check(0 <= gpu < GPUS_PER_NODE and (task.node, gpu) not in self._busy, f"{task.node} is overbooked")
        self._busy.add((task.node, gpu))
        return events.RankClaimed(task.job_id, task.token, task.rank)

    def _end(self, job: Job) -> list[events.Event]:
        attempt = job.attempts[-1]
        check(attempt.order.stop is None, f"job {job.id} was told to stop")
        self._busy -= {(rank.node, rank.gpus[0]) for rank in attempt.ranks}
        return [events.RankExited(job.id, attempt.token, rank, 0, 0) for rank in range(len(attempt.ranks))]
