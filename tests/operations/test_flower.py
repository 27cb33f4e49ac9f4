"""`fleet flower`: every rank is a task whose state is true, Terminate works, and nothing else gets in or out."""

import ast
import asyncio
import contextlib
import http.client
import json
import os
import re
import signal
import time
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import sync_playwright

import fleet
from fleet import train
from fleet.model import layout
from fleet.server.auth import basic
from fleet.server.flower_tasks import Tasks
from fleet.store.redis import broker
from fleet.store.redis.address import Address
from tests.harness import Gate, Process, attempt, cli, gone, log_of, pids, run, start, until
from tests.harness.cluster import FLEET
from tests.harness.processes import free_port, program
from tests.harness.secured import SecuredRedis, SecuredSentinel

LOGIN = "night:canary-pässword:1"


class Flower(Process):
    def __init__(self, login=None, **variables):
        self.port, self.login = free_port(), login
        env = {**os.environ, **variables, "FLEET_FLOWER_AUTH": login or ""}
        super().__init__([*FLEET, "flower", "--port", self.port], Path.cwd().parent / f"flower-{self.port}.log", env)

    def __enter__(self):
        self.start().wait_until(lambda: "Flower is at" in self.output(), "Flower")
        self.link = re.search(r"Flower is at (\S+)", self.output())[1]
        return self

    def __exit__(self, *_):
        self.kill()
        print(self.output())
        assert '"exception"' not in self.output()

    def ask(self, path, method="GET", **headers):
        """The status and the body. A header of None is left out."""
        login = basic(self.login) if self.login else f"Bearer {self.link.partition('?token=')[2]}"
        headers = {"Authorization": login, **headers}
        headers = {name.replace("_", "-"): value for name, value in headers.items() if value}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, headers=headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode(errors="replace")

    def get(self, path):
        status, body = self.ask(path)
        assert status == 200, body
        return json.loads(body)

    def tasks(self, job):
        """Its ranks, by attempt and rank, and then by generation for a replacement. A driver is (None, None)."""
        found = [task for task in self.get(f"/api/tasks?search=kwargs:job={job.id}").values() if "worker" in task]
        for task in found:
            task["kwargs"] = ast.literal_eval(task["kwargs"])
        placed = {}
        for task in found:
            attempt, rank, generation = map(task["kwargs"].get, ("attempt", "rank", "generation"))
            placed[(attempt, rank, generation) if generation else (attempt, rank)] = task
        assert len(placed) == len(found), "a rank is listed twice"
        return placed

    def shows(self, job, expected):
        """Wait for exactly these tasks, each with `STATE: result` matching its pattern."""
        seen = {}

        def matches():
            seen.update((place, f"{task['state']}: {task['result']}") for place, task in self.tasks(job).items())
            return seen.keys() == expected.keys() and all(re.match(expected[place], seen[place]) for place in seen)

        try:
            self.wait_until(matches, expected)
        finally:
            print(seen)
        return self.tasks(job)

    def terminate(self, task, **headers):
        return self.ask(f"/api/task/revoke/{task['uuid']}?terminate=true", "POST", **headers)[0]


def test_a_late_flower_lists_running_ranks_and_terminates_one_from_its_api_and_its_page(cluster):
    name = "<img src=x onerror=document.title='run'>"
    job = start("signal.pause() if ATTEMPT < 3 else None", name=name, workers=2, cpus_per_worker=2, max_failures=2)
    first, nodes = pids(job), [rank["node"] for rank in attempt(job)["ranks"]]
    with Flower() as flower, broker.celery_app(Address(cluster.redis.url)) as app:
        expected = {(1, 0): "STARTED", (1, 1): "STARTED"}
        victim = flower.shows(job, expected)[1, 1]
        assert victim["kwargs"] == {"job": job.id, "name": name, "attempt": 1, "rank": 1, "node": nodes[1]}
        assert (victim["name"], victim["worker"]) == ("fleet.rank", f"fleet@{nodes[1]}")
        assert [each.laddr.ip for each in psutil.Process(flower.pid).net_connections() if each.status == "LISTEN"] == [
            "127.0.0.1"
        ]

        # None of these may stop the rank, change what is shown of it, or leave its node deaf.
        fields = {"job": job.id, "attempt": 1, "rank": 1, "token": victim["uuid"].rpartition("-")[0]}
        queue = layout.node_queue(nodes[1])
        for task_id in (victim["uuid"], "another"):
            app.send_task(broker.RANK_TASK, kwargs=fields, queue=queue, task_id=task_id)
        assert flower.ask(f"/api/task/revoke/{victim['uuid']}", "POST")[0] == 400
        assert flower.terminate(victim, Authorization=None) == 401
        for path in ("/?token=guess", "/api/tasks", "/metrics"):
            assert flower.ask(path, Authorization=None)[0] == 401
        assert flower.terminate(victim, Sec_Fetch_Site="same-site") == 403
        assert flower.terminate(victim, Origin="http://other.test") == 403
        assert flower.terminate(victim, Host=f"rebound.test:{flower.port}") == 403
        assert flower.ask("/api/tasks", Host=f"rebound.test:{flower.port}")[0] == 403
        assert flower.ask("/tasks", Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="document")[0] == 200
        for control in ("shutdown", "pool/shrink", "queue/cancel-consumer"):
            assert flower.ask(f"/api/worker/{control}/{victim['worker']}?queue={queue}", "POST")[0] == 403
        for control in ("send-task", "async-apply", "rate-limit", "timeout"):
            assert flower.ask(f"/api/task/{control}/fleet.rank", "POST")[0] == 403
        limit = {"task_name": broker.RANK_TASK, "rate_limit": "1/h"}
        for command, arguments in {"shutdown": {}, "cancel_consumer": {"queue": queue}, "rate_limit": limit}.items():
            (reply,) = app.control.broadcast(command, arguments, [victim["worker"]], reply=True, timeout=60)
            assert "do not take this command" in reply[victim["worker"]]["error"]
        flower.shows(job, expected)
        assert not any(map(gone, first))

        assert flower.terminate(victim) == 200
        expected = {(1, 0): "REVOKED: its attempt failed: rank 1 on .*Terminated", (1, 1): "REVOKED: terminated"}
        victim_again = flower.shows(job, {**expected, (2, 0): "STARTED", (2, 1): "STARTED"})[2, 0]
        assert all(map(gone, first))
        assert (flower.terminate(victim), flower.terminate({"uuid": "absent"})) == (409, 404)

        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
            page.goto(flower.link)
            page.goto(f"http://127.0.0.1:{flower.port}/tasks")
            row = page.locator(f'[id="{victim_again["uuid"]}"]')
            assert name in row.inner_text()
            assert page.title() != "run"
            row.locator('a[href^="/task/"]').click()
            page.click("#task-terminate")
            assert job.wait(60) == "succeeded", log_of(job)
        expected |= {(2, 0): "REVOKED: terminated", (2, 1): "REVOKED", (3, 0): "SUCCESS", (3, 1): "SUCCESS"}
        flower.shows(job, expected)
        story = cli("why", job.id).stdout
        assert (
            f"attempt 1 failed: rank 1 on {nodes[1]}: Terminated: its Celery task was terminated, from Flower" in story
        )
        assert "attempt 2 failed: rank 0 on" in story
        metrics = flower.ask("/metrics")[1]
        assert set(re.findall(r'task="(.*?)"', metrics)) == {"fleet.rank"}
        assert job.id not in metrics
        flower.stop()
        assert flower.popen.returncode == 0


def test_each_task_ends_as_its_rank_did_and_says_why(cluster):
    class Watcher(train.UserCallback):
        pass

    with Flower() as flower:
        until(lambda: len(flower.get("/api/workers?status=1")) == 2, "Flower to hear the workers")
        failed = run("1 / 0 if RANK else signal.pause()", "failed", workers=2)
        expected = {(1, 0): "REVOKED: its attempt failed: rank 1", (1, 1): "FAILURE: rank 1 on .: ZeroDivisionError"}
        assert "1 / 0" in flower.shows(failed, expected)[1, 1]["traceback"]

        job = start("signal.pause()", workers=2, cpus_per_worker=2)
        attempt(job)
        job.pause()
        until(lambda: job.status()["state"] == "paused")
        job.resume()
        attempt(job, 2)
        urgent = run("pass", priority=1)
        attempt(job, 3)
        job.cancel()
        whys = {1: "paused", 2: f".*{urgent.id}", 3: "cancelled"}
        flower.shows(job, {(number, rank): f"REVOKED: {why}" for number, why in whys.items() for rank in (0, 1)})
        flower.shows(urgent, {(1, 0): "SUCCESS"})

        driven = train.DataParallelTrainer(lambda: None, run_config=train.RunConfig(callbacks=[Watcher()])).submit()
        tasks = flower.shows(driven, {(1, 0): "SUCCESS", (None, None): "SUCCESS"})
        assert (tasks[1, 0]["name"], tasks[None, None]["name"]) == ("fleet.rank", "fleet.driver")


def test_behind_tls_and_sentinel_a_login_covers_everything_no_secret_shows_and_a_dead_workers_ranks_fail(
    new_cluster, tmp_path
):
    master = SecuredRedis(tmp_path / "redis").start()
    cluster = new_cluster(redis=master, FLEET_NODE_TIMEOUT_S=4)
    sentinel = SecuredSentinel(tmp_path / "sentinel", master).start()
    try:
        cluster.add_coordinator()
        worker = cluster.add_worker("a", FLEET_REDIS_URL=sentinel.url_of("worker"), FLEET_SECRET_KEY="canary-secret")
        with Flower(LOGIN, FLEET_REDIS_URL=sentinel.url_of("flower")) as flower:
            cluster.ready()
            until(lambda: flower.get("/api/workers?status=1"), "Flower to hear the worker")
            failed = run("raise KeyError(os.environ['KEY'])", "failed", secrets=["KEY"], env={"OTHER": "canary-env"})
            task = flower.shows(failed, {(1, 0): r"FAILURE: .*\[secret KEY\]"})[1, 0]
            job = start("wait_for('never')")
            running = flower.shows(job, {(1, 0): "STARTED"})[1, 0]

            until(lambda: "conf" in flower.get("/api/workers?refresh=1").get("fleet@a", {}), "the worker's settings")
            pages = [
                "/",
                "/workers?json=1",
                "/worker/fleet@a",
                "/tasks",
                f"/task/{task['uuid']}",
                "/broker",
                "/metrics",
            ]
            routes = ["workers", "tasks", "task/types", "queues/length", f"task/info/{task['uuid']}"]
            for path in (*pages, *(f"/api/{route}" for route in routes)):
                status, body = flower.ask(path)
                assert (status, "canary" in body) == (200, False), f"{path}: {body}"
                for login in (None, basic("night:wrong")):
                    assert flower.ask(path, Authorization=login)[0] == 401, path
            assert flower.terminate(running, Authorization=None) == 401
            assert flower.terminate(running, Origin="http://other.test") == 403
            assert flower.ask("/healthcheck", Authorization=None, Host="pod.test") == (200, "OK")
            assert flower.ask("/api/tasks", Host="flower.test")[0] == 200
            assert "worker-shutdown" not in flower.ask("/worker/fleet@a")[1]
            queues = flower.get("/api/queues/length")["active_queues"]
            assert [queue["name"] for queue in queues] == ["fleet", layout.node_queue("a")]

            assert flower.terminate(running) == 200
            flower.shows(job, {(1, 0): "REVOKED: terminated"})
            job = start("wait_for('never')")
            flower.shows(job, {(1, 0): "STARTED"})
            worker.kill()
            flower.shows(job, {(1, 0): "FAILURE: a: NodeLost: node a is gone"})
            assert "canary" not in flower.output() + " ".join(psutil.Process(flower.pid).cmdline())
            assert master.refusals() == sentinel.refusals() == []
            master.kill()
            assert (flower.ask("/tasks")[0], flower.ask("/api/queues/length")[0]) == (200, 503)
    finally:
        sentinel.kill()


def test_the_oldest_finished_tasks_are_forgotten_and_running_ones_are_kept(cluster):
    async def flood():
        redis, tasks = Address(cluster.redis.url).connect_async(), Tasks(kept=10)
        for number in range(50):
            await tasks.reconcile(redis)
            identity = {"uuid": f"{number}-0", "name": "fleet.rank", "args": "()", "kwargs": "{}"}
            stamp = {"hostname": "fleet@old", "timestamp": time.time(), "local_received": None, "clock": 0}
            tasks.event({"type": "task-succeeded", "fleet": ["gone", str(number), 0], **identity, **stamp})
            tasks.event({"type": "task-sent", **identity, **stamp, "uuid": "a submission"})
        await redis.aclose()
        return tasks

    job = start("wait_for('go')")
    attempt(job)
    tasks = asyncio.run(flood())
    Gate.open("go")
    assert len(tasks.tasks) == len(tasks.search_engine.documents) == 10
    assert [job.id in task.kwargs for task in tasks.tasks.values() if task.state != "SUCCESS"] == [True]
    assert len(tasks._watched) <= 3


@pytest.mark.parametrize(
    ("options", "login", "code", "complaint"),
    [
        (["--host", "0.0.0.0"], "", 2, "set FLEET_FLOWER_AUTH"),
        (["--host", ""], "", 2, "set FLEET_FLOWER_AUTH"),
        ([], "canary", 2, "USER:PASSWORD"),
        ([], "", 1, "no fleet is running"),
    ],
)
def test_it_does_not_start_without_what_it_needs(options, login, code, complaint):
    said = cli("flower", *options, code=code, env={**os.environ, "FLEET_FLOWER_AUTH": login}).stderr
    assert complaint in said
    assert "canary" not in said


def test_it_finds_the_local_fleet_and_ends_with_it():
    job = start("RANK or signal.pause()", workers=2)
    until(lambda: attempt(job)["ranks"][1]["exit_code"] == 0, "rank 1 to finish")
    with Flower() as flower:
        flower.shows(job, {(1, 0): "STARTED", (1, 1): "SUCCESS"})
        assert "cannot listen" in cli("flower", "--port", flower.port, code=1).stderr
        os.kill(pids(job)[0], signal.SIGKILL)
        flower.shows(job, {(1, 0): "FAILURE: .*SIGKILL", (1, 1): "SUCCESS"})
        fleet.shutdown()
        cli("down")
        assert flower.popen.wait(60) == 1
        assert "the local fleet has been stopped" in flower.output()
