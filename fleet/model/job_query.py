"""A question about the whole history of jobs."""

from dataclasses import dataclass, field
from typing import Literal

from fleet.model import limits
from fleet.model.errors import SpecError

STATES = ("queued", "running", "paused", "succeeded", "failed", "cancelled")


@dataclass(frozen=True)
class JobQuery:
    """A job matches if it meets every condition."""

    owner: str | None = None
    states: list[str] = field(default_factory=list)
    """Any of these. If there are none, any state."""
    tags: dict[str, str] = field(default_factory=dict)
    search: str = ""
    """Each of its words must appear in the job's text, in any case."""
    metric: str | None = None
    """Rank the jobs by their last value of this, and leave out those that have none. Otherwise the newest is first."""
    mode: Literal["min", "max"] = "max"
    limit: int | None = None

    def __post_init__(self) -> None:
        for state in self.states:
            if state not in STATES:
                raise SpecError(f"there is no state {str(state)[:60]!r}; choose from {', '.join(STATES)}")
        texts = [self.owner or "", self.search, self.metric or "", *self.tags, *self.tags.values()]
        if not all(isinstance(text, str) for text in texts):
            raise SpecError("an owner, a search, a metric's name, and tags' keys and values should each be text")
        if max(map(len, texts)) > limits.SEARCHED_CHARS or len(self.tags) > limits.TAGS:
            raise SpecError(f"a query may have {limits.TAGS} tags, and texts of {limits.SEARCHED_CHARS} characters")
        if self.limit is not None and (type(self.limit) is not int or not 1 <= self.limit < 2**63):
            raise SpecError(f"limit should be a whole number, 1 or more (got {self.limit!r})")

    @property
    def words(self) -> list[str]:
        return self.search.casefold().split()
