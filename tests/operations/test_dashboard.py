"""The dashboard, in headless Chromium against real fleets."""

import csv
import dataclasses
import http.client
import http.server
import io
import json
import math
import os
import re
import subprocess
import sys
import threading
import time
import zipfile

from celery import Celery
from playwright.sync_api import expect

import fleet
from fleet import tune
from fleet.client.direct.backend import DirectBackend
from fleet.client.trials import TrialTable
from fleet.local.local_fleet import LocalFleet
from fleet.server import auth, sweeps
from fleet.store.redis import keys
from fleet.system.settings import Settings
from tests.conftest import ROOT
from tests.harness import Gate, attempt, cli, script, start, until
from tests.harness.dashboard import MARKUP, Dashboard, follow, press, row, shows_as_text, state
from tests.harness.secured import SecuredRedis

TOKEN = "a-token-that-is-not-for-logs"
HAS_A_RED_TICK = """canvas => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, 30);
    return data.some((red, at) => at % 4 === 0 && red === 0xbd && data[at + 1] === 0x2a);
}"""
OURS = {"X-Fleet-UI": "1"}


def test_a_running_job_is_followed_and_controlled_by_keyboard(ui, page):
    job = start(
        """
        if ATTEMPT == 1:
            for line in range(300):
                print(f"line {line} of {RANK}")
            save({"step": 1, "loss": 0.5}, {"weights": "12345"})
            wait_for("more")
            train.report({"step": 2, "loss": 0.25, "late": 1e-24})
            train.report({"step": 3, "loss": 0.125, "late": 1e-7})
            wait_for("nan")
            train.report({"step": 4, "loss": float("nan")})
            wait_for("tail")
            print("\\r7%", end="", flush=True)
            wait_for("line")
            print(f"\\rthe newest of {RANK}", flush=True)
        while not train.should_checkpoint_and_stop():
            time.sleep(0.01)
        """,
        name="watched",
        workers=2,
        cpus_per_worker=2,
    )
    attempt(job)
    waiting = start("", name="patient")

    page.goto(ui.url + "queue")
    expect(row(page, "patient")).to_contain_text(until(lambda: waiting.status()["reason"]))
    follow(page, "patient")
    expect(page.locator("main")).to_contain_text("It is number 1 in the pool default")
    follow(page, "Nodes")
    expect(row(page, "zone=east")).to_contain_text(re.compile("ready.*2 of 2 reserved.*watched"))
    cli("drain", "b", "--reason", MARKUP, "--deadline", "1h")
    expect(row(page, "zone=west")).to_contain_text("draining")
    expect(page.locator(".facts")).to_contain_text("Usable CPUs2 of 2 reserved")
    shows_as_text(page, "td")
    follow(page, "Jobs")
    expect(row(page, "watched")).to_contain_text("running")
    follow(page, "watched")
    cli("undrain", "b")

    expect(page.locator(".chart figcaption")).to_have_text(["loss0.5"])
    Gate.open("more")
    expect(page.locator(".chart figcaption")).to_have_text(["loss0.125", "late1e-7"])
    page.get_by_label("Scale").select_option("log")
    page.get_by_label("Filter metrics").fill("lat")
    expect(page.locator(".chart h3")).to_have_text(["late"])
    page.reload()  # The address holds all of that.
    expect(page.locator(".chart h3")).to_have_text(["late"])
    expect(page.get_by_label("Scale")).to_have_value("log")
    plot = page.locator(".u-over")
    plot.hover(position={"x": 5, "y": plot.bounding_box()["height"] - 10})
    expect(page.locator(".tip")).to_have_text("attempt 11e-24at 2")
    Gate.open("nan")
    page.get_by_label("Find a job by id or name").fill("watched")
    page.keyboard.press("Enter")
    expect(page.locator(".chart").first).to_contain_text(re.compile("lossNaN.*1 not finite"))
    assert job.id in page.url

    follow(page, "Logs")
    page.get_by_label("Rank").select_option("1")
    lines, wanted = page.locator(".line .message"), [f"line {line} of 1" for line in range(300)]
    expect(lines).to_have_text(wanted[100:])
    Gate.open("tail")
    expect(lines).to_have_text([*wanted[100:], "7%"])
    Gate.open("line")
    expect(lines).to_have_text([*wanted[100:], "the newest of 1"])
    press(page, "Load older")
    expect(lines).to_have_text([*wanted, "the newest of 1"])
    expect(page.get_by_role("button", name="Load older")).to_be_hidden()

    follow(page, "Checkpoints")
    expect(row(page, until(job.checkpoints)[0]["id"])).to_contain_text(re.compile("5 B.*loss 0.5"))
    follow(page, "Profile")
    expect(page.locator("tbody td:nth-child(2)")).to_have_text(attempt(job)["nodes"])
    expect(page.locator(".chart", has_text="Memory").locator("canvas")).to_be_visible()

    follow(page, "Overview")
    press(page, "Pause")
    expect(state(page)).to_have_text("paused")
    press(page, "Resume")
    expect(page.locator("tbody .badge").nth(1)).to_have_text("running")
    expect(page.locator("tbody tr").nth(1)).to_contain_text("a checkpoint of attempt 1, at step 1")
    press(page, "Cancel")
    expect(page.get_by_role("button", name="Leave it")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()
    press(page, "Pause")
    expect(state(page)).to_have_text("paused")
    press(page, "Cancel")
    press(page, "Cancel the job")
    expect(state(page)).to_have_text("cancelled")
    expect(page.locator(".story")).to_contain_text("asked to resume")
    assert job.status()["state"] == "cancelled"


def test_users_text_stays_text_and_their_variables_stay_hidden(cluster, ui, page):
    source = script(
        f"""
        from fleet import train
        text = {MARKUP!r}
        print("\\x1b[31mred\\x1b[0m \\x1b]0;title\\x07" + text)
        checkpoint = train.Checkpoint.from_directory(__import__("tempfile").mkdtemp())
        open(checkpoint.path + "/weights", "w").close()
        train.report({{text: 1.0, "nan": float("nan"), "inf": float("inf"), "words": text}}, checkpoint)
        raise ValueError(text)
        """
    )
    job_id = f"../{MARKUP}/?a=1&b#%2F é/.."
    spec = {
        "command": [sys.executable, os.path.abspath(source)],
        "name": MARKUP,
        "env": {"SETTING": "hidden-value"},
        "params": {MARKUP: 2**63 + 1},
    }
    with Celery(broker=cluster.redis.url, set_as_current=False) as app:
        app.send_task("fleet.submit", [spec], queue="fleet", task_id=job_id)
    page.goto(ui.url)
    shows_as_text(page, ".id")
    follow(page, MARKUP)
    expect(state(page)).to_have_text("failed")
    for where in ("h1", ".facts", ".cause .message", ".cause pre", ".chart h3", "td summary", ".story"):
        shows_as_text(page, where)
    expect(page.locator(".cause h2")).to_contain_text("rank 0 on")
    expect(page.locator(".latest")).to_have_text(["1", "NaN", "Infinity"])
    follow(page, "Logs")
    expect(page.locator(".line .message").filter(has_text=re.compile("^red <"))).to_have_text([f"red {MARKUP}"])
    follow(page, "Checkpoints")
    shows_as_text(page, ".tag")
    expect(page.locator(".tag")).to_contain_text(["nan NaN", "inf Infinity"])
    follow(page, "Spec")
    expect(page.locator("main section > pre")).to_contain_text(str(2**63 + 1))
    expect(row(page, "values hidden")).to_contain_text("SETTING")
    assert "hidden-value" not in ui.ask("/api/job", id=job_id).text

    page.failures_expected = True
    page.goto(ui.job(f"{MARKUP}?"))
    shows_as_text(page, ".empty")
    for path, query, said in [
        ("/api/jobs", {"before": "x"}, "not a place"),
        ("/api/search", {"state": "x"}, "no state"),
        ("/api/usage", {"since": "3"}, "unit"),
        ("/api/log/search", {"id": job_id, "text": "a", "after": "x"}, "after"),
        ("/api/log", {"id": job_id, "rank": -1}, "rank"),
        ("/api/trials", {"id": job_id}, "no sweep"),
    ]:
        assert ((reply := ui.ask(path, **query)).status, said in reply.text) == (400, True)
    assert ui.ask("/api/actions/pause", "POST", OURS, id=job_id).status == 409


def test_a_sweeps_trials_are_sorted_drawn_and_downloaded(ui, page):
    gates = Gate.folder()

    def trainable(config):
        for step in (1, 2):
            score = float("nan") if config["x"] == 3 else config["x"] * step
            tune.report({"score": score, MARKUP: -score, "=sum": "@cmd"})
            while not (gates / "on").exists():
                time.sleep(0.01)

    space = {"x": tune.grid_search([10, 3, 2]), "note": tune.choice([f"=1+1{MARKUP}"])}
    sweep = tune.Tuner(trainable, param_space=space, tune_config=tune.TuneConfig(metric="score", mode="min")).submit()
    page.goto(ui.job(sweep.id))
    scores = page.locator("tbody td:nth-child(3)")
    expect(scores).to_have_text(["2", "10", "NaN"])
    Gate.open("on")
    expect(scores).to_have_text(["4", "20", "NaN"])
    expect(state(page)).to_have_text("succeeded")
    expect(page.locator(".chart .key")).to_contain_text("1 trial with values that are not finite")
    assert page.locator("canvas").evaluate(HAS_A_RED_TICK)
    shows_as_text(page, "th")
    shows_as_text(page, "td")

    page.locator("th a", has_text="score").press("Enter")
    expect(scores).to_have_text(["20", "4", "NaN"])
    page.locator("th a", has_text=re.compile("^x")).press("Enter")
    expect(scores).to_have_text(["4", "NaN", "20"])
    page.get_by_label("Metric").select_option(MARKUP)
    page.reload()
    expect(scores).to_have_text(["4", "NaN", "20"])
    shows_as_text(page, ".chart h3")
    plot = page.locator(".u-over")
    plot.hover(position={key: plot.bounding_box()[side] - 5 for key, side in (("x", "width"), ("y", "height"))})
    expect(page.locator(".tip")).to_contain_text("-20at 2")

    with page.expect_download() as download:
        follow(page, "Download CSV")
    table = list(csv.DictReader(io.StringIO(download.value.path().read_text())))
    assert [(each["config/note"], each["'=sum"]) for each in table] == [(f"'=1+1{MARKUP}", "'@cmd")] * 3
    assert sorted(each["score"] for each in table) == ["20", "4", "nan"]
    page.locator("tbody a").first.press("Enter")
    expect(page.locator(".chart figcaption").first).to_have_text("score4")
    follow(page, sweep.id)
    follow(page, "Spec")
    expect(row(page, "grid_search")).to_have_text("xgrid_search([10, 3, 2])")
    expect(row(page, "metric")).to_have_text("metricscore")
    expect(row(page, re.compile("^mode"))).to_have_text("modemin")
    follow(page, "Story")
    expect(page.locator(".story")).to_contain_text("submitted")


def test_a_long_journal_is_read_once_held_small_and_read_again_if_redis_loses_its_end(new_cluster, monkeypatch):
    own = new_cluster()
    redis, feed, taken = own.redis.client, keys.feed("results", "s"), []
    sweep = {"metric": "loss", "mode": "min", "trials": None, "earlier": []}
    record = {"id": "s", "submitted_at": 0, "state": "running", "home": own.storage, "spec": {"sweep": sweep}}
    add, tables = TrialTable.add, sweeps.Tables()
    backend = DirectBackend(dataclasses.replace(Settings.load(), redis_url=own.redis.url))
    monkeypatch.setattr(TrialTable, "add", lambda table, rows: add(table, (taken.append(row) or row for row in rows)))

    def write(*rows):
        redis.xadd(feed, {"d": json.dumps(rows)}, id="0-*")

    def result(job, step, loss):
        return {"kind": "result", "job": job, "attempt": 1, "metrics": {"training_iteration": step, "loss": loss}}

    def view(start=0, **options):
        taken.clear()
        with tables.open(backend, record, **options) as (table, caught_up):
            return {**sweeps.view(table, None, False, start, None), "caught_up": caught_up}

    for name in map(str, range(70)):
        made = {"op": "create", "trial": name, "name": name, "params": {}, "searched": []}
        launched = {"op": "launch", "trial": name, "job": name, "folder": name}
        write({"kind": "step", "tape": {"0": [made, launched]}}, result(name, 1, 100.0 + int(name)))
    write(*(result("7", step, math.nan if step == 2501 else 1 / step) for step in range(2, 5001)))
    assert not view(timeout_s=0)["caught_up"]
    found = view()
    curve = found["trials"][0]["curve"]
    assert (found["total"], len(found["trials"]), len(view(start=50)["trials"])) == (70, 50, 20)
    assert 200 < len(curve) < 300
    assert [2500 < step < 2525 for step, value in curve if value is None] == [True]
    assert (curve[0][0] < 25, curve[-1]) == (True, [5000, 1 / 5000])

    write(result("8", 2, -1.0))
    assert (view()["best"]["id"], len(taken)) == ("8", 1)
    kept = redis.xrange(feed)[:-1]
    redis.delete(feed)
    for number, fields in kept:
        redis.xadd(feed, fields, id=number)
    write(result("9", 2, -0.5))
    assert view()["best"]["id"] == "9"


def test_other_sites_can_neither_read_nor_act(ui, page, browser):
    job = start("", workers=64)
    path, bait = "/api/actions/cancel", f"{ui.url}api/actions/cancel?id={job.id}"
    assert [ui.ask(each).status for each in ("/docs", "/openapi.json", path)] == [404, 404, 405]
    assert ui.ask("/api/jobs", headers={"Host": f"rebound.invalid:{ui.port}"}).status == 403
    assert ui.ask("/api/jobs", headers={"Host": "localhost:9000"}).status == 200  # Through a tunnel.
    assert "default-src 'none'" in ui.ask("/").headers["Content-Security-Policy"]
    for headers in ({}, {**OURS, "Origin": "http://127.0.0.1:1"}, {**OURS, "Sec-Fetch-Site": "same-site"}):
        assert ui.ask(path, "POST", headers, id=job.id).status == 403

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as other:
        threading.Thread(target=other.serve_forever, args=[0.05], daemon=True).start()
        script(f'<form method="post" action="{bait}"><button>Go</button></form>', "index.html")
        with browser.new_context() as context:
            visitor = context.new_page()
            visitor.goto(f"http://127.0.0.1:{other.server_port}/")
            tried = "([url, options]) => fetch(url, options).then(() => 'answered', () => 'blocked')"
            assert visitor.evaluate(tried, [bait, {"method": "POST", "headers": OURS}]) == "blocked"
            assert visitor.evaluate(tried, [f"{ui.url}api/jobs", {}]) == "blocked"
            with visitor.expect_response(bait) as answer:
                press(visitor, "Go")
            assert answer.value.status == 403
        other.shutdown()

    page.goto(ui.job(job.id))
    press(page, "Pause")  # Requests are taken in order, so no cancel came before it.
    expect(state(page)).to_have_text("paused")


def test_with_no_options_only_the_printed_link_signs_in(ui, browser):
    stranger = {"Authorization": ""}
    assert {ui.ask(path, headers=stranger, token="0" * 48).status for path in ("/", "/api/jobs", "/api/log")} == {401}
    assert ui.ask("/api/actions/cancel", "POST", {**OURS, **stranger}, id="any").status == 401
    assert ui.ask("/login", "POST", {**OURS, **stranger}).status == 401
    with browser.new_context() as context:
        visitor = context.new_page()
        visitor.goto(ui.link)
        assert visitor.url == ui.url
        visitor.goto(ui.url + "nodes")
        expect(row(visitor, "zone=east")).to_be_visible()


def test_a_token_guards_everything_but_health(cluster, page, tmp_path, monkeypatch):
    assert "set FLEET_UI_TOKEN" in cli("ui", "--host", "0.0.0.0", code=2).stderr
    assert "16 or more" in cli("ui", code=2, env={**os.environ, "FLEET_UI_TOKEN": "short"}).stderr
    with Dashboard(tmp_path, FLEET_UI_TOKEN=TOKEN) as ui:
        assert "choose another" in cli("ui", "--port", ui.port, code=1).stderr
        assert ui.ask("/healthz").status == 200
        for headers in ({}, {"Authorization": f"Bearer {TOKEN[:-1]}é"}, {"Cookie": f"fleet_ui_{ui.port}=9999999999.0"}):
            assert {ui.ask(path, headers=headers).status for path in ("/", "/api/jobs", "/api/trials.csv")} == {401}
            assert ui.ask("/api/actions/cancel", "POST", {**OURS, **headers}, id="any").status == 401
        assert ui.ask("/api/jobs", headers={"Authorization": f"Bearer {TOKEN}"}).status == 200
        for age, status in ((-60, 200), (60, 401)):
            cookie = auth.Access(TOKEN, None)._signed(int(time.time()) - age)
            assert ui.ask("/api/jobs", headers={"Cookie": f"fleet_ui_{ui.port}={cookie}"}).status == status

        page.failures_expected = True
        page.goto(ui.url + "nodes")
        page.get_by_label("Token").fill("not the token")
        press(page, "Sign in")
        expect(page.get_by_role("alert")).to_contain_text("token is wrong")
        page.get_by_label("Token").fill(TOKEN)
        press(page, "Sign in")
        expect(row(page, "zone=east")).to_be_visible()
        (cookie,) = page.context.cookies()
        assert (cookie["httpOnly"], cookie["sameSite"], TOKEN in cookie["value"]) == (True, "Lax", False)
        page.context.clear_cookies()
        expect(page.get_by_label("Token")).to_be_visible()
    assert TOKEN not in ui.output()


def test_outages_show_as_banners_and_the_page_recovers(new_cluster, s3, proxy, page, tmp_path):
    own = new_cluster(s3.prefix(), **proxy.env_vars)
    jobs = [fleet.submit(["true"]) for _ in range(51)]
    own.redis.kill()
    banners, page.failures_expected = page.locator("#banners"), True
    with Dashboard(tmp_path) as ui:
        page.goto(ui.link)
        expect(banners).to_contain_text("Cannot reach Redis")
        assert "not-for-logs" not in page.content()
        proxy.rule = lambda method, path: 403
        own.redis.start()
        expect(banners).to_contain_text(re.compile("No coordinator is leading.*Storage is failing"))
        expect(page.locator("tbody tr")).to_have_count(50)
        proxy.rule = lambda method, path: None
        own.add_coordinator()
        expect(banners).to_be_empty()
        follow(page, "Older")
        expect(page.locator("tbody tr")).to_have_count(1)
        assert page.locator(".id").inner_text() == jobs[0].id
    expect(banners).to_contain_text("server does not answer")


def test_as_the_viewer_it_shows_everything_and_changes_nothing(new_cluster, tmp_path):
    own = new_cluster(redis=SecuredRedis(tmp_path / "redis").start())
    job = fleet.submit(["true"])
    with Dashboard(tmp_path, FLEET_REDIS_URL=own.redis.url_of("viewer")) as ui:
        for name in ("fleet", "jobs", "queue", "nodes", "job", "story", "curves", "log", "checkpoints", "profile"):
            assert ui.ask(f"/api/{name}", id=job.id).status == 200
        for name in ("search", "usage", "models", "log/search", "log.txt"):
            assert ui.ask(f"/api/{name}", id=job.id, text="a").status == 200
        assert own.redis.refusals() == []
        assert "does not let the user 'viewer'" in ui.ask("/api/actions/cancel", "POST", OURS, id=job.id).text


def test_the_local_fleet_is_neither_started_nor_kept_up_unasked(page, tmp_path):
    local = LocalFleet(Settings.load())
    with Dashboard(tmp_path) as ui:
        page.failures_expected = True  # A request may be under way as the fleet stops.
        page.goto(ui.link)
        expect(page.locator("#banners")).to_contain_text("The local fleet is not running")
        expect(page.locator(".empty")).to_contain_text("No jobs")
        assert not local.folder.exists()

        job = fleet.submit(["sh", "-c", 'echo "try $FLEET_ATTEMPT"; [ $FLEET_ATTEMPT = 2 ] || exec sleep 600'])
        attempt(job)
        fleet.shutdown()
        page.goto(ui.job(job.id, tab="logs"))
        expect(page.locator(".log")).to_contain_text("try 1")
        press(page, "Pause")
        expect(page.locator("#banners")).to_contain_text("The local fleet is not running")
        expect(state(page)).to_have_text("paused")
        assert "not running" in ui.ask("/api/actions/resume", "POST", OURS, id=job.id).text
        assert not local.running

        press(page, "Resume")
        expect(page.get_by_role("dialog")).to_contain_text("This starts the local fleet")
        press(page, "Resume the job")
        expect(state(page)).to_have_text("succeeded")
        expect(page.locator(".log")).to_contain_text("try 2")
        until(lambda: not local.running, "the fleet to stop by itself")


def test_the_wheel_has_every_static_file(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    wanted = {str(path.relative_to(ROOT)) for path in (ROOT / "fleet/server/static").rglob("*") if path.is_file()}
    assert any(name.endswith("uPlot.iife.min.js") for name in wanted)
    assert wanted <= set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
