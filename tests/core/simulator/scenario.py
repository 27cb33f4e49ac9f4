"""What Hypothesis chooses: the nodes, the jobs, the faults, and a seed for everything smaller."""

from dataclasses import dataclass
from functools import partial

from hypothesis import strategies as st

from fleet.model import resources
from fleet.model.spec import DEFAULT, Function, JobSpec
from fleet.model.state import Project

ALIGNED = ("sharded", "rank 0 saves", "rank 0 reports", "complete", "mixed", "folder")
"""Ways to checkpoint that are correct, so that a job that succeeds must have its last checkpoint."""

STYLES = (*ALIGNED, "one shard skipped", "late starter", "none")

TRAPS = ("fail replacement", "fail replacement's setup", "fail recovery", "fail after a recovery")
"""Each fails a rank, and then spoils the next recovery."""

FAULTS = (
    *("kill node", "restart node", "stop node", "freeze node", "cut node off", "deafen node", "replay events"),
    *("crash before commit", "crash before send", "depose leader"),
    *("fail rank", "fail setup", "stall rank", "hang rank", "abort rank"),
    *("storage outage", "slow storage", "damage checkpoint", "lose file", "unmount", "fill disk"),
    *("cancel", "pause", "resume"),
    *("drain node", "drain node by a deadline", "sicken node", "change priority", "change terms"),
)

PROJECTS = ("default", "vision", "speech")


@dataclass(frozen=True)
class Machine:
    cpus: int
    gpus: int
    pool: str
    bad: bool
    """Until the faults stop, every rank that starts there fails."""
    old: bool
    """It runs the first release, which has none of the features."""


@dataclass(frozen=True)
class Terms:
    weight: float
    quota: dict[str, int]
    limit: dict[str, int]

    def of(self, project):
        return Project(project, DEFAULT, self.weight, resources.to_units(self.quota), resources.to_units(self.limit))


@dataclass(frozen=True)
class Work:
    at: int
    workers: int
    cpus: float
    gpus: float
    placement: str
    in_pairs: bool
    """Each node gets two ranks, if the rest of the spec allows that."""
    priority: int
    max_failures: int
    callbacks: bool
    style: str
    steps: int
    step_s: float
    keep: int | None
    score: str | None
    starts_from_another: bool
    pool: str
    project: str
    preemptible: bool
    elastic: bool
    time_limit_s: float | None
    after: int | None
    """Picks one of the jobs that were submitted earlier."""
    waits_with: str
    """The key of the spec that names that job."""
    gives_up: bool
    resumes: bool
    """Otherwise it ignores the checkpoint that it is offered."""
    huge: bool
    """Each attempt's first upload takes minutes."""
    recovery: str | None
    """Whether the program makes a `Recoverable`, and if so whether it is "offered" or has an "obstacle"."""

    @property
    def least(self):
        return (self.workers + 2) // 3 if self.elastic else self.workers

    @property
    def per_node(self):
        return (
            2 if self.in_pairs and self.workers % 2 == self.least % 2 == 0 and "STRICT" not in self.placement else None
        )

    def spec(self, start_from, after):
        function = Function(blob="0" * 64, python="3", callbacks="1" * 64 if self.callbacks else None)
        return JobSpec(
            function=function,
            workers=self.workers,
            workers_per_node=self.per_node,
            cpus_per_worker=self.cpus,
            gpus_per_worker=self.gpus,
            placement=self.placement,
            priority=self.priority,
            max_failures=self.max_failures,
            keep_checkpoints=self.keep,
            checkpoint_score=self.score and "score",
            checkpoint_order=self.score or "max",
            start_from=start_from,
            min_workers=self.least if self.elastic else None,
            pool=self.pool,
            project=self.project,
            preemptible=self.preemptible,
            time_limit_s=self.time_limit_s,
            **{self.waits_with: after},
            if_unplaceable="fail" if self.gives_up else None,
        )

    def fits(self, machines, limit):
        """Whether an idle fleet could run it, worked out without the core."""
        if self.least * self.cpus > limit.get("CPU", 99) or self.least * self.gpus > limit.get("GPU", 99):
            return False
        machines = [machine for machine in machines if machine.pool == self.pool]
        slots = [min(m.cpus // self.cpus, m.gpus // self.gpus if self.gpus else m.cpus / self.cpus) for m in machines]
        if self.per_node:  # A worker of the first release would refuse the key.
            slots = [2 * (count >= 2 and not machine.old) for count, machine in zip(slots, machines, strict=True)]
        room = {"STRICT_PACK": max(slots, default=0), "STRICT_SPREAD": sum(map(bool, slots))}
        return room.get(self.placement, sum(slots)) >= self.least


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
    terms: list[Terms]
    """The terms of each project, in the default pool."""
    jobs: list[Work]
    faults: list[Fault]
    turbulence: float
    seed: int


def _one(*values):
    return st.sampled_from(values)


_pools = _one(*[DEFAULT] * 7, "other")
_machines = partial(
    st.builds,
    Machine,
    cpus=_one(2, 1, 4),
    gpus=_one(2, 0, 1),
    pool=_pools,
    bad=_one(*[False] * 7, True),
    old=_one(False, False, True),
)
_terms = st.builds(
    Terms,
    weight=_one(1.0, 3.0),
    quota=_one({}, {}, {"CPU": 1}, {"CPU": 2}, {"GPU": 1}, {"CPU": 3, "GPU": 2}),
    limit=_one({}, {}, {}, {"CPU": 3}, {"GPU": 2}),
)
_jobs = partial(
    st.builds,
    Work,
    at=st.integers(0, 12),
    workers=_one(2, 1, 3, 4),
    cpus=_one(1, 0.5),
    gpus=_one(0, 0, 0, 0.25, 0.5, 1, 2),
    placement=_one("SPREAD", "PACK", "STRICT_SPREAD", "STRICT_PACK"),
    in_pairs=_one(False, False, True),
    priority=_one(0, 0, 1, 2),
    max_failures=_one(-1, 0, 1, 3),
    callbacks=st.booleans(),
    style=_one(*STYLES),
    steps=_one(6, 1, 2, 4, 10),
    step_s=_one(1.0, 0.1, 3.0, 12.0),
    keep=_one(1, None, 2),
    score=_one(None, "max", "min"),
    starts_from_another=st.booleans(),
    pool=_pools,
    project=_one(*PROJECTS),
    preemptible=_one(True, True, True, False),
    elastic=_one(False, False, True),
    time_limit_s=_one(None, None, None, 10.0, 60.0, 2000.0),
    after=_one(None, None, None, None, 0, 1),
    waits_with=_one("after", "after", "after_any", "after_failure"),
    gives_up=_one(False, False, False, True),
    resumes=_one(True, True, False),
    huge=_one(*[False] * 7, True),
    recovery=_one(None, None, "offered", "obstacle"),
)
_faults = partial(
    st.builds,
    Fault,
    kind=_one(*FAULTS),
    after_s=_one(1.0, 0.0, 0.3, 2.5, 6.0),
    lasts_s=_one(2.0, 0.1, 6.0, 15.0, 45.0, 150.0),
    target=st.integers(0, 11),
)

_scenarios = partial(
    st.builds,
    Scenario,
    machines=st.lists(_machines(), min_size=2, max_size=4),
    terms=st.lists(_terms, min_size=len(PROJECTS), max_size=len(PROJECTS)),
    jobs=st.lists(_jobs(), min_size=2, max_size=8),
    faults=st.lists(_faults(), min_size=4, max_size=25),
    turbulence=_one(0.0, 0.05, 0.3),
    seed=st.integers(0, 2**32),
)

scenarios = _scenarios()

_long_recoverable_jobs = _jobs(
    at=st.integers(0, 2),
    workers=_one(3, 2, 4),
    gpus=_one(0, 0, 0.5, 1),
    max_failures=_one(-1, -1, 1, 3),
    steps=_one(20, 10),
    step_s=_one(1.0, 2.0),
    pool=st.just(DEFAULT),
    time_limit_s=_one(None, None, None, 60.0),
    after=st.none(),
    recovery=st.just("offered"),
)
_LOSSES = ("fail rank", "kill node", "restart node", "hang rank", "freeze node", "cut node off", "abort rank", *TRAPS)

recoveries = _scenarios(
    machines=st.lists(_machines(cpus=_one(2, 4), old=_one(*[False] * 9, True)), min_size=3, max_size=5),
    jobs=st.lists(_long_recoverable_jobs, min_size=1, max_size=3),
    faults=st.lists(
        _faults(kind=_one(*_LOSSES * 3, *FAULTS), after_s=_one(4.0, 0.0, 0.3, 1.0, 7.0)), min_size=6, max_size=16
    ),
)
"""Scenarios in which most faults meet a job that can replace its ranks."""
