"""--memory-limit in the cgroup that the worker's unit delegates."""

import pytest

from tests.harness import memory_programs as programs
from tests.harness.memory_programs import LIMIT
from tests.systemd.site import CGROUP

BY_THE_KERNEL = "MiB and asked for more"
HOLDS = "import signal; held = b'x' * (400 << 20); print('holds', len(held)); signal.pause()"


def test_the_kernel_ends_only_the_rank_that_passes_its_limit(site):
    site.wait_for_line(neighbour := site.submit(HOLDS), "holds 4")
    worker, ranks = site.unit("worker", "MainPID"), site.pids(neighbour)
    assert site.rank_cgroups() == []
    job = site.submit(programs.RANK_1_LEAKS, "--workers", 2, "--memory-limit", LIMIT)
    status = site.finish(job, "failed")
    assert (status["error"]["type"], status["error"]["rank"]) == ("MemoryLimit", 1)
    assert BY_THE_KERNEL in status["error"]["message"]
    assert "memory limit of 300 MiB: with its child processes it used 30" in site.log(job)
    assert (site.unit("worker", "MainPID"), site.pids(neighbour)) == (worker, ranks)
    site.guest.run(f"kill -0 {ranks[0]}")
    site.guest.until(lambda: not site.rank_cgroups(), "the ranks' cgroups to be removed")


@pytest.mark.parametrize("program", ["LOADERS_LEAK", "FILLS_SHARED_MEMORY"])
def test_a_ranks_children_and_shared_memory_count(site, program):
    job = site.submit(getattr(programs, program), "--memory-limit", LIMIT)
    assert BY_THE_KERNEL in site.finish(job, "failed")["error"]["message"]


def test_a_commands_first_child_is_limited_and_its_death_ends_the_rank(site):
    job = site.submit(f'setsid python -c "{HOLDS}" & sleep 86400', "--memory-limit", LIMIT, name="job.sh")
    assert BY_THE_KERNEL in site.finish(job, "failed")["error"]["message"]


def test_pages_that_are_shared_cached_or_not_its_own_do_not_end_a_rank(site):
    site.finish(site.submit(programs.INNOCENT, "--memory-limit", LIMIT))


def test_a_limit_outlasts_a_reload_of_systemd_and_another_kill_is_not_put_down_to_it(site):
    site.wait_for_line(job := site.submit(HOLDS, "--memory-limit", "1GiB"), "holds 4")
    site.guest.run("systemctl daemon-reload")
    assert site.guest.output(f"cat {CGROUP}/{job}.rank0.*/memory.max") == str(1 << 30)
    site.guest.run(f"kill -9 {site.pids(job)[0]}")
    assert site.finish(job, "failed")["error"]["type"] == "SIGKILL"


def test_a_worker_leaves_alone_a_cgroup_that_was_not_delegated_and_watches(site):
    folder = "/run/systemd/system/fleet-worker.service.d"
    site.guest.write(f"{folder}/test.conf", "[Service]\nDelegate=no\n")
    try:
        site.guest.run("systemctl daemon-reload; systemctl restart fleet-worker")
        error = site.finish(site.submit(HOLDS, "--memory-limit", LIMIT), "failed")["error"]
        assert (error["type"], "asked for more" in error["message"]) == ("MemoryLimit", False)
        assert site.guest.output(f"find {CGROUP} -mindepth 1 -type d") == ""
    finally:
        site.guest.run(f"rm -r {folder}; systemctl daemon-reload; systemctl restart fleet-worker")
