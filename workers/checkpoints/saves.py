"""Detects when a script's save is complete, using only its files' names and times.

A save is complete when its files are closed, and the files that followed them in the last save have been written too.
Files that are not part of a save, such as logs, never delay a snapshot.
"""

import functools
import itertools
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass, field

from fleet.model import limits
from workers.checkpoints import folders
from workers.checkpoints.file_kinds import NUMBER, is_log_or_metrics, is_occasional, is_state, name_pattern
from workers.checkpoints.folders import Entries

QUIET_S = 0.5
_BUSY_S = 2.0
_STREAK = 4
_APART_NS = 20_000_000
_CHECK_EVERY_S = 1.0
_OPEN_BEFORE_SAVE_S = 1.0
_OPEN_DURING_SAVE_S = 10.0
_SIDE_FILE_BYTES = 64 * limits.MIB
_LEADERS = 32
_SLACK = 4
"""A pause within a save may be this many times as long as it was the last time, or as the time between two saves."""
_WAIT_ONCE_TRAINING_S, _WAIT_IF_SEEN_ONCE_S, _WAIT_S = 1.0, 10.0, 1800.0


@functools.lru_cache(maxsize=2 * limits.CHECKPOINT_FILES)
def _numbers(name: str) -> frozenset[str]:
    return frozenset(NUMBER.findall(name))


class SaveGroups:
    """Learns which files are written together, so that one save's model is never stored with another's optimizer.

    A leader is a file that has been written since the last complete save. The files that followed the leader's
    counterpart in that save are expected to follow again.
    """

    def __init__(self, whole: Entries, foreign: Collection[str] = ()) -> None:
        """`foreign` files came from other nodes, so they are not expected to be written here."""
        self._foreign = set(foreign)
        self.whole = whole
        """The files as the last complete save left them."""
        self._last = set(whole)
        self._confirmed: set[str] = set()
        """Name patterns that have been written again together with another file."""
        self._late: set[str] = set()
        """Name patterns whose wait timed out. Their next write ends the last save, and does not begin a new one."""
        self._waiting: Entries = {}
        self._missing: dict[str, float] = {}
        self._missing_since = 0.0

    def awaited(self, entries: Entries, now: float, *, training: bool = False) -> list[str]:
        """Return the files that this save still lacks. If there are none, it becomes the last complete save.

        A file that never comes may be one that is written only now and then, so the wait is bounded. It is short if the
        script is `training` again.
        """
        changed = {name: entry for name, entry in entries.items() if not entry.has_contents_of(self.whole.get(name))}
        missing = self._find_missing(entries, changed)
        if missing.keys() != self._missing.keys():
            self._missing, self._missing_since = missing, now
        if missing:
            confirmed = not self._confirmed.isdisjoint(map(name_pattern, missing))
            wait_s = _WAIT_ONCE_TRAINING_S if training else _WAIT_S if confirmed else _WAIT_IF_SEEN_ONCE_S
            if now - self._missing_since < wait_s + _SLACK * max(missing.values()):
                return sorted(missing)
        if changed:
            rewritten = set(map(name_pattern, changed)) & set(map(name_pattern, self.whole))
            self._confirmed = rewritten if len(changed) > 1 else set()
            self._foreign -= changed.keys()
            self._last, self._late = set(changed), set(map(name_pattern, missing))
        self.whole, self._waiting, self._missing = entries, {}, {}
        return []

    def _find_missing(self, entries: Entries, changed: Entries) -> dict[str, float]:
        """Map each missing file to the seconds by which it followed its leader in the last save."""
        if not changed:  # A script may delete its last save just before it writes the next.
            left = set(map(name_pattern, entries))
            gone = (name for name in self._last & self.whole.keys() if name_pattern(name) not in left)
            return {name: 0.0 for name in gone if is_state(name) and not name.endswith(".tmp")}
        patterns: dict[str, list[str]] = {}
        added: dict[str, list[str]] = {}
        for name in sorted(changed, key=lambda name: changed[name].modified_ns):
            if name not in self.whole:
                added.setdefault(name_pattern(name), []).append(name)
            if not is_occasional(name) and name_pattern(name) not in self._late:
                patterns.setdefault(name_pattern(name), []).append(name)
        missing: dict[str, float] = {}
        for names in list(patterns.values())[:_LEADERS]:
            for name in {names[0], names[-1]}:
                if (before := self._predecessor(name)) and (lacking := self._lacking(name, before, changed, added)):
                    # A leader that has been written twice without a file has shown that it does not need it.
                    twice = not self._waiting.setdefault(name, changed[name]).has_contents_of(changed[name])
                    new = [other for other in names if other != name and other not in self.whole]
                    twice |= name != before and any(_follow_each_other(before, name, other) for other in new)
                    missing |= {
                        other: gap_s
                        for other, gap_s in lacking.items()
                        if not twice or other in changed or name_pattern(other) in added
                    }
        return missing

    def _lacking(self, name: str, before: str, changed: Entries, added: dict[str, list[str]]) -> dict[str, float]:
        """Return the files that accompanied `before` in the last save, and have yet to be written for `name`."""
        began, written = self.whole[before].modified_ns, changed[name].modified_ns
        old_numbers, new_numbers = _numbers(before) - _numbers(name), _numbers(name) - _numbers(before)
        same_number = [each for each in added.get(name_pattern(name), []) if new_numbers <= _numbers(each)]
        added = added | {name_pattern(name): same_number}
        lacking, same_save = {}, Counter[str]()
        for other, entry in self.whole.items():
            gap_ns = entry.modified_ns - began
            numbered_alike = bool(old_numbers) and old_numbers <= _numbers(other)
            sibling = numbered_alike or (name == before and name_pattern(other) == name_pattern(name))
            followed = 0 <= gap_ns <= _SLACK * (written - entry.modified_ns)
            beside = sibling and (abs(gap_ns) < QUIET_S * 1e9 or {before, other} <= self._last)
            if is_occasional(other) or other in self._foreign or not (followed or beside):
                continue
            same_save[name_pattern(other)] += numbered_alike
            successors = [other] if other in changed else added.get(name_pattern(other), [])
            if len(successors) < (1 if other in changed else max(1, same_save[name_pattern(other)])):
                lacking[other] = abs(gap_ns) / 1e9
                continue
            successor = changed[successors[-1]]
            # Ranks write their shards in any order, so one that was seen to come first is not behind.
            came_first = sibling and successor == self._waiting.get(successors[-1])
            if followed and not came_first and _is_behind(entry.modified_ns, successor.modified_ns, written):
                lacking[other] = gap_ns / 1e9
        return lacking

    def _predecessor(self, name: str) -> str | None:
        """Return the file's counterpart in the last save."""
        if name in self.whole:
            return name
        relatives = [other for other in self.whole if name_pattern(other) == name_pattern(name)]
        last_number = NUMBER.findall(name)[-1:]
        alike = [other for other in relatives if NUMBER.findall(other)[-1:] == last_number]
        return max(alike or relatives, key=lambda other: self.whole[other].modified_ns, default=None)


def _is_behind(was_ns: int, is_ns: int, leader_ns: int) -> bool:
    """Saves can happen between two scans, so a changed file may still be one save behind its leader."""
    return _SLACK * (leader_ns - is_ns) > is_ns - was_ns > 0


def _follow_each_other(before: str, one: str, other: str) -> bool:
    """Whether the names are the same file in three saves, as `epoch1.pt`, `epoch2.pt` and `epoch3.pt` are."""
    numbers = zip(*map(NUMBER.findall, (before, one, other)), strict=False)
    return name_pattern(one) == name_pattern(other) and all(
        (old == new) == (new == newer) for old, new, newer in numbers
    )


class FirstSave:
    """Follows a job's first save, which lasts for as long as the script only adds files and does not train."""

    def __init__(self) -> None:
        self._files: Entries = {}
        self._began: tuple[int, float] | None = None
        self._is_over = False

    def includes(self, entries: Entries, steps: int, now: float) -> bool:
        first_steps, began = self._began = self._began or (steps, now)
        rewritten = not all(entry.has_contents_of(entries.get(name)) for name, entry in self._files.items())
        # Where steps cannot be seen, `epoch2.pt` after `epoch1.pt` must not pass for a second shard.
        new = map(name_pattern, entries.keys() - self._files.keys())
        repeated = not steps and not set(map(name_pattern, self._files)).isdisjoint(new)
        self._is_over |= steps != first_steps or now - began >= _WAIT_S or rewritten or repeated
        self._files = entries
        return not self._is_over


@dataclass
class _Activity:
    """The history of one file's changes."""

    changed_at: float
    first_changed_at: float
    opened_ns: int
    changes: int = 0
    streak: int = 0
    """How many of its latest changes came in quick succession."""
    open_since: float | None = None
    first_modified_ns: int = 0
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=_STREAK - 1))
    """The times of its latest changes."""


class SaveDetector:
    """Tracks the files of one folder. The caller supplies the time."""

    def __init__(self, entries: Entries, foreign: Collection[str] = ()) -> None:
        self.entries = entries
        self.held_open: set[str] = set()
        """Files that stay open while others are saved, as a tracker's database does."""
        self.obstacle = ""
        """Why the files were not a complete save at the last check."""
        self._activity: dict[str, _Activity] = {}
        self._volatile: set[str] = set()
        self._changed_at = self._busy_since = self._checked_at = 0.0
        self._steps = 0
        self._groups = SaveGroups(self.parts(entries), foreign)

    def parts(self, entries: Entries) -> Entries:
        """Return the files that belong to a save."""
        aside = self.held_open | self._volatile
        return {name: entry for name, entry in entries.items() if not (is_log_or_metrics(name) or name in aside)}

    def observe(self, entries: Entries, now: float, steps: int) -> None:
        changed = folders.changed(entries, self.entries)
        for name in changed:
            activity = self._activity.setdefault(name, _Activity(now, now, entries[name].changed_ns))
            activity.streak = activity.streak + 1 if now - activity.changed_at < QUIET_S else 1
            activity.changed_at, activity.changes = now, activity.changes + 1
            activity.first_modified_ns = activity.first_modified_ns or entries[name].modified_ns
            activity.recent.append(now)
        self._activity = {name: activity for name, activity in self._activity.items() if name in entries}
        self._volatile |= {name for name in changed if self._is_volatile(name, entries)}
        if self.parts(entries) != self.parts(self.entries):
            if now - self._changed_at >= QUIET_S:
                self._busy_since = now
            self._changed_at, self._steps = now, steps
        self.entries = entries

    def is_whole(self) -> bool:
        return self.parts(self.entries) == self.parts(self._groups.whole)

    def is_settled(self, now: float) -> bool:
        """Whether a complete save may be copied now. A script that saves at every step is caught between two saves."""
        return self.is_whole() and (self.is_idle(now) or now - self._busy_since >= _BUSY_S)

    def is_idle(self, now: float) -> bool:
        return now - self._changed_at >= QUIET_S

    def is_quiet(self, name: str, now: float) -> bool:
        """Whether a file that is not part of a save has been unchanged for longer than a step usually takes."""
        return name not in self._activity or now - self._activity[name].changed_at >= _BUSY_S

    def should_check(self, now: float, clock_ns: int) -> bool:
        """Whether to check now, because the files have been unchanged for longer than they took to write."""
        if self.is_whole():
            return False
        if now - self._checked_at >= _CHECK_EVERY_S:  # The files that keep changing may turn out to be held open.
            return True
        times = [entry.modified_ns for entry in self._changed().values()] or [0]
        return self.is_idle(now) or clock_ns - max(times) > max(times) - min(times)

    def check(self, writing: Collection[str], now: float, steps: int, *, others_wait: bool = False) -> None:
        """Check for a complete save. `writing` are the open files, and `others_wait` means another node has saved."""
        self._checked_at = now
        for name, activity in self._activity.items():
            activity.open_since = (activity.open_since or now) if name in writing else None
        changed = self._changed()
        closed = [entry.changed_ns for name, entry in changed.items() if name not in writing]
        if closed or others_wait:
            self.held_open |= {name for name in changed if self._is_held_open(name, max(closed, default=0), now)}
        parts = self.parts(self.entries)
        self._groups.whole = self.parts(self._groups.whole)
        if unfinished := sorted(name for name in writing if name in parts and name in changed):
            self.obstacle = f"{unfinished[0]} is open for writing"
        elif not self.is_idle(now) and (behind := self._out_of_turn(changed)):
            self.obstacle = f"{behind} is from the save before"
            self._checked_at = 0.0  # The gap between two saves is short, so check again at the next scan.
        elif awaited := self._groups.awaited(parts, now, training=steps >= self._steps + 2):
            self.obstacle = f"the last save went on to write {awaited[0]}, and this one has not"
        else:
            self.obstacle = ""

    def _changed(self) -> Entries:
        return folders.changed(self.parts(self.entries), self._groups.whole)

    def _out_of_turn(self, changed: Entries) -> str | None:
        """Return a file of the previous save. With nonstop saving, only the first writes show where a save begins."""
        by_age = sorted(changed.keys() & self._activity.keys(), key=lambda name: changed[name].modified_ns)
        for older, newer in itertools.pairwise(by_age):
            first, second = self._activity[older], self._activity[newer]
            apart = changed[newer].modified_ns - changed[older].modified_ns >= _APART_NS
            came_later = first.first_modified_ns > second.first_modified_ns
            if apart and came_later and name_pattern(older) != name_pattern(newer) and not is_occasional(older):
                return older
        return None

    def _is_held_open(self, name: str, saved_ns: int, now: float) -> bool:
        activity = self._activity.get(name)
        if not (activity and activity.open_since) or not _may_be_side_file(name, self.entries):
            return False
        if name in self._groups.whole and activity.opened_ns <= self._groups.whole[name].changed_ns:
            return False  # The file has been closed as part of a save before.
        least_s = _OPEN_BEFORE_SAVE_S if activity.opened_ns < saved_ns else _OPEN_DURING_SAVE_S
        return now - activity.open_since >= least_s

    def _is_volatile(self, name: str, entries: Entries) -> bool:
        """Whether this is a small file that changes at every step, while other files are saved less often."""
        activity = self._activity[name]
        if activity.streak < _STREAK or name in self._volatile or not _may_be_side_file(name, entries):
            return False
        return any(
            activity.first_changed_at < saved.changed_at < activity.recent[0]
            and (is_state(other) or saved.changes > 1)
            and not (is_log_or_metrics(other) or other in self._volatile or name_pattern(other) == name_pattern(name))
            for other, saved in self._activity.items()
        )


def _may_be_side_file(name: str, entries: Entries) -> bool:
    return entries[name].size < _SIDE_FILE_BYTES and not is_state(name)
