"""Finds the files in the checkpoint folder that a job's `resume_args` name, and expands their wildcards."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from workers.checkpoints import file_kinds

_STATE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pkl", ".tar")
_WILDCARD = re.compile(r"[*?]")
_FRACTION = re.compile(r"\d+\.\d+")
"""In a name this is a metric, and not a count of steps."""


class ResumeArgs:
    def __init__(self, working_folder: Path, folder: Path, restored: Mapping[str, int], are_saves: bool = True) -> None:
        """`restored` maps each of the checkpoint's files to its recorded time, and is the same on every node.

        Unless the times `are_saves`, they may be those of a copy, which is made in any order.
        """
        self._working_folder, self._folder, self._restored = working_folder, folder, restored
        self._are_saves = are_saves

    def expand(self, word: str) -> str:
        """Return the argument with its wildcard path replaced by the newest match, if there is one."""
        for text, name in self._paths(word):
            if _WILDCARD.search(name) and (newest := self._newest(name)):
                path = self._folder / newest
                shown = str(path) if os.path.isabs(text) else os.path.relpath(path, self._working_folder)
                return word.removesuffix(text) + shown + ("/" if text.endswith("/") else "")
        return word

    def absent(self, words: list[str]) -> str | None:
        """Return a missing file in the folder that these expanded arguments name, if any. This blocks."""
        for word in words:
            paths = list(self._paths(word))
            # A script may add a suffix of its own to the name that it is given.
            if any(glob.glob(glob.escape(str(self._folder / name)) + "*") for _, name in paths):
                continue
            for text, name in paths:
                # Where the folder is the working folder, any word at all could be a path in it.
                is_path = name.endswith(_STATE_SUFFIXES) or ("/" in name and _WILDCARD.search(name))
                if not text.startswith("-") and (self._folder != self._working_folder or is_path):
                    return text
        return None

    def _paths(self, word: str) -> Iterator[tuple[str, str]]:
        """Yield each reading of the argument as a path in the folder, and its name there. Names may contain `=`."""
        pieces = word.split("=")
        for text in ("=".join(pieces[start:]) for start in range(len(pieces))):
            path = Path(os.path.normpath(self._working_folder / text))
            if self._folder in path.parents:
                yield text, str(path.relative_to(self._folder))

    def _newest(self, pattern: str) -> str | None:
        """A folder is as new as its newest file. Where times are equal or may be a copy's, numbers decide."""
        depth, times = len(PurePosixPath(pattern).parts), dict[str, int]()
        for name, time_ns in self._restored.items():
            parts = PurePosixPath(name).parts
            match = "/".join(parts[:depth])
            if PurePosixPath(match).match(pattern) and not name.startswith(".fleet-"):
                times[match] = max(times.get(match, -1), -1 if file_kinds.is_log_or_metrics(name) else time_ns)

        def age(name: str) -> tuple[object, ...]:
            counters = [] if self._are_saves else [*map(int, re.findall(r"\d+", _FRACTION.sub("", name)))]
            return times[name] >= 0, counters, times[name], [*map(int, re.findall(r"\d+", name))], name

        return max(times, key=age, default=None)
