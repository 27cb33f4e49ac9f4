"""Status, Flower, the metrics, the dashboard and the profile show each rank that was replaced."""

import os
import re
import signal

from playwright.sync_api import expect, sync_playwright

from tests.harness import Gate, cli, log_of, until
from tests.harness.dashboard import Dashboard
from tests.harness.processes import free_port, program
from tests.operations.test_flower import Flower
from tests.operations.test_monitoring import value
from tests.train.recovery.helpers import finish, reached, replacements, start

STARTED = "STARTED"


def test_a_killed_rank_a_lost_node_and_a_terminated_task_are_shown_everywhere(new_cluster, tmp_path):
    own, port = new_cluster(FLEET_NODE_TIMEOUT_S=5), free_port()
    own.add_coordinator(FLEET_HTTP=port)
    for name in "ab":
        own.add_worker(name)
    own.ready()
    # A rank that "hangs" holds the job at that step until the test kills it.
    faults = [(0, 2, "forward", "raise"), (1, 4, "forward", "hang"), (0, 6, "forward", "hang")]
    with Flower() as flower:
        job = start(2, faults, {"steps": 8}, max_failures=2)
        reached(job, 1)
        tasks = {(1, 0): "FAILURE: rank 0 on a: ValueError: a fault", (1, 0, 1): STARTED, (1, 1): STARTED}
        assert "raise ValueError" in flower.shows(job, tasks)[1, 0]["traceback"]

        own.workers["b"].kill()
        reached(job, 2)
        tasks |= {(1, 1): "FAILURE: b: NodeLost", (1, 1, 2): STARTED}
        shown = flower.shows(job, tasks)
        assert (shown[1, 1]["worker"], shown[1, 1, 2]["worker"]) == ("fleet@b", "fleet@a")
        assert shown[1, 1, 2]["uuid"] == shown[1, 1]["uuid"] + ".2"
        assert value(port, "fleet_resources_reserved", resource="CPU") == 1
        with Flower() as late:
            late.shows(job, tasks)

        assert flower.terminate(shown[1, 0, 1]) == 200
        finish(job)
        tasks |= {(1, 0, 1): "REVOKED: terminated", (1, 0, 3): "SUCCESS", (1, 1, 2): "SUCCESS"}
        flower.shows(job, tasks)
    with Flower() as late:
        late.shows(job, tasks)

    until(lambda: value(port, "fleet_jobs_ended_total") == 1, "the job's end to be counted")
    assert [value(port, "fleet_replacements_total", cause=each) for each in ("failure", "hang", "node")] == [2, 0, 1]
    names = "fleet_recovery_pause_seconds_count", "fleet_recoveries_given_up_total", "fleet_restarts_total"
    assert [value(port, name) for name in names] == [3, 0, 0]
    (attempt,) = job.status()["attempts"]
    kept, lost = (value(port, "fleet_reserved_seconds_total", resource="CPU", work=each) for each in ("kept", "lost"))
    assert (round(kept - (attempt["ended_at"] - attempt["started_at"]), 3), lost) == (0, 0)

    text = cli("status", job.id).stdout
    print(text, log_of(job))
    assert re.search(r"\n1 +rank 0 .* a +after step 2, in [\d.]+s +rank 0: ValueError: a fault\n", text)
    assert re.search(r"\n1 +rank 1 .* b -> a +after step 4, in [\d.]+s +NodeLost: node b is gone", text)
    assert re.search(r"\] node b is gone: .*\n.*\] replacing rank 1 on a, while the others keep", log_of(job))

    with Dashboard(tmp_path) as ui, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        ui.sign_in(page)
        page.goto(ui.job(job.id))
        rows = page.locator("section", has=page.get_by_role("heading", name="Replaced ranks")).locator("tbody tr")
        expect(rows).to_contain_text(["ValueError: a fault", "b → a", "Terminated"])
        expect(rows.nth(1)).to_contain_text("after step 4, in ")

    ranks = job.profile()["ranks"]
    assert [(rank["generation"], rank["node"], rank["final"]) for rank in ranks] == [(3, "a", True), (2, "a", True)]
    assert ranks[0]["steps"] == 2
    for rank in ranks:
        assert all(point["cpus"] >= 0 and point["steps"] <= rank["steps"] for point in rank["series"])
    assert "rank 0, 1: replaced in this attempt" in cli("profile", job.id).stdout


def test_a_hung_rank_fails_and_a_replacement_whose_recovery_is_given_up_has_an_outcome_of_its_own(new_cluster):
    own, port = new_cluster(), free_port()
    own.add_coordinator(FLEET_HTTP=port)
    own.add_worker("a")
    own.ready()
    faults = [(1, 4, "forward", "hang"), (1, None, "set-up", "hang")]
    with Flower() as flower:
        job = start(2, faults, {"steps": 6}, hang_timeout_s=5, max_failures=-1)
        reached(job, 1)
        tasks = {(1, 0): STARTED, (1, 1): "FAILURE: rank 1 on a: Hang", (1, 1, 1): STARTED}
        flower.shows(job, tasks)
        assert re.search(r"rank 1 .* not yet +rank 1: Hang", cli("status", job.id).stdout)

        os.kill(int(Gate.folder().joinpath(f"{job.id}.first0").read_text()), signal.SIGKILL)
        finish(job)
        tasks |= {(1, 0): "FAILURE: rank 0 on a: SIGKILL", (1, 1, 1): "REVOKED: its attempt failed: rank 1 on a: Hang"}
        flower.shows(job, tasks | {(2, 0): "SUCCESS", (2, 1): "SUCCESS"})
    assert [each["recovered_at"] for each in replacements(job)] == [None]
    assert re.search(r"rank 1 .* no +rank 1: Hang", cli("status", job.id).stdout)
    names = "fleet_recoveries_given_up_total", "fleet_replacements_total", "fleet_restarts_total"
    assert [value(port, names[0]), *(value(port, name, cause="hang") for name in names[1:])] == [1, 1, 1]
    assert (value(port, "fleet_recovery_pause_seconds_count"), job.status()["failures"]) == (0, 1)
