"""The SDK needs nothing but a Backend's calls, and those can cross from one process to another."""

import copy
import dataclasses

import pydantic
import pytest

import fleet
from fleet.client import connection
from fleet.client.backend import Backend, Cursor
from fleet.client.direct import subscriptions
from fleet.client.direct.backend import as_direct
from fleet.model.errors import JobNotFoundError
from fleet.store.redis import keys
from tests.harness import Gate, start, until


def is_plain(value):
    if isinstance(value, dict):
        return all(map(is_plain, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    if dataclasses.is_dataclass(value):
        return all(is_plain(getattr(value, field.name)) for field in dataclasses.fields(value))
    return isinstance(value, str | bytes | int | float | pydantic.BaseModel | None)


class Forwarding:
    """Has only the protocol's methods, and passes only copies of plain data."""

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        assert name in vars(Backend), f"{name} is not part of Backend"

        def call(*arguments, **options):
            assert is_plain([arguments, options]), name
            result = getattr(self._target, name)(*copy.deepcopy(arguments), **copy.deepcopy(options))
            assert is_plain(result), name
            return copy.deepcopy(result)

        return call


def test_a_job_is_submitted_followed_steered_and_read_through_another_backend(cluster, monkeypatch):
    backend = Forwarding(connection.current())
    monkeypatch.setattr(connection, "current", lambda: backend)
    job = start("print('hello'); wait_for('end'); train.report({'loss': 0.5})", name="forwarded")
    assert next(line for line in job.logs(0, follow=True)) == "[rank 0] hello"
    job.set_priority(3)
    until(lambda: fleet.get_job("forwarded").status()["priority"] == 3)
    Gate.open("end")
    assert job.result().metrics == {"loss": 0.5}
    assert (job.why()["state"], job.checkpoints(), len(job.metrics())) == ("succeeded", [], 1)
    assert (list(job.logs(0, tail=1)), job.trials()[0]["metrics"]) == (["[rank 0] hello"], {"loss": 0.5})
    assert job.profile()["ranks"][0]["final"]
    with pytest.raises(JobNotFoundError):
        fleet.get_job("absent")
    with pytest.raises(fleet.FleetError, match="needs the fleet's Redis"):
        as_direct(connection.current())


def test_a_follower_that_goes_away_without_a_word_does_not_keep_its_connection(cluster, monkeypatch):
    def subscribers():
        return cluster.redis.client.pubsub_numsub(keys.wake(job.id))[0][1]

    monkeypatch.setattr(subscriptions, "_IDLE_S", 0)
    job, backend = start("", workers=64), connection.current()
    for follower in "abc":
        backend.follow(job.id, Cursor(follower, {}), 0)
    until(lambda: subscribers() == 1)
    backend.unfollow("c")
    until(lambda: subscribers() == 0)
    job.cancel()
