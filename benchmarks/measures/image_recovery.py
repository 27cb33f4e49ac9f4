"""From killing a rank to the first step of the next attempt, inside an image and outside one.

The image has this machine's own Python and torch, so both sides run the same code, and it has nothing of Fleet's.
"""

import os
from functools import partial

from benchmarks.bench import Bench
from benchmarks.measures.recovery import time_to_resume
from benchmarks.table import Row, within
from benchmarks.workload import check
from tests.harness.images import PROGRAMS, Image


def measure(bench: Bench) -> list[Row]:
    check((PROGRAMS / "apptainer").exists(), "`make bench` installs Apptainer")
    image = Image(bench.folder / "image", python=True).archive(bench.folder / "image.tar")
    bench.variables["PATH"] = os.pathsep.join([os.environ["PATH"], str(PROGRAMS)])
    bench.callback(bench.variables.pop, "PATH")
    running = bench.fleet().running
    sides = {"": partial(running, image=image), "outside": running}
    took = bench.compare(7, partial(time_to_resume, bench), sides)
    return [within("SIGKILL to first resumed step, in an image", took[""], took["outside"], 2)]
