"""Short ways to start a job, hold it at a chosen point, and look at it."""

import os
import textwrap
import time
from pathlib import Path

import fleet
from tests.harness.cluster import script
from tests.harness.processes import until

# What every script given to `start` can use.
PRELUDE = """\
import json, os, signal, sys, tempfile, time
from pathlib import Path
from fleet import train

RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["FLEET_ATTEMPT"])

def is_open(gate):
    return Path(os.environ["GATES"], gate).exists()

def wait_for(gate):
    while not is_open(gate):
        time.sleep(0.01)

def save(metrics, files, **options):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content if isinstance(content, bytes) else str(content).encode())
        train.report(metrics, train.Checkpoint.from_directory(folder), **options)

def load(name, default=None):
    checkpoint = train.get_checkpoint()
    return Path(checkpoint.path, name).read_text() if checkpoint else default

"""


class Gate:
    """Ranks wait at a named gate, with `wait_for(name)`, until the test opens it."""

    @staticmethod
    def folder():
        path = Path.cwd().parent / "gates"
        path.mkdir(exist_ok=True)
        return path

    @staticmethod
    def open(name):
        (Gate.folder() / name).touch()


def start(source, **options):
    name = script(PRELUDE + textwrap.dedent(source), f"job{time.monotonic_ns()}.py")
    return fleet.submit(name, **{**options, "env": {"GATES": os.fspath(Gate.folder()), **options.get("env", {})}})


def run(source, expect="succeeded", **options):
    job = start(source, **options)
    assert job.wait(200) == expect, log_of(job)
    return job


def log_of(job):
    return "\n".join(job.logs())


def reported(job, rank=0, *, superseded=False):
    rows = [row for row in job.metrics() if row["rank"] == rank and row["superseded"] == superseded]
    return [row["metrics"] for row in rows]


def attempt(job, number=1):
    """That attempt, once each of its ranks has a process."""

    def started():
        status = job.status()
        found = next((attempt for attempt in status["attempts"] if attempt["number"] == number), None)
        if found and all(rank["pid"] for rank in found["ranks"]):
            return found
        assert status["finished_at"] is None, log_of(job)
        return None

    return until(started, f"attempt {number}")


def pids(job, number=1):
    return [rank["pid"] for rank in attempt(job, number)["ranks"]]
