"""Compares two committed checkpoints. It opens only files whose hashes differ, and holds one tensor of each."""

import posixpath
import re
import tempfile
from pathlib import Path

import numpy

from fleet.admin.resume_check import file_formats
from fleet.admin.resume_check.differences import Difference, Findings, are_equal, instead
from fleet.admin.resume_check.exemptions import Exemptions
from fleet.admin.resume_check.file_formats import Entries, Tensor
from fleet.model import layout
from fleet.model.errors import FleetError
from fleet.store.documents import Document
from fleet.store.objects.storage import open_storage

_DISTRIBUTED_INDEX = ".metadata"
_TRIAL_FILES = ("fleet_trial.json", "code.zip")
_CHUNK = 1 << 22


class _Stored:
    """A checkpoint in storage, of which one file at a time is on this machine."""

    def __init__(self, root: str, manifest: Document, copy: Path) -> None:
        self._root, self._slot, self._copy = root, layout.slot(manifest["id"]), copy
        self._fetched: str | None = None
        self.files = {file["path"]: file for file in manifest["files"] if not _is_fleets(file["path"])}

    def fetch(self, path: str) -> Path:
        key = f"{self._slot}/{self.files[path]['key']}"
        if "://" not in self._root:
            return Path(self._root, key)
        if self._fetched != path:
            self._copy.unlink(missing_ok=True)
            try:
                open_storage(self._root).get_file(key, self._copy)
            except OSError as error:
                raise FleetError(f"cannot download {path} to compare it: {error.strerror}; set TMPDIR") from None
            self._fetched = path
        return self._copy

    def units(self) -> dict[str, list[str]]:
        """The hashes of each unit's files. A distributed checkpoint is one unit, which is named for its index."""
        found: dict[str, list[str]] = {}
        for path, file in sorted(self.files.items()):
            index = posixpath.join(posixpath.dirname(path), _DISTRIBUTED_INDEX)
            if path.endswith(".distcp") and index in self.files:
                found.setdefault(index, []).append(file["sha256"])
            elif path != index:  # An index holds the id of its save, so no two are alike.
                found[path] = [file["sha256"]]
        return found

    def entries(self, unit: str) -> Entries | None:
        folder, name = posixpath.split(unit)
        try:
            if name != _DISTRIBUTED_INDEX:
                return file_formats.entries(name, lambda: self.fetch(unit))
            return file_formats.distributed_entries(
                self.fetch(unit), lambda shard: self.fetch(posixpath.join(folder, shard))
            )
        except FleetError:
            raise
        except Exception:  # A job can write anything. Such a file is compared by its hash.
            return None


def compare(expected: tuple[str, Document], found: tuple[str, Document], exemptions: Exemptions) -> Findings:
    """Each checkpoint is given as its job's root and its manifest."""
    findings = Findings()
    with tempfile.TemporaryDirectory(prefix="check-resume-") as folder:
        first, second = _Stored(*expected, Path(folder, "expected")), _Stored(*found, Path(folder, "found"))
        ours, theirs = first.units(), second.units()
        has_state = not all(map(Exemptions(()).of_file, ours))
        for unit in sorted(ours, key=_in_order_of_numbers):
            reason = exemptions.of_file(unit)
            if reason and (has_state or reason == "--ignore"):
                if ours[unit] != theirs.get(unit):
                    findings.exempt[reason].add(unit)
            elif ours[unit] == theirs.get(unit):
                findings.compared.add(unit)
            elif unit not in theirs:
                findings.add(Difference(_label(unit), "is missing"))
            elif (wanted := first.entries(unit)) is None or (got := second.entries(unit)) is None:
                findings.add(Difference(_label(unit), "has other bytes"))
            else:
                _compare_entries(unit, wanted, got, exemptions, findings)
    return findings


def _compare_entries(unit: str, wanted: Entries, got: Entries, exemptions: Exemptions, findings: Findings) -> None:
    is_saved_state = any(keys[:1] == ("outlines",) for keys in wanted)
    for keys, value in {**got, **wanted}.items():
        name = " in ".join(filter(None, (".".join(keys), _label(unit))))
        if is_saved_state and keys[:1] in (("rng",), ("gradient_orders",)):
            continue  # `save_state` keeps these for itself, whether or not the job has seeded them.
        is_tensor = isinstance(value, Tensor)
        reason = exemptions.of_entry(unit, keys, is_tensor=is_tensor)
        if keys in wanted and keys in got:
            text = _contrast(wanted[keys], got[keys])
        else:
            text = "is missing" if keys in wanted else "is not in the undisturbed run's"
        if reason and text:
            findings.exempt[reason].add(name)
        elif text:
            findings.add(Difference(name, text, is_tensor, is_tensor and "float" in value.dtype))
        elif not reason:
            findings.compared.add(name)


def _contrast(wanted: object, got: object) -> str | None:
    if not (isinstance(wanted, Tensor) and isinstance(got, Tensor)):
        if isinstance(wanted, Tensor) or isinstance(got, Tensor):
            return "is a tensor in only one of the runs"
        return None if are_equal(wanted, got) else instead(got, wanted)
    if (wanted.dtype, wanted.shape) != (got.dtype, got.shape):
        return f"is {got.dtype}{list(got.shape)} instead of {wanted.dtype}{list(wanted.shape)}"
    if (ours := wanted.read()) == (theirs := got.read()):
        return None
    first, second = wanted.numbers(ours), got.numbers(theirs)
    if first.size == 1:
        return instead(second.item(), first.item())
    return _distance(first, second) if first.dtype.kind in "fiub" else "has other elements"


def _distance(first: numpy.ndarray, second: numpy.ndarray) -> str:
    count, largest = 0, 0.0
    bits = f"u{first.itemsize}"
    with numpy.errstate(all="ignore"):
        for at in range(0, first.size, _CHUNK):
            ours, theirs = first[at : at + _CHUNK], second[at : at + _CHUNK]
            count += int(numpy.count_nonzero(ours.view(bits) != theirs.view(bits)))
            largest = max(largest, float(numpy.fmax.reduce(abs(ours.astype(float) - theirs), initial=0)))
    return f"differs in {count} of {first.size} elements, by up to {largest:.3g}"


def _in_order_of_numbers(path: str) -> tuple[object, ...]:
    """Of a script's numbered saves, the earliest that differs says the most."""
    return tuple(int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path))


def _label(unit: str) -> str:
    folder, name = posixpath.split(unit)
    return posixpath.join(folder, "*.distcp") if name == _DISTRIBUTED_INDEX else unit


def _is_fleets(path: str) -> bool:
    """Whether it is one of Fleet's notes about the checkpoint, which hold times and ids."""
    return posixpath.basename(path).startswith(".fleet-") or path in _TRIAL_FILES
