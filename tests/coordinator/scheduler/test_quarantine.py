"""Bad nodes, as against bad scripts."""

import asyncio
import dataclasses
import threading

from fleet.system.settings import Settings
from tests.coordinator.scheduler.helpers import node, shown
from tests.harness import attempt, cli, run
from workers.node.gpus import Gpus
from workers.node.health import Health


def hosts(job):
    return "".join(name for each in job.status()["attempts"] for name in each["nodes"])


def test_a_node_that_fails_jobs_which_work_elsewhere_is_quarantined_with_the_reason_until_it_is_undrained(cluster):
    source = "assert os.environ['FLEET_NODE'] != 'a', 'the driver is broken'"
    jobs = [run(source, max_failures=1) for _ in range(3)]
    assert list(map(hosts, jobs)) == ["ab"] * 3
    bad = node("a")
    assert bad["state"] == "quarantined"
    assert all(words in bad["reason"] for words in ("3 jobs that work on other nodes", "the driver is broken"))
    assert "node a is quarantined" in jobs[-1].status()["warnings"][-1]
    assert hosts(run(source)) == "b"
    assert "node a is ready" in cli("undrain", "a").stderr
    assert attempt(run("pass", workers=4))["nodes"] == ["a", "b"]


def test_a_script_that_fails_everywhere_quarantines_nothing(cluster):
    jobs = [run("sys.exit(1)", "failed", max_failures=1) for _ in range(4)]
    assert [sorted(hosts(job)) for job in jobs] == [["a", "b"]] * 4
    run("pass", label_selector={"zone": "west"})
    assert [each["state"] for each in shown("nodes")] == ["ready", "ready"]


def health(folder, **changes):
    settings = dataclasses.replace(Settings.load(), **{"min_free_disk_bytes": 1, **changes})
    return Health(settings, folder, Gpus([], folder))


def test_a_disk_that_is_full_or_cannot_be_written_fails_the_check(tmp_path):
    assert health(tmp_path).first_problem() == ""
    assert "FLEET_MIN_FREE_DISK_MIB" in health(tmp_path, min_free_disk_bytes=2**62).first_problem()
    assert "it cannot write in" in health(tmp_path / "unmounted").first_problem()


def test_an_operators_check_gives_its_last_line_and_one_that_hangs_is_ended(tmp_path, monkeypatch):
    assert health(tmp_path, health_check="echo fine").first_problem() == ""
    assert health(tmp_path, health_check="echo 1; echo 2 >&2; exit 3").first_problem().endswith("code 3: 2")
    monkeypatch.setattr("workers.node.health._SCRIPT_TIMEOUT_S", 0.05)
    assert "has not answered" in health(tmp_path, health_check="sleep 600").first_problem()


def test_a_check_that_blocks_counts_as_failed_until_it_answers(tmp_path, monkeypatch):
    check, answered = health(tmp_path), threading.Event()
    monkeypatch.setattr("workers.node.health._TIMEOUT_S", 0.01)
    monkeypatch.setattr(check, "_disk", lambda: answered.wait(60) and "")

    async def verdicts():
        ailments = check.watch(asyncio.to_thread)
        first = await anext(ailments)
        answered.set()
        return first, await anext(ailments)

    assert asyncio.run(verdicts()) == ("its disk or its GPUs have not answered in 0.01 s", "")
