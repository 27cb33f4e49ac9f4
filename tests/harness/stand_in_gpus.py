"""Stand-ins for what needs a GPU: gloo in place of the doctor's NCCL, and a CUDA driver."""

import os
import subprocess
from pathlib import Path

from tests.harness.cluster import script
from tests.harness.processes import program

# A clock that only an all-reduce moves makes the bandwidth the same under any load.
_GLOO = """
    import os, sys, time, types
    from pathlib import Path

    def stand_in():
        if not (probe := sys.modules.get("fleet.admin.doctor.nccl_probe")):
            return
        file = Path(__file__).with_name(os.environ["FLEET_NODE"])
        fault, all_reduce, clock = file.exists() and file.read_text(), probe.dist.all_reduce, [0.0]

        def faulty(values):
            if fault == "crash":
                os._exit(1)
            if fault == "wrong":
                values[-1] += 1
            clock[0] += 1e-5 if fault == "slow" else 1e-6
            all_reduce(values)

        probe._BACKEND, probe._DEVICE, probe._ELEMENTS, probe.dist.all_reduce = "gloo", "cpu", 1000, faulty
        probe.time = types.SimpleNamespace(perf_counter=lambda: clock[0])

    os.register_at_fork(after_in_child=stand_in)
"""

_DRIVER = """
    static int initialised;
    int cuInit(unsigned flags) { initialised = 1; return 0; }
    int cuDeviceGetCount(int *count) { *count = 1; return initialised ? 0 : 3; }
"""


def gloo_for_nccl(folder):
    """Return the variables for a worker. A file in the folder that has a node's name says: slow, wrong or crash."""
    script(_GLOO, folder / "sitecustomize.py")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def cuda_driver(folder):
    """Build a libcuda, and return its path."""
    source, library = script(_DRIVER, folder / "driver.c"), Path(folder, "libcuda.so.1")
    subprocess.run([program("cc"), "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True)
    return library
