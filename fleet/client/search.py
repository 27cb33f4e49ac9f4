"""Questions about the whole history: which jobs match, and what they have used."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from fleet.client import connection, views
from fleet.client.backend import Backend
from fleet.model import metric_names
from fleet.model.errors import SpecError
from fleet.model.job_query import JobQuery


def find_jobs(
    *,
    mine: bool = False,
    owner: str | None = None,
    state: str | Sequence[str] = (),
    tags: Mapping[str, object] | None = None,
    search: str | None = None,
    rank_by: str | None = None,
    limit: int | None = None,
) -> list[dict[str, Any]]:
    """The jobs that meet every condition, newest first and without trials, as `fleet jobs --json` shows them.

    `rank_by` is a metric, which `:min` or `:max` may follow. The best job then comes first, and each has a `value`.
    """
    if mine and owner is not None:
        raise SpecError("choose one of mine and owner")
    for name, text in (("owner", owner), ("search", search), ("rank_by", rank_by)):
        if text is not None and not (isinstance(text, str) and text.strip()):
            raise SpecError(f"{name} should be text, and cannot be empty (got {text!r})")
    if not isinstance(tags or {}, Mapping):
        raise SpecError(f"tags should be a mapping of keys to values (got {tags!r})")
    query = JobQuery(
        owner,
        [state] if isinstance(state, str) else list(state),
        {key: str(value) for key, value in (tags or {}).items()},
        search or "",
        limit=limit,
    )
    if rank_by:
        metric, mode = ranking(rank_by)
        query = replace(query, metric=metric, mode=mode)
    backend = connection.current()
    if mine:
        if (user := backend.user()) is None:
            raise SpecError("this job has no owner, so none of the fleet's jobs is its own; give an owner's name")
        query = replace(query, owner=user)
    return matching(backend, query)


def matching(backend: Backend, query: JobQuery) -> list[dict[str, Any]]:
    if not backend.info().stopped:
        return backend.search(query)
    # A stopped fleet's running jobs are shown as queued, so that is how they are found.
    stored = [each for each in query.states if each != "running"] + ["running"] * ("queued" in query.states)
    if query.states and not stored:
        return []
    return [views.mark_if_stopped(job, True) for job in backend.search(replace(query, states=stored))]


def usage(since: str | None = None) -> list[dict[str, Any]]:
    """What `fleet usage --json` prints. `since` is an age, such as "30d". Jobs that ended earlier are left out."""
    if since is None:
        return connection.current().usage(0.0)
    from fleet.model.fields import age_seconds

    return connection.current().usage(time.time() - age_seconds("since", str(since)))


def ranking(rank_by: str) -> tuple[str, Literal["min", "max"]]:
    """The metric, and which end of it is best."""
    metric, _, mode = rank_by.rpartition(":")
    if metric and mode in ("min", "max"):
        return metric, "min" if mode == "min" else "max"
    if direction := metric_names.direction(rank_by):
        return rank_by, direction
    shown = rank_by[:100]
    raise SpecError(f"is a lower or a higher {shown!r} better? Rank by {shown}:min or {shown}:max")
