"""Tokens, saved logins, browser sessions and single sign-on."""

import io
import json
import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

import fleet
from fleet.client import connection
from fleet.client.submission import packing
from fleet.model.errors import SignInError
from fleet.store import users
from fleet.store.redis import keys
from tests.harness import cli, script
from tests.harness.cluster import FLEET
from tests.harness.team import Server, add_users
from tests.manual.pages import commands

FROM_THE_PAGE = {"X-Fleet-UI": "1"}


@pytest.fixture
def bare(new_cluster):
    """A fleet with no nodes."""
    return new_cluster().start()


def test_a_login_is_saved_privately_and_sent_only_to_its_own_server(team, monkeypatch):
    server = team.server
    for name in server.variables(""):
        monkeypatch.delenv(name)
    assert "not trusted" in cli("login", server.url, input=team.tokens["ada"], code=1).stderr
    assert "revoked" in cli("login", server.url, "--ca-file", server.ca, input="flt_wrong", code=1).stderr
    assert "as ada (user)" in cli("login", server.url, "--ca-file", server.ca, input=team.tokens["ada"]).stdout
    assert Path(os.environ["FLEET_HOME"], "login.json").stat().st_mode & 0o077 == 0
    assert (connection.current().user(), len(json.loads(cli("nodes", "--json").stdout))) == ("ada", 2)
    shutil.copy(Path(os.environ["FLEET_HOME"], "login.json"), "copied.json")
    Path("../link").symlink_to(Path.cwd()), Path("state").mkdir(), script("", "state/kept.py")
    with monkeypatch.context() as changed:
        changed.setenv("FLEET_HOME", os.path.abspath("../link/state"))
        assert zipfile.ZipFile(io.BytesIO(packing.archive(Path.cwd()))).namelist() == []
    assert "fleet logout" in cli("up", code=1).stderr
    with pytest.raises(SignInError, match="no token for"):
        fleet.init("http://127.0.0.1:9")
    cli("logout")
    assert connection.current().info().local
    assert "FLEET_URL is not" in cli("jobs", env={**os.environ, "FLEET_TOKEN": team.tokens["ada"]}, code=2).stderr


def test_the_manuals_commands_for_users(bare, monkeypatch):
    def typed(line):
        return subprocess.run([*FLEET, *line.split()[1:]], check=True, capture_output=True, text=True).stdout

    first, *rest = (line for line in commands("docs/server.md") if line.startswith("fleet users"))
    with Server(bare) as server:
        server.sign_in(monkeypatch, typed(first))
        assert "grace  viewer" in "".join(map(typed, rest))
        for line in commands("docs/teams.md")[1:]:
            assert all(
                action in typed(line) for action in ("add a user", "role viewer", "replace a token", "remove a user")
            )
        assert "the Redis user" in typed("fleet audit ada")
        for words in (("remove", "ada"), ("role", "ada", "user")):
            assert "only admin" in cli("users", *words, code=2).stderr


def test_a_revoked_token_and_its_sessions_stop_at_once_on_every_server(bare):
    tokens, redis = add_users(bare), bare.redis.client
    with Server(bare) as one, Server(bare) as other:

        def cookie(name):
            session = one.ask("POST", "/login", tokens[name], headers=FROM_THE_PAGE).headers["Set-Cookie"]
            assert "HttpOnly" in session
            return {"Cookie": session.partition(";")[0].replace(str(one.port), str(other.port))}

        def seen(**how):
            answer = other.ask("GET", "/api/me", **how)
            return answer.json().get("role", answer.status)

        sessions = {name: cookie(name) for name in tokens}
        assert [seen(headers=each) for each in sessions.values()] == ["admin", "user", "user", "viewer"]
        stored = b"".join(redis.dump(key) + key for key in redis.scan_iter()) + b"".join(redis.hvals(keys.USERS))
        secrets = [*(each[4:52] for each in tokens.values()), *(each["Cookie"][-48:] for each in sessions.values())]
        assert not [each for each in secrets if each.encode() in stored]

        new = one.ask("POST", "/v1/replace_token", tokens["ada"], {"name": "ada"}).json()
        one.ask("POST", "/v1/remove_user", tokens["root"], {"name": "grace"})
        assert [seen(token=each) for each in (tokens["ada"], tokens["grace"], new)] == [401, 401, "user"]
        assert seen(token=new.replace("_ada", "_root")) == 401
        assert other.ask("POST", "/logout", headers=sessions["vera"]).status == 403
        assert other.ask("POST", "/logout", headers=sessions["vera"] | FROM_THE_PAGE).status == 204
        assert [seen(headers=each) for each in sessions.values()] == ["admin", 401, 401, 401]
        assert seen(headers=sessions["root"] | {"Sec-Fetch-Site": "cross-site"}) == 403
        assert (b"Sign in" in other.ask("GET", "/nodes").data, other.ask("GET", "/nodes").status) == (True, 401)


def test_a_proxy_is_believed_only_with_its_secret(bare):
    users.add(bare.redis.client, "ada@example.com", "admin")
    header, secret = ("--user-header", "X-Forwarded-Email"), {"FLEET_PROXY_SECRET": "s" * 16}
    assert "needs FLEET_PROXY_SECRET" in cli("server", *header, code=2).stderr
    with Server(bare, *header, **secret) as strict, Server(bare, *header, "--default-role", "viewer", **secret) as lax:

        def seen(server, name, proof="s" * 16, token=None):
            answer = server.ask("GET", "/api/me", token, headers={header[1]: name, "X-Fleet-Proxy-Secret": proof})
            return answer.json().get("role", answer.status)

        assert [seen(strict, "ada@example.com", proof) for proof in ("s" * 16, "t" * 16, "")] == ["admin", 401, 401]
        assert seen(strict, "ada@example.com", token="the.proxys.own") == "admin"
        assert (seen(strict, "new@example.com"), seen(lax, "new@example.com"), seen(lax, "")) == (403, "viewer", 401)


def test_users_come_back_from_an_export_after_redis_has_lost_them(bare, monkeypatch):
    token = cli("users", "add", "ada").stdout.strip()
    script(cli("users", "export").stdout, "users.json")
    bare.redis.client.delete(keys.USERS)
    with Server(bare) as server:
        assert "has no users" in server.ask("POST", "/v1/session", token, {}).json()["error"]
        assert "not what" in cli("users", "import", script("[]", "other.json"), code=2).stderr
        cli("users", "import", "users.json")
        assert server.ask("POST", "/v1/session", token, {}).json()["user"] == "ada"


def test_an_admin_runs_the_doctor_with_the_servers_own_rights(team):
    team.become("root")
    found = {each["check"]: each["state"] for each in json.loads(cli("doctor", "--json", code=None).stdout)["checks"]}
    team.cluster.redis.client.acl_log_reset()
    assert [found[check] for check in ("storage", "all-reduce in default", "consumers")] == ["ok", "ok", "not checked"]


def test_the_server_refuses_to_start_unsafely_or_without_its_rights(team, monkeypatch):
    team.cluster.export(monkeypatch)
    for variables, why in (
        ({"FLEET_REDIS_URL": team.cluster.redis.url_of("submitter")}, "does not let the user"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "AWS_SECRET_ACCESS_KEY"),
    ):
        assert why in cli("server", "--port", 0, env={**os.environ, **variables}, code=1).stderr
    assert "in the clear" in cli("server", "--host", "0.0.0.0", "--port", 0, code=2).stderr
    assert "cannot use the certificate" in cli("server", "--tls-cert", script("", "empty.crt"), code=2).stderr
