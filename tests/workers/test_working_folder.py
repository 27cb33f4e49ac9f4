"""What a restart finds in its working folder, whether that is handed down on the node or rebuilt from storage."""

import os
from pathlib import Path

import pytest

import fleet
from fleet.model import layout
from fleet.store.objects.storage import open_storage
from tests.harness import cli, log_of, reported, run, script, until
from workers.environments.code_cache import CodeCache

LOOK = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    texts = {str(path): path.read_text() for path in Path().rglob("*.txt")}
    train.report({"texts": texts, "folder": os.stat(".").st_ino, "cached": os.path.isdir("__pycache__")})
    dist.barrier()
"""


def test_a_restart_on_the_same_node_takes_over_the_folder_and_all_of_its_files_stay_outputs(cluster):
    script("as sent", "edited.txt")
    job = run(
        LOOK
        + """
    os.makedirs("__pycache__", exist_ok=True)
    script = Path("made", f"{ATTEMPT}.txt")
    script.parent.mkdir(exist_ok=True), script.write_text("new")
    if ATTEMPT == 1:
        Path("edited.txt").write_text("edited")
        sys.exit(1)
    """,
        max_failures=1,
        label_selector={"zone": "east"},
    )
    (first,), (second,) = reported(job, superseded=True), reported(job)
    assert second == {"texts": {"edited.txt": "edited", "made/1.txt": "new"}, "folder": first["folder"], "cached": True}
    job.download("got")
    kept = {str(path.relative_to("got/outputs")): path.read_text() for path in Path("got").rglob("*.txt")}
    assert kept == {"edited.txt": "edited", "made/1.txt": "new", "made/2.txt": "new"}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("os.unlink('sent.txt')", {}),
        (
            "Path('a.txt').write_text('a'); os.symlink(os.path.abspath('a.txt'), 'link.txt')",
            {"sent.txt": "as sent", "a.txt": "a", "link.txt": "a"},
        ),
    ],
    ids=["a deleted file", "an absolute link"],
)
def test_a_restart_finds_deleted_files_gone_and_links_mended(cluster, change, expected):
    script("as sent", "sent.txt")
    source = LOOK + f"    if ATTEMPT == 1: {change}; sys.exit(1)"
    assert reported(run(source, max_failures=1, label_selector={"zone": "east"}))[0]["texts"] == expected


def test_after_a_restart_each_node_has_every_nodes_files_and_its_own_copy_of_a_path_that_both_wrote(cluster):
    source = """
    if ATTEMPT == 1:
        Path(f"{RANK}.txt").write_text("own"), Path("both.txt").write_text(str(RANK))
        dist.barrier()
        sys.exit(1)
    """
    job = run(LOOK + source, workers=2, placement="STRICT_SPREAD", max_failures=1)
    for rank in range(2):
        assert reported(job, rank)[0]["texts"] == {"0.txt": "own", "1.txt": "own", "both.txt": str(rank)}
    assert "different contents to both.txt" in " ".join(job.status()["warnings"])
    job.download("got")
    assert [Path("got", folder, "both.txt").read_text() for folder in ("outputs", "outputs.node1")] == ["0", "1"]
    assert os.listdir("got/outputs.node1") == ["both.txt"]


def test_outputs_leave_out_what_was_deleted_or_can_be_rebuilt_and_hold_each_linked_file_once(cluster):
    script("cache/\nresults/\n", ".gitignore"), script("as sent", "sent.txt")
    source = """
        def write(name):
            Path(name).parent.mkdir(parents=True, exist_ok=True), Path(name).write_text(name)
        if ATTEMPT == 1:
            write("old/lock"), os.unlink("sent.txt")
            os.symlink("nowhere", "dangling")  # With a link in it, the folder is rebuilt from storage.
        elif ATTEMPT == 2:
            os.unlink("old/lock"), os.rmdir("old")
        else:
            train.report({"left": [name for name in ("old", "sent.txt") if os.path.exists(name)]})
            for name in ("cache/big", ".venv/pyvenv.cfg", ".venv/lib/torch.py", "results/model", "own_cache/kept"):
                write(name)
            os.link("results/model", "results/same"), os.symlink("results", "latest")
        sys.exit(ATTEMPT < 3)
    """
    job = run(source, max_failures=2)
    assert reported(job) == [{"left": []}]
    assert "not kept as outputs: .venv, cache" in log_of(job)
    stored = open_storage(cluster.storage).keys(layout.outputs(job.id, 3, 0))
    assert stored == ["own_cache/kept", "results/model"]
    job.download("got")
    assert sorted(os.listdir("got/outputs")) == ["dangling", "latest", "own_cache", "results"]
    assert Path("got/outputs/latest/same").samefile("got/outputs/results/model")


def test_a_job_gets_a_spare_copy_of_large_code_only_if_that_is_untouched(cluster):
    for number in range(100):
        script("", f"lib/m{number}.py")
    source = """
        import os
        assert not os.path.exists("mine.txt") and len(os.listdir("lib")) == 100 and open("lib/m0.py").read() == ""
        print("inode", os.stat("lib").st_ino, "end")
        open("mine.txt", "w").close()
        open("lib/m0.py", "w").write("changed")
    """
    command, spares = script(source, "large_project.py"), cluster.folder / "home/nodes/a/spares"

    def submit():
        job = fleet.submit(command, resources_per_worker={"licence": 1})
        assert job.wait(60) == "succeeded", log_of(job)
        return job

    def spare():
        """Its archive is beside it until it is ready."""
        ready = list(spares.glob(f"*/{command}"))
        return ready and not list(spares.glob("*.zip")) and ready[0].parent

    submit()
    inode = (until(spare) / "lib").stat().st_ino
    second = submit()
    assert f"inode {inode} end" in log_of(second)
    cli("download", second.id, "../got")
    assert sorted(path.name for path in Path("../got/outputs").rglob("*") if path.is_file()) == ["m0.py", "mine.txt"]
    (until(spare) / "lib/m5.py").unlink()
    submit()


def test_a_sweep_does_not_get_code_that_an_earlier_sweeps_trial_has_changed(tmp_path):
    cache, unpacked_for = CodeCache(tmp_path / "code"), []
    folder = cache.path("digest")

    def trial_of(sweep, *, writes=False):
        def unpack(target):
            unpacked_for.append(sweep)
            script("rate = 1", target / "settings.py")

        cache.acquire("digest", unpack, sweep)
        seen = {path.name: path.read_text() for path in folder.glob("*.py")}
        script("", folder / "__pycache__/settings.pyc")
        if writes:
            script("rate = 100", folder / "settings.py"), script("", folder / "new.py")
        cache.release("digest")
        return seen

    trial_of("first"), trial_of("second", writes=True), trial_of("second")
    assert trial_of("third") == {"settings.py": "rate = 1"}
    assert unpacked_for == ["first", "third"]
