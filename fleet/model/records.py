"""Jobs and nodes as clients read them: the JSON of the dataclasses `Job` and `Node`, which document each field.

These are plain dicts, so reading one does not import pydantic. Only the fields that clients use are listed, and those
that the first release did not store are `NotRequired`.
"""

from typing import Any, NotRequired, TypedDict


class FailureRecord(TypedDict):
    kind: str
    type: str
    message: str
    traceback: str
    rank: int | None
    node: str | None
    exit_code: int | None
    pickled: str | None
    echoed: bool


def shown_failure(failure: FailureRecord | None) -> dict[str, Any] | None:
    """The fields that `--json` and the Python API show."""
    shown = ("rank", "node", "type", "message", "traceback", "exit_code")
    return {name: dict(failure)[name] for name in shown} if failure else None


class RankRecord(TypedDict):
    node: str
    resources: dict[str, int]
    gpus: list[int]
    state: str
    pid: int | None
    exit_code: int | None
    interrupted: bool
    helper: bool


class AttemptRecord(TypedDict):
    number: int
    ranks: list[RankRecord]
    started_at: float
    ended_at: float | None
    resume_from: dict[str, Any] | None
    resumed: bool
    stall: dict[str, Any] | None
    failures: list[FailureRecord]
    reads_hidden: NotRequired[bool]
    yielded: NotRequired[dict[str, str] | None]
    size: NotRequired[int | None]
    recovery: NotRequired[dict[str, Any] | None]


class GitRecord(TypedDict):
    commit: str | None
    dirty: bool | None


class JobRecord(TypedDict):
    id: str
    spec: Any
    """A `JobSpec`'s JSON, or None for a job that was rejected."""
    home: str
    root: str
    submitted_at: float
    finished_at: float | None
    state: str
    reason: str
    outcome: str | None
    paused: bool
    attempts: list[AttemptRecord]
    driver: AttemptRecord | None
    error: FailureRecord | None
    failures: int
    sequence: int
    warnings: list[str]
    result_from: NotRequired[str | None]
    features: NotRequired[list[str]]
    snapshots: NotRequired[dict[str, Any] | None]
    awaiting: NotRequired[list[str]]
    owner: NotRequired[str | None]
    tags: NotRequired[dict[str, str]]
    git: NotRequired[GitRecord | None]
    rerun_of: NotRequired[str | None]
    image_digest: NotRequired[str | None]


class NodeRecord(TypedDict):
    info: dict[str, Any]
    state: str
    reason: str
    since: float
    used: dict[str, int]
    gpu_used: list[int]
    tasks: int
    closure: NotRequired[dict[str, Any] | None]
    trouble: NotRequired[str]
