"""What careless or broken senders put on the submission queue."""

import base64
import json
import uuid

from fleet.store.redis import keys

_DEEP = "[" * 100_000 + "]" * 100_000


def send_malformed(redis):
    """One of each kind, and then a good message. Returns the id of that one's job."""
    good = str(uuid.uuid4())
    spec = {"command": ["true"], "cpus_per_worker": 0}
    messages = [
        b"\xff\x00 is not JSON",
        "null",
        _DEEP,
        json.dumps({"headers": {"id": 7}, "properties": []}),
        _envelope(_DEEP),
        _envelope(json.dumps([[{**spec, "\ud800": 1}], {}, {}])),
        _envelope(json.dumps([[{**spec, "workers": "\ud800"}], {}, {}])),
        _envelope(json.dumps([[spec], {}, {}]), task="\ud800"),
        _envelope(json.dumps([[spec], {}, {"chain": [7, {"options": []}], "errbacks": {"task": None}}])),
        _envelope(json.dumps([[spec], {}, {"chord": {"subtask_type": "chord", "kwargs": 1}}]), group="\ud800"),
        _envelope(json.dumps([["id", {"task": "any"}], {"result": [[None]]}, {}]), task=keys.UNLOCK_TASK),
        _envelope(json.dumps([[{}], {}, {}]), task=keys.CANCEL_TASK),
        _envelope(json.dumps([[spec], {}, {}]), id=good),
    ]
    redis.lpush(keys.SUBMIT_QUEUE, *messages)
    return good


def _envelope(body, **headers):
    return json.dumps(
        {
            "body": base64.b64encode(body.encode()).decode(),
            "content-type": "application/json",
            "headers": {"task": keys.SUBMIT_TASK, "id": str(uuid.uuid4()), **headers},
            "properties": {"body_encoding": "base64"},
        }
    )
