"""What Hypothesis chooses: the nodes, the jobs, the faults, and a seed for everything smaller."""

from dataclasses import dataclass

from hypothesis import strategies as st

from fleet.model.spec import Function, JobSpec

ALIGNED = ("sharded", "rank 0 saves", "rank 0 reports", "complete", "mixed", "folder")
"""Ways to checkpoint that are correct, so that a job that succeeds must have its last checkpoint."""

STYLES = (*ALIGNED, "one shard skipped", "late starter", "none")

FAULTS = (
    *("kill node", "restart node", "stop node", "freeze node", "cut node off", "deafen node", "replay events"),
    *("crash before commit", "crash before send", "depose leader"),
    *("fail rank", "fail setup", "stall rank", "hang rank"),
    *("storage outage", "slow storage", "damage checkpoint"),
    *("cancel", "pause", "resume"),
)


@dataclass(frozen=True)
class Machine:
    cpus: int
    gpus: int


@dataclass(frozen=True)
class Work:
    at: int
    workers: int
    cpus: float
    gpus: float
    placement: str
    priority: int
    max_failures: int
    callbacks: bool
    style: str
    steps: int
    step_s: float
    keep: int | None
    score: str | None
    starts_from_another: bool

    def spec(self, start_from):
        function = Function(blob="0" * 64, python="3", callbacks="1" * 64 if self.callbacks else None)
        return JobSpec(
            function=function,
            workers=self.workers,
            cpus_per_worker=self.cpus,
            gpus_per_worker=self.gpus,
            placement=self.placement,
            priority=self.priority,
            max_failures=self.max_failures,
            keep_checkpoints=self.keep,
            checkpoint_score=self.score and "score",
            checkpoint_order=self.score or "max",
            start_from=start_from,
        )

    def fits(self, machines):
        """Whether an idle fleet could run it, worked out without the core."""
        slots = [min(m.cpus // self.cpus, m.gpus // self.gpus if self.gpus else m.cpus / self.cpus) for m in machines]
        room = {"STRICT_PACK": max(slots), "STRICT_SPREAD": sum(map(bool, slots))}.get(self.placement, sum(slots))
        return room >= self.workers


@dataclass(frozen=True)
class Fault:
    kind: str
    after_s: float
    """Since the fault before it."""
    lasts_s: float
    target: int


@dataclass(frozen=True)
class Scenario:
    machines: list[Machine]
    jobs: list[Work]
    faults: list[Fault]
    turbulence: float
    seed: int


def _one(*values):
    return st.sampled_from(values)


_machines = st.builds(Machine, cpus=_one(2, 1, 4), gpus=_one(2, 0, 1))
_jobs = st.builds(
    Work,
    at=st.integers(0, 12),
    workers=_one(2, 1, 3, 4),
    cpus=_one(1, 0.5),
    gpus=_one(0, 0, 0, 0.25, 0.5, 1, 2),
    placement=_one("SPREAD", "PACK", "STRICT_SPREAD", "STRICT_PACK"),
    priority=_one(0, 1),
    max_failures=_one(-1, 0, 1, 3),
    callbacks=st.booleans(),
    style=_one(*STYLES),
    steps=_one(6, 1, 2, 4, 10),
    step_s=_one(1.0, 0.1, 3.0, 12.0),
    keep=_one(1, None, 2),
    score=_one(None, "max", "min"),
    starts_from_another=st.booleans(),
)
_faults = st.builds(
    Fault,
    kind=_one(*FAULTS),
    after_s=_one(1.0, 0.0, 0.3, 2.5, 6.0),
    lasts_s=_one(2.0, 0.1, 6.0, 15.0, 45.0, 150.0),
    target=st.integers(0, 11),
)

scenarios = st.builds(
    Scenario,
    machines=st.lists(_machines, min_size=2, max_size=4),
    jobs=st.lists(_jobs, min_size=1, max_size=6),
    faults=st.lists(_faults, min_size=4, max_size=25),
    turbulence=_one(0.0, 0.05, 0.3),
    seed=st.integers(0, 2**32),
)
