"""A job that came through a server is given nothing with which it could act as another user."""

import os
from pathlib import Path

import pytest
from botocore.exceptions import EndpointConnectionError

import fleet
from fleet import tune
from fleet.client import connection
from fleet.model.errors import NotAllowedError
from fleet.store.objects import s3_signing
from fleet.store.objects.s3_requests import Api, Request
from tests.harness import log_of, run, start
from tests.harness.team import Server, add_users

TRYING = """
import fleet
from fleet.client import driver_backend
from fleet.store.objects.storage import open_storage

def outcome(call):
    try:
        call()
    except fleet.FleetError as error:
        return type(error).__name__
    return "done"
"""


def test_no_process_of_a_job_has_the_workers_keys(team, s3_server):
    key = s3_server.env_vars["AWS_SECRET_ACCESS_KEY"]
    probe = "cat /proc/self/environ /proc/$PPID/environ | tr '\\0' '\\n' | grep -c ^AWS_SECRET_ACCESS_KEY"

    def trial(config):
        tune.report({"has_key": int(key in os.environ.values())})

    assert list(run(f"os.system({probe!r})").logs(0)) == ["[rank 0] 0"]
    assert tune.Tuner(trial).fit()[0].metrics["has_key"] == 0
    child = run(f"import fleet; print(*fleet.submit(['sh', '-c', {probe!r} + '; true']).logs(0, follow=True))")
    assert list(child.logs(0)) == ["[rank 0] [rank 0] 0"]
    asking = start("", secrets=["AWS_SECRET_ACCESS_KEY"])
    assert (asking.wait(100), "FLEET_SECRET_AWS_SECRET_ACCESS_KEY" in log_of(asking)) == ("failed", True)


def test_a_job_that_is_submitted_directly_still_has_the_keys(team, monkeypatch):
    monkeypatch.delenv("FLEET_URL")
    team.cluster.export(monkeypatch)
    assert list(run("print('AWS_SECRET_ACCESS_KEY' in os.environ)").logs(0)) == ["[rank 0] True"]


def test_a_job_reads_what_its_owner_can_and_changes_nothing_of_anothers(team, s3_server):
    adas = run("save({}, {'w': 'ada'})")
    storage, path = team.cluster.storage, adas.checkpoint().path
    team.become("grace")
    own = run("save({}, {'w': 'grace'})")
    source = f"""{TRYING}
storage, worker = open_storage({storage!r}), driver_backend.current()
with fleet.get_job({adas.id!r}).checkpoint().as_directory() as folder:
    print(Path(folder, "w").read_text())
print(outcome(lambda: fleet.get_job({own.id!r}).checkpoint().set_metadata({{"by": "job"}})))
for call in (
    lambda: fleet.get_job({adas.id!r}).checkpoint().set_metadata({{}}),
    lambda: open_storage({path!r}).put("w", b"planted"),
    lambda: storage.put("jobs/{adas.id}/return.1.pkl", b"planted"),
    lambda: storage.delete("jobs/{adas.id}/submitted.json"),
    lambda: storage.delete_folder("jobs/{adas.id}"),
    lambda: worker.sign_read("put_object", {{"Bucket": {s3_server.bucket!r}, "Key": "x"}}),
    lambda: worker.sign_read("get_object", {{"Bucket": {s3_server.bucket!r}, "Key": "another-fleet/x"}}),
    lambda: fleet.submit(["true"], name="x", storage_path={storage + "/models"!r}),
):
    print(outcome(call))
print(outcome(lambda: storage.put("blobs/" + "0" * 64, b"planted")))
"""
    said = [line.removeprefix("[rank 0] ") for line in run(source).logs(0)]
    assert said == ["ada", "done", *["NotAllowedError"] * 8, "SpecError"]
    assert own.checkpoint().get_metadata() == {"by": "job"}
    with adas.checkpoint().as_directory() as folder:
        assert Path(folder, "w").read_text() == "ada"


@pytest.mark.parametrize(
    ("operation", "arguments"),
    [
        ("get_object", {"Bucket": "b", "Key": "fleet-other/x"}),
        ("get_object", {"Bucket": "b", "Key": "fleet/../x"}),
        ("get_object", {"Bucket": "b/fleet", "Key": "x"}),
        ("get_object", {"Bucket": "b", "Key": "fleet/x", "VersionId": "1"}),
        ("list_objects_v2", {"Bucket": "b", "Prefix": "fleet"}),
        ("list_objects_v2", {"Bucket": "b"}),
        ("delete_object", {"Bucket": "b", "Key": "fleet/x"}),
    ],
)
def test_a_worker_signs_only_reads_within_the_roots(operation, arguments):
    with pytest.raises(NotAllowedError):
        s3_signing.read_url(["s3://b/fleet"], operation, arguments)


def test_a_root_itself_can_be_looked_at_and_no_error_shows_a_signature(s3_server, monkeypatch):
    for name, value in s3_server.env_vars.items():
        monkeypatch.setenv(name, value)
    root = f"s3://{s3_server.bucket}/sets"
    url = s3_signing.read_url([root], "head_object", {"Bucket": s3_server.bucket, "Key": "sets"})
    error = Request(Api(root, s3_server.bucket), "head_object").explain(EndpointConnectionError(endpoint_url=url))
    assert ("X-Amz-Signature" in url, '/sets"' in str(error), "X-Amz" in str(error)) == (True, True, False)


def test_a_job_gets_the_keys_that_are_meant_for_jobs_and_stays_confined_if_the_users_are_lost(
    new_cluster, s3_server, monkeypatch
):
    cluster = new_cluster(storage=s3_server.prefix(), **s3_server.env_vars)
    cluster.add_coordinator()
    cluster.add_worker("a", FLEET_SECRET_AWS_ACCESS_KEY_ID="for-jobs", FLEET_SECRET_AWS_SECRET_ACCESS_KEY="read-only")
    tokens = add_users(cluster.ready())
    with Server(cluster) as server:
        server.sign_in(monkeypatch, tokens["ada"])
        adas = start("wait_for('never')")
        server.sign_in(monkeypatch, tokens["grace"])
        graces = start(f"""{TRYING}
print(os.environ["AWS_ACCESS_KEY_ID"], len(open_storage({cluster.storage!r}).children("jobs")))
while fleet.client.connection.current().users():
    time.sleep(0.1)
print(outcome(fleet.get_job({adas.id!r}).cancel))
""")
        assert next(graces.logs(0, follow=True)) == "[rank 0] for-jobs 2"
        cluster.redis.client.delete("fleet:users")
    monkeypatch.delenv("FLEET_URL")
    cluster.export(monkeypatch)
    assert list(fleet.get_job(graces.id).logs(0, follow=True))[-1] == "[rank 0] NotAllowedError"
    assert connection.current().is_live(adas.id)
