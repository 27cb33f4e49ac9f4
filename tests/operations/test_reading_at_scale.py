"""A client's needs grow neither with a job's history nor with the number of jobs that it follows."""

import json
import subprocess
import sys

from fleet.client import connection, metric_rows
from fleet.client.follow import follow
from tests.harness import Gate, cli, run, start

MEASURED = """
import atexit, re, runpy, sys
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr))
runpy.run_module("fleet", run_name="__main__")
"""


def output_and_peak_mib(*arguments):
    done = subprocess.run([sys.executable, "-c", MEASURED, *arguments], capture_output=True, text=True, check=True)
    return done.stdout, int(done.stderr.split()[-1]) / 1024


def test_metrics_and_logs_are_printed_without_being_held_in_memory(cluster):
    count = 30_000
    job = run(f"for n in range({count}): print(n); train.report({{'n': n, **dict.fromkeys('abcdefghij', 0.5)}})")
    _, baseline = output_and_peak_mib("logs", job.id, "--tail", "1")
    for command, length in (
        (["metrics", "--json"], lambda text: len(json.loads(text))),
        (["metrics"], lambda text: text.count("\n") - 1),
        (["logs"], lambda text: text.count("[rank 0]")),
    ):
        text, peak = output_and_peak_mib(*command, job.id)
        assert length(text) == count
        assert peak < baseline + 60, command


def test_metrics_print_as_a_table_and_as_indented_json(cluster):
    job = run("train.report({'loss': 0.25}); train.report({'a long name': None, 'note': 'two words'})")
    assert cli("metrics", job.id, "--json").stdout == json.dumps(job.metrics(), indent=2) + "\n"
    assert cli("checkpoints", job.id, "--json").stdout == "[]\n"
    assert cli("metrics", job.id).stdout.splitlines() == [
        "ATTEMPT  RANK  RESULT  loss  a long name  note",
        "1        0     1       0.25  -            -",
        "1        0     2       -     -            two words",
    ]


def test_a_row_is_shown_once_and_is_superseded_by_any_later_restart_from_before_it():
    def report(attempt, index):
        return {
            "kind": "report",
            "attempt": attempt,
            "rank": 0,
            "index": index,
            "serial": index,
            "time": 0,
            "metrics": {},
        }

    def restart(attempt, index):
        return {"kind": "started", "job_id": "j", "resume_from": {"job_id": "j", "attempt": attempt, "index": index}}

    first = [report(1, index) for index in (1, 3, 2, 3)]
    feed = [*first, restart(1, 2), report(2, 1), restart(1, 1), report(3, 1), report(3, 2), restart(3, 1), report(4, 1)]
    assert [(row["attempt"], row["index"], row["superseded"]) for row in metric_rows.listed(feed)] == [
        *((1, 1, False), (1, 3, True), (1, 2, True), (2, 1, True)),
        *((3, 1, False), (3, 2, True), (4, 1, False)),
    ]


def test_one_process_follows_hundreds_of_jobs_without_a_connection_for_each(cluster):
    job = start("wait_for('end')")
    followers = [follow(connection.current(), job.id) for _ in range(300)]
    assert {next(follower).trouble for follower in followers} == {None}
    assert len(cluster.redis.client.client_list("pubsub")) < 150
    Gate.open("end")
    # The last has no subscription, and must see the end all the same.
    assert {list(follower)[-1].record["state"] for follower in (followers[-1], followers[0])} == {"succeeded"}
    for follower in followers:
        follower.close()
