"""A job's metrics as TensorBoard's event files.

A file's bytes follow from the results feed alone, and the feed only grows. So a second export writes the same bytes in
the same places and then adds to them, which a TensorBoard that has the file open reads as new events.
"""

import contextlib
import io
import itertools
import json
import math
import os
import re
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from fleet.client import views
from fleet.client.backend import Backend
from fleet.client.follow import follow
from fleet.model import layout
from fleet.model.errors import FleetError, JobNotFoundError
from fleet.model.metrics import by_name, flatten
from fleet.model.records import JobRecord
from fleet.store.documents import Document
from fleet.store.jobs.history import is_sweep
from fleet.system import files

_FILE = "events.out.tfevents.fleet"
_STEPS = ("step", "global_step", "training_iteration")
_NOT_PLOTTED = (*_STEPS, "timestamp")
_LAST_STEP = 2**62
_ATTEMPT = 2**40
"""A row's place in its job is its attempt times this, plus its report's index."""


class _Run:
    """One folder, which TensorBoard draws as one line in each chart."""

    def __init__(self, folder: Path, began_at: float, before: int = 0) -> None:
        self._path, self._offset, self._buffer = folder / _FILE, 0, io.BytesIO()
        self._places, self._steps = array("q"), array("q")
        self._stated = False
        self.before = before
        """How many reports other jobs had made before the checkpoint from which this run began."""
        self._write(Event(wall_time=began_at, file_version="brain.Event:2"))
        self._restart(began_at, 0)  # Readers take the first for a beginning, and only later ones for restarts.

    def __len__(self) -> int:
        return len(self._steps)

    def describe(self, name: str, params: Document, time: float) -> None:
        plain = {_text(key): _parameter(value) for key, value in flatten(params).items()}
        self._write(Event(wall_time=time, summary=hparams_pb(plain, _text(name), start_time_secs=time)))

    def add(self, place: int, time: float, metrics: Document) -> None:
        step = next((step for name in _STEPS if (step := _whole(metrics.get(name))) is not None), None)
        self._stated |= step is not None
        if step is None:  # Among rows that state their steps, one that does not belongs with the last.
            step = self._steps[-1] if self._stated and self._steps else self.before + len(self) + 1
        self._places.append(place)
        self._steps.append(step)
        values = [
            Summary.Value(tag=_text(name), simple_value=_real(value))
            for name, value in by_name(metrics).items()
            if type(value) in (int, float) and name not in _NOT_PLOTTED
        ]
        if values:
            self._write(Event(wall_time=time, step=step, summary=Summary(value=values)))

    def rewind(self, place: int, time: float) -> None:
        """Drop the points after `place`, which a restart has superseded."""
        dropped = []
        while self._places and self._places[-1] > place:
            self._places.pop()
            dropped.append(self._steps.pop())
        if dropped:
            self._restart(time, max(min(dropped), self._steps[-1] + 1 if self._steps else 0))

    def flush(self, *, truncate: bool) -> None:
        """No file stays open, since a sweep may have thousands. `truncate` drops what an earlier export left beyond."""
        if not (truncate or self._buffer.tell()):
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(self._offset)
            self._offset += file.write(self._buffer.getvalue())
            if truncate:
                file.truncate()
        self._buffer = io.BytesIO()

    def _restart(self, time: float, step: int) -> None:
        """TensorBoard forgets what it has read from this step on."""
        self._write(Event(wall_time=time, step=step, session_log=SessionLog(status=SessionLog.START)))

    def _write(self, event: Event) -> None:
        RecordWriter(self._buffer).write(event.SerializeToString())


class _JobRuns:
    """Rank 0's reports are the job's own run. Other ranks' reports, and each rank's logs, are runs below it."""

    def __init__(self, folder: Path, record: JobRecord, backend: Backend) -> None:
        self._folder, self._record, self._backend = folder, record, backend
        self.runs: dict[tuple[int, str], _Run] = {}
        self._serials: dict[int, tuple[int, int]] = {}
        self._before = 0

    def add(self, row: Document) -> None:
        if row["kind"] == "started":
            origin = row["resume_from"]
            own = origin and origin["job_id"] == row["job_id"]
            if not own:
                self._before = self._earlier_reports(origin)
            for (_, kind), run in self.runs.items():
                run.rewind(origin["attempt"] * _ATTEMPT + origin["index"] if own else 0, row["time"])
                run.before = self._before if kind == "report" else 0
        elif row["kind"] in ("report", "log") and (row["attempt"], row["serial"]) > self._serials.get(row["rank"], ()):
            self._serials[row["rank"]] = row["attempt"], row["serial"]
            index = row["index"] + (row["kind"] == "log")  # A log's index is the number of reports before it.
            self._run(row["rank"], row["kind"]).add(row["attempt"] * _ATTEMPT + index, row["time"], row["metrics"])

    def _run(self, rank: int, kind: str) -> _Run:
        if (rank, kind) not in self.runs:
            record, name = self._record, f"rank{rank}-log" if kind == "log" else f"rank{rank}" if rank else ""
            run = _Run(self._folder / name, record["submitted_at"], self._before if kind == "report" else 0)
            spec = record["spec"]
            if not name and (params := json.loads(spec["trial"]["params"]) if spec["trial"] else spec.get("params")):
                run.describe(record["id"], params, record["submitted_at"])
            self.runs[rank, kind] = run
        return self.runs[rank, kind]

    def _earlier_reports(self, origin: Document | None) -> int:
        """How many reports led up to a checkpoint, across attempts and jobs. Its index counts only one attempt's."""
        count = 0
        with contextlib.suppress(JobNotFoundError):
            while origin:
                count += origin["index"]
                attempts = self._backend.get(origin["job_id"])["attempts"]
                origin = next((each["resume_from"] for each in attempts if each["number"] == origin["attempt"]), None)
        return count


class _SweepRuns:
    """A run for each trial, from the sweep's journal."""

    def __init__(self, folder: Path, record: JobRecord) -> None:
        self._folder, self._time = folder, record["submitted_at"]
        self.runs: dict[str, _Run] = {}
        self._trials: dict[str, str] = {}
        self._latest: dict[str, tuple[str, int, int]] = {}

    def add(self, row: Document) -> None:
        if row["kind"] == "step":
            for command in itertools.chain.from_iterable(row["tape"].values()):
                self._apply(command)
        elif row["kind"] == "result" and (trial := self._trials.get(row["job"])):
            run, metrics, latest = self.runs[trial], row["metrics"], self._latest.get(trial)
            goes_on = latest is not None and latest[:2] == (row["job"], row["attempt"])
            if latest and goes_on and row["index"] <= latest[2]:
                return
            self._latest[trial] = row["job"], row["attempt"], row["index"]
            iteration = _whole(metrics.get("training_iteration")) or len(run) + 1
            time = _real(stamp) if type(stamp := metrics.get("timestamp")) in (int, float) else self._time
            if not goes_on:  # A trial that starts again goes over the iterations since its checkpoint.
                run.rewind(iteration - 1, time)
            run.add(iteration, time, metrics)

    def _apply(self, command: Document) -> None:
        trial = command.get("trial", "")
        if command["op"] == "create":
            self.runs[trial] = _Run(self._folder / _folder_name(command["name"], trial), self._time)
        if trial in self.runs and command["op"] in ("create", "amend"):
            self.runs[trial].describe(trial, command["params"], self._time)
        elif trial in self.runs and command["op"] == "launch":
            self._trials[command["job"]] = trial


def export(backend: Backend, record: JobRecord, logdir: Path, *, following: bool) -> Iterator[tuple[Path, int]]:
    """Yields the job's folder and its number of runs whenever the files have caught up with the job."""
    folder = logdir / _folder_name(views.summary(record)["name"], record["id"])
    made = _SweepRuns(folder, record) if is_sweep(record) else _JobRuns(folder, record, backend)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with files.locked(folder / ".lock", wait=False) as alone:
            if not alone:
                raise FleetError(f"another export is writing to {folder}")
            behind = True
            for rows in _pages(backend, record, following):
                for row in rows:
                    made.add(row)
                for run in made.runs.values():
                    run.flush(truncate=behind and not rows)
                if not rows:
                    behind = False
                    yield folder, len(made.runs)
    except OSError as error:
        raise FleetError(f"cannot write in {folder}: {error.strerror or error}") from None


def _pages(backend: Backend, record: JobRecord, following: bool) -> Iterator[list[Document]]:
    """Yields the results in pages. An empty page means that there are no more for now."""
    for earlier in record["spec"]["sweep"]["earlier"] if is_sweep(record) else ():  # Restored sweeps.
        yield from _read(backend, earlier, record["home"])
    if following:
        updates = follow(backend, record["id"], ["results"])
        yield from (update.rows["results"] for update in updates if not update.trouble)
    else:
        yield from _read(backend, record["id"], None)
        yield []


def _read(backend: Backend, job_id: str, home: str | None) -> Iterable[list[Document]]:
    after = 0
    while entries := backend.read(job_id, "results", after, home):
        yield [row for _, data in entries for row in json.loads(data)]
        after = entries[-1][0]


def _folder_name(name: str, identity: str) -> str:
    """A readable folder name. The id keeps it unique, whatever characters are dropped from the name."""
    readable = re.sub(r"[^A-Za-z0-9_=,+.-]+", "_", name).strip("._-")[:48]
    return layout.segment(identity) if identity.startswith(readable) else f"{readable}_{layout.segment(identity)}"


def _whole(value: object) -> int | None:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < _LAST_STEP and value % 1 == 0:
        return int(value)
    return None


def _real(value: float) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def _parameter(value: object) -> bool | float | str:
    if isinstance(value, int | float):
        return value if isinstance(value, bool) else _real(value)
    return _text(value if isinstance(value, str) else json.dumps(value))


def _text(value: str) -> str:
    """Protocol buffers refuse half of a surrogate pair, which JSON can carry."""
    return value.encode(errors="replace").decode()
