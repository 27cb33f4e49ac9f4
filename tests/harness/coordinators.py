"""Ways to disturb a coordinator, and to see what it says of itself."""

import base64
import contextlib
import json
import shutil
import urllib.error
import urllib.request
import uuid

from fleet.store.redis import keys, presence
from tests.harness.processes import until


def envelope(job_id, spec, **changes):
    """A message for the queue, as Celery writes it."""
    message = {
        "content-type": "application/json",
        "headers": {"id": job_id, "task": "fleet.submit"},
        "properties": {"correlation_id": job_id, "body_encoding": "base64"},
        "body": base64.b64encode(json.dumps([[spec], {}, {}]).encode()).decode(),
    }
    return json.dumps({**message, **changes})


def enqueue(cluster, **spec):
    job_id = str(uuid.uuid4())
    cluster.redis.client.lpush(keys.SUBMIT_QUEUE, envelope(job_id, {"command": "true", **spec}))
    return job_id


def record(cluster, job_id):
    """As Redis has it, or empty."""
    return json.loads(cluster.redis.client.get(keys.record(job_id)) or "{}")


def reaches(cluster, job_id, state):
    until(lambda: record(cluster, job_id).get("state") == state, f"job {job_id} to be {state}", 40)
    return record(cluster, job_id)


def taken_in(cluster, *ids):
    until(lambda: all(cluster.redis.client.smismember(keys.LIVE, ids)), "the coordinator to take them in")


def problem(cluster):
    return "".join(each.get("problem", "") for each in presence.coordinators(cluster.redis.client))


def health(port):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz") as reply:
            return reply.status, reply.read().decode().strip()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode().strip()


@contextlib.contextmanager
def writes_lost(cluster):
    """At its end, Redis restarts without what was written meanwhile, as a replica that lagged would."""
    server = cluster.redis
    earlier = server.folder.with_name("earlier")
    server.freeze()
    shutil.copytree(server.folder, earlier)
    server.thaw()
    yield
    server.kill()
    shutil.rmtree(server.folder)
    earlier.rename(server.folder)
    server.start()
