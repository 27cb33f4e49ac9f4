"""Every kind of pickle that Fleet stores, in one archive of a bucket's objects.

`python tests/formats/pickles.py ARCHIVE` records what the `fleet` that it imports writes. As with the snapshots, a
recording is never made again. Functions are pickled as bytecode, so it opens only on the Python that made it.
Fleet's own lambdas keep their file names, so import it through a link with a neutral path, such as /tmp/fleet-0.1.0.
"""

import importlib
import json
import os
import pkgutil
import sys
import tempfile
import types
import zipfile
from pathlib import Path

import cloudpickle

import fleet
from fleet import tune
from fleet.client.result import exception_of
from fleet.model import errors
from fleet.store.objects.storage import open_storage
from fleet.train import failures
from tests.harness import S3, Cluster, log_of, until

BUCKET = "s3://fleet/recorded-pickles"
"""Datasets' plans hold addresses, so the objects have to be put back where they were."""

SPACE = {"x": tune.uniform(0, 1)}


def outcome_of(results):
    """What a sweep's trials did."""
    return [[[row["step"], round(row["x"], 9)] for row in result.metrics_history] for result in results]


def record(target):
    with tempfile.TemporaryDirectory() as folder:
        s3 = S3(Path(folder, "s3")).start()
        hold = Path(folder, "hold")
        try:
            with Cluster(Path(folder, "fleet"), BUCKET, HOLD=hold, **s3.env_vars) as cluster:
                cluster.add_coordinator()
                cluster.add_worker("a", "--cpus", 8)
                os.environ.update(cluster.ready().env)
                programs = _load_programs()
                os.chdir(tempfile.mkdtemp(dir=folder))
                index = {
                    "python": list(sys.version_info[:2]),
                    "training": _record_training(programs),
                    "exceptions": _record_exceptions(programs),
                    "searchers": _record_searchers(programs),
                }
                _record_lightning()
                objects, index["sweeps"] = _record_sweeps(programs, hold)
        finally:
            s3.kill()
    private = [
        folder,
        sys.prefix,
        str(Path(fleet.__file__).resolve().parents[1]),
        str(Path(__file__).parent),
    ]
    with zipfile.ZipFile(target, "x", zipfile.ZIP_DEFLATED) as archive:
        for key, content in sorted({**objects, "index.json": json.dumps(index, indent=1).encode()}.items()):
            for text in private:
                if key.endswith((".json", ".jsonl")):
                    content = content.replace(text.encode(), b"/gone")
                assert text.encode() not in content, f"{key} holds {text}"
            archive.writestr(zipfile.ZipInfo(key), content, zipfile.ZIP_DEFLATED)


def _load_programs():
    """As a module that travels by value, under a file name that says nothing of this machine."""
    source = Path(__file__).with_name("pickled_programs.py").read_text()
    module = sys.modules["programs"] = types.ModuleType("programs")
    cloudpickle.register_pickle_by_value(module)
    exec(compile(source, "programs.py", "exec"), vars(module))
    return module


def _record_training(programs):
    for name, content in programs.data_files().items():
        open_storage(BUCKET).put(f"data/{name}", content)
    job = programs.trainer(f"{BUCKET}/data").submit()
    assert job.wait(300) == "succeeded", log_of(job)
    until(lambda: open_storage(BUCKET).exists(f"jobs/{job.id}/record.json"))
    return job.id


def _record_exceptions(programs):
    """A user's own, and each of Fleet's, as a rank describes them."""
    for module in pkgutil.walk_packages(fleet.__path__, "fleet."):
        if module.name.startswith(("fleet.data", "fleet.tune.engine.row_handlers", "fleet.train.pickling")):
            importlib.import_module(module.name)
    own = programs.RankError("it broke")
    special = {
        "FieldError": [[(("workers",), "it broke")]],
        "WorkerGroupError": ["it broke", {0: own}],
        "ControllerError": [own, "it broke"],
    }
    kinds = [errors.FleetError]
    for kind in kinds:
        kinds += [inner for inner in kind.__subclasses__() if inner not in kinds]
    raised = [own, *(kind(*special.get(kind.__name__, ["it broke"])) for kind in kinds)]
    described = [failures.describe(error) for error in raised]
    return [each for each in described if type(exception_of(each)).__name__ == each["type"]]


def _record_searchers(programs):
    """What `Searcher.save` writes after three suggestions, and the suggestion that follows."""
    following = {}
    for name, searcher in programs.searchers().items():
        searcher.set_search_properties("score", "max", dict(SPACE), num_samples=9)
        for number in range(3):
            searcher.suggest(f"t{number}")
            searcher.on_trial_complete(f"t{number}", {"score": number})
        searcher.save("searcher.pkl")
        open_storage(BUCKET).put(f"searchers/{name}.pkl", Path("searcher.pkl").read_bytes())
        following[name] = searcher.suggest("t3")["x"]
    return following


def _record_lightning():
    import torch

    from fleet.train.lightning.rank_state import RankState
    from fleet.train.torch import rng

    torch.manual_seed(0)
    streams = rng.capture(torch.device("cpu"))
    RankState(1, None, streams, streams, 1).write(Path.cwd(), 0)
    open_storage(BUCKET).put("lightning/fleet_rank0.pt", Path("fleet_rank0.pt").read_bytes())


def _record_sweeps(programs, hold):
    """The bucket once each has been cancelled halfway, and how each ended when this version took it up again."""
    hold.touch()
    bucket, tuners = open_storage(BUCKET), programs.tuners(f"{BUCKET}/sweeps")
    jobs = {name: tuner.submit() for name, tuner in tuners.items()}
    for name, job in jobs.items():

        def is_held(name=name, job=job):
            assert not job.status()["finished_at"], log_of(job)
            third = job.trials()[2:3]
            key = f"sweeps/{name}/jobs/{job.id}/snapshot.pkl"
            saved = third and third[0]["metrics"] and third[0]["state"] == "running" and bucket.exists(key)
            return saved and f"{job.id}-00002.1.".encode() in bucket.get(key)

        until(is_held, f"a snapshot of the sweep {name}", 300)
    for job in jobs.values():
        job.cancel()
        job.result(raise_on_error=False)
    until(lambda: not bucket.keys("unfinished"))
    unwanted = ("/log/", "/profile/", "/output", "live.json", "summary.json", "history/", "submitted.json")
    keys = [key for key in bucket.keys("") if not key.startswith("jobs/sweep-")]  # Each sweep's folder has copies.
    objects = {key: bucket.get(key) for key in keys if not any(part in key for part in unwanted)}
    hold.unlink()
    again = {name: tune.Tuner.restore(job.id, tuners[name]._bound).submit() for name, job in jobs.items()}
    return objects, {name: {"id": job.id, "outcome": outcome_of(again[name].result(300))} for name, job in jobs.items()}


if __name__ == "__main__":
    print("recording what", fleet.__file__, "writes")
    record(Path(sys.argv[1]).absolute())
