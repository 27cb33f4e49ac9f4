"""The example application's connection, with each form of FLEET_REDIS_URL."""

import contextlib
import subprocess

import pytest

from fleet.store.redis import keys
from fleet.store.redis.address import Address
from tests.harness import Redis
from tests.harness.application import EXAMPLE, WITHOUT_FLEET, bare_env
from tests.harness.processes import free_port
from tests.harness.secured import Authority, SecuredRedis, SecuredSentinel
from tests.harness.servers import Sentinel


def send(url):
    source = "import tasks; print(tasks.job(command='true').apply_async(task_id='nightly-42').state)"
    env = bare_env(FLEET_REDIS_URL=url, PYTHONDONTWRITEBYTECODE="1")
    return subprocess.run([*WITHOUT_FLEET, "-c", source], env=env, cwd=EXAMPLE, capture_output=True, text=True)


def arrives(url):
    done = send(url)
    assert (done.returncode, done.stderr) == (0, "")
    with Address(url).connect() as client:
        return b"nightly-42" in client.lindex(keys.SUBMIT_QUEUE, 0) and client.llen(keys.SUBMIT_QUEUE)


@pytest.fixture
def started():
    with contextlib.ExitStack() as stack:
        yield lambda server: stack.callback(server.kill) and server.start()


def test_without_tls_directly_and_through_sentinels_of_which_one_is_down(started, tmp_path):
    primary = started(Redis(tmp_path / "primary", "--repl-diskless-sync-delay", 0))
    started(Redis(tmp_path / "replica", "--replicaof", "127.0.0.1", primary.port))
    url = started(Sentinel(tmp_path / "sentinel", primary)).url
    assert arrives(primary.url) == 1
    assert arrives(url.replace("@", f"@127.0.0.1:{free_port()},")) == 2
    assert arrives(url.replace("/main/0", "/main/3")) == 1
    primary.client.config_set("requirepass", "")
    assert arrives(f"redis://127.0.0.1:{primary.port}") == 3


@pytest.mark.parametrize("through_sentinel", [False, True])
def test_with_tls_it_checks_the_certificate_unless_told_not_to(through_sentinel, started, tmp_path):
    server = primary = started(SecuredRedis(tmp_path / "redis"))
    if through_sentinel:
        server = started(SecuredSentinel(tmp_path / "sentinel", primary))
    url = server.url_of("submitter")
    bare, by_number = url.partition("?")[0], url.replace("localhost", "127.0.0.1")
    for untrusted in (bare, by_number, server.url_of("submitter", ssl_ca_certs=Authority(tmp_path / "other").ca)):
        assert "certificate verify failed" in send(untrusted).stderr
    assert arrives(url) == 1
    assert arrives(f"{by_number}&ssl_check_hostname=false") == 2
    assert arrives(f"{bare}?ssl_cert_reqs=none") == 3
    primary.client.config_set("tls-auth-clients", "yes")
    assert arrives(server.url_of("submitter", **server.authority.client_options)) == 4
