"""--memory-limit on a worker that has no cgroup, and so watches. tests/systemd has one with cgroups."""

import re
import tempfile

import pytest

from fleet import train, tune
from tests.harness import Gate, cli, gone, log_of, pids, run, start
from tests.harness import memory_programs as programs
from tests.harness.memory_programs import LIMIT
from tests.train.recovery import scripts


def assert_over_limit(job, rank):
    error = job.status()["error"]
    assert (error["type"], error["rank"]) == ("MemoryLimit", rank), log_of(job)
    assert float(re.search(r"limit of 300 MiB: .* used ([\d.]+) MiB", error["message"])[1]) >= 300
    assert error["message"] in log_of(job)


def test_only_the_rank_that_passes_the_limit_is_ended_and_each_time_spends_a_retry(cluster):
    east = {"label_selector": {"zone": "east"}, "cpus_per_worker": 0.5}
    neighbour = start("held = b'x' * (400 << 20); wait_for('end')", **east)
    job = run(programs.RANK_1_LEAKS, "failed", workers=2, memory_limit=LIMIT, max_failures=1, **east)
    assert_over_limit(job, 1)
    assert len(job.status()["attempts"]) == 2
    assert "memory limit of 300 MiB" in " ".join(cli("status", job.id).stdout.split())
    assert all(map(gone, pids(job, 2)))
    Gate.open("end")
    assert (neighbour.wait(60), len(neighbour.status()["attempts"])) == ("succeeded", 1)


@pytest.mark.parametrize("program", ["LOADERS_LEAK", "CHILDREN_WRITE_TO_THEIR_COPIES", "FILLS_SHARED_MEMORY"])
def test_a_ranks_children_and_shared_memory_count(cluster, program):
    assert_over_limit(run(getattr(programs, program), "failed", memory_limit=LIMIT), 0)


def test_a_command_that_is_not_forked_is_limited_too(cluster):
    leak = "python -c 'import signal; held = b\"x\" * (400 << 20); signal.pause()' & wait"
    done = cli("run", "--memory-limit", LIMIT, "--", "sh", "-c", leak, code=137)
    assert "MemoryLimit" in done.stdout + done.stderr


def test_pages_that_are_shared_cached_or_not_its_own_do_not_end_a_rank(cluster):
    run(programs.INNOCENT, memory_limit=LIMIT)


def test_a_dataset_that_was_already_in_shared_memory_does_not_count(cluster):
    source = """
        import mmap
        mapped = mmap.mmap(os.open(os.environ["DATASET"], os.O_RDWR), 0)
        assert all(mapped[::4096])
        time.sleep(1)
    """
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as dataset:
        dataset.write(b"x" * (100 << 20)), dataset.flush()
        run(source, memory_limit="60MiB", env={"DATASET": dataset.name})


def test_a_rank_that_passes_the_limit_is_replaced_and_so_is_its_replacement(cluster):
    loop = """
        training = Recoverable(model=model, optimizer=optimizer)
        while training.step < 8:
            training.run(step, batch(training.step))
            if (RANK, training.step, os.environ["FLEET_GENERATION"]) in ((1, 3, "0"), (1, 6, "1")):
                held = b"x" * (400 << 20)
                signal.pause()
    """
    job = run(scripts.source(loop), workers=2, memory_limit=LIMIT, max_failures=2)
    assert (len(job.status()["attempts"]), job.status()["failures"]) == (1, 2), log_of(job)
    assert "memory limit of 300 MiB" in log_of(job)


def test_a_sweeps_limit_is_for_each_trial(cluster):
    def trial(config):
        import signal

        held = b"x" * (config["mebibytes"] << 20)
        if config["mebibytes"] > 300:
            signal.pause()
        tune.report({"held": len(held)})

    space, config = {"mebibytes": tune.grid_search([1, 400])}, train.RunConfig(memory_limit=LIMIT, verbose=0)
    small, large = tune.Tuner(trial, param_space=space, run_config=config).fit()
    assert small.error is None
    assert "memory limit of 300 MiB" in str(large.error)


@pytest.mark.parametrize("size", ["0", "-1", "much"])
def test_a_limit_that_is_no_size_is_refused(cluster, size):
    assert "memory_limit" in cli("run", "--memory-limit", size, "--", "true", code=2).stderr
