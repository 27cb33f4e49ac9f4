"""The whole state of a sweep's policy, which a snapshot stores as a pickle."""

from collections import deque
from dataclasses import dataclass, field

from fleet.system import pickles
from fleet.tune.engine.definition import Algorithms
from fleet.tune.engine.trial_set import Command, TrialSet
from fleet.tune.experiment import Trial


@dataclass
class SweepState(pickles.RenamedAttributes):
    algorithms: Algorithms
    trial_set: TrialSet = field(default_factory=TrialSet)
    jobs: dict[str, Trial] = field(default_factory=dict)
    """Trials' unfinished jobs, by id."""
    active: dict[str, Trial] = field(default_factory=dict)
    """The jobs that hold resources or are queued for some."""
    backlog: deque[Trial] = field(default_factory=deque)
    """Trials that are to be given a job."""
    trial_prefix: str = ""
    job_prefix: str = ""
    """New each time the sweep is restored, so that no job's id is used twice."""
    runs: int = 0
    """How many jobs have run the sweep, counting this one."""
    restoring: bool = False
    paused: bool = False
    ending: bool = False
    """The sweep's job is ending, and its trials with it. A restore decides what becomes of them."""
    exhausted: bool = False
    """No more trials will be made."""
    finished: bool = False
    aborted: Command | None = None
    searcher_lacks_history: bool = False
    """A new searcher could not be told of some earlier trials."""
    steps: int = 0
    idle_steps: int = 0
    """Steps in which nothing happened. Callbacks are called for them, but the journal does not record them."""
    clock: float | None = None
    elapsed_s: float = 0.0
    """How long the sweep has run, without the time that it spent paused or waiting to be restored."""
    reported: set[str] = field(default_factory=set)
    """The metrics and counters that the sweep uses, and that some result has had."""
    warned: set[str] = field(default_factory=set)
