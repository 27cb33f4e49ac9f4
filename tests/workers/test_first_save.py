"""A job that is interrupted within its very first save starts again, and no other error costs it a save."""

import os
import signal
from textwrap import dedent

import pytest

from fleet.client.submission import submitting
from fleet.model.spec import parse_spec
from fleet.store.objects.storage import open_storage
from tests.harness import Gate, log_of, pids, script, start, until
from tests.harness.jobs import PRELUDE
from workers.checkpoints.folders import Entry
from workers.checkpoints.saves import FirstSave

SAVES_IN_TWO_PARTS = """
    folder = Path(os.environ["FLEET_CHECKPOINT_DIR"])
    if (folder / "model.pt").exists() and (RANK == 0 or ATTEMPT == 2):
        print("resumed with", (folder / os.environ["NEEDS"]).read_text())
        sys.exit()
    if RANK == 0:
        (folder / "model.pt").write_text("1")
    wait_for("go on")
    if RANK == 0:
        (folder / "optimizer.pt").write_text("1")
"""


def interrupt_after_a_snapshot(job, count=1):
    until(lambda: len(job.checkpoints()) >= count)
    os.kill(pids(job)[0], signal.SIGKILL)
    until(lambda: len(job.status()["attempts"]) > 1)
    Gate.open("go on")


@pytest.mark.parametrize("where", ["fleet's folder", "a copy", "the user's folder"])
def test_a_script_that_misses_a_file_of_its_first_save_starts_again_without_a_retry(cluster, where):
    options = {} if where == "fleet's folder" else {"checkpoint_dir": "out"}
    options |= {"workers": 2, "max_failures": 1, "env": {"NEEDS": "optimizer.pt", "GATES": str(Gate.folder())}}
    if where == "the user's folder":
        command = ["python", script(PRELUDE + dedent(SAVES_IN_TWO_PARTS))]
        spec = parse_spec({"command": command, "working_dir": os.getcwd(), **options})
        job = submitting.submit(submitting.PackedJob(spec, {}, []))  # With no code, it runs in the folder itself.
    else:
        job = start(SAVES_IN_TWO_PARTS, **options)
    interrupt_after_a_snapshot(job)
    assert job.wait(100) == "succeeded", log_of(job)
    assert "the job's first snapshot lacks optimizer.pt" in log_of(job)
    assert open_storage(job.checkpoint().path).exists("optimizer.pt")


@pytest.mark.parametrize("missing", ["../data.pt", "no such folder/model.pt", "best.pt", "labels.txt"])
def test_a_missing_file_that_is_no_part_of_a_save_is_the_scripts_own_error(cluster, missing):
    job = start(SAVES_IN_TWO_PARTS, max_failures=1, env={"NEEDS": missing})
    interrupt_after_a_snapshot(job)
    assert job.wait(100) == "failed"
    assert (job.status()["error"]["type"], len(job.checkpoints())) == ("FileNotFoundError", 1)


def test_a_file_that_a_later_save_lacks_is_the_scripts_own_error(cluster):
    source = """
        import torch
        folder, optimizer = Path(os.environ["FLEET_CHECKPOINT_DIR"]), torch.optim.SGD([torch.zeros(1)])
        if ATTEMPT > 1:
            (folder / "never_saved.pt").read_text()
        for step in range(2):
            optimizer.step()
            (folder / "model.pt").write_text(str(step))
            wait_for(f"step {step}")
    """
    job = start(source, max_failures=1)
    until(job.checkpoints)
    Gate.open("step 0")
    interrupt_after_a_snapshot(job, 2)
    assert job.wait(100) == "failed"
    assert (job.status()["error"]["type"], len(job.checkpoints())) == ("FileNotFoundError", 2)


@pytest.mark.parametrize(
    ("second", "steps", "is_first"),
    [
        ({"part1.pt": 1, "optimizer.pt": 2}, 0, True),
        ({"part1.pt": 1, "part2.pt": 2}, 5, True),
        ({"part1.pt": 1, "part2.pt": 2}, 0, False),
        ({"part1.pt": 2}, 0, False),
        ({"other.pt": 2}, 0, False),
    ],
)
def test_the_first_save_is_over_once_a_file_is_written_again_even_if_steps_cannot_be_seen(second, steps, is_first):
    save, entries = FirstSave(), {name: Entry(1, time_ns) for name, time_ns in second.items()}
    assert save.includes({"part1.pt": Entry(1, 1)}, steps, 0)
    assert [save.includes(entries, steps, now) for now in (1, 2)] == [is_first] * 2
