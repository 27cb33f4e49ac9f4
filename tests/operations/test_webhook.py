"""A job's end reaches the webhook, whatever happens to the receiver or the coordinator."""

import http.server
import json
import re
import threading
from pathlib import Path

import pytest
import redis

import fleet
from fleet import tune
from fleet.client import connection
from fleet.coordinator.background.webhooks import Webhook
from fleet.model.commands import Decision
from fleet.model.errors import SpecError
from fleet.model.jobs import Job
from fleet.store.redis import keys, webhooks
from fleet.store.redis.leader_state import LeaderState
from tests.harness import cli, script, start, until
from tests.harness.processes import free_port

MANUAL = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()


class Receiver(http.server.ThreadingHTTPServer):
    """`answer` is a function of the message that gives a status, and may block."""

    def __init__(self):
        self.answer, self.requests, self.taken = lambda message: 200, [], []
        receiver = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                receiver.requests.append((self.headers, body))
                status = receiver.answer(message := json.loads(body))
                receiver.taken += [message] * (status == 200)
                self.send_response_only(status)
                self.send_header("Location", "/elsewhere")
                self.end_headers()

            def do_GET(self):
                self.send_response_only(200)
                self.end_headers()

        super().__init__(("127.0.0.1", free_port()), Handler)
        self.url = f"http://someone:private-word@127.0.0.1:{self.server_port}/private-path"


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def receiver():
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def cancelled(name):
    job = start("pass", name=name, if_unplaceable="wait")
    job.cancel()
    assert job.wait(100) == "cancelled"
    return job.id


def test_ends_arrive_in_order_and_signed_through_a_silent_receiver_a_crash_and_refusals(new_cluster, receiver):
    own = new_cluster(FLEET_WEBHOOK_URL=receiver.url, FLEET_WEBHOOK_SECRET="private-key").start()
    released = threading.Event()
    receiver.answer = lambda message: released.wait() and 500
    ids = [cancelled("first")]
    until(lambda: receiver.requests, "the first try")
    ids += [cancelled(name) for name in ("refused", "last")]  # The loop goes on while the receiver says nothing.
    own.coordinators[0].kill()
    own.add_coordinator()
    answers = iter([503, 302, 200, 400, 200])
    receiver.answer = lambda message: next(answers)
    released.set()
    until(lambda: not own.redis.client.xlen(keys.WEBHOOKS), "the queue to empty")

    assert [message["job"]["id"] for message in receiver.taken] == [ids[0], ids[2]]
    assert receiver.taken[0]["text"] == f"Fleet job first ({ids[0]}) cancelled"
    assert json.loads(receiver.requests[0][1])["id"] == receiver.taken[0]["id"] != receiver.taken[1]["id"]
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], manual := {})
    for headers, body in receiver.requests:
        assert manual["is_from_fleet"](b"private-key", headers, body)
        assert not manual["is_from_fleet"](b"another", headers, body)
        assert headers["Authorization"] == "Basic c29tZW9uZTpwcml2YXRlLXdvcmQ="
    assert "giving up" in own.logs()
    assert "private" not in own.logs()


def test_the_local_fleet_delivers_before_it_stops_and_a_sweep_speaks_for_its_trials(receiver, monkeypatch):
    monkeypatch.setenv("FLEET_WEBHOOK_URL", receiver.url)
    space = {"x": tune.grid_search([1, 2])}
    sweep = tune.Tuner(lambda config: {"score": config["x"]}, param_space=space).submit()
    assert sweep.wait(100) == "succeeded"
    until(lambda: receiver.taken, "the sweep's end")

    client = redis.Redis.from_url(connection.current().local.info.redis_url, protocol=2)
    receiver.answer = lambda message: 503 if client.exists(keys.LEADER) else 200  # So only as the fleet stops.
    job = start("raise ValueError('<!channel> @all [look](here)')")
    assert job.wait(100) == "failed"
    fleet.shutdown()
    first, second = receiver.taken
    assert (first["job"]["id"], first["job"]["kind"]) == (sweep.id, "sweep")
    example = json.loads(re.search(r"```json\n(.*?)```", MANUAL, re.DOTALL)[1])
    assert (second.keys(), second["job"].keys()) == (example.keys(), example["job"].keys())
    assert second["job"]["error"] == {"type": "ValueError", "rank": 0, "node": "local"}
    assert second["job"]["reason"].endswith("<!channel> @all [look](here)")
    assert not any(markup in second["text"] for markup in ("<", "@all", "]("))


def test_the_queue_is_bounded_and_is_empty_without_a_webhook(new_cluster, monkeypatch):
    client = new_cluster().redis.client
    monkeypatch.setattr(webhooks, "KEPT", 3)
    jobs = {name: Job(name, None, "/s", "/s", "/s", 1.0, "failed", finished_at=2.0) for name in "abcde"}
    for has_webhook, expected in ((False, ""), (True, "cde")):
        leader_state = LeaderState(client, has_webhook=has_webhook)
        leader_state.load()
        assert leader_state.hold()
        leader_state.commit(Decision(2.0, "", jobs))
        leader_state.release()
        queued = [json.loads(fields[b"d"])["job"]["id"] for _, fields in client.xrange(keys.WEBHOOKS)]
        assert queued == list(expected)


def test_no_error_repeats_the_url(monkeypatch):
    for url in (
        "private",
        f"file://{script('', 'private')}",
        "http://127.0.0.1:private/",
        "http://127.0.0.1/private x",
    ):
        with pytest.raises(SpecError, match="FLEET_WEBHOOK_URL should look like") as refusal:
            Webhook(url, None)
        assert "private" not in str(refusal.value)
    assert Webhook(f"http://127.0.0.1:{free_port()}/private", None).post(b"{}") == "Connection refused"
    monkeypatch.setenv("FLEET_REDIS_URL", f"redis://127.0.0.1:{free_port()}/0")
    monkeypatch.setenv("FLEET_WEBHOOK_URL", "private")
    assert "FLEET_WEBHOOK_URL" in cli("coordinator", code=2).stderr
