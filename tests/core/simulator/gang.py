"""What an attempt's processes do among themselves, as in `fleet.train.torch.recovery`."""


class Gang:
    """The processes have no timeouts, so a job ends only if the coordinator sees every failure through."""

    def __init__(self, size):
        self._size = size
        self.members = {}
        """The newest process that has started for each rank."""
        self.holders = {}
        """The last process that had each rank's state."""
        self.is_broken = False
        """It has lost a process, so that its peers' collectives fail."""
        self.generation = 0
        """That of its process group."""

    @property
    def has_started(self):
        return len(self.members) == self._size

    def add(self, run):
        if run.rank not in self.members or self.members[run.rank].generation < run.generation:
            self.members[run.rank] = run
        if not run.generation:
            self.holders[run.rank] = run

    def lose(self, run):
        self.is_broken |= self.members.get(run.rank) is run

    def hear_of(self, generation):
        self.is_broken |= generation > self.generation

    def can_meet(self, attempt):
        """Whether each rank of this plan has its process, and has heard of the plan."""
        return self.has_started and all(
            run.is_healthy
            and (run.generation, run.attempt.plan.attempt.generation)
            == (attempt.generation_of(rank), attempt.generation)
            for rank, run in self.members.items()
        )

    def meet(self, generation):
        self.generation, self.is_broken = generation, False
        for rank, run in self.members.items():
            run.recover(self.holders[rank])
        self.holders = dict(self.members)
