"""What Celery clients see: submissions on the queue, and one task a rank."""

import json
import subprocess
import sys
import uuid

import pytest
from celery import Celery

import fleet
from fleet.model import layout
from fleet.model.errors import JobNotFoundError
from fleet.model.events import Requested
from fleet.store.jobs import requests
from fleet.store.objects.storage import open_storage
from fleet.store.redis import broker, keys
from tests.harness import Gate, attempt, run, start, until

SENDER = """
import json, os, sys
sys.modules["fleet"] = sys.modules["workers"] = None
from celery import Celery
app = Celery(broker=os.environ["FLEET_REDIS_URL"])
for _ in range(2):
    app.send_task("fleet.submit", args=[json.loads(sys.argv[2])], queue="fleet", task_id=sys.argv[1])
"""


@pytest.fixture
def app(cluster):
    with Celery(broker=cluster.redis.url, set_as_current=False) as client:
        yield client


def arrived(job_id):
    def found():
        try:
            return fleet.get_job(job_id)
        except JobNotFoundError:
            return None

    return until(found)


def test_a_task_sent_twice_by_a_plain_celery_client_makes_one_job(cluster):
    job_id, marks = str(uuid.uuid4()), Gate.folder() / "marks"
    spec = {"command": ["sh", "-c", f"echo $RANK >> {marks}"], "workers": 2, "max_failures": 1}
    subprocess.run([sys.executable, "-c", SENDER, job_id, json.dumps(spec)], check=True)
    assert arrived(job_id).wait(60) == "succeeded"
    subprocess.run([sys.executable, "-c", SENDER, job_id, json.dumps(spec)], check=True)
    until(lambda: not cluster.redis.client.exists(keys.SUBMIT_QUEUE, keys.INTAKE) and cluster.is_idle())
    assert sorted(marks.read_text().split()) == ["0", "1"]


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ({"args": [{"command": ["true"], "wrokers": 2}]}, "did you mean 'workers'"),
        ({"args": [{"command": ["true"], "workers": 0}]}, "workers: should be greater than or equal to 1"),
        ({"args": [["true"]]}, "a job spec is an object"),
        ({"args": []}, "takes one argument"),
        ({"args": [{"command": ["true"]}], "serializer": "pickle"}, "serializer='json'"),
        ({"args": [{"command": ["true"]}], "headers": {"eta": "soon"}}, "eta is not a time"),
        ({"args": [1, 2, {"command": ["true"]}]}, "takes one argument"),
        ({"args": [{"command": ["true"], "storage_path": "runs"}]}, "must be an absolute path"),
        ({"args": [{"command": ["python", "absent.py"]}]}, "absent.py does not exist"),
    ],
)
def test_a_bad_spec_is_recorded_under_its_tasks_id_with_the_reason(app, message, reason):
    job = arrived(app.send_task("fleet.submit", queue="fleet", **message).id)
    assert job.wait(60) == "failed"
    assert reason in job.status()["reason"]


def test_odd_ids_and_unreadable_messages_do_no_harm(app, cluster):
    cluster.redis.client.lpush(keys.SUBMIT_QUEUE, b"\xff not json", b"[]", b'{"headers": 3}')
    job_id = f"../../a b/é*{uuid.uuid4()}"
    app.send_task("fleet.submit", [{"command": "echo hello"}], queue="fleet", task_id=job_id, priority=5)
    job = arrived(job_id)
    assert job.result().error is None
    assert list(job.logs(0)) == ["[rank 0] hello"]
    assert job.status()["path"].startswith(f"{cluster.storage}/jobs/%2E.%2F")


def test_a_burst_keeps_its_order_through_duplicates_rejections_and_dependencies(app, cluster):
    waits = {"command": "true", "gpus_per_worker": 64}
    ids = [str(uuid.uuid4()) for _ in range(300)]
    odd = {3: {"after": ids[2]}, 5: {"wrokers": 1}, 8: {"pool": "absent"}, 280: {"after": ids[279]}}
    for number in (0, 1, 0, *range(2, 300), 1):
        app.send_task("fleet.submit", [{**waits, **odd.get(number, {})}], queue="staged", task_id=ids[number])
    redis = cluster.redis.client
    redis.rename("staged", keys.SUBMIT_QUEUE)
    try:
        until(lambda: not redis.exists(keys.SUBMIT_QUEUE, keys.INTAKE) and redis.sismember(keys.LIVE, ids[-1]))
        records = [json.loads(data) for data in redis.mget(map(keys.record, ids))]
        assert [number for number, record in enumerate(records) if record["state"] != "queued"] == [5, 8]
        order = [record["sequence"] for record in records if record["state"] == "queued"]
        assert order == list(range(order[0], order[0] + 298))
        assert (records[3]["awaiting"], records[280]["awaiting"]) == ([ids[2]], [ids[279]])
        assert all(open_storage(cluster.storage).exists(layout.job(job_id, "submitted.json")) for job_id in ids)
    finally:
        for job_id in ids:
            requests.send(redis, Requested(job_id, "cancel"))


def test_a_burst_fills_the_queue_to_its_limit_and_the_rest_are_rejected(new_cluster):
    cluster = new_cluster(FLEET_MAX_JOBS=3)
    with Celery(broker=cluster.redis.url, set_as_current=False) as app:
        ids = [app.send_task("fleet.submit", [{"command": "true"}], queue="fleet").id for _ in range(5)]
    redis = cluster.start().redis.client
    until(lambda: not redis.exists(keys.SUBMIT_QUEUE, keys.INTAKE))
    reasons = [json.loads(data)["reason"] for data in redis.mget(map(keys.record, ids))]
    assert ["the queue is full" in reason for reason in reasons] == [False] * 3 + [True] * 2


def test_a_ranks_message_delivered_again_starts_nothing(app, cluster):
    job = start("print('started'); wait_for('go')")
    node = attempt(job)["nodes"][0]
    token = cluster.redis.client.hkeys(keys.PLANS)[0].decode()
    fields, queue = {"job": job.id, "attempt": 1, "rank": 0, "token": token}, layout.node_queue(node)

    def deliver_again():
        for task_id in (broker.task_id(token, 0), "another"):
            app.send_task("fleet.rank", kwargs=fields, queue=queue, task_id=task_id)
        run("pass", label_selector={"zone": "east" if node == "a" else "west"})

    deliver_again()
    Gate.open("go")
    assert job.wait(60) == "succeeded"
    deliver_again()
    assert list(job.logs(0)) == ["[rank 0] started"]
    events = [json.loads(line) for line in cluster.workers[node].output().splitlines()]
    assert sum(event["event"] == "rank started" and event["job"] == job.id for event in events) == 1
