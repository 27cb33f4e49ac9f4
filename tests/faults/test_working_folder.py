"""What a restart finds in its working folder, whether that is handed down on the node or rebuilt from storage."""

from pathlib import Path

import pytest

from tests.harness import reported, run, script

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
        ("os.unlink('sent.txt')", {"sent.txt": "as sent"}),
        (
            "Path('a.txt').write_text('a'); os.symlink(os.path.abspath('a.txt'), 'link.txt')",
            {"sent.txt": "as sent", "a.txt": "a", "link.txt": "a"},
        ),
    ],
    ids=["a deleted file", "an absolute link"],
)
def test_a_folder_that_storage_would_not_give_is_rebuilt(cluster, change, expected):
    script("as sent", "sent.txt")
    source = LOOK + f"    if ATTEMPT == 1: {change}; sys.exit(1)"
    assert reported(run(source, max_failures=1, label_selector={"zone": "east"}))[0]["texts"] == expected


def test_after_a_restart_each_node_has_every_nodes_files_and_the_first_nodes_win(cluster):
    source = """
    if ATTEMPT == 1:
        Path(f"{RANK}.txt").write_text("own"), Path("both.txt").write_text(str(RANK))
        dist.barrier()
        sys.exit(1)
    """
    job = run(LOOK + source, workers=2, placement="STRICT_SPREAD", max_failures=1)
    for rank in range(2):
        assert reported(job, rank)[0]["texts"] == {"0.txt": "own", "1.txt": "own", "both.txt": "0"}
