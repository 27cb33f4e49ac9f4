"""Keeps track of which of the node's GPUs may be given out: not one with a fault, and not one that is still in use."""

import contextlib
import json
import os
import threading
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import psutil

from fleet.system import files
from workers.node import nvml

FAULTS_FILE = "gpu-faults.json"

_FREED_WITHIN_S = 2.0
_UNSEEN_FOR_S = 300.0
"""After this long, a process that the worker cannot see is taken for someone else's."""


class Gpus:
    """The methods block. They raise `GpuLostError` if a GPU or its driver is gone."""

    def __init__(self, names: list[str], folder: Path) -> None:
        self._names, self._file = names, folder / FAULTS_FILE
        self.count = len(names)
        self._lock = threading.Lock()
        self._cards: dict[str, nvml.Card] = {}
        self._unwritten: dict[str, str] = {}
        """Faults that the file should hold, and that a full disk has kept out of it."""
        self._ranks: Counter[str] = Counter()
        self._released_at: dict[str, float] = {}
        self._strangers: dict[str, set[int]] = {}
        """The processes that were on each card before Fleet's ranks, such as a user's notebook. They are left alone."""
        self.faults: dict[str, str] = {}
        self._occupied: dict[str, str] = {}

    @property
    def withheld(self) -> dict[str, str]:
        """Why each card that must not be given out is withheld. This does not block."""
        return self._occupied | {name: f"quarantined: {fault}" for name, fault in self.faults.items()}

    @property
    def awaits_release(self) -> bool:
        return bool(self._occupied)

    def check(self, names: Iterable[str] | None = None) -> None:
        """Bring `faults` and `withheld` up to date, for these cards or all."""
        with self._lock:
            remembered = self._read_faults() | self._unwritten
            for name, card in self._open(self._names if names is None else names).items():
                if (new := card.new_fault()) and card.uuid not in remembered:
                    remembered[card.uuid] = self._unwritten[card.uuid] = new
                self.faults = _with(self.faults, name, remembered.get(card.uuid) or card.lasting_fault())
                if name in self._occupied:
                    self._check_free(name)
            if self._unwritten:
                with contextlib.suppress(OSError), files.replacing(self._file) as temporary:
                    temporary.write_text(json.dumps({"boot": _boot(), "faults": remembered}))
                    self._unwritten = {}

    def acquire(self, names: list[str]) -> None:
        """A rank is about to start on these cards. Call `release` even if this raises."""
        with self._lock:
            self._ranks.update(names)
            for name, card in self._open(names).items():
                if self._ranks[name] == 1 and name not in self._occupied:
                    self._strangers[name] = card.processes()

    def release(self, names: list[str]) -> None:
        """A rank has exited. Its children may take longer to, and until then the next rank would run out of memory."""
        with self._lock:
            self._ranks.subtract(names)
            self._released_at |= dict.fromkeys(names, time.monotonic())
        deadline = time.monotonic() + _FREED_WITHIN_S
        while True:
            with self._lock:
                for name in self._cards.keys() & names:
                    self._check_free(name)
            if self._occupied.keys().isdisjoint(names) or time.monotonic() > deadline:
                return
            time.sleep(0.02)

    def _check_free(self, name: str) -> None:
        """Another rank's processes cannot be told from leftovers, so a card that ranks share is checked by the last."""
        holders = set() if self._ranks[name] else self._cards[name].processes() - self._strangers.get(name, set())
        recent = time.monotonic() - self._released_at[name] < _UNSEEN_FOR_S
        left = sorted(pid for pid in holders if _is_ours(pid, if_unseen=recent))
        self._occupied = _with(self._occupied, name, f"still in use by process {left[0]}" if left else "")

    def _open(self, names: Iterable[str]) -> dict[str, nvml.Card]:
        found = {name: self._cards.get(name) or nvml.open_card(name) for name in names}
        known = {name: card for name, card in found.items() if card}
        self._cards |= known
        return known

    def _read_faults(self) -> dict[str, str]:
        """They outlast the worker, until the machine restarts or an operator deletes the file."""
        with contextlib.suppress(OSError, ValueError, LookupError):
            stored = json.loads(self._file.read_text())
            return dict(stored["faults"]) if stored["boot"] == _boot() else {}
        return {}


def _with(reasons: dict[str, str], name: str, reason: str) -> dict[str, str]:
    """A changed copy, since the event loop reads these dicts without the lock."""
    return {each: text for each, text in {**reasons, name: reason}.items() if text}


def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def _is_ours(pid: int, *, if_unseen: bool) -> bool:
    """A process that is not the worker's descendant is someone else's. In a container, NVML's ids name no process."""
    try:
        return any(parent.pid == os.getpid() for parent in psutil.Process(pid).parents())
    except psutil.Error:
        return if_unseen
