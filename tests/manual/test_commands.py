"""The manual's commands, typed into a shell beside a local fleet.

Other tests run the runbooks, the services' commands, and those that need DeepSpeed or Horovod.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fleet
from tests.harness import cli, reported, run, script, until
from tests.harness.jobs import PRELUDE
from tests.manual.pages import PAGES, ROOT, blocks, commands

ELSEWHERE = re.compile(
    r"^fleet (ui|flower|coordinator|worker|autoscale|server|login|users|audit|forward)\b"
    r"|deepspeed|horovod|--gpus-per-worker|nlp_example|--image|--uv|--conda"
)

TRAIN = """
    import os, sys, time
    import torch
    from fleet import train

    print("given", *sys.argv[1:])
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)
    for step in range(10**9 if "ENDLESS" in os.environ else 20):
        optimizer.step()
        train.report({"loss": 1 / (step + 1), "shard": os.environ.get("SHARD")})
        time.sleep(0.05 * ("ENDLESS" in os.environ))
"""


@pytest.fixture(autouse=True)
def _project():
    script(TRAIN), script(TRAIN, "pkg/train.py")
    script(blocks("docs/job-files.md", "yaml")[0].replace("4GiB", "64MiB"), "job.yaml")
    shutil.copytree(ROOT / "examples", "examples")


def typed(page, **meanings):
    """What the page's commands print. `meanings` are for the words that stand for something."""
    shown = []
    for line in commands(page):
        if not ELSEWHERE.search(line):
            for word, meaning in meanings.items():
                line = re.sub(rf"\b{word}\b", meaning, line)
            done = subprocess.run(line, shell=True, capture_output=True, text=True, stdin=subprocess.DEVNULL)
            assert done.returncode == 0, f"{line}\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}"
            shown += done.stdout, done.stderr
    return "".join(shown)


def test_no_page_with_commands_is_left_out():
    have = {page for page in PAGES if "runbooks" not in page and any(not ELSEWHERE.search(c) for c in commands(page))}
    assert have == set(re.findall(r'(?:typed\(|"-ec", blocks\()\s*"([^"]+)"', Path(__file__).read_text()))


def test_the_tutorials_job_crashes_and_ends_as_the_undisturbed_one():
    script(blocks("docs/tutorial.md", "python")[0])
    shown = typed("docs/tutorial.md")
    for line in "".join(blocks("docs/tutorial.md", "text")).splitlines():
        assert line.partition("…")[0] in shown

    first, second = fleet.get_job("first"), fleet.get_job("second")
    assert [attempt["state"] for attempt in second.status()["attempts"]] == ["failed", "succeeded"]
    assert [row["metrics"]["step"] for row in second.metrics() if (row["attempt"], row["rank"]) == (2, 0)] == [40, 50]
    assert second.result().metrics_history == first.result().metrics_history
    assert len(first.checkpoints()) == 5
    assert list(Path("result/checkpoint").iterdir())


def test_the_page_on_finding_and_repeating_runs():
    shown = typed("docs/runs.md")
    for text in ("data=v2", "train.py --lr 0.1 --epochs 20", "last loss", "100.0%", "[fleet] job succeeded"):
        assert text in shown


def test_the_readme_and_the_pages_on_running_jobs():
    assert "given --your-flag" in typed("README.md")
    typed("docs/monitoring.md")
    assert list(Path("runs").rglob("*tfevents*"))
    cli("down"), cli("up", "--cpus", 4)
    run("save({'accuracy': 1}, {'w': 'pretrained'})", name="pretrain", checkpoint_score="accuracy")
    script("from fleet import train\nprint('from', open(train.get_checkpoint().path + '/w').read())", "finetune.py")
    shown = typed("docs/commands.md")
    assert (shown.count("given --lr 0.1"), "from pretrained" in shown) == (4, True)
    assert typed("docs/job-files.md").count("given --epochs 10") == 2 + 4
    assert typed("docs/launch-layers.md").count("given --lr 0.1") == 4
    assert "given --out out" in typed("docs/plain-scripts.md")
    typed("docs/faults.md")
    assert "local" in typed("docs/gpus.md")

    script(layer := blocks("docs/launch-layers.md", "python")[-1], "my_layer.py")
    job = fleet.get_job(cli("submit", *re.search(r"`fleet run (.*)`", layer)[1].split()).stdout.strip())
    assert job.wait(100) == "succeeded"
    assert reported(job, 1)[0]["shard"] == "part-1"


def test_the_pages_on_watching_and_steering():
    # The page's two ways to start are alternatives. What follows them is for a fleet with more than this machine.
    assert "local-1, local-2" in typed("docs/deployment.md", up="down; fleet up", doctor="doctor --help")
    cli("up", "--cpus", 4)
    old = fleet.submit("train.py")
    assert old.wait(100) == "succeeded"
    assert "removed" in typed("docs/upkeep.md", **{"job-1a2b3c4d5e6f": old.id, "sweep-0123456789": old.id}).lower()

    job = fleet.submit("train.py", workers=2, max_failures=1, env={"ENDLESS": "1"}, trace_steps="1:2")
    until(lambda: reported(job, 1))
    os.kill(job.status()["attempts"][0]["ranks"][0]["pid"], 9)
    until(lambda: any(row["attempt"] == 2 and row["index"] > 3 for row in job.metrics()))
    typed("docs/profiles.md", ID=job.id)
    assert list(Path("FOLDER").iterdir())
    assert "vision" in typed("docs/scheduling.md", ID=job.id, node7="local", wait="deadline 0")
    assert job.status()["priority"] == 10
    job.cancel()


def test_the_page_on_named_models():
    run("save({'accuracy': 1}, {'w': 'pretrained'})", name="pretrain", checkpoint_score="accuracy")
    script("from fleet import train\nprint('from', open(train.get_checkpoint().path + '/w').read())", "finetune.py")
    assert "from pretrained" in typed("docs/models.md")
    assert Path("resnet-v1/checkpoint/w").read_text() == "pretrained"
    exec(blocks("docs/models.md", "python")[0], names := {})
    assert (str(names["model"]), fleet.list_models()) == ("resnet@2", [])


def test_the_page_on_working_inside_a_job():
    cli("up", "--cpus", 4)
    job = fleet.submit(["sleep", "1000"], workers=2)
    shown = typed("docs/interactive.md", ID=job.id)
    assert ("train.py" in shown, "idle for 2h" in shown) == (True, True)


def test_the_page_on_replacing_a_rank():
    cli("up", "--cpus", 4)
    assert typed("docs/recovery.md").count("has its state from its peers") == 2


def test_the_page_on_checking_a_resume():
    cli("up", "--cpus", 2)
    exact, differs = blocks("docs/check-resume.md", "text")
    assert exact in typed("docs/check-resume.md")
    shown = cli("check-resume", "--workers", 2, "examples/resume_mistakes.py", "--forget", "optimizer", code=1).stdout
    for line in differs.splitlines():
        assert re.split("…|differs in", line)[0] in shown


def test_the_experiments_page_and_loading_its_model():
    cli("up", "--cpus", 2)
    assert "accuracy" in typed("docs/experiments.md")
    exec(blocks("docs/trials.md", "py")[0], names := {})
    assert len(names["model"].state_dict()) == len(names["trial"].context.models[0].state_dict()) > 0


def test_the_pipeline_publishes_what_its_steps_have_passed_on():
    assert "the local fleet is up" in typed("docs/queue.md")
    script("open('rows', 'w').write('1 2')", "prepare.py")
    script(PRELUDE + "save({'accuracy': 1}, {'w': open('prepared/rows').read()})", "train.py")
    script(PRELUDE + "open('score', 'w').write(load('w'))", "evaluate.py")
    script("print('published', open('evaluated/score').read())", "publish.py"), script("", "alert.py")
    alert = subprocess.check_output(["sh", "-ec", blocks("docs/pipelines.md", "sh")[0]], text=True).strip()
    assert fleet.get_job(alert).wait(100) == "cancelled"
    assert "published 1 2" in cli("logs", "publish.py").stdout
    exec(blocks("docs/pipelines.md", "python")[0], names := {})
    assert names["evaluate"].wait(100) == "succeeded"


def test_the_sweep_example_finds_a_good_classifier():
    shown = subprocess.run([sys.executable, "examples/tune_digits.py"], capture_output=True, text=True)
    assert shown.returncode == 0, shown.stderr
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", shown.stdout)[1]) > 90
