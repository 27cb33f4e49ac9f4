"""Picks out the files of a checkpoint folder that a script resumes from, going by their names."""

import functools
import re
from collections.abc import Collection

from fleet.model import limits
from fleet.model.file_names import is_log as is_log
from fleet.model.file_names import is_log_or_metrics as is_log_or_metrics
from fleet.model.file_names import is_progress as is_progress
from fleet.model.file_names import is_settings as is_settings
from fleet.model.file_names import is_state as is_state
from workers.checkpoints.folders import Entries, Entry, leads_outside

NUMBER = re.compile(r"\d+")


def state_files(names: Collection[str]) -> list[str]:
    """Return the files to resume from: those with the names of state, or else all but logs and settings."""
    scripts_own = [name for name in names if "/.fleet-" not in f"/{name}"]
    candidates = [name for name in scripts_own if not (is_log_or_metrics(name) or is_settings(name))]
    return [name for name in candidates if is_state(name)] or candidates


def newest_state(entries: Entries) -> str | None:
    """Return the last file of the latest save. A best model ranks last, since it may be from an earlier step."""
    names = state_files([name for name, entry in entries.items() if entry.link is None])
    return max(names, key=lambda name: (not is_occasional(name), entries[name].modified_ns), default=None)


@functools.lru_cache(maxsize=2 * limits.CHECKPOINT_FILES)
def name_pattern(name: str) -> str:
    """Mask the numbers in a name, so that `step100/model.pt` and `step200/model.pt` have the same pattern."""
    return NUMBER.sub("#", name)


def is_occasional(name: str) -> bool:
    """Whether the file is written only with some saves, as a best model is."""
    return "best" in name.lower()


def is_outside_link(name: str, entry: Entry) -> bool:
    """Whether it is a link to something outside its folder, other than a log."""
    return entry.link is not None and leads_outside(name, entry.link) and not is_log(name)
