"""A rank that floods its log is limited, and says so."""

import re

from fleet.model import limits
from fleet.store.redis import keys
from tests.harness import Gate, attempt, log_of, run, start, until


def test_a_flood_is_cut_with_every_line_accounted_for_and_its_last_words_kept(new_cluster):
    new_cluster(FLEET_LOG_MIB_PER_S=0.02, FLEET_SECRET_KEY="s3cr3t-0123456789").start("a")
    job = start(
        """
        for number in range(100_000):
            print(number, os.environ["KEY"] * 3)
        print("a warning", file=sys.stderr)
        wait_for("go")
        os.write(2, b"\\n" * 1_000_000 + b"last words\\n")
        os._exit(3)
        """,
        secrets=["KEY"],
    )
    until(lambda: "[rank 0] 99999 " in log_of(job), "the flood's end, while the rank is silent")
    lines = [line.removeprefix("[rank 0] ") for line in job.logs(0)]
    lines.remove("a warning")
    assert len(lines) < 50_000
    expected = 0
    for line in lines:
        if gap := re.fullmatch(r"\[fleet dropped (\d+) lines here\]", line):
            expected += int(gap[1])
        else:
            assert line == f"{expected} {'[secret KEY]' * 3}"
            expected += 1
    assert expected == 100_000
    Gate.open("go")
    assert job.wait(60) == "failed"
    status = job.status()
    assert status["error"]["message"] == "exited with code 3: last words"
    assert [warning.partition(" (")[0] for warning in status["warnings"]] == [
        f"on a: rank 0 writes more than 20.5 KiB a second to {stream}" for stream in ("stdout", "stderr")
    ]
    assert not run("print('x' * 100_000)").status()["warnings"]


def test_a_log_that_storage_cannot_take_stops_growing_in_redis_and_metrics_go_on(new_cluster, proxy, s3_server):
    cluster = new_cluster(s3_server.prefix(), **proxy.env_vars).start("a")
    job = start(
        """
        wait_for("away")
        for step in range(2):
            print("lost")
            train.report({"step": step})
            wait_for(f"reported{step}")
        print("kept")
        """
    )
    attempt(job)
    redis = cluster.redis.client
    proxy.rule = lambda method, path: 503 if method == "PUT" else None
    until(lambda: proxy.refused or redis.hincrby(keys.UNARCHIVED, job.id, limits.MIB) < 0, "a failed archiving")
    redis.hincrby(keys.UNARCHIVED, job.id, limits.UNARCHIVED_BYTES)
    Gate.open("away")
    until(lambda: "output is dropped from here" in log_of(job))
    Gate.open("reported0")
    until(lambda: len(job.metrics()) == 2)
    proxy.rule = lambda method, path: None
    until(lambda: int(redis.hget(keys.UNARCHIVED, job.id) or 0) < limits.MIB)
    Gate.open("reported1")
    assert job.wait(60) == "succeeded"
    assert (list(job.logs(0)), log_of(job).count("output is dropped")) == (["[rank 0] kept"], 1)
