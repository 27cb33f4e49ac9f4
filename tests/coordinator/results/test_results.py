"""A job that comes through the queue is a Celery task, with a state and a result."""

import json
import subprocess
import time
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from celery import chain, chord
from celery.exceptions import ChordError, TaskRevokedError

import fleet
from fleet.model.errors import SpecError, TrainingFailedError
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from tests.harness import Gate, cli, log_of, until
from tests.harness.application import WITHOUT_FLEET, Application, bare_env
from tests.harness.coordinators import problem
from tests.manual.pages import blocks

LONG = 90


def read(url):
    folder, _, name = url.rpartition("/")
    return open_storage(folder).get(name)


def test_a_task_is_pending_then_started_with_its_latest_metrics_and_then_has_its_result(shop, cluster):
    first = shop.job("wait_for('first')").delay()
    source = """
        save({"loss": 1.0}, {"w": "best"}); save({"loss": 2.0}, {"w": "latest"})
        wait_for("go")
        Path("plots").mkdir(); Path("plots/a b.txt").write_text("plot")
        train.report({"loss": 3.0})
    """
    result = shop.job(source, after=first.id, checkpoint_score="loss", checkpoint_order="min").delay()
    until(lambda: cluster.redis.client.sismember(keys.LIVE, result.id))
    assert result.state == "PENDING"
    Gate.open("first")
    until(lambda: result.state == "STARTED" and result.info["metrics"] == {"loss": 2.0})
    assert (result.info["state"], result.info["attempt"]) == ("running", 1)
    Gate.open("go")
    value = result.get(LONG)
    assert value.keys() == {"id", "state", "metrics", "checkpoint", "best_checkpoint", "outputs", "path"}
    assert (value["id"], value["state"], value["metrics"]) == (result.id, "succeeded", {"loss": 3.0})
    assert (read(f"{value['checkpoint']}/w"), read(f"{value['best_checkpoint']}/w")) == (b"latest", b"best")
    assert {name: read(url) for name, url in value["outputs"].items()} == {"plots/a b.txt": b"plot"}
    assert value["path"] == fleet.get_job(result.id).status()["path"]


def test_metrics_that_a_restart_has_superseded_are_not_the_result(shop):
    source = "if ATTEMPT == 1: save({'step': 1}, {'w': 1}); train.report({'step': 2}); sys.exit(1)"
    result = shop.job(source, max_failures=1).delay()
    assert result.get(LONG)["metrics"] == fleet.get_job(result.id).result().metrics == {"step": 1}


def test_a_metric_that_looks_like_one_of_celerys_encoded_objects_arrives_as_data(shop):
    reported = {"odd": {"__type__": "unknown", "__value__": 1}, "text": {"__type__": "bytes", "__value__": "a"}}
    expected = {name: {**value, "__plain__": True} for name, value in reported.items()}
    result = (shop.job(f"train.report({reported}); wait_for('go')") | shop.note("plain")).delay()
    until(lambda: result.parent.state == "STARTED" and result.parent.info["metrics"] == expected)
    Gate.open("go")
    assert result.get(LONG)["metrics"] == result.parent.get(LONG)["metrics"] == expected


def test_a_failure_has_the_root_cause_and_its_traceback(shop):
    result = shop.job("def divide(): 1 / 0\nif RANK: divide()\nwait_for('never')", workers=2).delay()
    with pytest.raises(TrainingFailedError, match=r"rank 1 on .*ZeroDivisionError: division by zero"):
        result.get(LONG)
    assert (result.state, "in divide" in result.traceback) == ("FAILURE", True)


def test_a_rejected_spec_fails_with_the_reason_and_can_be_sent_again_under_the_same_id(shop, cluster):
    task_id = str(uuid.uuid4())
    with pytest.raises(SpecError, match="did you mean 'workers'"):
        shop.job(wrokers=2).apply_async(task_id=task_id).get(LONG)
    shop.job("wait_for('go')").apply_async(task_id=task_id)
    until(lambda: shop.app.AsyncResult(task_id).state == "STARTED")
    Gate.open("go")
    assert shop.app.AsyncResult(task_id).get(LONG)["state"] == "succeeded"
    assert "rejected" not in log_of(fleet.get_job(task_id))
    until(lambda: cluster.redis.client.zscore(keys.ARCHIVED, task_id))
    assert [job["state"] for job in json.loads(cli("jobs", "--all", "--json").stdout) if job["id"] == task_id] == [
        "succeeded"
    ]


def test_a_correction_in_the_same_batch_as_its_mistake_is_taken(shop, cluster):
    task_id = str(uuid.uuid4())
    for spec in ({"wrokers": 2}, {}):
        shop.job(**spec).apply_async(task_id=task_id, queue="staged")
    cluster.redis.client.rename("staged", keys.SUBMIT_QUEUE)
    until(lambda: shop.app.AsyncResult(task_id).state == "SUCCESS")


def test_an_id_that_is_sent_again_gets_its_result_again_and_its_new_followers_run(shop):
    task_id = str(uuid.uuid4())
    first = shop.job("wait_for('go')").apply_async(task_id=task_id)
    during = (shop.job("wait_for('go')").set(task_id=task_id) | shop.note("during")).delay()
    Gate.open("go")
    assert during.get(LONG) == (value := first.get(LONG))
    first.forget()
    assert shop.job("wait_for('go')").apply_async(task_id=task_id).get(LONG) == value
    assert len(fleet.get_job(task_id).status()["attempts"]) == 1


def test_another_spec_under_a_used_id_is_refused_and_the_first_job_goes_on(shop):
    first = shop.job("wait_for('go')").delay()
    second = (shop.job("print('other')").set(task_id=first.id) | shop.note("conflict")).delay()
    with pytest.raises(SpecError, match="belongs to an earlier job"):
        second.get(LONG)
    until(lambda: any("was refused" in text for text in fleet.get_job(first.id).status()["warnings"]))
    Gate.open("go")
    assert (first.get(LONG)["state"], shop.notes("conflict")) == ("succeeded", [])


def test_a_job_waits_for_its_eta_even_if_it_is_paused_and_resumed(shop):
    eta = datetime.now(UTC) + timedelta(days=1)
    later, soon = shop.job().apply_async(eta=eta), shop.job().apply_async(countdown=1.5)
    sent = time.time()
    job = until(lambda: (job := fleet.get_job(later.id)).status()["reason"].startswith("waiting until") and job)
    for action in ("pause", "resume"):
        cli(action, job.id)
    soon.get(LONG)
    assert fleet.get_job(soon.id).status()["attempts"][0]["started_at"] > sent + 1
    assert (job.status()["reason"], job.status()["attempts"]) == (f"waiting until {eta:%Y-%m-%d %H:%M:%S} UTC", [])


def test_a_task_that_expires_before_it_starts_is_revoked_and_one_that_has_started_is_not(shop):
    running = shop.job("wait_for('go')").apply_async(expires=8)
    waiting = shop.job(gpus_per_worker=64).apply_async(expires=8.5)
    late = shop.job().apply_async(expires=datetime.now(UTC) - timedelta(hours=1))
    for result in (waiting, late):
        with pytest.raises(TaskRevokedError, match="expired at"):
            result.get(LONG)
    assert fleet.get_job(late.id).status()["attempts"] == []
    Gate.open("go")
    assert running.get(LONG)["state"] == "succeeded"


def test_a_tasks_time_limit_is_its_jobs(shop):
    with pytest.raises(TrainingFailedError, match="time limit of 1 s"):
        shop.job("wait_for('never')", time_limit_s="1h").apply_async(time_limit=60, soft_time_limit=1).get(LONG)


def test_ignore_result_stores_nothing_and_still_calls_back(shop, cluster):
    result = shop.job().apply_async(ignore_result=True, link=shop.note("ignored"))
    until(lambda: shop.notes("ignored"))
    assert not cluster.redis.client.exists(f"celery-task-meta-{result.id}")


@pytest.mark.parametrize("backend", ["db+sqlite:///{}/results.db", "file://{}", "rpc://"])
def test_results_go_to_the_applications_own_backend(backend, new_cluster, tmp_path):
    backend = backend.format(tmp_path)
    own = new_cluster(FLEET_RESULT_BACKEND=backend).start("a")
    with Application(tmp_path / "shop", own.redis.url, result_backend=backend) as shop:
        assert shop.job("train.report({'n': 1})").delay().get(LONG, interval=0.05)["metrics"] == {"n": 1}
        with pytest.raises(TrainingFailedError, match="KeyError"):
            shop.job("{}[1]").delay().get(LONG, interval=0.05)
    assert not own.redis.client.keys("celery-task-meta-*")


def test_on_a_backend_that_polls_a_chord_whose_body_is_a_job_needs_no_other_worker(new_cluster, tmp_path):
    backend = f"db+sqlite:///{tmp_path}/results.db"
    own = new_cluster(FLEET_RESULT_BACKEND=backend).start("a")
    with Application(tmp_path / "shop", own.redis.url, result_backend=backend) as shop:
        count = shop.job("train.report({'n': len(json.loads(Path(os.environ['FLEET_PREVIOUS']).read_text()))})")
        good = chord([shop.job(), shop.job()], count).delay()
        bad = chord([shop.job(), shop.job("1 / 0")], shop.job().on_error(shop.note("error"))).delay()
        assert good.get(LONG, interval=0.05)["metrics"] == {"n": 2}
        until(lambda: bad.ready() and own.redis.client.llen("celery") == 1)
        assert isinstance(bad.result, ChordError)
        assert "ZeroDivisionError" in str(bad.result)


def test_a_result_waits_for_a_backend_that_is_away_and_the_doctor_is_told(new_cluster, tmp_path):
    backend = f"db+sqlite:///{tmp_path}/absent/results.db"
    own = new_cluster(FLEET_RESULT_BACKEND=backend).start("a")
    with Application(tmp_path / "shop", own.redis.url, result_backend=backend) as shop:
        result = shop.job().delay()
        until(lambda: "cannot deliver 1 results" in problem(own))
        assert fleet.submit("true").wait(LONG) == "succeeded"
        refused = cli("rm", result.id, code=1)
        assert "does not have its result yet" in refused.stdout + refused.stderr
        (tmp_path / "absent").mkdir()
        until(lambda: not own.redis.client.exists(keys.OUTBOX))
        assert result.get(LONG)["state"] == "succeeded"
        until(lambda: not problem(own) and not open_storage(own.storage).keys("unfinished"))


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"FLEET_RESULT_BACKEND": "nonsense://user:hunter2hunter2@localhost"}, "FLEET_RESULT_BACKEND"),
        ({"FLEET_RESULT_BACKEND": "redis://localhost/x"}, "FLEET_RESULT_BACKEND"),
        ({"FLEET_CELERY_CONFIG": "result_expires=1"}, "is not JSON"),
        ({"FLEET_CELERY_CONFIG": '{"result_expire": 1}'}, "not 'result_expire'"),
        ({"FLEET_CELERY_CONFIG": '{"broker_url": "amqp://"}'}, "not 'broker_url'"),
        ({"FLEET_CELERY_CONFIG": '{"result_serializer": "pickle"}'}, "must be 'json'"),
    ],
)
def test_a_coordinator_refuses_settings_that_it_cannot_honour(variables, cause, new_cluster, monkeypatch):
    new_cluster(**variables)
    said = cli("coordinator", code=2).stderr
    assert (cause in said, "hunter2" in said) == (True, False)


def test_the_manuals_first_example_runs_on_the_local_fleet_which_stops_with_its_address_still_exported(monkeypatch):
    monkeypatch.setenv("FLEET_REDIS_URL", url := json.loads(cli("up", "--json").stdout)["redis_url"])
    command = [*WITHOUT_FLEET, "-c", blocks("docs/queue.md", "python")[0]]
    assert "/hello.txt'}" in subprocess.check_output(
        command, env=bare_env(FLEET_REDIS_URL=url), text=True, timeout=LONG
    )
    assert "has stopped" in cli("down").stdout


def test_a_repeat_runs_a_new_link_and_a_conflict_spares_the_steps_that_it_shares(shop):
    first_id, second_id = str(uuid.uuid4()), str(uuid.uuid4())

    def send(day, *more):
        steps = shop.job().set(task_id=first_id), shop.job("wait_for('go')").set(task_id=second_id), *more
        return chain(*steps).delay(day)

    first = send("monday")
    until(lambda: first.state == "STARTED")
    other = send("tuesday", shop.note("never"))
    until(other.ready)
    assert ("another previous result" in str(other.result), first.state) == (True, "STARTED")
    Gate.open("go")
    job_id = shop.job().apply_async(link=shop.note("one link")).id
    shop.job().apply_async(task_id=job_id, link=shop.note("another link"))
    until(lambda: shop.notes("one link") and shop.notes("another link"))
