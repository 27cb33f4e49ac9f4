"""An experiment's searcher, as a job file's `sweep` and `start_from`."""

import math
import re
from pathlib import Path
from typing import Any

from fleet.client import connection
from fleet.client.submission import start_from
from fleet.launch import determined_ids
from fleet.launch.experiment.config import Config, Searcher, Warnings
from fleet.model.errors import FieldError, SpecError

_SOURCE_IDS = {
    "source_checkpoint_uuid": re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE),
    "source_trial_id": re.compile(r"\d+"),
}
"""The keys that name a starting point, and the form of Determined's own ids for each."""
_COMMON = {"name", "metric", "smaller_is_better", "max_length", "max_time", "time_metric", *_SOURCE_IDS}
_HALVING = {"max_trials", "max_concurrent_trials", "divisor", "stop_once"}
_OWN_KEYS = {
    "single": set(),
    "random": {"max_trials", "max_concurrent_trials"},
    "grid": {"max_concurrent_trials"},
    "async_halving": {*_HALVING, "num_rungs"},
    "adaptive_asha": {*_HALVING, "max_rungs", "bracket_rungs", "mode"},
}


def section(config: Config, space: dict[str, Any], seed: int | None, warnings: Warnings) -> dict[str, Any] | None:
    """Returns None for `single`, which is a plain job."""
    searcher, slots = config.searcher, config.resources
    for key in sorted(searcher.model_fields_set - _COMMON - _OWN_KEYS[searcher.name]):
        warnings.append((("searcher", key), f"the searcher {searcher.name} has no use for it"))
    if slots.max_slots and slots.max_slots < slots.slots_per_trial:
        raise FieldError([(("resources", "max_slots"), "resources.max_slots is less than slots_per_trial")])
    if searcher.name == "single":
        return None
    _require(searcher, "metric", *{"max_trials", "num_rungs"} & _OWN_KEYS[searcher.name])
    limits = [searcher.max_concurrent_trials, (slots.max_slots or 0) // max(1, slots.slots_per_trial)]
    return {
        "space": space,
        "metric": searcher.metric,
        "mode": "min" if searcher.smaller_is_better else "max",
        "num_samples": 1 if searcher.name == "grid" else searcher.max_trials,
        "max_concurrent_trials": min(filter(None, limits), default=None),
        "searcher": {"type": "random", "random_state": seed},
        "scheduler": _scheduler(searcher, warnings) if "divisor" in _OWN_KEYS[searcher.name] else None,
    }


def starting_point(config: Config, folder: Path, *, submitting: bool) -> str | None:
    """Either key takes whatever `start_from` does. Unless it is `submitting`, this contacts nothing."""
    given = [(key, value) for key in _SOURCE_IDS if (value := getattr(config.searcher, key))]
    if not given:
        return None
    (key, value), *others = given
    if others:
        raise FieldError([(("searcher", key), f"give one of searcher.{key} and searcher.{others[0][0]}")])
    start: str = start_from.normalize(value, folder)
    if isinstance(start, start_from.JobReference) and _SOURCE_IDS[key].fullmatch(start):
        storage = config.checkpoint_storage.model_dump()
        if found := determined_ids.starting_point(start, storage, folder, submitting=submitting):
            return found
        problem = (
            f"searcher.{key}: {value} is an id of Determined's, which Fleet cannot look up; name the storage that has "
            "it in checkpoint_storage, download it and give its folder here, or give the id of one of this fleet's jobs"
        )
        raise FieldError([(("searcher", key), problem)])
    if submitting:
        try:
            connection.current().resolve_start(start)
        except SpecError as error:
            raise FieldError([(("searcher", key), f"searcher.{key}: {error}")]) from None
    return start


def _scheduler(searcher: Searcher, warnings: Warnings) -> dict[str, Any]:
    if searcher.max_time or not searcher.max_length:
        _require(searcher, "max_time", "time_metric")
        unit, longest = searcher.time_metric, searcher.max_time or 1
    else:
        ((unit, longest),) = searcher.max_length.items()
    brackets = _brackets(searcher, longest)
    if brackets != list(range(brackets[0], brackets[0] + len(brackets))):
        warnings.append((("searcher", "bracket_rungs"), "every count of rungs between the least and the most is used"))
    # The last rung is the end, so n rungs make n - 1 cuts.
    return {
        "type": "asha",
        "time_attr": unit,
        "max_t": longest,
        "grace_period": longest / searcher.divisor ** (brackets[-1] - 1),
        "reduction_factor": searcher.divisor,
        "brackets": brackets[-1] - brackets[0] + 1,
        # Determined promoted paused trials for as long as it had max_length, and stopped them once it had max_time.
        "promote": not (bool(searcher.max_time) if searcher.stop_once is None else searcher.stop_once),
    }


def _brackets(searcher: Searcher, longest: int) -> list[int]:
    """The number of rungs in each bracket, in rising order."""
    if searcher.name == "async_halving":
        return [searcher.num_rungs or 1]
    if searcher.bracket_rungs:
        return sorted(set(searcher.bracket_rungs))
    supported = math.floor(math.log(min(longest, searcher.max_trials or 1), searcher.divisor) + 1e-9) + 1
    most = min(searcher.max_rungs, supported)
    least = {"aggressive": most, "standard": (most + 1) // 2, "conservative": 1}[searcher.mode]
    return list(range(least, most + 1))


def _require(searcher: Searcher, *keys: str) -> None:
    if missing := sorted(key for key in keys if getattr(searcher, key) is None):
        instead = ", or max_length" if "max_time" in missing else ""
        raise FieldError([(("searcher",), f"the searcher {searcher.name} needs {' and '.join(missing)}{instead}")])
