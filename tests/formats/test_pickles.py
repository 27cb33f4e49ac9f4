"""Pickles name modules and classes. Those that version 1 stored must open wherever their code has moved since."""

import json
import os
import sys
import zipfile
from pathlib import Path

import pytest

import fleet
from fleet import train, tune
from fleet.client.result import exception_of
from fleet.client.submission import submitting
from fleet.model import layout
from fleet.model.spec import JobSpec
from fleet.store.objects.storage import open_storage
from fleet.tune import search
from fleet.tune.search.optuna import OptunaSearch
from fleet.tune.tuner import SweepJob
from tests.formats.pickles import BUCKET, outcome_of
from tests.harness import log_of

with zipfile.ZipFile(Path(__file__).with_name("v1") / "pickles.zip") as _archive:
    OBJECTS = {key: _archive.read(key) for key in _archive.namelist()}
INDEX = json.loads(OBJECTS["index.json"])


@pytest.fixture(autouse=True)
def _same_python():
    assert list(sys.version_info[:2]) == INDEX["python"], "the recorded bytecode is for another Python"


def put_back(*prefixes):
    open_storage(BUCKET).put_all({key: data for key, data in OBJECTS.items() if key.startswith(prefixes)})


def parcel_of(record, **changes):
    """The job as it was stored, so that its ranks and its driver open the recorded blobs."""
    spec = JobSpec.model_validate({**record["spec"], **changes})
    digests = {
        "code": spec.code,
        "function": spec.function.blob,
        "callbacks": spec.function.callbacks,
        "sweep": spec.sweep and spec.sweep.blob,
    }
    blobs = {name: OBJECTS[layout.blob(digest)] for name, digest in digests.items() if digest}
    return submitting.PackedJob(spec, blobs, [])


def test_a_version_1_function_reads_its_datasets_and_goes_on_from_each_ranks_state(cluster):
    folder = layout.job(INDEX["training"])
    put_back("blobs/", "data/", folder)
    # Once `fleet gc` has run on a storage, a submission looks there for the datasets that its pickle names.
    open_storage(cluster.storage).put_all({key: data for key, data in OBJECTS.items() if key.startswith("blobs/")})
    recorded = train.Result.from_path(f"{BUCKET}/{folder}")
    before = recorded.return_value
    assert (before["resumed_at"], before["tally"].batches, len(before["seen"])) == (0, 3, 2)
    assert before["checkpoint"] == train.Checkpoint("s3://fleet/origin")
    assert before["dataset"].take_all() == [{"item": 5}, {"item": 6}]
    assert before["tables"]["parquet"][0]["a"] == 1

    record = json.loads(OBJECTS[f"{folder}/record.json"])
    job = submitting.submit(parcel_of(record, start_from=recorded.checkpoint.path))
    assert job.wait(200) == "succeeded", log_of(job)
    after = job.result().return_value
    assert (after["resumed_at"], after["tally"].batches) == (1, 3)
    assert (after["seen"], after["tables"]) == (before["seen"], before["tables"])
    assert after["weights"].tolist() == pytest.approx(before["weights"].tolist())
    assert "the callback sees 2 ranks and a rate of 0.01" in log_of(job)


def test_version_1_sweeps_go_on_from_their_snapshots_as_that_version_did(cluster):
    put_back("sweeps/")
    config = tune.Tuner.restore(f"{BUCKET}/sweeps/asha").get_results()[0].config
    assert (config["grid"], config["activation"](1), config["derived"].batches) == ((1, 2), 2, 50)

    jobs = {}
    for name, recorded in INDEX["sweeps"].items():
        record = json.loads(OBJECTS[f"sweeps/{name}/{layout.job(recorded['id'], 'record.json')}"])
        parcel = parcel_of(record, sweep={**record["spec"]["sweep"], "earlier": [record["id"]]})
        job_id = f"sweep-{os.urandom(5).hex()}"
        open_storage(record["home"]).put(layout.sweep_definition(job_id), parcel.blobs["sweep"])
        job = submitting.submit(parcel, job_id, (record["home"], record["root"]))
        jobs[name] = SweepJob(job.id, job._backend)
    for name, job in jobs.items():
        assert job.wait(200) == "succeeded", log_of(job)
        # A snapshot that does not load is skipped, and a replay of the journal leads to the same trials.
        assert "the snapshot had counted" in log_of(job), name
        assert not job.result().errors, log_of(job)
        assert outcome_of(job.result()) == INDEX["sweeps"][name]["outcome"], name


@pytest.mark.parametrize("failure", INDEX["exceptions"], ids=lambda failure: failure["type"])
def test_a_version_1_exception_comes_back_as_itself(failure):
    error = exception_of(failure)
    assert (type(error).__name__, str(error)) == (failure["type"], failure["message"])
    assert isinstance(error, fleet.FleetError) == (failure["type"] != "RankError")


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("basic", search.BasicVariantGenerator),
        ("limiter", lambda: search.ConcurrencyLimiter(search.BasicVariantGenerator(), 1)),
        ("repeater", lambda: search.Repeater(search.BasicVariantGenerator())),
        ("optuna", OptunaSearch),
    ],
)
def test_a_searcher_that_version_1_saved_makes_the_suggestion_that_was_next(name, make):
    Path("saved").write_bytes(OBJECTS[f"searchers/{name}.pkl"])
    searcher = make()
    searcher.restore("saved")
    assert searcher.suggest("t3")["x"] == INDEX["searchers"][name]
