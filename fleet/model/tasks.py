"""What Fleet keeps of the Celery task that submitted a job, so that it can finish the task when the job ends."""

from dataclasses import dataclass, field


@dataclass(slots=True, frozen=True)
class Task:
    digest: str = ""
    """Identifies the message. Sending the same task again makes a message with another digest."""
    spec_digest: str = ""
    """Identifies the spec as it was sent."""
    canvas: str = "{}"
    """JSON: the signatures that follow the task, under Celery's keys `chain`, `chord`, `callbacks` and `errbacks`."""
    group: str | None = None
    group_index: int | None = None
    chords: list[str] = field(default_factory=list)
    """The group ids of the chords that cannot finish until this task has."""
    root_id: str | None = None
    parent_id: str | None = None
    reply_to: str | None = None
    ignore_result: bool = False
    eta: float | None = None
    expires: float | None = None
