"""Runs the test program with faults, and compares it with an undisturbed run."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import fleet
from tests.harness import until
from tests.harness.jobs import Gate, log_of

PROGRAM = Path(__file__).with_name("program.py")

_undisturbed = {}


def start(workers, faults=(), options=None, **spec):
    shutil.copy(PROGRAM, "program.py")
    variables = {"GATES": os.fspath(Gate.folder()), "FAULTS": json.dumps(faults), "OPTIONS": json.dumps(options or {})}
    variables["OMP_NUM_THREADS"] = "1"
    spec = {"placement": "SPREAD", "max_failures": len(faults), "cpus_per_worker": 0.5} | spec
    return fleet.submit("program.py", workers=workers, env=variables, **spec)


def finish(job, expect="succeeded"):
    with contextlib.suppress(TimeoutError):
        job.wait(200)
    assert job.status()["state"] == expect, log_of(job)
    return job


def rows(job):
    """Each rank's reports and logs, in the order in which they were made."""
    found = {}
    for row in job.metrics():
        if not row["superseded"]:
            found.setdefault(row["rank"], []).append((row["kind"], row["index"], row["metrics"]))
    return found


def values(found):
    """For a job that has restarted, which numbers its reports afresh."""
    return {rank: [metrics for _, _, metrics in each] for rank, each in found.items()}


def undisturbed(workers, options=None):
    key = workers, json.dumps(options)
    if key not in _undisturbed:
        _undisturbed[key] = rows(finish(start(workers, (), options)))
        assert all("end" in each[-1][2] for each in _undisturbed[key].values())
    return _undisturbed[key]


def replacements(job):
    return [each for attempt in job.status()["attempts"] for each in attempt["replacements"]]


def assert_recovered_live(job, replaced):
    """One attempt, in which only these ranks ever had another process."""
    status = finish(job).status()
    assert len(status["attempts"]) == 1, log_of(job)
    assert [each["rank"] for each in replacements(job)] == replaced, log_of(job)
    for rank in range(status["workers"]):
        first, last = (Gate.folder().joinpath(f"{job.id}.{name}{rank}").read_text() for name in ("first", "pid"))
        assert (first == last) == (rank not in replaced)


def reached(job, fault=0):
    until(Gate.folder().joinpath(f"{job.id}.fault{fault}").exists, "the rank to come to its fault")
