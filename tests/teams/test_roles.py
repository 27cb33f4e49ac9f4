"""Every route against every role, and what one user can do to another's work."""

import hashlib
import json
import os
import time
from urllib.parse import urlencode

import pytest

import fleet
from fleet import tune
from fleet.client import connection
from fleet.model.errors import NotAllowedError
from fleet.server import app as dashboard
from fleet.store import users
from tests.harness import Gate, cli, log_of, run, start, until

CALLERS = (None, "vera", "grace", "ada", "root")
"""In order of their rights over `ada`'s job."""
FIRST_ALLOWED = {"viewer": "vera", "user": "grace", "owner": "ada", "admin": "root"}


def routes(job, storage):
    """For each route: who may call it, and its body."""
    of_job, file = {"job_id": job}, {"location": f"{storage}/jobs/{job}/submitted.json"}
    reads = {
        **{key: {} for key in ("session", "has_leader", "jobs", "storage_url", "queue", "demand", "projects")},
        "autoscaled_node": {"pool": "default"},
        **{key: {} for key in ("pools", "nodes", "node_usage", "jobs_by_node", "users", "models")},
        **dict.fromkeys(("get", "patch", "is_live", "results_summary", "why"), of_job),
        **{key: {**of_job, "rank": None, "lines": 5} for key in ("log_page", "log_tail")},
        **dict.fromkeys(("files/exists", "files/stat", "files/keys", "files/describe_folder", "files/children"), file),
        "files/keys_after": {**file, "after": "", "count": 1},
        "find": {"id_or_name": job},
        "resolve_start": {"start_from": job},
        "newest_jobs": {"count": 1},
        "search": {"query": {}},
        "usage": {"since": 0},
        "read": {**of_job, "feed": "log", "after": 0},
        "follow": {**of_job, "cursor": ["f", {"log": 0}], "wait_s": 0},
        "unfollow": {"follower": "f"},
        "wait_until_stored": {"job_id": "absent"},
        "partial_lines": {**of_job, "rank": None},
        "is_empty": {"node": "a"},
        "audit": {"count": 1},
    }
    tunnel = {**of_job, "tunnel": "t"}
    changes = {
        "submit": ("user", b"{}\n"),
        "request": ("owner", {"request": {**of_job, "priority": 1}}),
        "open_exec": ("owner", {**tunnel, "rank": 0, "command": "true"}),
        "open_shell": ("owner", {**tunnel, "rank": 0}),
        "open_forward": ("owner", {**tunnel, "rank": 0, "port": 1}),
        "write_tunnel": ("owner", {**tunnel, "offset": 0, "data": "AA=="}),
        "read_tunnel": ("owner", {**tunnel, "tunnel": "absent", "offset": 0, "wait_s": 0}),
        "close_tunnel": ("owner", tunnel),
        "cleanup": ("user", {"request": {"what": "jobs", "before": 1}}),
        "add_model": ("user", {"name": "absent", "start_from": job, "request_id": "r", "wait_s": 30}),
        "remove_model": ("user", {"reference": "absent@1", "request_id": "r"}),
        "set_project": ("admin", {"name": "p", "pool": "default", "changes": [2, {}, {}]}),
        "doctor": ("admin", {"timeout_s": 0, "gpus": False}),
        "support_bundle": ("admin", {"job_ids": [], "timeout_s": 0}),
        "recover": ("admin", {"dry_run": True, "take_over": False}),
        "export_users": ("admin", {}),
        "import_users": ("admin", {"saved": {}}),
        "uploads/commit": ("user", {"digest": "0" * 32, "files": [], "metrics": "{}"}),
        "add_pool": ("admin", {"name": "default"}),
        "drain": ("admin", {"node": "absent", "reason": "", "deadline_s": None}),
        **dict.fromkeys(("undrain", "forget"), ("admin", {"node": "absent"})),
        **dict.fromkeys(("add_user", "set_role"), ("admin", {"name": "passing", "role": "viewer"})),
        **dict.fromkeys(("replace_token", "remove_user"), ("admin", {"name": "passing"})),
    }
    calls = {name: ("viewer", body) for name, body in reads.items()} | changes
    blob = {"location": f"{storage}/blobs/{hashlib.sha256(b'x').hexdigest()}"}
    return {
        **{("POST", f"/v1/{name}", ""): each for name, each in calls.items()},
        ("GET", "/v1/files", urlencode(file)): ("viewer", None),
        ("PUT", "/v1/files", urlencode(blob)): ("user", b"x"),
        ("PUT", "/v1/uploads", urlencode({"digest": "0" * 32, "path": "a", "sha256": "0"})): ("user", b"x"),
    }


def statuses(team, method, target, body=None):
    return {name: team.server.ask(method, target, team.tokens.get(name), body).status for name in CALLERS}


def check(found, level, route):
    first = CALLERS.index(FIRST_ALLOWED[level])
    assert [found[name] for name in CALLERS[:first]] == [401] + [403] * (first - 1), route
    assert {found[name] for name in CALLERS[first:]} <= {200, 204, 400, 404, 409}, (route, found)


def test_every_route_of_the_api_against_every_role(team):
    table = routes(start("wait_for('end')").id, team.cluster.storage)
    described = team.server.ask("GET", "/openapi.json").json()["paths"]
    assert {route[:2] for route in table} == {(verb.upper(), path) for path in described for verb in described[path]}
    for (method, path, query), (level, body) in table.items():
        check(statuses(team, method, f"{path}?{query}", body), level, path)


def test_every_route_of_the_dashboard_against_every_role(team):
    job, app = start("wait_for('end')"), dashboard.build(None, None)
    for route in (each for each in app.routes if each.path not in ("/static", "/healthz")):
        (method,) = route.methods
        target = f"{route.path.replace('{action}', 'pause')}?id={job.id}"
        check(statuses(team, method, target), "viewer" if method == "GET" else "owner", route.path)


def test_a_name_means_ones_own_job_first_and_only_the_owner_or_an_admin_steers(team, tmp_path):
    name = tmp_path.name
    adas = run("save({}, {'w': 'ada'})", name=name)
    team.become("grace")
    assert fleet.get_job(name).id == adas.id
    graces = start("save({}, {'w': 'grace'}); wait_for('end')", name=name)
    assert (fleet.get_job(name).id, graces.status()["owner"]) == (graces.id, "grace")

    team.become("ada")
    assert fleet.get_job(name).id == adas.id
    assert "from ada" in log_of(run("print('from', load('w'))", start_from=name, after=[name]))
    assert "belongs to grace" in cli("cancel", graces.id, code=1).stderr
    team.become("root")
    cli("cancel", graces.id)
    done = [
        (each["user"], each["action"], bool(each["error"]))
        for each in json.loads(cli("audit", graces.id, "--json").stdout)
    ]
    assert done == [
        ("grace", "submit", False),
        ("ada", "cancel", False),
        ("ada", "cancel", True),
        ("root", "cancel", False),
    ]


def test_an_old_jobs_id_is_not_taken_for_a_newer_jobs_name(team):
    old = run("")
    old.result(), start("", name=old.id)
    team.cluster.redis.client.delete(f"fleet:record:{old.id}")
    assert fleet.get_job(old.id).id == old.id


def test_a_sweep_stays_its_owners_when_an_admin_has_restored_it_or_used_its_name(team, tmp_path):
    def trial(config):
        raise KeyError

    config = tune.RunConfig(name=tmp_path.name, storage_path=team.runs)
    path = tune.Tuner(trial, run_config=config).fit().experiment_path
    for user in ("root", "ada"):
        team.become(user)
        tune.Tuner.restore(path, trial, restart_errored=True).fit()
    for user, x in (("root", 1), ("ada", 2)):
        team.become(user)
        tune.Tuner(trial, param_space={"x": x}, run_config=config).fit()
    assert tune.Tuner.restore(path).get_results()[0].config == {"x": 2}


def test_the_job_of_a_user_who_has_become_a_viewer_only_reads(team):
    job = start("import fleet; wait_for('end'); fleet.submit(['true'])")
    users.set_role(team.cluster.redis.client, "ada", "viewer")
    try:
        Gate.open("end")
        assert (job.wait(100), "a viewer's rights" in log_of(job)) == ("failed", True)
    finally:
        users.set_role(team.cluster.redis.client, "ada", "user")


def test_a_user_removes_only_their_own_jobs(team, tmp_path):
    adas = run("save({}, {'w': 1})", name=tmp_path.name)
    team.become("grace")
    graces = run("save({}, {'w': 1})", name=tmp_path.name)
    for command in ("rm", "gc"):
        assert "belongs to ada" in cli(command, adas.id, code=1).stderr
    assert "only an admin" in cli("gc", code=1).stderr
    with pytest.raises(NotAllowedError, match="belongs to ada"):
        fleet.get_job(adas.id).checkpoint().set_metadata({})
    until(lambda: time.time() > graces.status()["finished_at"] + 1)
    chosen = {
        item["job"] for item in json.loads(cli("rm", "--older-than", "1s", "--dry-run", "--json").stdout)["items"]
    }
    assert (graces.id in chosen, adas.id in chosen) == (True, False)
    cli("rm", tmp_path.name)
    assert connection.current().audit(1, "grace", graces.id)[0]["action"] == "remove the job"
    assert (fleet.get_job(tmp_path.name).id, len(adas.checkpoints())) == (adas.id, 1)


def test_a_submission_cannot_take_over_anothers_run_sweep_or_id(team, tmp_path):
    named = {"name": tmp_path.name, "storage_path": team.runs}
    job = run("save({}, {'w': 1})", **named)
    sweep = tune.Tuner(lambda config: {}["absent"]).fit()
    team.become("grace")
    with pytest.raises(NotAllowedError, match="belongs to ada"):
        start("", resume=True, **named)
    with pytest.raises(NotAllowedError, match="belongs to ada"):
        tune.Tuner(lambda config: None, run_config=tune.RunConfig(**named)).fit()
    with pytest.raises(NotAllowedError, match="belongs to ada"):
        tune.Tuner.restore(sweep.experiment_path, lambda config: None, restart_errored=True).fit()
    with pytest.raises(NotAllowedError, match="storage_path should be in"):
        start("", name=job.id, storage_path=f"{team.cluster.storage}/jobs")
    for inside in (
        {"name": "a", "storage_path": f"{team.runs}/{tmp_path.name}/jobs"},
        {"name": "manifests/a.json", "storage_path": f"{team.runs}/{tmp_path.name}"},
    ):
        with pytest.raises(NotAllowedError, match="belongs to ada"):
            start("", **inside)
    start("", name="a", storage_path=f"{team.runs}/checkpoints")
    own = tune.Tuner(lambda config: None).submit()._record()
    both = {**own["spec"]["sweep"], "earlier": [sweep.experiment_path.rpartition("/")[2], own["id"]]}
    head = {"job_id": "sweep-0123456789", "spec": {**own["spec"], "sweep": both}, "place": [own["home"], own["root"]]}
    assert (
        "has had these runs"
        in team.server.ask("POST", "/v1/submit", team.tokens["grace"], json.dumps(head).encode()).json()["error"]
    )
    trial = {"sweep": "sweep-0123456789", "id": "1", "name": "t"}
    for job_id, more, status in (
        (job.id, {}, 403),
        ("sweep-0123456789-1", {}, 400),
        (f"job-{os.urandom(6).hex()}", {"trial": trial}, 400),
        (f"job-{os.urandom(6).hex()}", {"submitter": {"python": "p", "environment_file": "/etc/hosts"}}, 400),
    ):
        head = json.dumps({"job_id": job_id, "spec": {"command": ["true"], **more}}).encode()
        assert team.server.ask("POST", "/v1/submit", team.tokens["grace"], head + b"\n").status == status


def test_a_job_acts_as_its_owner_with_a_users_rights_at_most(team):
    adas = start("wait_for('end')")
    team.become("root")
    job = run(f"""
        import fleet
        from fleet.client import connection
        assert not [value for value in os.environ.values() if "flt_" in value]
        child, backend = fleet.submit(["sleep", "100"]), connection.current()
        child.cancel()
        print("child of", child.status()["owner"])
        for call in (
            fleet.get_job({adas.id!r}).cancel, lambda: backend.drain("a", "", None),
            lambda: backend.add_user("eve", "admin"), lambda: backend.replace_token("root"),
        ):
            try:
                call()
            except fleet.FleetError:
                print("refused")
    """)
    assert list(job.logs(0)) == ["[rank 0] child of root", *["[rank 0] refused"] * 4]
    refused = connection.current().audit(1, subject=adas.id)[0]
    assert (refused["user"], refused["via"], "belongs to ada" in refused["error"]) == ("root", f"job {job.id}", True)
    Gate.open("end")
    assert adas.wait(100) == "succeeded"
    assert "eve" not in cli("users", "list").stdout
