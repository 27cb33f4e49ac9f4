"""A fleet whose preloaded modules last for a file of tests, and jobs that wait at a step to be killed or paused."""

import os
import signal
import textwrap
import time

import pytest

import fleet
from tests.harness import Cluster, log_of, pids, script, until

# Unlike the harness's gates, it needs no variable, and so every job is forked from the same server.
PRELUDE = """\
import hashlib, os, time, torch
from fleet import train
from fleet.train import session

def digest(model):
    return hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()

def at_step(step):
    train.log({"did": step})
    if step in HOLDS[int(os.environ["FLEET_ATTEMPT"]) - 1 :][:1]:
        while session.current().link.counters._numbers[2] <= 0:  # Until the step at which to pause has been chosen.
            time.sleep(0.01)

"""


@pytest.fixture(scope="module")
def _nodes(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.start("a", "b")


@pytest.fixture
def nodes(_nodes, monkeypatch):
    _nodes.export(monkeypatch)
    return _nodes


def submit(source, holds=(), **options):
    """Attempt n waits in `at_step` at the n-th of `holds`."""
    name = script(f"HOLDS = {list(holds)}\n{PRELUDE}{textwrap.dedent(source)}", f"job{time.monotonic_ns()}.py")
    return fleet.submit(name, **{"workers": 2, **options})


def logged(job, name, attempt=None, rank=0):
    rows = [row for row in job.metrics() if row["rank"] == rank and attempt in (None, row["attempt"])]
    return [row["metrics"][name] for row in rows if name in row["metrics"]]


def finish(job):
    assert job.wait(200) == "succeeded", log_of(job)
    assert "a preloaded module has" not in log_of(job)  # Started a thread, say, so that the ranks were not forked.
    return job


def weights(job):
    """The digest that every rank ended with."""
    (only,) = {row["metrics"]["weights"] for row in finish(job).metrics() if "weights" in row["metrics"]}
    return only


def _reach(job, attempt, step, checkpoints=0):
    def is_there():
        status = job.status()
        assert status["finished_at"] is None, log_of(job)
        ranks = range(status["spec"]["workers"])
        return (
            all(step in logged(job, "did", attempt, rank) for rank in ranks) and len(job.checkpoints()) >= checkpoints
        )

    until(is_there, f"step {step}", timeout=200)


def kill_at(job, step, checkpoints, attempt=1):
    _reach(job, attempt, step, checkpoints)
    os.kill(pids(job, attempt)[-1], signal.SIGKILL)


def pause_at(job, step, attempt=1):
    """Pause, and resume."""
    _reach(job, attempt, step)
    job.pause()
    until(lambda: job.status()["state"] == "paused", "the pause")
    job.resume()
