"""A short chaos run, for tests."""

import subprocess
import sys
from pathlib import Path

from tests.chaos.faults import FAULTS


def run_each_once(kinds):
    command = [sys.executable, "-m", "tests.chaos", f"--kinds={kinds}", f"--faults={len(FAULTS[kinds])}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "equal an undisturbed run's" in done.stdout
