"""What `fleet check-resume` asks a job's workers to do: record each step, and kill or stop the ranks at set points."""

from fleet.model.fields import Model

ROW_KIND = "drill"
"""The kind of the rows that the workers add to the job's results feed."""


class Position(Model):
    """How far rank 0 has trained, over all of the job's attempts."""

    steps: int = 0
    """Calls of an optimizer's `step`."""
    saves: int = 0
    """Once the job has taken a step, saves with no step between them count as one."""

    def has_reached(self, other: "Position") -> bool:
        return self.steps >= other.steps and self.saves >= other.saves


class Kill(Model):
    after: Position | None = None
    """The first save that reaches this position is committed before the kill.

    None is for a job that shows neither steps nor reports, and is killed soon after any commit."""
    delay: int = 0
    """How many more steps the ranks then take or, in a job without steps, how many more reports they make."""


class ResumeDrill(Model):
    kills: list[Kill] = []
    """One for each attempt, starting with the first."""
    stop: Position | None = None
    """The job is cancelled once the first save that reaches this position is committed."""
