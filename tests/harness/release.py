"""The previous release, for tests and benchmarks that run it beside this code.

Its wheel is in the repository, so they need neither git's history nor a network.
"""

import compileall
import zipfile
from pathlib import Path

VERSION = "0.1.0"
WHEEL = Path(__file__).parents[1] / f"formats/v1/fleet_train-{VERSION}-py3-none-any.whl"


def install(folder):
    """Unpack it there. Returns the variables under which this interpreter, and those it starts, import it."""
    with zipfile.ZipFile(WHEEL) as wheel:
        wheel.extractall(folder)
    compileall.compile_dir(folder, quiet=1)
    return {"PYTHONPATH": str(folder)}
