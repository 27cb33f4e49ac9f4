"""Finds the checkpoints that a job names, wherever it names them, so that nothing deletes them before it has ended.

They are known by their ids, which are the same through any mount point or link.
"""

import re
from collections.abc import Iterable

from fleet.model import layout, params
from fleet.model.spec import JobSpec

# Before Python 3.13, a pickled pathlib.Path has two opcodes and a length between its parts, in place of the slash.
_IN_PATH = re.compile(rb"checkpoints(?:/+|\x94\x8c.)(%b)" % layout.CHECKPOINT_ID.pattern.encode(), re.DOTALL)


def in_bytes(data: bytes) -> set[str]:
    """The bytes may be a pickle, which is searched and not loaded."""
    return {found[1].decode() for found in _IN_PATH.finditer(data)}


def in_texts(texts: Iterable[str | None]) -> set[str]:
    return in_bytes("\0".join(filter(None, texts)).encode(errors="replace"))


def in_spec(spec: JobSpec) -> set[str]:
    section = spec.sweep.section if spec.sweep else None
    texts = [spec.start_from, spec.working_dir, params.as_json(spec), section]
    return in_texts([*texts, *(spec.command or ()), *spec.env.values()])


def words(spec: JobSpec) -> list[str]:
    """The texts in a spec that could be paths."""
    given = [spec.start_from, *(word.rpartition("=")[2] for word in spec.command or ()), *spec.env.values()]
    values: list[object] = [*given, spec.params]
    for value in values:
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
    return [value for value in values if isinstance(value, str) and 0 < len(value) < 4096 and "\0" not in value]
