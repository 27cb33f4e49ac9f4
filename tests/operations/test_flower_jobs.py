"""`fleet flower`: every job is a task under the id that was sent, revoking it cancels it, and a restart loses none."""

import ast
import asyncio
import re
import time
from urllib.parse import quote

from playwright.sync_api import sync_playwright

from fleet import tune
from fleet.model import codec
from fleet.model.jobs import Job
from fleet.model.spec import parse_spec
from fleet.server.flower_jobs import Jobs
from fleet.server.flower_tasks import Tasks
from fleet.store.redis import keys
from fleet.store.redis.address import Address
from tests.harness import Gate, run, start, until
from tests.harness.application import Application
from tests.harness.coordinators import enqueue, envelope, reaches
from tests.harness.processes import program
from tests.harness.secured import SecuredRedis
from tests.operations.test_flower import LOGIN, Flower


def listed(flower, job_id, pattern):
    """Wait until the list, which looks nothing up, has this job with `STATE: result` matching the pattern."""

    def matching():
        task = flower.get("/api/tasks?taskname=fleet.submit").get(job_id)
        return task if task and re.match(pattern, f"{task['state']}: {task['result']}") else None

    return until(matching, f"job {job_id} to be listed as {pattern}", 40)


def info(flower, job_id):
    return flower.get(f"/api/task/info/{quote(job_id, safe='')}")


def revoke(flower, job_id, query=""):
    return flower.ask(f"/api/task/revoke/{quote(job_id, safe='')}{query}", "POST")[0]


def queued(flower):
    return flower.get("/api/queues/length")["active_queues"][0]["messages"]


def test_jobs_show_under_the_ids_that_were_sent_beside_their_ranks_and_again_after_a_restart(new_cluster, tmp_path):
    own = new_cluster().start("a")
    with Application(tmp_path / "shop", own.redis.url, worker_send_task_events=True, result_backend=None) as shop:
        shop.start()
        with Flower() as flower:
            good = (shop.job("wait_for('go')  # canary", params={"key": "canary"}) | shop.note("canary")).delay()
            running, waiting = good.parent, shop.job(gpus_per_worker=64).delay()
            failed, rejected = shop.job("1 / 0").delay(), shop.job(wrokers=1).delay()
            assert info(flower, rejected.id)["name"] == "fleet.submit"
            listed(flower, running.id, "STARTED")
            listed(flower, waiting.id, "(?i)RECEIVED: .*gpu")
            listed(flower, rejected.id, "FAILURE: rejected: .*did you mean 'workers'")
            assert "ZeroDivisionError" in listed(flower, failed.id, "FAILURE: rank 0 on a: Zero")["traceback"]
            until(lambda: queued(flower) == 1, "only the waiting job to be counted")
            rank = flower.shows(running, {(1, 0): "STARTED"})[1, 0]
            assert flower.get(f"/api/tasks?search=kwargs:job={running.id}").keys() == {running.id, rank["uuid"]}
            assert (rank["parent_id"], rank["root_id"]) == (running.id, running.id)
            assert info(flower, running.id)["children"] == [rank["uuid"]]

            with shop.app.events.default_dispatcher() as events:
                events.send("shop-opened")
                events.send("task-progress", uuid=running.id, fleet="of lorries")
            Gate.open("go")
            until(lambda: shop.notes("canary"), "the step that follows the job")
            assert listed(flower, running.id, "SUCCESS")["runtime"] > 0
            until(lambda: len(flower.get("/api/workers?status=1")) == 2, "Flower to hear the application's worker")
            for path in ("/api/tasks", f"/task/{running.id}", f"/task/{rejected.id}", "/metrics"):
                status, body = flower.ask(path)
                assert (status, "canary" in body) == (200, False), body
            assert set(re.findall(r'task="(.*?)"', body)) == {"fleet.rank"}

            shop.job().apply_async(task_id=rejected.id)
            assert listed(flower, rejected.id, "SUCCESS")["exception"] is None
            from_sdk = run("pass", workers=2)
            listed(flower, from_sdk.id, "SUCCESS")
            before = {name: task["state"] for name, task in flower.get("/api/tasks?taskname=fleet.submit").items()}
            assert len(before) == 5

        with Flower() as flower:
            for job_id, state in before.items():
                listed(flower, job_id, state)
            flower.shows(failed, {(1, 0): "FAILURE: rank 0 on a: ZeroDivisionError"})
            ranks = flower.shows(from_sdk, {(1, 0): "SUCCESS", (1, 1): "SUCCESS"}).values()
            assert set(info(flower, from_sdk.id)["children"]) == {rank["uuid"] for rank in ranks}
            assert all(flower.ask(f"/task/{rank['uuid']}")[0] == 200 for rank in ranks)
            assert "task-succeeded" not in flower.ask("/metrics")[1]


def test_with_tls_and_its_own_user_flower_shows_and_cancels_messages_and_jobs(new_cluster, tmp_path):
    server = SecuredRedis(tmp_path / "redis").start()
    own = new_cluster(redis=server)
    with Flower(LOGIN, FLEET_REDIS_URL=server.url_of("flower")) as flower:
        revoked, bad = enqueue(own), enqueue(own, wrokers=1)
        waiting = "low priority"
        server.client.lpush(keys.SUBMIT_LISTS[-1], envelope(waiting, {"command": "true", "gpus_per_worker": 64}))
        assert (info(flower, revoked)["state"], queued(flower)) == ("RECEIVED", 3)
        listed(flower, waiting, "RECEIVED: its message waits for a coordinator$")
        listed(flower, bad, "RECEIVED: .*will reject it: .*did you mean 'workers'")
        assert (revoke(flower, revoked), revoke(flower, "absent")) == (504, 404)
        assert flower.ask("/api/task/info/absent")[0] == flower.ask("/task/100%25")[0] == 404

        own.add_coordinator()
        own.add_worker("a")
        own.ready()
        listed(flower, revoked, "SUCCESS")
        listed(flower, bad, "FAILURE: rejected")
        running = start("wait_for('never')")
        flower.shows(running, {(1, 0): "STARTED"})
        assert (revoke(flower, waiting), revoke(flower, running.id, "?terminate=true")) == (200, 200)
        for job_id in (waiting, running.id):
            listed(flower, job_id, "REVOKED")
            reaches(own, job_id, "cancelled")
        flower.shows(running, {(1, 0): "REVOKED: cancelled"})
        assert [revoke(flower, job_id) for job_id in (waiting, revoked, bad)] == [409, 409, 409]
        assert queued(flower) == 0

        own.coordinators[0].stop()
        untaken, purged = enqueue(own), enqueue(own)
        assert revoke(flower, untaken) == 200
        assert info(flower, untaken)["state"] == "REVOKED"
        listed(flower, purged, "RECEIVED")
        server.client.lpop(keys.SUBMIT_QUEUE)
        own.add_coordinator()
        assert reaches(own, untaken, "cancelled")["attempts"] == []
        listed(flower, purged, "UNKNOWN")
        assert server.refusals() == []
        server.kill()
        assert info(flower, bad)["state"] == "FAILURE"
        assert flower.ask("/api/task/info/absent")[0] == revoke(flower, bad) == 503


def test_the_button_cancels_the_job_on_its_page_whatever_its_id(new_cluster):
    own = new_cluster().start()
    plain, odd = "a", "a#b/c?d=100% <img src=x onerror=document.title='run'> é"
    for job_id in (plain, odd):
        own.redis.client.lpush(keys.SUBMIT_QUEUE, envelope(job_id, {"command": "true"}))
    with Flower() as flower, sync_playwright() as playwright:
        listed(flower, odd, "RECEIVED")
        assert list(flower.get("/api/tasks?search=" + quote(f'kwargs:"job={odd}"'))) == [odd]
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        page.goto(flower.link)
        page.goto(f"http://127.0.0.1:{flower.port}/tasks")
        page.locator("tr", has_text=odd).locator('a[href^="/task/"]').click()
        assert page.inner_text(".task-uuid-value code") == odd
        page.click("#task-revoke")
        assert odd in page.inner_text(".toast")
        assert page.locator('img[src="x"]').count() == 0
        reaches(own, odd, "cancelled")
        assert info(flower, plain)["state"] == "RECEIVED"


def test_a_sweep_is_one_task_and_its_trials_ranks_are_its_children(cluster):
    with Flower() as flower:
        sweep = tune.Tuner(lambda config: None, param_space={"x": tune.grid_search([1, 2])}).submit()
        listed(flower, sweep.id, "SUCCESS")
        children = [info(flower, uuid) for uuid in info(flower, sweep.id)["children"]]
        assert sorted(child["name"] for child in children) == ["fleet.driver", "fleet.rank", "fleet.rank"]
        for rank in (child for child in children if child["name"] == "fleet.rank"):
            assert flower.ask(f"/api/task/info/{ast.literal_eval(rank['kwargs'])['job']}")[0] == 404


def test_an_applications_worker_that_sends_no_events_is_not_forgotten(new_cluster, tmp_path):
    own = new_cluster().start("a")
    with Application(tmp_path / "shop", own.redis.url, result_backend=None) as shop:
        shop.worker.command += ["--without-heartbeat", "--without-gossip", "-n", "shop@quiet"]
        shop.start()
        with Flower() as flower:
            until(lambda: "shop@quiet" in flower.get("/api/workers?refresh=1"), "the worker to answer")
            shop.worker.freeze()  # A later answer would hide that it had been forgotten.
            own.add_worker("b")
            until(lambda: "fleet@b" in flower.get("/api/workers"), "another poll of the workers")
            assert "shop@quiet" in flower.get("/api/workers")


def polling(cluster, scenario, ranks_kept=100, **options):
    async def main():
        address, tasks = Address(cluster.redis.url), Tasks(ranks_kept)
        redis = address.connect_async()
        with address.connect() as blocking:
            await scenario(Jobs(tasks, redis, blocking, **options), tasks)
        await redis.aclose()

    asyncio.run(main())


def test_a_poll_reads_little_of_a_long_queue_and_still_finds_every_change(new_cluster):
    own, spec = new_cluster(), parse_spec({"command": "true"})
    client = own.redis.client

    def write(ids, submitted_at, **fields):
        with client.pipeline() as pipeline:
            for job_id in ids:
                job = Job(job_id, spec, "", "", "", submitted_at, **fields)
                pipeline.set(keys.record(job_id), codec.encode_record(job)).zadd(keys.JOBS, {job_id: submitted_at})
            pipeline.execute()

    async def scenario(jobs, tasks):
        ids, now = [f"job{number}" for number in range(3000)], time.time()
        write(ids, now)
        client.set(keys.record("job0"), "from a later release")
        while await jobs.poll():
            pass
        write(["slow clock"], now - 3600)
        write(["job7"], now, reason="another reason")
        write(["job8", "job9"], now, state="cancelled", finished_at=now)
        client.zadd(keys.ARCHIVED, dict.fromkeys(["job8", "job9"], client.time()[0]))
        await jobs.poll()
        assert tasks.state_of("job8") == "REVOKED"
        for _ in range(7):
            await jobs.poll()
        assert (len(tasks.tasks), len(jobs.queued), tasks.state_of("job0")) == (3001, 2998, "UNKNOWN")
        assert tasks.tasks["job7"].result == "another reason"

        hits = client.info("stats")["keyspace_hits"]
        await jobs.poll()
        assert client.info("stats")["keyspace_hits"] - hits < 600

        client.pipeline().zrem(keys.JOBS, "job8").zrem(keys.ARCHIVED, "job8").delete(keys.record("job8")).execute()
        for _ in range(2):
            await jobs.poll()
        assert (tasks.state_of("job8"), tasks.state_of("job9")) == (None, "REVOKED")

    polling(own, scenario, kept=1)


def test_ranks_are_restored_within_a_budget_and_never_evict_jobs(new_cluster):
    own = new_cluster().start("a")
    ids = [run("pass", workers=2).id for _ in range(3)]

    async def scenario(jobs, tasks):
        await jobs.poll()
        assert len(tasks.tasks) == 3 + 4
        for number in range(20):
            identity = {"uuid": f"{number}-0", "name": "fleet.rank", "args": "()", "kwargs": "{}"}
            stamp = {"hostname": "fleet@a", "timestamp": time.time(), "local_received": None, "clock": 0}
            tasks.event({"type": "task-succeeded", "fleet": [ids[0], str(number), 0], **identity, **stamp})
        assert [tasks.state_of(job_id) for job_id in ids] == ["SUCCESS"] * 3
        assert len(tasks.tasks) == len(tasks.search_engine.documents) == 3 + 6
        assert len(tasks.tasks[ids[0]].children) == 6

    polling(own, scenario, ranks_kept=6, restored=5)
