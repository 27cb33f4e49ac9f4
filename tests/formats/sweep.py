"""A sweep that was cancelled halfway, as its storage holds it.

`python -m tests.formats.sweep FOLDER` records today's format. As with the snapshots, a recording is never made again.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from fleet import tune
from tests.formats.snapshot import ROOT, copy
from tests.harness import Cluster, script, until

TRIAL = """
    import json, os, pathlib, tempfile, time
    from fleet import tune
    x, checkpoint = json.loads(os.environ["FLEET_PARAMS"])["x"], tune.get_checkpoint()
    done = int(pathlib.Path(checkpoint.path, "step").read_text()) if checkpoint else 0
    for step in range(done + 1, 9):
        while (x, step) == (3, 2) and "HOLD" in os.environ:
            time.sleep(0.01)
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "step").write_text(str(step))
            tune.report({"score": x * step, "from": done}, checkpoint=tune.Checkpoint(folder))
"""


def record(target):
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder, "fleet")) as cluster:
        os.environ.update(cluster.start("a").env)
        os.chdir(tempfile.mkdtemp(dir=folder))
        searcher = tune.search.ConcurrencyLimiter(tune.search.BasicVariantGenerator(random_state=0), 1)
        scheduler = tune.schedulers.ASHAScheduler(max_t=2, reduction_factor=2)
        job = tune.Tuner(
            tune.Script(script(TRIAL), env={"HOLD": "1"}),
            param_space={"x": tune.grid_search([2, 1, 3, 2.5, 4]), "noise": tune.uniform(0, 1), "shape": (1, 2)},
            tune_config=tune.TuneConfig("max", "score", searcher, scheduler),
            run_config=tune.RunConfig(name="sweep", storage_path=folder),
        ).submit()
        until(lambda: list(Path(folder).glob("sweep/jobs/*-00002/manifests/*.json")))
        job.cancel()
        job.result(raise_on_error=False)
        copy(Path(folder, "sweep"), target, f"{folder}/sweep", ROOT)
        for leftover in target.glob("jobs/*/output*"):
            shutil.rmtree(leftover)
        # Nothing may depend on where the sweep used to be. The length stays, so that pickles do too.
        for path in filter(Path.is_file, target.rglob("*")):
            path.write_bytes(path.read_bytes().replace(folder.encode(), b"/gone".ljust(len(folder), b"_")))


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
