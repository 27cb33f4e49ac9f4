"""One message, job or thread goes wrong in the coordinator, and everything else carries on."""

import base64
import json
import os
import threading
import uuid
import zlib
from pathlib import Path

import fleet
from fleet.model import codec, events, layout
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from tests.harness import script, until
from tests.harness.coordinators import enqueue, envelope, health, problem, reaches, record, taken_in
from tests.harness.processes import free_port

BUGS = """
    import os, sys
    if any("fleet.coordinator.background.compactor" in word for word in sys.orig_argv):
        os._exit(1)
    if sys.orig_argv[-1] == "coordinator":
        from fleet.coordinator.metrics import gauges
        from fleet.coordinator.background import intake
        from fleet.core import lifecycle, membership, sweeps
        from fleet.store.redis import leader_state

        def breaking(owner, name, when):
            real = getattr(owner, name)
            def call(*arguments):
                if when(*arguments):
                    raise RuntimeError(f"a bug in {name}")
                return real(*arguments)
            setattr(owner, name, call)

        breaking(sweeps, "adopt", lambda state, out, job: job.spec.name == "on arrival")
        breaking(lifecycle, "advance", lambda state, out, job: job.spec.priority == 13)
        breaking(leader_state, "_job", lambda job: job.spec.name == "at the commit" and not job.outcome)
        breaking(membership, "undrain", lambda *_: True)
        breaking(gauges.StateGauges, "record", lambda *_: True)
        breaking(intake.Intake, "_accept", lambda *_: os.path.exists(os.environ["BROKEN"]))
"""


def at_start_up(source):
    """A PYTHONPATH with which Python runs this first."""
    folder = Path(script(source, "patch/sitecustomize.py")).parent.absolute()
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def test_no_queue_message_harms_intake_and_each_with_an_id_becomes_a_failed_job(new_cluster):
    def body(data):
        return base64.b64encode(data).decode()

    own, deep = new_cluster(), "[" * 100_000 + "]" * 100_000
    nested = json.loads("[" * 230 + "]" * 230)
    bomb = {"id": "bomb", "task": "fleet.submit", "compression": "application/x-gzip"}
    bad = {
        "surrogate": envelope("surrogate", {"command": ["echo", "\ud800"]}),
        "key": envelope("key", {"command": "true", "\ud800": 1}),
        "type": envelope("type", {}, **{"content-type": "\ud800"}),
        "path": envelope("path", {"command": "true", "storage_path": "/\ud800"}),
        "envelope": envelope("envelope", {"command": "true"})[:-1] + f', "more": {deep}}}',
        "body": envelope("body", {}, body=body(deep.encode())),
        "params": envelope("params", {"command": "true", "params": {"x": nested}}),
        "expiry": envelope("expiry", {}, headers={"task": "fleet.submit", "expires": 3}),
        "bomb": envelope("bomb", {}, headers=bomb, body=body(zlib.compress(bytes(50_000_000)))),
    }
    own.redis.client.lpush(keys.SUBMIT_QUEUE, *bad.values(), deep, envelope("\ud800", {}), "null", "")
    good = enqueue(own)
    own.start()
    taken_in(own, good)
    for job_id in bad:
        assert reaches(own, job_id, "failed")["reason"].startswith("rejected: ")
    until(lambda: not own.redis.client.exists(keys.SUBMIT_QUEUE, keys.INTAKE, "fleet:deferred"))
    assert problem(own) == ""


def test_a_protocol_1_message_with_no_headers_runs_under_the_id_in_its_body(cluster):
    job_id = str(uuid.uuid4())
    task = {"id": job_id, "task": "fleet.submit", "args": [{"command": "true"}], "kwargs": {}, "eta": None}
    message = json.loads(envelope("only-for-replies", {}, body=base64.b64encode(json.dumps(task).encode()).decode()))
    del message["headers"]
    cluster.redis.client.lpush(keys.SUBMIT_QUEUE, json.dumps(message))
    reaches(cluster, job_id, "succeeded")


def test_a_message_whose_storage_hangs_holds_up_only_what_comes_after_it(new_cluster, proxy, s3_server):
    own, slow, answer = new_cluster().start(), s3_server.prefix(), threading.Event()
    proxy.rule = lambda method, path: answer.wait(200) and None
    try:
        stuck = enqueue(own, storage_path=slow)
        follower, bystander = enqueue(own, after=stuck), enqueue(own)
        until(lambda: record(own, bystander), "the message behind it")
        until(lambda: not own.redis.client.exists(keys.INTAKE))
        assert record(own, stuck) == record(own, follower) == {}
        own.coordinators[0].kill()
        own.add_coordinator()
    finally:
        answer.set()
    taken_in(own, stuck, follower)
    assert record(own, follower)["awaiting"] == [stuck]
    until(lambda: not own.redis.client.exists("fleet:deferred"))


def test_a_bug_fails_only_its_own_job_and_a_dying_thread_is_restarted_and_reported(new_cluster, tmp_path):
    own, port, broken = new_cluster(), free_port(), tmp_path / "broken"
    names = ("bystander", "on arrival", "later")
    bystander, arriving, later = (fleet.submit("true", name=name) for name in names)
    dependent, at_once = fleet.submit("true", after=arriving.id), fleet.submit("true", priority=13)
    own.redis.client.xadd(keys.EVENTS, {"e": codec.encode_event(events.Undrained("a"))})
    own.add_coordinator(PYTHONPATH=at_start_up(BUGS), FLEET_HTTP=port, BROKEN=broken)
    later.set_priority(13)
    for job in (arriving, at_once, later):
        assert "RuntimeError: a bug in" in reaches(own, job.id, "failed")["reason"]
    assert arriving.id in reaches(own, dependent.id, "failed")["reason"]
    bystander.pause()
    reaches(own, bystander.id, "paused")
    assert health(port) == (200, "alive")

    broken.touch()
    job_id = enqueue(own)
    own.redis.client.hset(keys.UNCOMPACTED, f"log/{bystander.id}", 10**8)
    until(lambda: all(f"{what} keeps dying" in problem(own) for what in ("intake thread", "compacts feeds")))
    assert health(port)[0] == 503
    broken.unlink()
    taken_in(own, job_id)


def test_an_unreadable_event_is_kept_once_although_its_batch_is_read_twice(new_cluster, tmp_path):
    own, newer = new_cluster(), b"1 FromANewerRelease {}"
    job = fleet.submit("true", name="at the commit")
    own.redis.client.xadd(keys.EVENTS, {"e": newer})
    own.add_coordinator(PYTHONPATH=at_start_up(BUGS), BROKEN=tmp_path / "broken")
    assert "a bug in _job" in reaches(own, job.id, "failed")["reason"]
    assert own.redis.client.lrange(keys.UNREADABLE_EVENTS, 0, -1) == [newer]


def test_what_a_coordinator_cannot_read_is_kept_for_one_that_can(new_cluster):
    """The older coordinator is this one, without one kind of event and one key of a spec."""
    older = """
        import sys
        if sys.orig_argv[-1] == "coordinator":
            from fleet.model import codec
            del codec._EVENTS[b"Configured"]
            real = codec.decode
            codec.decode = lambda kind, data: real(kind, data.replace(b'"name":"newer"', b'"novelty":1'))
    """
    own = new_cluster().start()
    redis, stored = own.redis.client, fleet.submit("true", name="newer")
    taken_in(own, stored.id)
    own.coordinators[0].stop()
    sent, bystander = fleet.submit("true", name="newer"), fleet.submit("true")
    redis.xadd(keys.EVENTS, {"e": b'1 Configured {"project": {"name": "vision", "weight": 3}}'})
    for number in range(150):
        redis.xadd(keys.EVENTS, {"e": b"\xff garbage %d" % number})
    for job in (stored, sent, bystander):
        job.cancel()
    own.add_coordinator(PYTHONPATH=at_start_up(older))
    reaches(own, bystander.id, "cancelled")
    until(lambda: "keeps 4 events" in problem(own) and stored.id in problem(own), "it to say what waits")
    assert redis.llen("fleet:garbage") == 100

    own.coordinators[1].stop()
    own.add_coordinator()
    for job in (stored, sent):
        reaches(own, job.id, "cancelled")
    assert json.loads(redis.hget(keys.PROJECTS, "default/vision"))["weight"] == 3
    until(lambda: not (problem(own) or redis.exists("fleet:kept-events")))


def test_storage_that_hangs_for_some_jobs_stalls_neither_the_loop_nor_the_archiving_of_others(
    new_cluster, proxy, s3_server
):
    own, dead, answer = new_cluster(s3_server.prefix()).start(), s3_server.prefix(), threading.Event()
    storage, redis = open_storage(own.storage), own.redis.client
    doomed = [fleet.submit("true", storage_path=dead) for _ in range(9)]
    earlier, bystander = fleet.submit("true"), fleet.submit("true")
    taken_in(own, bystander.id)
    own.coordinators[0].stop()
    dependent = fleet.submit("true", after=earlier.id)
    # The job that it comes after has ended since, and only storage knows of it.
    ended = {**record(own, earlier.id), "state": "failed", "finished_at": 1.0}
    storage.put(layout.job(earlier.id, "record.json"), json.dumps(ended).encode())
    redis.pipeline().delete(keys.record(earlier.id)).srem(keys.LIVE, earlier.id).execute()
    for job in doomed:
        job.cancel()
    hanging = (dead.rpartition("/")[2], earlier.id)
    proxy.rule = lambda method, path: (any(word in path for word in hanging) and answer.wait(200) and None) or None
    try:
        own.add_coordinator()
        until(lambda: all(record(own, job.id)["state"] == "cancelled" for job in doomed), "the loop to go on")
        bystander.cancel()
        until(lambda: storage.exists(layout.job(bystander.id, "record.json")), "the other job's history")
    finally:
        answer.set()
    assert earlier.id in reaches(own, dependent.id, "failed")["reason"]
    until(lambda: not redis.exists(keys.UNARCHIVED))


def test_a_record_that_makes_the_archiver_raise_stops_no_other_jobs_history(new_cluster):
    own = new_cluster().start()
    own.redis.client.pipeline().set(keys.record("odd"), '{"version": 1}').hset(keys.UNARCHIVED, "odd", 1).execute()
    for _ in range(2):
        (job := fleet.submit("true")).cancel()
        until(Path(own.storage, layout.job(job.id, "record.json")).exists, "its history")


def test_a_rank_that_has_lost_its_way_to_its_fleet_starts_no_fleet_of_its_own(cluster):
    source = """
        import fleet, os
        del os.environ["FLEET_DRIVER_SOCKET"], os.environ["FLEET_RANK_FOLDER"]
        try:
            fleet.submit("true").wait()
        except fleet.FleetError as error:
            print(error)
    """
    job = fleet.submit(script(source))
    assert job.wait(100) == "succeeded"
    assert f"part of job {job.id}, and cannot reach that job's fleet" in "".join(job.logs(0))
    assert not os.path.exists(Path(cluster.env["FLEET_HOME"], "local"))
