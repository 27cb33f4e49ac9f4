import pytest

from fleet.store.redis import keys
from tests.harness import until
from tests.harness.application import Application


@pytest.fixture(scope="module")
def _application(tmp_path_factory, _shared_cluster):
    with Application(tmp_path_factory.mktemp("application") / "shop", _shared_cluster.redis.url) as made:
        yield made.start()


@pytest.fixture
def shop(_application, cluster):
    """A Celery application that uses the shared fleet's Redis as its broker and its backend."""
    yield _application
    until(lambda: not cluster.redis.client.exists(keys.OUTBOX, keys.REPLIES, keys.DEFERRED), "the outbox to empty")
