"""A job that counts its steps and saves only when asked, and short ways to read the fleet."""

import json

from tests.harness import Gate, attempt, cli, log_of, start, until

COUNTING = """
    job_id, step = os.environ["FLEET_JOB_ID"], int(load("step", 0))
    while not (is_open("end") or is_open(job_id)):
        step += 1
        with open(f"{os.environ['GATES']}/{job_id}.{RANK}", "a") as steps:
            steps.write(f"{ATTEMPT} {step}\\n")
        if train.should_checkpoint_and_stop():
            save({"step": step}, {"step": step} if RANK == 0 else {f"step{RANK}": step})
            break
        time.sleep(0.03)
"""


def counting(**options):
    return under_way(start(COUNTING, **options))


def steps(job, rank=0):
    """Each step that the rank has really taken, with its attempt's number first."""
    path = Gate.folder() / f"{job.id}.{rank}"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def under_way(job, number=1):
    """Once every rank of that attempt has asked whether to stop, and so would save and not be signalled."""
    for rank in range(len(attempt(job, number)["ranks"])):
        until(lambda rank=rank: sum(each == number for each, _ in steps(job, rank)) > 1, f"steps in attempt {number}")
    return job


def assert_no_step_lost_or_repeated(job, attempts):
    Gate.open(job.id)
    assert job.wait(100) == "succeeded", log_of(job)
    status = job.status()
    assert (len(status["attempts"]), status["failures"]) == (attempts, 0), log_of(job)
    for rank in range(status["workers"]):
        taken = steps(job, rank)
        assert [step for _, step in taken] == list(range(1, len(taken) + 1)), log_of(job)
        assert taken[-1][0] == attempts


def causes(job):
    """Why each attempt was asked to stop."""
    return [each["yielded"] and each["yielded"]["cause"] for each in job.status()["attempts"]]


def waits(job, words):
    """Until its reason has these words. It must not have ended."""

    def told():
        status = job.status()
        assert status["finished_at"] is None, log_of(job)
        return status["state"] == "queued" and words in status["reason"] and status["reason"]

    return until(told, f"a reason with {words!r}")


def succeed(*jobs):
    for job in jobs:
        assert job.wait(100) == "succeeded", log_of(job)


def shown(*command):
    return json.loads(cli(*command, "--json").stdout)


def node(name):
    return next(each for each in shown("nodes") if each["name"] == name)
