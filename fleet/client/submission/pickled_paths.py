"""Finds the absolute paths in a pickle, such as those in a trainer's config, without loading it."""

import itertools
import os
import pickletools

_MOST_OPCODES = 200_000
"""Scanning this many takes a tenth of a second. An array counts as one, whatever its size."""
_LONGEST_PATH = 4096


def find(pickled: bytes) -> set[str]:
    """A pathlib.Path is a run of strings, any of which may be a reference to an earlier one."""
    paths: set[str] = set()
    memo: list[str | None] = []
    top, run = None, ""
    for opcode, argument, _ in itertools.islice(pickletools.genops(pickled), _MOST_OPCODES):
        if opcode.name == "MEMOIZE":
            memo.append(top)
        elif opcode.name != "FRAME":
            top = memo[argument] if opcode.name.endswith("BINGET") and isinstance(argument, int) else argument
            top = top if isinstance(top, str) and len(top) < _LONGEST_PATH and "\0" not in top else None
            if top and (run or top.startswith("/")) and len(run) < _LONGEST_PATH:
                paths.add(run := os.path.join(run, top))
            else:
                run = ""
    return paths
