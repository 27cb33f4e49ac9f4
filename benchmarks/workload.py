"""One run of a script in workloads/, and the journal in which its ranks say what they did and when."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
RANKS = 2
TIMEOUT_S = 300.0


class WrongResult(Exception):
    """The time of a run that did the wrong thing is worth nothing."""


def check(condition: object, problem: str) -> None:
    if not condition:
        raise WrongResult(problem)


class Workload:
    def __init__(self, parent: Path, name: str, **config: object) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent))
        self.script = ROOT / "benchmarks/workloads" / f"{name}.py"
        self._config = config
        self.journal = self.folder / "journal"
        self.journal.touch()
        self._entries: list[dict[str, Any]] = []
        self._offset = 0

    def command(self, library: str | None) -> list[str]:
        """The script and its argument. `library` is the package whose `train` module it may report to."""
        return [str(self.script), json.dumps({**self._config, "folder": str(self.folder), "library": library})]

    def entries(self, kind: str, **fields: object) -> list[dict[str, Any]]:
        with self.journal.open("rb") as journal:
            journal.seek(self._offset)
            lines, newline, _ = journal.read().rpartition(b"\n")
        self._offset += len(lines + newline)
        self._entries += map(json.loads, lines.splitlines())
        return [entry for entry in self._entries if entry["kind"] == kind and fields.items() <= entry.items()]

    def from_every_rank(self, kind: str) -> list[dict[str, Any]]:
        found = self.entries(kind)
        check(sorted(entry["rank"] for entry in found) == list(range(RANKS)), f"not one {kind} a rank: {found}")
        return found

    def wait_for(self, kind: str, after: float = 0, **fields: object) -> dict[str, Any]:
        """The first such entry. Entries carry their own times, so looking rarely costs no precision."""
        deadline = time.monotonic() + TIMEOUT_S
        while not (found := [entry for entry in self.entries(kind, **fields) if entry["time"] > after]):
            check(time.monotonic() < deadline, f"{self.script.name} never reached {kind} {fields}")
            time.sleep(0.05)
        return found[0]

    def stop(self) -> None:
        """Tell a script that runs until further notice to finish."""
        (self.folder / "stop").touch()
