"""Several jobs on one page: their curves overlaid, their last values, and the settings in which they differ."""

from fleet.client import comparison
from fleet.client.backend import Backend
from fleet.client.job import Job
from fleet.model.errors import SpecError
from fleet.server import queries
from fleet.store.documents import Document

_MOST_JOBS = 8
"""Each has a colour of its own."""
_MOST_ROWS = 200
_LONGEST_SETTING = 1000
_DIGESTS = ("code", "function", "git.commit", "git.diff")


def compare(fleet: Backend, ids: list[str], wanted: str) -> Document:
    """It has only the metrics whose names contain `wanted`."""
    if not 2 <= len(ids) <= _MOST_JOBS:
        raise SpecError(f"choose 2 to {_MOST_JOBS} jobs to compare (got {len(ids)}); `fleet compare` takes more")
    # One after another, since another thread would not act as the signed-in user.
    described = [comparison.describe(Job(fleet.find(each), fleet)) for each in ids]
    table = comparison.side_by_side(described)
    curves = [{curve["name"]: curve for curve in each.curves} for each in described]
    names = dict.fromkeys(name for each in curves for name in each)
    overlaid = [{"name": name, "of_jobs": [each.get(name) for each in curves]} for name in names]
    settings = [[name, _shown(name, values)] for name, values in table["settings"].items()]
    metrics = [[name, values] for name, values in table["metrics"].items() if wanted.lower() in name.lower()]
    return {
        "jobs": table["jobs"],
        "settings": settings[:_MOST_ROWS],
        "metrics": metrics[:_MOST_ROWS],
        "rows_left_out": len(settings[_MOST_ROWS:]) + len(metrics[_MOST_ROWS:]),
        **queries.curves(overlaid, wanted),
    }


def _shown(name: str, values: list[object]) -> list[str | None]:
    """People put credentials in `env`, so of those values it shows only which are equal."""
    texts = [None if value is None else queries.as_text(value) for value in values]
    if name.startswith("env."):
        distinct = list(dict.fromkeys(text for text in texts if text is not None))
        return [None if text is None else f"hidden value {distinct.index(text) + 1}" for text in texts]
    if name in _DIGESTS:
        return [text and text[:12] for text in texts]
    return [text and (text if len(text) <= _LONGEST_SETTING else f"{text[:_LONGEST_SETTING]}…") for text in texts]
