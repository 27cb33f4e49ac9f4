"""Submitting a program that is written for Determined."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import fleet
from tests.harness import Gate, script
from tests.launch.trials import PRELUDE

LAYER = "python3 -m determined.launch.torch_distributed "


def write(source, entrypoint="python3 program.py", slots=1, searcher=(), **keys):
    script(PRELUDE + "import determined as det\n" + textwrap.dedent(source), "program.py")
    config = {
        "entrypoint": entrypoint,
        "searcher": {"name": "single", "metric": "loss", **dict(searcher)},
        "resources": {"slots_per_trial": slots},
        "reproducibility": {"experiment_seed": 1},
        "max_restarts": 0,
        "cpus_per_worker": 0.5,
        "env": {"GATES": str(Gate.folder()), **keys.pop("env", {})},
        **keys,
    }
    Path("experiment.json").write_text(json.dumps(config))


def submit(*arguments, **keys):
    write(*arguments, **keys)
    return fleet.submit("experiment.json")


def results(job):
    """Rank 0's reports that no restart has superseded."""
    rows = [row for row in job.metrics() if (row["rank"], row["kind"], row["superseded"]) == (0, "report", False)]
    return [row["metrics"] for row in rows]


def outside_a_job(source, *arguments):
    """Run a script through `python -m fleet.compat`, and return what it prints."""
    script(textwrap.dedent(source), "outside.py")
    command = [sys.executable, "-m", "fleet.compat", "outside.py", *arguments]
    ran = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "XDG_DATA_HOME": os.getcwd()})
    assert ran.returncode == 0, ran.stderr
    return ran.stdout
