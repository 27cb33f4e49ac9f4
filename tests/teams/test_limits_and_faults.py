"""What the server refuses, and what a client sees when it fails."""

import hashlib
import json
import os
import socket
import threading
import time
import types
from pathlib import Path
from urllib.parse import urlencode

import pytest
import urllib3

import fleet
from fleet.client import connection
from fleet.model import limits
from fleet.model.errors import NotAllowedError
from fleet.server.api import gate, rates
from fleet.store import users
from fleet.store.objects.served import Served
from fleet.store.objects.storage import open_storage
from fleet.system import server_requests
from tests.harness import Gate, run, start, until
from tests.harness.team import Server, add_users


def submission(job_id, code=b""):
    head = {"job_id": job_id, "spec": {"command": ["true"]}, "blobs": {"code": len(code)} if code else {}}
    return json.dumps(head).encode() + b"\n" + code


def test_a_repeated_submission_makes_no_second_job(team):
    job_id = f"job-{os.urandom(6).hex()}"

    def send():
        assert team.server.ask("POST", "/v1/submit", team.tokens["ada"], submission(job_id)).status == 200

    send(), send()
    job = fleet.get_job(job_id)
    job.result(100)
    before = job.status()
    team.cluster.redis.client.delete(f"fleet:record:{job_id}")  # As when it has aged out.
    send()
    assert (job.status(), len(before["attempts"])) == (before, 1)


def test_an_interrupted_or_oversized_upload_leaves_nothing(new_cluster):
    cluster = new_cluster().start()
    token = add_users(cluster)["ada"]
    with Server(cluster) as server:

        def sent(path, headers, body):
            with socket.create_connection(("127.0.0.1", server.port)) as connection:
                head = f"POST {path} HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {token}\r\n{headers}\r\n\r\n"
                connection.sendall(head.encode() + body)
                if "chunked" not in headers:
                    connection.shutdown(socket.SHUT_WR) if body else None
                return connection.recv(1000)

        whole = submission("job-000000000001", bytes(10 * limits.MIB))
        sent("/v1/submit", f"Content-Length: {len(whole)}", whole[:-1])
        assert server.ask("POST", "/v1/submit", token, whole[:-1]).status == 400
        assert b" 413 " in sent("/v1/submit", f"Content-Length: {2 * limits.UPLOAD_BYTES}", b"")
        assert b" 413 " in sent("/v1/jobs", f"Content-Length: {limits.REQUEST_BYTES + 1}", b"")
        size = limits.REQUEST_BYTES + 1
        assert b" 413 " in sent("/v1/jobs", "Transfer-Encoding: chunked", b"%x\r\n" % size + bytes(size))
        assert server.ask("POST", "/v1/jobs", token, {"everything": True}).json() == []
        assert not {"jobs", "blobs"} & set(os.listdir(cluster.storage))
        assert '"exception"' not in server.output()


def test_odd_requests_are_refused_by_name(team):
    def submitted(blob=b"", **spec):
        head = {"job_id": "job-000000000002", "spec": spec, "blobs": {"function": len(blob)} if blob else {}}
        return json.dumps(head).encode() + b"\n" + blob

    function = {"blob": hashlib.sha256(b"\xff").hexdigest(), "python": "3.11"}
    for route, body, why in (
        ("cleanup", {"request": {"what": "jobs", "ids": ["a"], "before": 1e10}}, "either jobs' ids or"),
        ("search", {"query": {"limit": 10**30}}, "limit should be"),
        ("submit", submitted(b"\xff", function=function), "not a pickle"),
        ("submit", submitted(command=["true"], params={"a": "\ud800"}), "not valid Unicode"),
    ):
        answer = team.server.ask("POST", f"/v1/{route}", team.tokens["ada"], body)
        assert (answer.status, why in answer.json()["error"]) == (400, True), answer.data


def test_a_token_that_is_revoked_while_its_request_arrives_does_nothing(new_cluster):
    cluster, body = new_cluster().start(), b'{"name": "eve", "role": "admin"}'
    token = add_users(cluster)["root"]
    with Server(cluster) as server, socket.create_connection(("127.0.0.1", server.port)) as sender:
        headers = f"Authorization: Bearer {token}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        sender.sendall(f"POST /v1/add_user HTTP/1.1\r\nHost: h\r\nExpect: 100-continue\r\n{headers}\r\n\r\n".encode())
        assert b" 100 " in sender.recv(1000)
        users.remove(cluster.redis.client, "root")
        sender.sendall(body)
        assert b" 401 " in sender.recv(1000)
    assert "eve" not in users.stored(cluster.redis.client)


def test_a_long_request_whose_answer_is_lost_is_repeated(team, monkeypatch):
    server, elapsed, answers = connection.current().server, [0.0], []
    assert server.session
    pool = server._pool(os.getpid())

    def urlopen(*arguments, real=pool.urlopen, **options):
        answers.append(real(*arguments, **options))
        if len(answers) == 1:
            elapsed[0] += 3600
            raise urllib3.exceptions.ProtocolError("the answer was lost")
        return answers[-1]

    monkeypatch.setattr(pool, "urlopen", urlopen)
    monkeypatch.setattr(
        server_requests, "time", types.SimpleNamespace(monotonic=lambda: 1 + elapsed[0], sleep=time.sleep)
    )
    assert len(connection.current().nodes()) == len(answers) == 2


def test_a_flood_is_refused_with_its_limit_and_harms_no_other_user(new_cluster):
    cluster = new_cluster().start()
    tokens = add_users(cluster)
    with Server(cluster) as server:

        def flooded(token, route, body):
            answers = (server.ask("POST", f"/v1/{route}", token, body) for _ in range(20_000))
            return next(answer for answer in answers if answer.status == 429).json()["error"]

        assert "20 requests without a valid token a second" in flooded("flt_wrong", "nodes", {})
        assert "20 actions a second" in flooded(tokens["ada"], "add_pool", {"name": "p"})
        assert server.ask("POST", "/v1/add_pool", tokens["root"], {"name": "p"}).status == 200


def test_a_rate_allows_its_burst_and_then_its_pace(monkeypatch):
    monkeypatch.setattr(rates.time, "monotonic", lambda: now)
    now, rate = 100.0, rates.RateLimit(4, 8, "things")
    assert sum(rate.allows("a") for _ in range(20)) == 8
    now += 1
    assert (sum(rate.allows("a") for _ in range(20)), rate.allows("b")) == (4, True)


def test_the_server_reaches_nothing_outside_its_roots(new_cluster, tmp_path, monkeypatch):
    cluster, shared = new_cluster().start(), tmp_path / "shared"
    token = add_users(cluster)["root"]
    (private := tmp_path / "shared-private").mkdir(), shared.mkdir()
    (private / "key").write_text("private"), (shared / "data").write_text("shared")
    (shared / "link").symlink_to(private)
    with Server(cluster, "--storage-root", shared) as server:

        def asked(method, location, body=None):
            return server.ask(method, f"/v1/files?{urlencode({'location': location})}", token, body)

        assert asked("GET", shared / "data").data == b"shared"
        outside = (private / "key", shared / "link/key", f"{shared}/../shared-private/key", "s3://other/key", "data")
        assert [asked("GET", each).status for each in outside] == [403, 403, 400, 403, 403]
        assert asked("PUT", shared / "data", b"changed").status == 403
        assert asked("PUT", f"{cluster.storage}/blobs/{hashlib.sha256(b'a').hexdigest()}", b"b").status == 400
        zipped = json.dumps({"job_id": "job-000000000001", "spec": {"command": ["true"], "working_dir": "../a.zip"}})
        for route, body in (
            *(("get", {"job_id": "a", "home": home}) for home in (str(private), "../shared-private", "", "\0")),
            ("resolve_start", {"start_from": f"{shared}/link:latest"}),
            ("files/keys_after", {"location": str(shared), "after": "", "count": 9}),
            ("submit", zipped.encode()),
        ):
            assert server.ask("POST", f"/v1/{route}", token, body).status == 403, body
        (shared / os.fsdecode(b"caf\xe9")).write_text("Latin-1")
        server.sign_in(monkeypatch, token)
        for option, place in (("storage_path", ""), ("working_dir", "a.zip")):
            with pytest.raises(NotAllowedError, match="--storage-root"):
                start("", **{option: str(private / place)})
        with pytest.raises(NotAllowedError, match="a link that leads out"):
            start("", storage_path=str(shared), name="link/run")
        Served(connection.current().server, str(shared)).get_file(os.fsdecode(b"caf\xe9"), Path("copy"))
        assert Path("copy").read_text() == "Latin-1"
        assert start("", storage_path=str(shared), name="allowed").status()["state"] == "queued"
    assert os.listdir(private) == ["key"]


def test_a_follower_and_a_download_carry_on_through_a_restart(team, monkeypatch):
    with Server(team.cluster) as server:
        server.sign_in(monkeypatch, team.tokens["ada"])
        job = start(
            "print(1); wait_for('second'); print(2); wait_for('end'); print(3); save({}, {'w': os.urandom(2**26)})"
        )
        lines = job.logs(0, follow=True)
        assert next(lines) == "[rank 0] 1"
        server.kill(), Gate.open("second")
        (restart := threading.Thread(target=server.start)).start()
        assert next(lines) == "[rank 0] 2"
        restart.join(), Gate.open("end")
        assert list(lines) == ["[rank 0] 3"]

        checkpoint, digest, offsets = job.result().checkpoint, hashlib.sha256(), []

        def take(data, offset):
            if not offsets:
                server.kill(), server.start()
            offsets.append(offset), digest.update(data)

        assert open_storage(checkpoint.path).read_span("w", range(2**26), 2**26, take)
        assert digest.digest() == hashlib.sha256(Path(checkpoint.to_directory("copy"), "w").read_bytes()).digest()
        assert offsets == sorted(set(offsets))


def test_a_download_ends_when_its_token_is_revoked(team):
    path = run("save({}, {'w': bytes(2**27)})").checkpoint().path
    token = users.add(team.cluster.redis.client, "leaving", "viewer")
    with Server(team.cluster) as server:
        answer = server.ask("GET", f"/v1/files?{urlencode({'location': f'{path}/w'})}", token, preload_content=False)
        users.remove(team.cluster.redis.client, "leaving")
        revoked_at = time.monotonic()
        until(lambda: time.monotonic() > revoked_at + gate._CHECK_LASTS_S)
        with pytest.raises(urllib3.exceptions.ProtocolError):
            answer.read()


def test_while_redis_is_away_the_server_says_so_and_then_carries_on(new_cluster, monkeypatch):
    cluster = new_cluster().start("a")
    token = add_users(cluster)["ada"]
    with Server(cluster) as server:
        server.sign_in(monkeypatch, token)
        run("")
        cluster.redis.stop()
        answer = server.ask("POST", "/v1/nodes", token, {})
        assert (answer.status, str(cluster.redis.port) in answer.json()["error"]) == (503, False)
        cluster.redis.start()
        until(lambda: server.ask("POST", "/v1/has_leader", token, {}).data == b"true")
        run("")
