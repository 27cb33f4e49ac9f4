"""The checkpoint or the trial that an experiment's searcher starts from, as a job's `start_from`."""

import re
from pathlib import Path

from fleet.client import connection
from fleet.client.submission import start_from
from fleet.launch.experiment.config import Searcher
from fleet.model.errors import FieldError, SpecError

SOURCE_KEYS = ("source_checkpoint_uuid", "source_trial_id")

_DETERMINEDS_IDS = {
    "source_checkpoint_uuid": re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE),
    "source_trial_id": re.compile(r"\d+"),
}


def source(searcher: Searcher, folder: Path, *, submitting: bool) -> str | None:
    """Either key takes whatever `start_from` does. Unless it is `submitting`, this contacts nothing."""
    given = [(key, value) for key in SOURCE_KEYS if (value := getattr(searcher, key))]
    if not given:
        return None
    (key, value), *others = given
    if others:
        raise FieldError([(("searcher", key), f"give one of searcher.{key} and searcher.{others[0][0]}")])
    start: str = start_from.normalize(value, folder)
    if isinstance(start, start_from.JobReference) and _DETERMINEDS_IDS[key].fullmatch(start):
        problem = (
            f"searcher.{key}: {value} is an id of Determined's, which Fleet cannot look up; download that checkpoint "
            "and give its folder here, or give the id of one of this fleet's jobs or checkpoints"
        )
        raise FieldError([(("searcher", key), problem)])
    if submitting:
        try:
            connection.current().resolve_start(start)
        except SpecError as error:
            raise FieldError([(("searcher", key), f"searcher.{key}: {error}")]) from None
    return start
