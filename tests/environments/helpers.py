import json
import os
import re
import signal

import fleet
from tests.harness import script, until
from tests.harness.jobs import log_of, pids

# Gradient descent on two ranks, in plain torch. The first attempt waits after its save at step 3.
_TRAINING = """
    import json, os, sys, time
    IS_FORKED = "torch" in sys.modules
    from pathlib import Path
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    folder, rank = Path(os.environ["FLEET_CHECKPOINT_DIR"]), dist.get_rank()
    file = folder / "model.pt"
    state = torch.load(file) if file.exists() else {"step": 0, "weight": torch.zeros(1)}
    began = state["step"]
    while state["step"] < 6:
        gradient = state["weight"] - (rank + 1) * 4
        dist.all_reduce(gradient)
        state = {"step": state["step"] + 1, "weight": state["weight"] - gradient / 4}
        if state["step"] == 3:
            if rank == 0:
                torch.save(state, file)
                (folder / ".fleet-ready").touch()
            time.sleep(600)
    facts = {"began": began, "weight": state["weight"].item(), "forked": IS_FORKED, "torch": torch.__file__}
    print("finished", json.dumps({**facts, "python": sys.version_info[:2]}))
    dist.barrier()
"""


def trains_through_a_kill(before_kill=lambda job: None, **options):
    """Returns the job, and what its ranks said of themselves after the restart."""
    job = fleet.submit(script(_TRAINING), **{"workers": 2, "max_failures": 1, **options})
    until(lambda: job.checkpoints() or job.status()["finished_at"], "a checkpoint", timeout=400)
    before_kill(job)
    os.kill(pids(job)[1], signal.SIGKILL)
    log = ends(job)
    first, second = map(json.loads, re.findall(r"finished (\{.*\})", log))
    assert first == second
    assert (first["began"], first["weight"], first["forked"]) == (3, 6 * (1 - 0.5**6), True), log
    assert job.status()["attempts"][0]["error"]["type"] == "SIGKILL"
    return job, first


def shell(text, **options):
    return fleet.submit(["sh", "-c", text], **options)


def ends(job, state="succeeded"):
    """Returns the job's log."""
    assert job.wait(400) == state, log_of(job)
    return log_of(job)


def error_of(job):
    ends(job, "failed")
    return job.status()["error"]["message"]


def says(job, text):
    until(lambda: text in log_of(job) or job.status()["finished_at"], repr(text))
    assert text in log_of(job), log_of(job)


def waits_because(job, text):
    until(lambda: text in job.status()["reason"] or job.status()["finished_at"], repr(text))
    assert job.status()["state"] == "queued", log_of(job)
