"""Keeps a rerun out of the folder that the first job ran in, which has newer code and that job's outputs."""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from fleet.model.errors import SpecError
from fleet.model.records import JobRecord
from fleet.model.spec import JobSpec

_MOST_FILES = 100_000
_REST_OF_PATH = r"""(?![^/\s"':,;&|)])[^\s"':,;&|)]*"""


def with_own_modules(spec: JobSpec, root: Path) -> JobSpec:
    """Where PYTHONPATH leads into the folder, the job's own copy of that place comes first."""
    entries = spec.env.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep)
    places = (Path(os.path.realpath(each)) for each in entries if os.path.isabs(each))
    own = [str(each.relative_to(root)) for each in places if each.is_relative_to(root)]
    path = os.pathsep.join(dict.fromkeys([*own, *entries]))
    return spec.model_copy(update={"env": {**spec.env, "PYTHONPATH": path}}) if own else spec


def with_own_files(command: list[str], root: Path, copied: Collection[str]) -> list[str]:
    """The command, with relative paths to the files that the job gets a copy of."""

    def redirect(found: re.Match[str]) -> str:
        return f"./{os.path.relpath(found[0], root)}" if found[0] in copied else found[0]

    return [re.sub(re.escape(str(root)) + _REST_OF_PATH, redirect, word) for word in command]


def check_paths(record: JobRecord, root: Path, texts: Mapping[str, str]) -> None:
    """Refuse a path into the folder if anything there has changed since the first job was submitted."""
    for where, text in texts.items():
        for path in set(re.findall(re.escape(str(root)) + _REST_OF_PATH, text)):
            if changed := next(_changed(path, record["submitted_at"], time.time()), None):
                raise SpecError(
                    f"cannot rerun job {record['id']}: {where} names {path}, and {changed} has changed since, so the "
                    "rerun could read newer files or overwrite the first job's; set another value, or submit it anew"
                )


def check_function(record: JobRecord, root: Path) -> None:
    """A function is pickled with its file's path and its config's, which cannot be redirected."""
    written = _changed(str(root), record["submitted_at"], record["finished_at"] or time.time())
    storage = f"{record['spec'].get('storage_path')}/"
    if output := next((each for each in written if not (each.endswith(".py") or each.startswith(storage))), None):
        raise SpecError(
            f"cannot rerun job {record['id']}: {output} was written while it ran, and its function may write there "
            "again; run its program again instead"
        )


def _changed(path: str, since: float, until: float) -> Iterator[str]:
    for each in itertools.islice(_files(path), _MOST_FILES):
        with contextlib.suppress(OSError):
            if since < os.stat(each).st_mtime <= until:
                yield each


def _files(path: str) -> Iterator[str]:
    if os.path.isfile(path):
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = [each for each in folders if not each.startswith((".", "__pycache__"))]
        yield from (os.path.join(folder, name) for name in names)
