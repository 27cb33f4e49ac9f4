"""All that a sweep's policy remembers. A snapshot is this, pickled."""

from collections import deque
from dataclasses import dataclass, field

from fleet.tune.engine.definition import Advisers
from fleet.tune.engine.trial_set import Command, Roster
from fleet.tune.experiment import Trial


@dataclass
class Memory:
    advisers: Advisers
    roster: Roster = field(default_factory=Roster)
    jobs: dict[str, Trial] = field(default_factory=dict)
    """Trials' unfinished jobs, by id."""
    active: dict[str, Trial] = field(default_factory=dict)
    """Those of them that hold resources or are queued for some."""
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
    """Its job is ending, and takes the trials with it. What becomes of them is for a restore to decide."""
    exhausted: bool = False
    """No more trials will be made."""
    finished: bool = False
    aborted: Command | None = None
    untaught: bool = False
    """A new searcher could not be told of some earlier trials."""
    steps: int = 0
    idle_steps: int = 0
    """Those in which nothing happened. Only callbacks hear of them, and the journal does not have them."""
    clock: float | None = None
    elapsed_s: float = 0.0
    """Without the time that it spent paused, or waiting to be restored."""
    reported: set[str] = field(default_factory=set)
    """The names that the sweep goes by and that some result has had."""
    warned: set[str] = field(default_factory=set)
