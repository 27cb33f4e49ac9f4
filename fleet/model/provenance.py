"""Where a job came from. None of it affects what the job runs, or which named run it continues."""

from dataclasses import dataclass


@dataclass(slots=True, frozen=True)
class GitState:
    commit: str | None
    """None in a repository that has no commit yet."""
    dirty: bool | None
    """Whether `git status` lists anything. None if Git did not say in time."""


@dataclass(slots=True, frozen=True)
class Parent:
    """The attempt of another job that waits for this one. This one is cancelled if that attempt ends first."""

    job_id: str
    attempt: int


@dataclass(slots=True, frozen=True)
class Provenance:
    """What a submitter says of a job's source. The owner is not part of it, since the backend decides that."""

    git: GitState | None = None
    patch: bytes = b""
    """The uncommitted changes that may be stored."""
    rerun_of: str | None = None
    """The id of the job that this one repeats."""
    parent: Parent | None = None
