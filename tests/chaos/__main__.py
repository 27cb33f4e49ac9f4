"""Train through a series of faults, then check that the result is that of an undisturbed run."""

import argparse
import os
import random
import shutil
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

from fleet.store.redis import keys
from tests.chaos import messages, network
from tests.chaos.faults import FAULTS, NODE_TIMEOUT_S, Victim
from tests.chaos.workload import PATIENCE_S, Workload
from tests.harness import until


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", choices=FAULTS, default="all")
    options = parser.parse_args()
    network.enter()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"seed {options.seed}; if this fails, the services' logs stay in {folder}", flush=True)
    victim = Victim(folder)
    os.environ.update(victim.cluster.env)
    work = Workload(folder, victim.shared_folder)
    try:
        disturb(victim, work, random.Random(options.seed), FAULTS[options.kinds], options.faults)
        summary = work.finish()
        until(victim.supervise, "every node to rejoin")
        work.compare_with_undisturbed()
        until(victim.cluster.is_idle, "no process or reservation to be left")
    except BaseException:
        print(work.describe())
        raise
    print(f"{summary}: every loss and the final weights equal an undisturbed run's")
    victim.close()
    shutil.rmtree(folder, ignore_errors=True)


def disturb(victim, work, dice, kinds, count):
    """Every kind of fault comes once in each round."""
    deck = [fault for _ in range(0, count, len(kinds)) for fault in dice.sample(kinds, len(kinds))]
    began, step = time.monotonic(), await_commits(victim, work.audits)
    work.add_waiting_job()
    for number, (verb, part) in enumerate(deck[:count], start=1):
        target = work.mounted if verb == "unmount storage on" else work.training
        ranks = target.job.status()["attempts"][-1]["ranks"]
        rank = ranks[int(dice.random() * len(ranks))]
        lasts_s = dice.choice([0.2, 1, 2 * NODE_TIMEOUT_S]) * dice.uniform(0.8, 1.2)
        if verb == "cut off" and number <= len(kinds):
            lasts_s = 2 * NODE_TIMEOUT_S  # So that even the shortest run loses a node and a leader this way.
        work.add_small_job()
        print(f"{number}/{count} at {time.monotonic() - began:.0f} s, step {step}: {verb} {part}", flush=True)
        inflict(victim, work, verb, part, rank, lasts_s)
        # A quarter of the faults strike while the fleet is still recovering from the one before.
        if dice.random() < 0.75 or number == count:
            step = await_commits(victim, work.audits)
            for audit in work.audits:
                audit.verify_files()


def inflict(victim, work, verb, part, rank, lasts_s):
    """The fault lasts that long, and then until every job that it should not stop has committed in spite of it."""
    if verb == "send malformed messages to":
        redis = victim.cluster.redis.client
        work.small_jobs.append(good := messages.send_malformed(redis))
        await_commits(victim, [work.bystander])
        until(lambda: redis.exists(keys.record(good)), "the message behind the malformed ones to be taken", PATIENCE_S)
        return
    work.rank_faults += part == "rank"
    unharmed = unharmed_by(work, verb, part, rank)
    # A rank of the other training job is struck with it, and is replaced while its peers live.
    others = work.recoverable.job.status()["attempts"][-1]["ranks"]
    also = victim.suffering(verb, part, others[work.rank_faults % len(others)]) if part == "rank" else nullcontext()
    with victim.suffering(verb, part, rank), also:
        over_at = time.monotonic() + lasts_s
        if part == "worker" and verb in ("fill the disk of", "unmount storage on"):
            over_at, job = 0, unharmed[0].job  # The move sets its length.
            until(lambda: rank["node"] not in nodes_of(job), f"{job.id} to leave node {rank['node']}", PATIENCE_S)
        await_commits(victim, unharmed, supervise=verb != "kill")
        time.sleep(max(0, over_at - time.monotonic()))


def unharmed_by(work, verb, part, rank):
    """The jobs that must commit while the fault lasts. One that has to move to do so comes first."""
    match verb, part:
        case "fill the disk of", _:
            return [work.training]
        case "unmount storage on", "worker":
            return [work.mounted, work.bystander]
        case ("slow down" | "fail requests to" | "unmount storage on", _) | (_, "rank"):
            return [work.bystander]
        case _, "worker" if rank["node"] not in nodes_of(work.bystander.job):
            return [work.bystander]
    return []


def nodes_of(job):
    status = job.status()
    assert status["finished_at"] is None, f"{job.id} has ended"
    return status["attempts"][-1]["nodes"]


def await_commits(victim, audits, *, supervise=True):
    """Wait for each job to commit again, making sure that it loses nothing. Returns the first one's step."""

    def has_committed(audit, before):
        if supervise:
            victim.supervise()
        if (step := audit.newest_step()) > before:
            return step
        assert audit.job.status()["finished_at"] is None, f"{audit.job.id} has ended"
        time.sleep(0.1)
        return None

    steps = [
        until(lambda a=audit, b=before: has_committed(a, b), f"{audit.job.id} to pass step {before}", PATIENCE_S)
        for audit, before in [(audit, audit.newest_step()) for audit in audits]
    ]
    return steps[0] if steps else None


if __name__ == "__main__":
    main()
