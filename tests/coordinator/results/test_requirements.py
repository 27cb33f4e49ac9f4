"""The requirements files of a job whose code is a zip are read from that zip, and from no machine's own disk."""

import shutil
from pathlib import Path

import pytest

import fleet
from fleet.model.errors import SpecError
from tests.harness import cli, script, until

LONG = 90
WAITING = {"command": "train.py", "workers": 999}
"""No node can run this, so nothing is installed."""


@pytest.fixture
def archive(cluster):
    script("", "project/train.py")
    script("a==1  # pinned\n-r more/base.txt", "project/requirements.txt")
    script("b\n-r ../last.in", "project/more/base.txt")
    script("c", "project/last.in")
    script('[project]\ndependencies = ["d"]\n[project.optional-dependencies]\ngpu = ["e"]', "project/pyproject.toml")
    script("on-the-disk", "requirements.txt")
    return lambda: str(Path(shutil.make_archive("code", "zip", ".", "project")).absolute())


def send(shop, **spec):
    return shop.app.send_task("fleet.submit", [{**WAITING, **spec}], queue="fleet")


def pip_of(job_id):
    job = fleet.get_job(job_id)
    lines = until(lambda: (spec := job.status()["spec"] or {}).get("code") and spec["pip"], "the job to be accepted")
    job.cancel()
    job.wait(LONG)
    return lines


def test_a_message_names_files_in_a_zip_or_in_a_packed_folder(shop, archive):
    packed = cli("pack", "project").stdout.strip()
    for code in (archive(), packed, packed):
        assert pip_of(send(shop, working_dir=code, pip="requirements.txt").id) == ["a==1", "b", "c"]
    given = ["-r ./more/base.txt", "pyproject.toml[gpu]", "f"]
    assert pip_of(send(shop, working_dir=packed, pip=given).id) == ["b", "c", "d", "e", "f"]


def test_the_command_line_and_job_files_read_the_zip_too(archive):
    script("command: train.py\nworkers: 999\npip: requirements.txt", "job.yaml")
    for words in (
        ["--working-dir", archive(), "--workers", "999", "--pip", "requirements.txt", "train.py"],
        ["--working-dir", archive(), "job.yaml"],
        ["--set", f"working_dir={archive()}", "job.yaml"],
    ):
        assert pip_of(cli("submit", *words).stdout.strip()) == ["a==1", "b", "c"]


def test_requirements_that_the_zip_cannot_give_are_refused(shop, archive):
    outside = Path("requirements.txt").absolute()
    script(f"-r {outside}", "project/absolute.txt")
    script("-r loop.txt", "project/loop.txt")
    script("-e .", "project/editable.txt")
    script("--index-url https://me:hunter2@host/simple", "project/login.txt")
    for level in range(12):
        script(f"-r wide{level + 1}.txt\n" * 10, f"project/wide{level}.txt")
    script("", "project/wide12.txt")
    causes = {
        **dict.fromkeys([str(outside), "absolute.txt", "../requirements.txt", "~/a.txt"], "in the working_dir archive"),
        "loop.txt": "include themselves",
        "wide0.txt": "the requirements files are over 1 MiB",
        "editable.txt": "depends on a local file",
        "login.txt": "a password",
        "uv.lock": "use --uv",
    }
    for name, cause in causes.items():
        with pytest.raises(SpecError, match=cause):
            send(shop, working_dir=archive(), pip=name).get(LONG)
    with pytest.raises(SpecError, match="unless its working_dir is a zip"):
        send(shop, pip="requirements.txt").get(LONG)
