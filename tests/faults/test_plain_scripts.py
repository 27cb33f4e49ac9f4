"""FLEET_CHECKPOINT_DIR and the working folder, for scripts that know nothing of Fleet."""

import os
import signal

import pytest

import fleet
from tests.harness import Gate, log_of, pids, reported, run, script, start, until

FOLDER = """
    folder = Path(os.environ["FLEET_CHECKPOINT_DIR"])
    if ATTEMPT > 1:
        sys.exit(train.log({path.name: path.read_text() for path in folder.glob("[!.]*")}))
"""


def test_a_plain_scripts_folder_is_put_back_on_every_node_without_its_half_written_file(cluster):
    source = FOLDER + """
    if RANK == 0:
        (folder / "model").write_text("whole")
        wait_for("go")
        with open(folder / "model", "w") as file:
            file.write("ha"), file.flush()
            time.sleep(2)
            os.abort()
    """  # fmt: skip
    job = start(source, workers=2, placement="SPREAD", max_failures=1)
    until(job.checkpoints)
    Gate.open("go")
    assert job.wait(60) == "succeeded"
    assert reported(job, 0) == reported(job, 1) == [{"model": "whole"}]
    assert job.status()["attempts"][1]["checkpoint_read"]


def test_the_marker_file_makes_the_folders_snapshots_exact(cluster):
    source = FOLDER + """
    for step in "12":
        (folder / "model").write_text(step)
        if step == "2":
            time.sleep(2)
            os.abort()
        (folder / "optimizer").write_text(step)
        (folder / ".fleet-ready").touch()
        while (folder / ".fleet-ready").exists():
            time.sleep(0.01)
    """  # fmt: skip
    assert reported(run(source, max_failures=1)) == [{"model": "1", "optimizer": "1"}]


def test_a_scripts_own_resume_flag_is_all_that_it_needs(cluster):
    script("""
        import pathlib, sys, time
        state = pathlib.Path(sys.argv[1].removeprefix("--resume="))
        if state.exists():
            sys.exit(print("resumed from", state.read_text(), sys.argv[2]))
        state.write_text("epoch 3")
        time.sleep(1000)
    """)
    job = fleet.submit(["train.py", "--resume=${FLEET_CHECKPOINT_DIR}/last.pt", "$HOME"], max_failures=1)
    until(job.checkpoints)
    os.kill(pids(job)[0], signal.SIGKILL)
    assert job.wait(60) == "succeeded"
    assert list(job.logs(0)) == ["[rank 0] resumed from epoch 3 $HOME"]


@pytest.mark.parametrize("where", ["FLEET_CHECKPOINT_DIR", "HERE"])
def test_times_links_and_empty_folders_come_back_and_an_open_log_is_not_in_the_way(cluster, where):
    source = """
        folder = Path(os.environ["OUT"])
        if ATTEMPT == 1:
            log = open(folder / "train.log", "w")
            for epoch in (9, 10):
                (folder / f"step{epoch}").mkdir()
                (folder / f"step{epoch}/w").write_text(str(epoch))
                os.utime(folder / f"step{epoch}/w", (epoch, epoch))
            (folder / "empty").mkdir(), (folder / "latest").symlink_to(folder.absolute() / "step10")
            while not is_open("go"):
                print("line", file=log, flush=True), time.sleep(0.01)
            os.abort()
        times = [path.stat().st_mtime for path in folder.glob("step*/w")]
        found = {"times": sorted(times), "latest": (folder / "latest/w").read_text()}
        train.report({**found, "empty": os.listdir(folder / "empty"), "log": (folder / "train.log").exists()})
    """
    job = start(source, max_failures=1, env={"OUT": "." if where == "HERE" else "${FLEET_CHECKPOINT_DIR}"})
    until(lambda: where == "HERE" or job.checkpoints())
    Gate.open("go")
    assert job.result(60).metrics == {"times": [9, 10], "latest": "10", "empty": [], "log": True}


def test_a_file_that_keeps_the_folder_from_being_saved_is_named_and_a_stopped_worker_waits_for_a_save(new_cluster):
    own = new_cluster(FLEET_STALL_S=2).start("a")
    source = FOLDER + """
    held = open(folder / "metrics.db", "w")
    def on_term(*_):
        time.sleep(2)
        held.write("saved"), held.close(), sys.exit(0)
    signal.signal(signal.SIGTERM, on_term)
    signal.pause()
    """  # fmt: skip
    job = start(source)
    assert "metrics.db is open for writing" in until(lambda: job.status()["warnings"])[0]
    own.workers["a"].stop()
    own.add_worker("b")
    assert job.wait(100) == "succeeded", log_of(job)
    assert reported(job) == [{"metrics.db": "saved"}]
