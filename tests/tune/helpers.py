"""What the tests of real sweeps share. It travels by value, like the tests' own modules."""

import dataclasses
import json
import sys
import tempfile
import time
from pathlib import Path

import cloudpickle

import fleet
from fleet import tune
from tests.harness import log_of, until

cloudpickle.register_pickle_by_value(sys.modules[__name__])

BY_SCORE = {"metric": "score", "mode": "max"}


class Desk:
    """A folder where the test, its trials and their driver open gates and leave notes for each other."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(dir=Path.cwd().parent))

    def open(self, gate):
        (self.folder / gate).touch()

    def is_open(self, gate):
        return (self.folder / gate).exists()

    def wait_for(self, gate):
        while not self.is_open(gate):
            time.sleep(0.01)

    def note(self, topic, value):
        with (self.folder / f"{topic}.notes").open("a") as file:
            file.write(json.dumps(value) + "\n")

    def notes(self, topic):
        path = self.folder / f"{topic}.notes"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def tuner(trainable, space=None, **options):
    """`options` are those of `TuneConfig` and of `RunConfig`."""
    names = options.keys() & {field.name for field in dataclasses.fields(tune.TuneConfig)}
    tuning = tune.TuneConfig(**{name: options.pop(name) for name in names})
    running = tune.RunConfig(**{"verbose": 0, **options})
    return tune.Tuner(trainable, param_space=space, tune_config=tuning, run_config=running)


def over(*values):
    return {"x": tune.grid_search(list(values))}


def finished(job):
    """The results of a sweep in which nothing failed."""
    assert job.wait(100) == "succeeded", log_of(job)
    results = job.result()
    assert not results.errors, log_of(job)
    return results


def sweep(trainable, space=None, **options):
    return finished(tuner(trainable, space, **options).submit())


def save(step, **metrics):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "step").write_text(str(step))
        tune.report({"step": step, **metrics}, checkpoint=tune.Checkpoint.from_directory(folder))


def step_of(checkpoint):
    if checkpoint is None:
        return 0
    with checkpoint.as_directory() as folder:
        return int(Path(folder, "step").read_text())


def steps_to(last):
    """Those that are left after the trial's checkpoint."""
    return range(step_of(tune.get_checkpoint()) + 1, last + 1)


def history(result, name="training_iteration"):
    return [metrics[name] for metrics in result.metrics_history]


def states(job):
    return [trial["state"] for trial in job.trials()]


def reach(job, *expected):
    """Wait for the sweep's trials to be in these states."""

    def reached():
        ended = job.status()["finished_at"]
        assert states(job) == list(expected) or not ended, log_of(job)
        return states(job) == list(expected)

    until(reached, f"trials that are {expected}")


def reserved(cluster):
    return [node["used"] for node in cluster.nodes().values() if node["used"]]


def trial_job(job, number):
    return fleet.get_job(until(lambda: next((trial["job"] for trial in job.trials()[number:]), None), "the trial"))


def driver(job):
    """Its node and its pid."""
    return until(lambda: (found := job.status()["driver"]) and found["pid"] and found, "the sweep's driver")
