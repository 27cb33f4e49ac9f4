import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos.faults import FAULTS


@pytest.mark.timeout(900)
def test_training_through_one_fault_of_each_kind_gives_the_undisturbed_weights():
    command = [sys.executable, "-m", "tests.chaos", f"--faults={len(FAULTS)}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "equal an undisturbed run's" in done.stdout
