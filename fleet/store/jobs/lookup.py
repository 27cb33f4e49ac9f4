"""Which job a name means to whoever asks."""

from fleet.model import limits
from fleet.model.job_query import JobQuery
from fleet.store import users
from fleet.store.jobs.history import History


def find(history: History, id_or_name: str) -> str:
    """As `History.find`, but a named user's own job of that name comes first, however old it is."""
    found, caller = history.find(id_or_name), users.acting.get()
    if found == id_or_name or not (caller and caller.name) or history.record(found).get("owner") == caller.name:
        return found
    from fleet.store.jobs import search

    query = JobQuery(owner=caller.name, search=id_or_name[: limits.SEARCHED_CHARS])
    own = (each["job"] for each in search.matching(history.redis, history.storage(), query))
    return next((job["id"] for job in own if job["name"] == id_or_name), found)
