"""A Redis that answers, but takes no writes, is an outage like any other."""

import asyncio
import contextlib

import pytest
import redis
from kombu.exceptions import KombuError

from fleet.store.redis import broker
from fleet.store.redis.address import Address
from tests.harness import Redis, cli
from tests.harness.endpoint import Endpoint
from tests.harness.processes import free_port


def direct(address, _):
    client = address.connect()
    return lambda: client.rpush("written", 1)


def in_a_transaction(address, _):
    client = address.connect()
    return lambda: client.pipeline().get("other").rpush("written", 1).execute()


def by_a_script(address, _):
    client = address.connect()
    return lambda: client.eval("return redis.call('RPUSH', KEYS[1], 1)", 1, "written")


def as_a_worker(address, stack):
    client, runner = address.connect_async(), stack.enter_context(asyncio.Runner())
    stack.callback(lambda: runner.run(client.aclose()))
    return lambda: runner.run(client.eval("#!lua\nreturn redis.call('RPUSH', KEYS[1], 1)", 1, "written"))


def by_celery(address, stack):
    app = stack.enter_context(broker.celery_app(address))
    return lambda: app.send_task("any", queue="written")


def by_celery_in_a_batch(address, stack):
    app = stack.enter_context(broker.celery_app(address))

    def send():
        with app.producer_or_acquire() as producer, producer.batch(8):
            app.send_task("any", queue="written", producer=producer)

    return send


WRITERS = [direct, in_a_transaction, by_a_script, as_a_worker, by_celery, by_celery_in_a_batch]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("fate", ["demoted", "cut off from its replicas"])
def test_every_client_leaves_a_primary_that_has_been_replaced(writer, fate, tmp_path):
    with contextlib.ExitStack() as stack:
        old, new = (Redis(tmp_path / name).start() for name in ("old", "new"))
        endpoint = stack.enter_context(Endpoint(old))
        for close in (old.kill, new.kill, endpoint.shutdown):
            stack.callback(close)
        write = writer(Address(endpoint.url), stack)
        write()
        assert old.client.llen("written") == 1

        endpoint.primary = new
        if fate == "demoted":
            old.client.replicaof("127.0.0.1", new.port)
        else:
            old.client.config_set("min-replicas-to-write", 1)
        with contextlib.suppress(redis.RedisError, KombuError):
            write()
        write()
        assert new.client.llen("written")


def test_a_command_says_why_redis_takes_no_writes(new_cluster):
    own = new_cluster()
    own.redis.client.config_set("min-replicas-to-write", 1)
    assert "too few replicas are in touch" in cli("submit", "--", "true", code=1).stderr
    own.redis.client.config_set("min-replicas-to-write", 0)
    own.redis.client.replicaof("127.0.0.1", free_port())
    assert "is a replica, and takes no writes" in cli("submit", "--", "true", code=1).stderr
