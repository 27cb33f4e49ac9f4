"""Finding, comparing and reading jobs in the dashboard, and what it shows to each user."""

import json
import re
import signal
import tracemalloc

import psutil
from playwright.sync_api import expect

import fleet
from fleet.client.direct.backend import DirectBackend
from fleet.local.local_fleet import LocalFleet
from fleet.server import log_text
from fleet.store.redis import keys
from fleet.system.settings import Settings
from tests.harness import Gate, attempt, run, start, until
from tests.harness.dashboard import MARKUP, Dashboard, follow, press, row, shows_as_text, state
from tests.harness.nvml import Nvml
from tests.harness.secured import SecuredRedis
from tests.harness.team import Server, add_users


def names(page):
    return page.locator("td.name a")


def submit(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def test_jobs_are_filtered_ranked_and_overlaid_with_their_differing_settings(ui, page, tmp_path):
    tag = tmp_path.name
    source = "for step, loss in enumerate({}): train.report(dict(step=step, loss=loss))"
    jobs = [
        start(source.format(losses), name=name, tags={"test": tag, "note": note}, env={"KEY": f"hidden-{name}"})
        for name, note, losses in (("quokka-low", MARKUP, [4, 0.99995]), ("quokka-high", "plain", [8, 2]))
    ]
    run("raise SystemExit(1)", "failed", name="wombat", tags={"test": tag})
    assert [job.wait() for job in jobs] == ["succeeded"] * 2

    page.goto(ui.url + "nodes")
    submit(page, "Find a job by id or name", "QUOK")
    expect(names(page)).to_have_text(["quokka-high", "quokka-low"])
    shows_as_text(page, ".tag")
    page.get_by_label("Search", exact=True).fill("")
    submit(page, "Tags", f"test={tag}")
    expect(names(page)).to_have_text(["wombat", "quokka-high", "quokka-low"])
    page.get_by_label("State").select_option("failed")
    expect(names(page)).to_have_text(["wombat"])
    submit(page, "Owner", "nobody-at-all")
    expect(page.locator(".empty")).to_contain_text("No job matches")
    page.get_by_label("Mine").check()
    expect(names(page)).to_have_text(["wombat"])
    page.get_by_label("State").select_option("")
    page.failures_expected = True
    submit(page, "Rank by", "odd")
    expect(page.locator(".empty")).to_contain_text("odd:min or odd:max")
    submit(page, "Rank by", "loss")
    expect(names(page)).to_have_text(["quokka-low", "quokka-high"])
    page.get_by_label("Compare quokka-low").check()
    page.reload()
    page.get_by_label("Compare quokka-high").check()
    follow(page, "Compare 2 jobs")

    expect(row(page, "tags.note")).to_have_text(f"tags.note{MARKUP}plain")
    expect(row(page, "env.KEY")).to_have_text("env.KEYhidden value 1hidden value 2")
    expect(row(page, "tags.test")).to_have_count(0)
    assert "hidden-quokka" not in page.content()
    expect(row(page, re.compile("^loss"))).to_have_text("loss0.999952")
    expect(page.locator(".chart .key")).to_have_text("quokka-lowquokka-highstep")
    page.get_by_label("Smoothing").select_option("0.6")
    page.reload()
    plot = page.locator(".u-over")
    plot.hover(position={"x": plot.bounding_box()["width"] - 5, "y": 5})
    expect(page.locator(".tip")).to_have_text("quokka-high≈ 4.25at 1; smoothed from 2")  # (0.6 * 8 + 2) / 1.6
    follow(page, "quokka-low")
    expect(page.locator(".latest")).to_have_text("0.99995")
    page.goto(f"{ui.url}compare?job={jobs[0].id}")
    expect(page.locator(".empty")).to_contain_text("choose 2 to 8 jobs")


def test_a_long_list_keeps_running_jobs_in_sight_and_the_readers_place(ui, page):
    first = start("wait_for('end')", name="long-runner")
    attempt(first)
    for number in range(52):
        fleet.submit(["true"], name=f"later-{number}", after=[first.id])
    page.goto(ui.url + "jobs")
    expect(names(page)).to_have_text(["long-runner", *(f"later-{number}" for number in range(51, 1, -1))])
    link = page.get_by_role("link", name="later-10", exact=True)
    link.focus()
    fleet.submit(["true"], name="newest", after=[first.id])
    expect(names(page).nth(1)).to_have_text("newest")
    expect(link).to_be_focused()

    place = page.evaluate("scrollY")
    page.keyboard.press("Enter")
    expect(page.locator(".callout")).to_have_text("waiting for long-runner to succeed")
    page.go_back()
    expect(link).to_be_focused()
    assert page.evaluate("scrollY") == place > 0
    row(page, "later-10").get_by_role("link", name="long-runner").click()
    expect(page.locator("h1")).to_have_text("long-runner")

    page.goto(ui.url + "?search=later-")
    follow(page, "Older")
    expect(names(page)).to_have_text(["later-1", "later-0"])
    page.goto(f"{ui.url}jobs/{first.id}")
    expect(page.locator("h1")).to_have_text("long-runner")
    page.failures_expected = True
    assert page.goto(ui.url + "no/such/thing").status == 404
    expect(page.locator("h1")).to_have_text("No such page")
    page.goto(ui.job("absent"))
    expect(page.locator(".empty code")).to_have_text("fleet jobs --all")
    assert "`" not in page.locator("main").inner_text()


def test_a_log_follows_to_the_traceback_and_is_paged_searched_and_downloaded(ui, page):
    job = start(
        f"""
        for line in range(7000):
            print(f"line {{line}}" + (" Nee\\x1b[1mdle " + {MARKUP!r} if line % 25 == 3 else ""))
        sys.stdout.flush()
        wait_for("fail")
        raise ValueError("the last words" + "\\nand more" * 4)
        """
    )
    until(lambda: list(job.logs(0, tail=1)) == ["[rank 0] line 6999"])
    page.goto(ui.job(job.id, tab="logs", rank=0))
    lines = page.locator(".line .message")

    def line(number):
        return lines.filter(has_text=re.compile(rf"^line {number}\b"))

    expect(line(6999)).to_be_in_viewport()
    Gate.open("fail")
    expect(state(page)).to_have_text("failed")
    expect(lines.filter(has_text="ValueError: the last words")).to_be_attached()
    expect(lines.last).to_be_in_viewport()

    def first_number():
        return int(lines.first.text_content().split()[1])

    for _ in range(6):
        oldest = first_number()
        press(page, "Load older")
        expect(lines.first).to_have_text(re.compile(rf"^line {oldest - 1000}\b"))
        expect(line(oldest - 1)).to_be_in_viewport()
    assert lines.count() == 5000
    press(page, "Load newer")
    expect(lines.last).to_have_text(re.compile(rf"^line {oldest + 4999}\b"))
    press(page, "Go to the start")
    expect(line(0)).to_be_in_viewport()

    submit(page, "Search the log", "NEEDLE <")
    expect(lines).to_have_count(200)
    press(page, "Find more")
    expect(lines).to_have_text([f"line {number} Needle {MARKUP}" for number in range(3, 7000, 25)])
    expect(page.locator("mark").first).to_have_text("Needle <")
    shows_as_text(page, ".line")
    page.locator(".line", has_text="line 3003 ").get_by_role("link").click()
    expect(page.locator(".found")).to_contain_text("line 3003 ")
    expect(line(3002)).to_be_in_viewport()
    with page.expect_download() as download:
        follow(page, "Download")
    assert download.value.path().read_text().splitlines() == list(job.logs(0, timestamps=True))


def test_a_long_log_is_searched_in_short_steps_and_downloaded_in_little_memory(new_cluster):
    own = new_cluster()
    backend, entries = DirectBackend(Settings.load()), 2000
    for number in range(entries):
        rows = [{"time": 0, "stream": "stdout", "rank": 0, "lines": [f"<{number}>", *["x" * 2000] * 10]}]
        own.redis.client.xadd(keys.feed("log", "j"), {"d": json.dumps(rows)}, id="0-*")
    assert log_text.search(backend, "j", None, "<1999>", "1.0", timeout_s=0) == {"lines": [], "after": "2.0"}
    tracemalloc.start()
    try:
        found = log_text.search(backend, "j", None, "<1999>", "2.0", timeout_s=600)
        lines = sum(chunk.count(b"\n") for chunk in log_text.download(backend, "j", None, entries - 1))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert found == {"lines": [[0, "[rank 0]", "stdout", "<1999>", "2000.0"]], "after": None}
    assert lines == 11 * (entries - 1)
    assert peak < 10_000_000  # The log has 40 MB.
    assert log_text.search(backend, "j", 1, "<1999>", "1990.0", timeout_s=600)["lines"] == []


def test_a_frozen_local_coordinator_shows_and_a_second_click_undoes_nothing(page, tmp_path):
    job = fleet.submit(["sleep", "600"])
    attempt(job)
    services = psutil.Process(LocalFleet(Settings.load()).info.pid).children()
    (coordinator,) = (each for each in services if each.cmdline()[-1] == "coordinator")
    banners, pause = page.locator("#banners"), page.get_by_role("button", name="Pause")
    with Dashboard(tmp_path) as ui:
        ui.sign_in(page)
        page.clock.install()
        page.goto(ui.job(job.id))
        box, page.failures_expected = pause.bounding_box(), True
        page.route("**/api/actions/*", lambda route: route.abort(), times=1)
        pause.click()
        expect(banners).to_contain_text("Could not pause the job")
        page.clock.fast_forward(60_000)
        expect(banners).to_be_empty()

        coordinator.send_signal(signal.SIGSTOP)
        try:
            expect(banners).to_contain_text("coordinator is not answering")
            expect(banners.locator("code").first).to_have_text("fleet down")
            pause.click()
            expect(page.locator(".title")).to_contain_text("asked to pause…")
        finally:
            coordinator.send_signal(signal.SIGCONT)
        expect(state(page)).to_have_text("paused")
        expect(banners).to_be_empty()
        page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        expect(pause).to_be_focused()
        press(page, "Cancel")
        press(page, "Cancel the job")
        expect(page.locator(".story")).to_contain_text("job cancelled")
        assert "asked to resume" not in page.locator(".story").inner_text()

        press(page, "Sign out")
        expect(page.get_by_label("Token")).to_be_visible()
        assert page.context.cookies() == []


def test_nodes_show_what_is_in_use_and_work_on_if_they_may_not_publish_it(new_cluster, page, tmp_path):
    own = new_cluster(redis=SecuredRedis(tmp_path / "redis").start())
    own.add_coordinator()
    cards = Nvml(tmp_path / "nvml", 2)
    worker = own.add_worker("gpus", FLEET_REDIS_URL=own.redis.url_of("worker"), **cards.variables)
    own.ready()
    attempt(start("while True: pass", gpus_per_worker=1))
    with Dashboard(tmp_path, FLEET_REDIS_URL=own.redis.url_of("viewer")) as ui:
        ui.sign_in(page)
        page.goto(ui.url + "nodes")
        measured = "75% busy10 B of 40 B"
        expect(page.locator(".gpu")).to_have_text([f"0100% reserved{measured}", f"10% reserved{measured}"])
        busy = r"1 of 2 reserved(0\.[1-9]|[1-9])[\d.]* of [\d.]+ in use.* reserved[\d.]+ [MG]iB of .* in use"
        expect(row(page, "gpus")).to_contain_text(re.compile(busy))
        assert 0 < own.redis.client.ttl(keys.node_usage("gpus")) <= 20

        (rules,) = (each for each in own.redis.client.acl_list() if each.startswith("user worker "))
        older = rules.replace(" ~fleet:usage:*", "").split()[2:]
        own.redis.client.execute_command("ACL", "SETUSER", "worker", "clearselectors", *older)
        worker.wait_until(lambda: "refuses this node's measured use" in worker.output(), "the warning")
        own.redis.client.delete(keys.node_usage("gpus"))  # Now it is like an older worker.
        expect(page.locator(".gpu")).to_have_text(["0100% reserved", "10% reserved"])
        expect(row(page, "gpus").locator(".badge")).to_have_text("ready")


def test_models_are_listed_newest_first_and_lead_to_their_jobs(ui, page):
    job = run(f"save({{'loss': 0.25, 'note': {MARKUP[:30]!r}}}, {{'w': '12345'}})", name="source")
    for name in ("vision/net", "other", "vision/net"):
        fleet.add_model(name, job)
    page.goto(ui.url)
    follow(page, "Models")
    expect(names(page)).to_contain_text(["vision/net@2", "other@1", "vision/net@1"])
    follow(page, "vision/net@1")
    expect(names(page)).to_have_text(["vision/net@2", "vision/net@1"])
    expect(row(page, "vision/net@2")).to_contain_text(f"5 Bloss 0.25note {MARKUP[:30]}")
    follow(page, job.id)
    expect(page.locator("h1")).to_have_text("source")


def test_each_user_of_a_server_sees_their_name_their_jobs_and_what_they_may_do(cluster, page, monkeypatch, request):
    request.addfinalizer(lambda: cluster.redis.client.delete(keys.USERS))
    tokens, page.failures_expected = add_users(cluster), True
    with Server(cluster) as server, monkeypatch.context() as signed_in:
        jobs = {}
        for name in ("ada", "grace"):
            server.sign_in(signed_in, tokens[name])
            jobs[name] = start(
                "print('hello', flush=True); train.report({'loss': 1}); wait_for('end')", name=f"of-{name}"
            )
            until(jobs[name].metrics)

        def sign_in(name):
            submit(page, "Token", tokens[name])
            expect(page.locator("#me strong")).to_have_text(name)

        page.goto(f"{server.url}/job?id={jobs['ada'].id}")
        for name, role, buttons in (
            ("vera", "viewer", 0),
            ("grace", "user", 0),
            ("root", "admin", 3),
            ("ada", "user", 3),
        ):
            sign_in(name)
            expect(page.locator("#me")).to_contain_text(role)
            expect(page.locator(".facts")).to_contain_text("Ownerada")
            assert page.locator(".title button").count() == buttons
            press(page, "Sign out")
        sign_in("ada")
        press(page, "Pause")
        expect(state(page)).to_have_text("paused")
        follow(page, "Logs")
        submit(page, "Search the log", "hello")
        expect(page.locator(".line .message")).to_have_text(["hello"])
        with page.expect_download() as download:
            follow(page, "Download")
        assert "[rank 0] hello\n" in download.value.path().read_text()

        follow(page, "Jobs")
        page.get_by_label("Compare of-grace").check()
        page.get_by_label("Mine").check()
        expect(names(page)).to_have_text(["of-ada"])
        page.get_by_label("Compare of-ada").check()
        follow(page, "Compare 2 jobs")
        expect(row(page, "owner")).to_have_text("ownergraceada")

        follow(page, "Usage")
        page.get_by_label("Period").select_option("all")
        expect(row(page, "ada")).to_have_text(re.compile(r"^adadefault10\.000\.\d\d\d+%$"))
        follow(page, "grace")
        expect(names(page)).to_have_text(["of-grace"])
