"""FLEET_CHECKPOINT_DIR and the working folder, for scripts that know nothing of Fleet."""

import contextlib
import os
import signal
from pathlib import Path
from textwrap import dedent

import pytest

import fleet
from fleet.client.submission import submitting
from fleet.model.errors import SpecError, StorageError
from fleet.model.spec import parse_spec
from fleet.store.objects.storage import open_storage
from tests.harness import Gate, cli, log_of, pids, reported, run, script, start, until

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
    mistaken = start("wait_for('go')", checkpoint_dir="output")
    assert (
        "nothing has been saved yet in the checkpoint folder output" in until(lambda: mistaken.status()["warnings"])[0]
    )
    Gate.open("go")
    assert (mistaken.wait(60), len(mistaken.status()["warnings"])) == ("succeeded", 1)
    own.workers["a"].stop()
    own.add_worker("b")
    assert job.wait(100) == "succeeded", log_of(job)
    assert reported(job) == [{"metrics.db": "saved"}]


UNCHANGED = """
    import os, pathlib, sys, time
    out = pathlib.Path(sys.argv[1])
    if "--resume" in sys.argv:
        found = sorted(str(path.relative_to(out)) for path in out.glob("epoch*/*"))
        sys.exit(print("resumed from", (out / "last.pt").read_text(), found))
    (out / "epoch1").mkdir(), (out / "epoch1/model.pt").write_text("1"), (out / "last.pt").write_text("1")
    while not os.path.exists(os.environ["GATE"]):
        time.sleep(0.01)
    (out / "epoch2").mkdir()
    with open(out / "epoch2/model.pt", "w"), open(out / "last.pt", "w"):
        print("half-way")
        time.sleep(1000)
"""


def test_an_unchanged_script_survives_the_loss_of_its_node(new_cluster):
    own = new_cluster(FLEET_NODE_TIMEOUT_S=3).start("a")
    options = ["--checkpoint-dir", "runs/out", "--resume-args=--resume runs/out/last.pt"]
    started = cli("submit", *options, "--env", f"GATE={Gate.folder()}/go", script(UNCHANGED), "runs/out")
    job = fleet.get_job(started.stdout.strip())
    unprotected = start("Path('last.pt').write_text('1'); print('saved'); ATTEMPT > 1 or signal.pause()")
    until(job.checkpoints)
    Gate.open("go")
    until(lambda: "half-way" in log_of(job) and "saved" in log_of(unprotected))
    own.workers["a"].kill()
    own.add_worker("b")
    assert (job.wait(100), unprotected.wait(100)) == ("succeeded", "succeeded"), log_of(job)
    assert "resumed from 1 ['epoch1/model.pt']" in log_of(job)
    assert job.status()["warnings"] == []
    assert job.download("got") == [str(Path("got/checkpoint").absolute())]
    (warning,) = unprotected.status()["warnings"]
    assert "attempt 2 starts with no checkpoint" in warning
    assert "--checkpoint-dir" in warning


@pytest.mark.parametrize("folder", ["out", "."])
def test_a_checkpoint_folder_that_nodes_share_is_put_back_once_and_loses_nothing_of_its_users(cluster, folder):
    script("the user's", f"{folder}/notes.txt")
    source = f"import os, sys; os.environ['RANK'] == '0' or '--resume' in sys.argv or exit()\n{dedent(UNCHANGED)}"
    spec = {"command": ["python", script(source), folder], "working_dir": os.getcwd(), "max_failures": 1}
    spec |= {"checkpoint_dir": folder, "resume_args": "--resume", "env": {"GATE": f"{Gate.folder()}/go"}}
    spec = parse_spec({**spec, "workers": 2, "placement": "STRICT_SPREAD"})
    job = submitting.submit(submitting.PackedJob(spec, {}, []))  # With no code, it runs in the folder itself.
    (saved,) = until(job.checkpoints)
    assert sorted(os.listdir(fleet.train.Checkpoint(saved["path"]).to_directory("../got"))) == ["epoch1", "last.pt"]
    Gate.open("go")
    until(lambda: "half-way" in log_of(job))
    os.kill(job.status()["attempts"][0]["ranks"][0]["pid"], signal.SIGKILL)
    assert job.wait(60) == "succeeded", log_of(job)
    assert log_of(job).count("resumed from 1 ['epoch1/model.pt']") == 2
    assert Path(folder, "notes.txt").read_text() == "the user's"
    assert not Path(folder, "epoch2").exists()
    assert Path(f".fleet-set-aside/{job.id}.2", "epoch2/model.pt").exists()


@pytest.mark.parametrize("arguments", ["--resume=out/last.pt", "--resume"])
def test_resume_arguments_are_left_out_until_there_is_a_save_to_resume_from(cluster, arguments):
    source = """
        Path("out/settings.json").write_text("{}")
        train.log({"arguments": sys.argv[1:]})
        ATTEMPT > 1 or wait_for("go") or os.abort()
    """
    job = start(source, checkpoint_dir="out", resume_args=arguments, max_failures=1)
    until(job.checkpoints)
    Gate.open("go")
    assert job.wait(60) == "succeeded"
    assert reported(job)[-1] == {"arguments": []}
    assert "starts without resume_args" in job.status()["warnings"][0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"checkpoint_dir": "/scratch/out"}, "within the working folder"),
        ({"checkpoint_dir": "out/../.."}, "within the working folder"),
        ({"command": "sh -c 'python train.py'", "resume_args": "--resume"}, "would not reach the program"),
    ],
)
def test_options_that_could_not_work_are_refused(options, cause):
    with pytest.raises(SpecError, match=cause):
        parse_spec({"command": "python train.py", **options})


def test_every_nodes_files_are_saved_together_and_each_node_gets_its_own_back(cluster):
    source = """
        folder = Path(os.environ["FLEET_CHECKPOINT_DIR"])
        def save(step):
            (folder / f"shard{RANK}.pt").write_text(step), (folder / "own.pt").write_text(f"{RANK} at {step}")
            (folder / "same.pt").write_text(step)
        if ATTEMPT > 1:
            train.log({path.name: path.read_text() for path in folder.iterdir()})
            time.sleep(RANK)  # Node 0 ends first.
            sys.exit(save("last"))
        save("1"), wait_for("go")
        if RANK == 0:
            save("2"), time.sleep(1.5), os.abort()
        signal.pause()
    """
    job = start(source, workers=2, placement="STRICT_SPREAD", max_failures=1)
    until(lambda: any(each["ranks"] == [0, 1] for each in job.checkpoints()))
    Gate.open("go")
    assert job.wait(60) == "succeeded", log_of(job)
    for rank in range(2):
        assert reported(job, rank) == [{"shard0.pt": "1", "shard1.pt": "1", "own.pt": f"{rank} at 1", "same.pt": "1"}]
    job.download("got")
    kept = {str(path.relative_to("got/checkpoint")): path.read_text() for path in Path("got").rglob("*.pt")}
    shared = dict.fromkeys(["shard0.pt", "shard1.pt", "same.pt"], "last")
    assert kept == {**shared, "own.pt": "0 at last", ".fleet-ranks/1/own.pt": "1 at last"}


def test_saves_are_kept_whole_beside_files_that_are_never_quiet_and_so_are_the_last_lines_of_a_log(cluster):
    source = """
        folder = Path(os.environ["FLEET_CHECKPOINT_DIR"])
        (folder / "wandb/offline-run-1").mkdir(parents=True, exist_ok=True)
        tracker, log = open(folder / "wandb/offline-run-1/run.wandb", "a"), open(folder / "train.log", "a", buffering=1)
        def train_until(done):
            while not done():
                with open(folder / "metrics.jsonl", "a") as metrics:
                    print({}, file=metrics), print("step", file=tracker, flush=True), time.sleep(0.02)
        if ATTEMPT > 1:
            train.log({name: (folder / name).read_text() for name in ("model.pt", "optimizer.pt")})
            sys.exit(print("test accuracy 0.93", file=log))
        (folder / "model.pt").write_text("1"), (folder / "optimizer.pt").write_text("1")
        train_until(lambda: is_open("go"))
        (folder / "model.pt").write_text("2")
        end = time.monotonic() + 1.5
        train_until(lambda: time.monotonic() > end)
        os.abort()
    """
    job = start(source, max_failures=1)
    until(job.checkpoints)
    Gate.open("go")
    assert job.wait(60) == "succeeded"
    assert reported(job) == [{"model.pt": "1", "optimizer.pt": "1"}]
    job.download("got")
    assert Path("got/checkpoint/train.log").read_text() == "test accuracy 0.93\n"


def test_a_saved_folder_holds_each_linked_file_once_and_the_contents_of_one_outside_it(cluster):
    job = run("""
        folder, elsewhere = Path(os.environ["FLEET_CHECKPOINT_DIR"]), Path("elsewhere.pt").absolute()
        (folder / "epoch1.pt").write_text("weights"), elsewhere.write_text("average")
        os.link(folder / "epoch1.pt", folder / "last.pt"), (folder / "best.pt").symlink_to("epoch1.pt")
        (folder / "ema.pt").symlink_to(elsewhere)
    """)
    assert open_storage(job.checkpoint().path).keys("") == [".fleet-folder.json", "ema.pt", "epoch1.pt"]
    job.download("got")
    kept = {path.name: path.read_text() for path in Path("got/checkpoint").iterdir()}
    assert kept == {"epoch1.pt": "weights", "last.pt": "weights", "best.pt": "weights", "ema.pt": "average"}


@pytest.mark.parametrize("order", ["save, evaluate, report", "evaluate, report, save"])
def test_the_best_snapshot_has_the_weights_that_scored_best(cluster, order):
    source = """
        import torch
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        for epoch, accuracy in enumerate([0.1, 0.9, 0.2], 1):
            optimizer.step()
            for action in os.environ["ORDER"].split(", "):
                if action == "save":
                    Path(f"out/model{RANK}.pt").write_text(str(epoch)), wait_for(f"stored{epoch}")
                elif action == "report":
                    train.report({"accuracy": accuracy})
    """
    options = {"checkpoint_score": "accuracy", "checkpoint_order": "max", "keep_checkpoints": 1}
    job = start(source, checkpoint_dir="out", env={"ORDER": order}, workers=2, placement="STRICT_SPREAD", **options)

    def saves(checkpoint):
        storage = open_storage(checkpoint["path"])
        with contextlib.suppress(StorageError):
            return [storage.get(f"model{rank}.pt").decode() for rank in range(2)]

    for epoch in "123":
        until(lambda epoch=epoch: [epoch] * 2 in map(saves, job.checkpoints()))
        Gate.open(f"stored{epoch}")
    assert job.wait(60) == "succeeded", log_of(job)
    assert saves({"path": job.checkpoint("best").path}) == ["2", "2"]
    assert (saves(job.checkpoints()[-1]), job.checkpoints()[-1]["metrics"]) == (["3", "3"], {"accuracy": 0.2})
    assert job.status()["warnings"] == []


def test_a_save_that_a_handler_of_sigterm_cuts_short_is_not_resumed_from(cluster):
    source = FOLDER + """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    (folder / "model.pt").write_text("whole"), wait_for("go")
    with open(folder / "model.pt", "w") as file:
        file.write("ha"), print("half-way"), time.sleep(1000)
    """  # fmt: skip
    job = start(source)
    until(job.checkpoints)
    Gate.open("go")
    until(lambda: "half-way" in log_of(job))
    job.pause()
    until(lambda: job.status()["state"] == "paused")
    job.resume()
    assert job.wait(60) == "succeeded"
    assert reported(job) == [{"model.pt": "whole"}]


def start_in_place(source, *arguments, **options):
    """With no code, a job runs in the folder itself."""
    spec = {"command": ["python", script(source), *arguments], "working_dir": os.getcwd(), **options}
    return submitting.submit(submitting.PackedJob(parse_spec({**spec, "env": {"GATE": f"{Gate.folder()}/go"}}), {}, []))


SAVES_AND_WAITS = """
    import os, pathlib, sys, time
    saved = pathlib.Path(sys.argv[1])
    if saved.exists():
        sys.exit(print("resumed from", saved.read_text()))
    saved.write_text("early")
    while not os.path.exists(os.environ["GATE"]):
        time.sleep(0.01)
    with open(saved, "w") as file:
        file.write("final"), file.flush(), print("has written")
        sys.argv[2:] and time.sleep(1000)
"""


def test_a_retry_leaves_alone_what_another_job_saved_in_the_same_folder(cluster):
    job = start_in_place(SAVES_AND_WAITS, "out/a.pt", "hang", checkpoint_dir="out", max_failures=1)
    neighbour = start_in_place(SAVES_AND_WAITS, "out/b.pt", checkpoint_dir="out")
    until(lambda: job.checkpoints() and open_storage(job.checkpoint().path).exists("b.pt"))
    Gate.open("go")
    assert neighbour.wait(60) == "succeeded"
    os.kill(pids(job)[0], signal.SIGKILL)
    assert job.wait(60) == "succeeded"
    assert Path("out/b.pt").read_text() == "final"
    assert any(f"job {neighbour.id} uses the checkpoint folder out too" in each for each in job.status()["warnings"])


def test_a_users_notes_are_not_rolled_back_and_their_keys_are_not_stored(cluster):
    job = start_in_place(SAVES_AND_WAITS, "model.pt", checkpoint_dir=".", max_failures=1)
    until(job.checkpoints)
    for name in (".env", "notes.md", "ideas.txt"):
        Path(name).write_text("old")
    until(lambda: open_storage(job.checkpoint().path).exists("ideas.txt"))
    assert open_storage(job.checkpoint().path).keys("") == [".fleet-folder.json", "ideas.txt", "model.pt"]
    Path("notes.md").write_text("new"), Path("ideas.txt").write_text("new")
    os.kill(pids(job)[0], signal.SIGKILL)
    assert job.wait(60) == "succeeded"
    assert [Path(name).read_text() for name in (".env", "notes.md", "ideas.txt")] == ["old", "new", "new"]


def test_a_save_that_rank_0_deletes_leaves_no_stub_and_a_wildcard_names_the_newest_on_every_node(cluster):
    source = """
        if sys.argv[1:]:
            sys.exit(train.log({"arguments": sys.argv[1:], "saves": sorted(os.listdir("out"))}))
        for step in (8, 9, 10):
            Path(f"out/step{step}").mkdir(), Path(f"out/step{step}/shard{RANK}.pt").write_text("saved")
            if RANK == 0 and step == 10:
                Path("out/step8/shard0.pt").unlink(), Path("out/step8").rmdir()
            wait_for(f"after{step}")
        os.abort()
    """
    options = {"checkpoint_dir": "out", "resume_args": "--resume=out/step*", "max_failures": 1}
    job = start(source, workers=2, placement="STRICT_SPREAD", **options)
    for step in (8, 9, 10):
        shards = {f"step{step}/shard{rank}.pt" for rank in range(2)}
        until(lambda shards=shards: any(shards <= set(each["files"]) for each in job.checkpoints()))
        Gate.open(f"after{step}")
    assert job.wait(60) == "succeeded", log_of(job)
    assert (
        reported(job, 0) == reported(job, 1) == [{"arguments": ["--resume=out/step10"], "saves": ["step10", "step9"]}]
    )


def test_a_script_is_told_if_it_reads_nothing_of_its_start(cluster):
    script("weights", "given/best.pt"), script("weights", "given/last.pt")
    given = os.path.abspath("given")
    reader = start("Path(os.environ['FLEET_CHECKPOINT_DIR'], 'best.pt').read_text()", start_from=given)
    ignorer = run("pass", start_from=given)
    assert reader.wait(60) == "succeeded"
    assert (reader.status()["warnings"], reader.status()["attempts"][0]["checkpoint_read"]) == ([], True)
    assert f"no rank was seen to read {given}" in log_of(ignorer)
    assert f"{given} (not read)" in cli("status", ignorer.id).stdout


def test_an_old_save_is_not_uploaded_again_with_each_snapshot(new_cluster, s3, proxy):
    uploaded = []

    def note_upload(method, path):
        if method == "PUT" and path.endswith(".pt") and "x-amz-copy-source" not in proxy.request.headers:
            uploaded.append(path.rpartition("/")[2])

    proxy.rule = note_upload
    new_cluster(**proxy.env_vars).start("a")
    source = """
        for epoch in "12":
            for name in (f"epoch{epoch}", "last"):
                Path(f"out/{name}.pt").write_text(epoch * (1 << 20))
            wait_for("go")
    """
    job = start(source, checkpoint_dir="out", storage_path=s3.prefix())
    until(job.checkpoints)
    Gate.open("go")
    assert job.wait(60) == "succeeded"
    assert sorted(uploaded) == ["epoch1.pt", "epoch2.pt", "last.pt", "last.pt"]
    job.download("got")
    kept = {path.name: set(path.read_text()) for path in Path("got/checkpoint").iterdir()}
    assert kept == {"epoch1.pt": {"1"}, "epoch2.pt": {"2"}, "last.pt": {"2"}}


def test_a_folder_stores_an_old_save_twice_at_most_and_a_torn_save_costs_no_earlier_one(cluster, tmp_path):
    source = """
        folder = Path("out")
        if saves := sorted(folder.glob("step*.pt")):
            sys.exit(print("resumed from", json.loads(saves[-1].read_text())))
        for step in range(1, 6):
            (folder / f"step{step}.pt").write_text((str(step) if step < 5 else "[5,").ljust(1 << 20))
            (folder / ".fleet-ready").touch()
            while (folder / ".fleet-ready").exists():
                time.sleep(0.01)
        os.abort()
    """
    options = {"max_failures": 1, "keep_checkpoints": 5, "storage_path": str(tmp_path), "name": "run"}
    job = start(source, checkpoint_dir="out", **options)
    assert job.wait(100) == "failed"
    assert "JSONDecodeError" in log_of(job)
    assert "resumed from 4" in log_of(run(source, checkpoint_dir="out", start_from=job.checkpoints()[-2]["path"]))
    inodes = [path.stat().st_ino for path in sorted(tmp_path.glob("run/checkpoints/*/*/step1.pt"))]
    assert inodes == [inodes[0], inodes[1]] * 2 + [inodes[0]]
    assert inodes[0] != inodes[1]


@pytest.mark.parametrize("place", ["checkpoint", "outputs"])
def test_files_whose_names_are_not_utf8_are_stored_and_come_back_under_their_own_names(cluster, place):
    source = f"""
    folder = Path(os.environ["FLEET_CHECKPOINT_DIR"] if {place == "checkpoint"} else "results")
    odd = folder / os.fsdecode(b"caf\\xe9/mod\\xe8le.pt")
    if ATTEMPT == 1:
        odd.parent.mkdir(parents=True)
        odd.write_text("weights")
        os.link(odd, folder / "same.pt")
        wait_for("go")
        sys.exit(1)
    assert odd.read_text() == "weights" and odd.samefile(folder / "same.pt")
    """
    job = start(source, max_failures=1)
    if place == "checkpoint":
        until(
            lambda: any(
                "same.pt" in open_storage(each["path"]).get(".fleet-folder.json").decode() for each in job.checkpoints()
            )
        )
    Gate.open("go")
    assert job.wait(60) == "succeeded", log_of(job)
    cli("download", job.id, "got")
    assert [path.read_text() for path in Path("got").rglob(os.fsdecode(b"caf\xe9/mod\xe8le.pt"))] == ["weights"]
    assert not list(Path("got").rglob(".fleet-renamed-*"))
