"""Train through a series of faults, then check that the result is that of an undisturbed run."""

import argparse
import os
import random
import shutil
import tempfile
import time
from pathlib import Path

import fleet
from tests.chaos import network
from tests.chaos.faults import FAULTS, NODE_TIMEOUT_S, Victim
from tests.harness import log_of, reported, until

PATIENCE_S = 180


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    network.enter()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"seed {options.seed}; if this fails, the services' logs stay in {folder}", flush=True)
    victim = Victim(folder)
    os.environ.update(victim.cluster.env)
    (folder / "code").mkdir()
    shutil.copy(Path(__file__).with_name("train.py"), folder / "code")
    os.chdir(folder / "code")

    job = fleet.submit("train.py", workers=2, max_failures=-1, keep_checkpoints=2, env={"END": str(folder / "end")})
    try:
        bystanders = disturb(victim, job, random.Random(options.seed), options.faults)
        (folder / "end").touch()
        check(victim, job, bystanders)
    except BaseException:
        print(job.status(), log_of(job)[-8000:], sep="\n")
        raise
    victim.cluster.close()
    victim.s3.kill()
    shutil.rmtree(folder, ignore_errors=True)


def disturb(victim, job, dice, count):
    """Every kind of fault comes once in each round. Returns the small jobs that were accepted along the way."""
    deck = [fault for _ in range(0, count, len(FAULTS)) for fault in dice.sample(FAULTS, len(FAULTS))]
    committed, bystanders = 0, []
    for number, (verb, part) in enumerate(deck[:count], start=1):
        # A quarter of the faults strike while the fleet is still recovering from the one before.
        if dice.random() < 0.75 or number == 1:
            committed = next_commit(victim, job, committed)
        rank = dice.choice(job.status()["attempts"][-1]["ranks"])
        lasts_s = dice.choice([0.2, 1, 2 * NODE_TIMEOUT_S]) * dice.uniform(0.8, 1.2)
        if verb == "cut off" and number <= len(FAULTS):
            lasts_s = 2 * NODE_TIMEOUT_S  # So that even the shortest run loses a node and a leader this way.
        bystanders.append(fleet.submit(["true"], cpus_per_worker=0, max_failures=-1))
        print(f"{number}/{count} at step {committed}: {verb} {part} for {lasts_s:.1f} s", flush=True)
        with victim.suffering(verb, part, rank):
            time.sleep(lasts_s)
    next_commit(victim, job, committed)
    return bystanders


def next_commit(victim, job, before):
    """Wait for the job to commit again, and make sure that it has lost nothing committed."""

    def newest():
        victim.supervise()
        return max((checkpoint["metrics"]["step"] for checkpoint in job.checkpoints()), default=0)

    now = newest()
    assert now >= before, f"the checkpoint of step {before} is gone; the newest is of step {now}"
    return until(lambda: (step := newest()) > now and step, f"a checkpoint after step {now}", PATIENCE_S)


def check(victim, job, bystanders):
    history = job.result(PATIENCE_S).metrics_history
    assert [row["step"] for row in history] == list(range(1, len(history) + 1)), "a step is missing or repeated"
    assert {bystander.wait(PATIENCE_S) for bystander in bystanders} == {"succeeded"}, "an accepted job was lost"
    until(victim.supervise, "every node to rejoin")

    reference = fleet.submit("train.py", workers=2, env={"STEPS": str(len(history))})
    assert len(reference.result().metrics_history) == len(history)
    for rank in (0, 1):
        assert reported(job, rank) == reported(reference, rank), f"rank {rank}'s losses or final weights differ"
    until(victim.cluster.is_idle, "no process or reservation to be left")
    attempts = job.status()["attempts"][-1]["number"]
    print(f"{len(history)} steps in {attempts} attempts: every loss and the final weights equal an undisturbed run's")


if __name__ == "__main__":
    main()
