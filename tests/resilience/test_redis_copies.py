"""A Redis that is a copy of another, or has lost everything, must not make one job into two."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fleet
from fleet.store import ownership
from fleet.store.objects.storage import open_storage
from tests.harness import Redis, cli, script, start, until
from tests.harness.cluster import FLEET
from tests.harness.processes import Process

LOOPBACK_UP = "import pyroute2; pyroute2.IPRoute().link('set', index=1, state='up'); print(flush=True); input()"


@pytest.fixture
def elsewhere(tmp_path):
    """Starts a copy of a fleet's Redis at the same address on another network, and returns the way into that."""
    with contextlib.ExitStack() as stack:

        def copy(original):
            command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", LOOPBACK_UP]
            holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(holder.kill)
            assert holder.stdout.readline()
            wrapper = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]
            folder = shutil.copytree(original.redis.folder, tmp_path / "copy")
            redis = Process([*wrapper, *original.redis.command, "--dir", folder], tmp_path / "copy.log").start()
            stack.callback(redis.kill)
            redis.wait_until(lambda: "Ready to accept" in redis.output(), "the copy of Redis")
            return wrapper

        yield copy


def test_a_copy_of_redis_at_the_same_address_leads_only_after_a_take_over(new_cluster, elsewhere):
    original = new_cluster(FLEET_HEALTH_EVERY_S=0.5).start()
    wrapper = elsewhere(original)
    refused = original.add_coordinator(wrapper)
    until(lambda: not refused.alive)
    assert ("belongs to another fleet" in refused.output(), '"leading"' in refused.output()) == (True, False)
    assert (original.coordinators[0].alive, len(os.listdir(Path(original.storage, "owners")))) == (True, 1)

    subprocess.run([*wrapper, *FLEET, "recover", "--take-over"], check=True)
    second = original.add_coordinator(wrapper)
    second.wait_until(lambda: '"leading"' in second.output() and not original.coordinators[0].alive, "the change")


@pytest.mark.parametrize("restarts", [False, True], ids=["cut off", "its Redis was down"])
def test_a_redis_that_has_moved_with_its_address_leads_and_the_old_fleet_then_stops(new_cluster, elsewhere, restarts):
    original = new_cluster(FLEET_HEALTH_EVERY_S=0.5).start()
    wrapper = elsewhere(original)
    original.redis.kill() if restarts else original.coordinators[0].freeze()
    moved = original.add_coordinator(wrapper)
    moved.wait_until(lambda: '"leading"' in moved.output(), "the new coordinator")
    assert "has restarted, or is a copy" in moved.output()
    original.redis.start() if restarts else original.coordinators[0].thaw()
    moved.wait_until(lambda: not original.coordinators[0].alive, "the old coordinator to stop")


def test_a_failover_back_to_the_first_redis_process_is_not_taken_for_a_copy(tmp_path):
    storage = open_storage(str(tmp_path))
    ownership.claim(storage, ownership.Claimant("f", "redis://main", "first", network="a"))
    ownership.claim(storage, ownership.Claimant("f", "redis://main", "second", network="b"), unanswered=True)
    seen = {"earlier": ("f",), "earlier_servers": frozenset({"second"})}
    ownership.claim(storage, ownership.Claimant("f", "redis://main", "first", network="b", **seen), renew=True)
    assert ownership.owner(storage)["server"] == "first"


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
