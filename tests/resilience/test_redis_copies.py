"""A Redis that is a copy of another, or has lost everything, must not make one job into two."""

import shutil

import fleet
from tests.harness import Redis, cli, script, start, until


def test_a_copy_of_redis_at_another_address_leads_only_after_a_take_over_which_ends_the_original(new_cluster, tmp_path):
    original = new_cluster().start()
    shutil.copytree(original.redis.folder, tmp_path / "copy")
    copy = new_cluster(original.storage, redis=Redis(tmp_path / "copy").start())
    assert original.redis.url.rpartition("@")[2] in cli("coordinator", code=1).stderr
    cli("recover", "--take-over")
    copy.start()
    until(lambda: not original.coordinators[0].alive)
    assert copy.coordinators[0].alive


def test_a_fleet_that_does_not_own_the_storage_takes_no_submission(new_cluster):
    new_cluster(new_cluster().start().storage)
    assert "belongs to another fleet" in cli("submit", script("pass"), code=1).stderr


def test_a_lost_job_says_so_and_gives_way_to_its_run_that_was_submitted_again(new_cluster, tmp_path):
    own, options = new_cluster().start(), {"name": "run", "storage_path": tmp_path / "runs"}
    lost = start("pass", **options)
    own.redis.wipe()
    fleet.shutdown()
    own.ready()
    assert "fleet recover" in fleet.get_job(lost.id).status()["reason"]
    again = start("pass", **options)
    cli("recover")
    status = fleet.get_job(lost.id).status()
    assert (status["state"], again.id in status["reason"]) == ("cancelled", True)
