"""Jobs in Celery's chains, groups, chords and callbacks, among an application's own tasks."""

import json
import uuid

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError, TaskRevokedError

import fleet
from fleet.model import limits
from fleet.model.errors import SpecError, TrainingFailedError
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from tests.chaos.messages import send_malformed
from tests.harness import Gate, until
from tests.harness.application import Application

LONG = 90
PREVIOUS = "json.loads(Path(os.environ['FLEET_PREVIOUS']).read_text())"


def test_a_chain_passes_checkpoints_outputs_and_results_from_step_to_step(shop):
    training = """
        assert Path("data/rows").read_text() == "1 2 3"
        for score in (1, 3, 2): save({"score": score}, {"w": score})
    """
    result = chain(
        shop.note("first").set(queue="shop"),
        shop.job(f"assert {PREVIOUS} == 'first'; Path('rows').write_text('1 2 3')"),
        shop.job(training, input="previous:data", checkpoint_score="score"),
        shop.job(f"train.report({{'w': load('w'), 'last': {PREVIOUS}['metrics']}})", start_from="previous:best"),
        shop.note("published").set(queue="shop", priority=5),
    ).delay()
    assert result.get(LONG)["metrics"] == {"w": "3", "last": {"score": 2}}
    assert result.parent.parent.get(LONG)["outputs"] == {}
    assert len(shop.notes("published")) == 1


def test_a_job_with_no_previous_step_has_no_such_file(shop):
    check = shop.job("assert 'FLEET_PREVIOUS' not in os.environ").set(immutable=True)
    assert (shop.job() | check).delay().get(LONG)["state"] == "succeeded"


def test_previous_names_a_job_only_if_the_previous_step_gave_one(shop):
    with pytest.raises(SpecError, match="gave a str that is not one job's result"):
        (shop.note("text") | shop.job(start_from="previous:best")).delay().get(LONG)


def test_a_group_and_a_chord_keep_their_order_among_the_applications_tasks(shop):
    def member(number):
        return shop.job(f"time.sleep({0.3 - number / 10}); train.report({{'n': {number}}})")

    assert [each["metrics"]["n"] for each in group(map(member, range(3))).delay().get(LONG)] == [0, 1, 2]
    body = shop.job(f"train.report({{'seen': [each == 'mine' or each['metrics']['n'] for each in {PREVIOUS}]}})")
    result = chord([member(0), shop.note("mine"), shop.note("inner") | member(2)], body | shop.note("joined")).delay()
    assert result.get(LONG)["metrics"] == {"seen": [0, True, 2]}


def test_a_job_can_fan_out_to_a_chord(shop):
    fan = group(shop.job("train.report({'w': load('w')})", start_from="previous") for _ in range(2))
    result = chain(shop.job("save({}, {'w': 7})"), fan, shop.note("fanned")).delay()
    assert [each["metrics"] for each in result.get(LONG)] == [{"w": "7"}] * 2


def test_success_calls_the_links_and_failure_the_errbacks(shop):
    def send(source, name):
        cleanup = shop.job(f"Path(os.environ['GATES'], {name!r}).write_text({PREVIOUS})", after_failure="previous")
        links = [shop.note(f"{name} link"), shop.note(f"{name} link", queue="shop")]
        return shop.job(source).apply_async(link=links, link_error=[shop.note(f"{name} error"), cleanup])

    good, bad = send("pass", "good"), send("1 / 0", "bad")
    until(lambda: len(shop.notes("good link")) == 2 and shop.notes("bad error") and (Gate.folder() / "bad").exists())
    assert (shop.notes("good link"), shop.notes("bad error")) == ([[good.get(LONG)]] * 2, [[bad.id]])
    until(lambda: (Gate.folder() / "bad").read_text() == bad.id)
    assert shop.notes("good error") == shop.notes("bad link") == []


@pytest.mark.parametrize(("spec", "error"), [({}, TrainingFailedError), ({"wrokers": 1}, SpecError)])
def test_a_failure_reaches_every_later_step_and_none_of_them_runs(shop, spec, error):
    def later():
        return shop.note("never")

    for rest in (later(), group(later(), later()), group(later(), later()) | later()):
        result = (shop.job("1 / 0", **spec) | later() | rest).delay()
        for each in getattr(result, "results", [result]):
            until(each.ready)
            assert isinstance(each.result, error)
    assert shop.notes("never") == []


def test_a_chord_fails_and_calls_its_errback_if_a_member_does_even_within_a_chain(shop):
    for number, member in enumerate((shop.job("1 / 0"), shop.job("1 / 0") | shop.note("never"))):
        result = chord([shop.job(), member], shop.note("never").on_error(shop.note(f"chord error {number}"))).delay()
        until(result.ready)
        assert isinstance(result.result, ChordError)
        assert "ZeroDivisionError" in str(result.result)
        until(lambda number=number: shop.notes(f"chord error {number}"))
    assert shop.notes("never") == []


def test_cancelling_a_step_revokes_the_later_ones(shop):
    result = (shop.job("wait_for('never')") | shop.job() | shop.note("never")).delay()
    until(lambda: result.parent.parent.state == "STARTED")
    fleet.get_job(result.parent.parent.id).cancel()
    until(result.ready)
    assert isinstance(result.result, TaskRevokedError)


def test_a_later_step_keeps_its_own_countdown(shop, cluster):
    result = (shop.job() | shop.job().set(countdown=3600)).delay()
    until(lambda: cluster.redis.client.exists(keys.record(result.id)))
    until(lambda: fleet.get_job(result.id).status()["reason"].startswith("waiting until"))


def test_a_chord_outlives_the_expiry_of_its_keys(shop, cluster):
    result = chord([shop.job("wait_for('go')"), shop.note("quick")], shop.note("outlived")).delay()
    redis, size = cluster.redis.client, f"celery-taskset-meta-{result.parent.id}.s"
    until(lambda: result.parent.results[1].ready() and redis.exists(size.removesuffix("s") + "j"))
    redis.expire(size, 600)
    until(lambda: redis.ttl(size) > 600)
    Gate.open("go")
    assert result.get(LONG)[1] == "quick"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"queue": "fleet.node.a"}, "cannot be sent to 'fleet.node.a'"),
        ({"queue": "fleet:intake"}, "cannot be sent to 'fleet:intake'"),
        ({"queue": "celery\x06\x163"}, "is not the name of a queue"),
        ({"exchange": "fleet.node.a", "routing_key": "fleet.node.a"}, "the option exchange"),
        ({"routing_key": "fleet.node.a"}, "the option routing_key"),
        ({"serializer": "pickle"}, "serializer='json'"),
        ({"link": {"task": "fleet.rank", "options": {}}}, "only the coordinator sends"),
        ({"link_error": {"task": "celery.starmap", "options": {}}}, "cannot be an errback"),
        ({"headers": {"key": "hf_" + "a1" * 17}}, "holds a token"),
    ],
)
def test_a_follower_that_cannot_be_honoured_fails_the_task_and_all_that_wait(shop, cluster, options, cause):
    result = chain(shop.job(), group(shop.note("never"), shop.note("never", **options)), shop.note("never")).delay()
    until(result.ready)
    assert isinstance(result.result, SpecError)
    assert cause in str(result.result)
    job_id = result.parent.parent.id
    assert fleet.get_job(job_id).status()["attempts"] == []
    assert b"hf_a1" not in open_storage(cluster.storage).get(f"jobs/{job_id}/submitted.json")


def test_a_follower_whose_queue_is_not_a_list_fails_and_holds_up_nothing(shop, cluster):
    cluster.redis.client.set("a-string", 1)
    result = (shop.job() | shop.note("never", queue="a-string")).delay()
    until(result.ready)
    assert (result.parent.state, "WRONGTYPE" in str(result.result)) == ("SUCCESS", True)


def test_followers_take_the_applications_routes_and_never_a_nodes_queue(new_cluster, tmp_path):
    config = {"task_default_queue": "shop", "task_routes": {"astray": {"queue": "fleet.node.a"}}}
    own = new_cluster(FLEET_CELERY_CONFIG=json.dumps(config)).start("a")
    with Application(tmp_path / "shop", own.redis.url) as shop:
        second = shop.job()
        del second.options["queue"]
        result = (shop.job("wait_for('go')") | second | shop.note("routed")).delay()
        first = fleet.get_job(result.parent.parent.id)
        assert "note is to follow it on the queue 'shop'" in until(lambda: first.status()["warnings"])[0]
        Gate.open("go")
        until(lambda: own.redis.client.llen("shop") == 1)
        astray = (shop.job() | shop.app.signature("astray")).delay()
        until(astray.ready)
        assert "cannot be sent to 'fleet.node.a'" in str(astray.result)


def test_malformed_messages_leave_nothing_owed(shop, cluster):
    good = send_malformed(cluster.redis.client)
    assert shop.app.AsyncResult(good).get(LONG)["state"] == "succeeded"


@pytest.mark.filterwarnings("ignore:task_allow_error_cb_on_chord_header")
@pytest.mark.parametrize(
    "shape",
    [
        lambda ok, bad, never: ok() | group(bad(), ok()) | group(ok(), ok()) | never(),
        lambda ok, bad, never: chord([chord([bad(), ok()], never()), ok()], never()),
        lambda ok, bad, never: chord([chord([bad(), ok()], ok()), ok()], ok()),
        lambda ok, bad, never: ok() | group(bad(), ok()) | never() | group(never(), never()),
    ],
)
def test_a_failure_in_a_nested_chord_reaches_the_last_step_and_its_errback(shop, shape):
    tag = str(uuid.uuid4())
    canvas = shape(shop.job, lambda: shop.job("1 / 0"), lambda: shop.note("never"))
    result = canvas.on_error(shop.note(tag)).delay()
    for each in getattr(result, "results", [result]):
        until(lambda each=each: each.state == "FAILURE")
    until(lambda: shop.notes(tag))
    assert shop.notes("never") == []


def test_a_previous_result_that_is_too_large_fails_the_steps_that_follow_too(shop):
    result = (shop.job() | shop.note("never")).delay("x" * (limits.PREVIOUS_BYTES + 1))
    until(result.ready)
    assert "the previous step's result is 8 MiB" in str(result.result)
