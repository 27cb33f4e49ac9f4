"""What is checked of an image, a mount or a locked environment before anything is submitted."""

from pathlib import Path

import pytest

from fleet.launch import submitting
from fleet.model import images
from fleet.model.errors import SpecError
from fleet.system.settings import Settings
from fleet.train import RunConfig
from tests.harness import script

DIGEST = f"sha256:{'0' * 64}"


def read(target="true", **options):
    return submitting.read(target, options, submitting=False).resolved()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"uv": True, "conda": "env.yml"}, "only one of them"),
        ({"uv": True, "pip": "six"}, "uv add"),
        ({"conda": "env.yml", "pip": "six"}, "pip section of env.yml"),
        ({"conda": "env.yml", "python": "python3"}, "leave out python"),
        ({"uv": True}, "there is no pyproject.toml"),
        ({"conda": "env.yml"}, "there is no env.yml"),
        ({"conda": "../env.yml"}, "from the working folder"),
        ({"startup_hook": "hook.sh"}, "there is no hook.sh"),
        ({"image": "Team/Image"}, "lower case"),
        ({"image": "docker://me:secret@registry.example/image"}, "no login"),
        ({"image": "--help"}, "should be a registry's"),
        ({"mount": "/data"}, "HOST_PATH:PATH"),
        ({"mount": "/data:ro"}, "write /data:/data:ro"),
        ({"mount": "/data/../etc:data"}, "neither .. nor ~"),
        ({"mount": "/data:../data"}, "neither .. nor ~"),
        ({"mount": "/data:."}, "hide all"),
        ({"mount": ["/a:data", "/b:data/b"]}, "overlap"),
        ({"mount": "/a:out", "checkpoint_dir": "out/saves"}, "never reads or stores"),
        ({"mount": "/a:data/a", "input": "prepare:data"}, "overlap"),
    ],
)
def test_what_cannot_work_is_refused_with_the_cause(options, cause):
    with pytest.raises(SpecError, match=cause):
        read(**options)


def test_a_project_without_a_lock_is_told_how_to_make_one():
    script("", "pyproject.toml")
    with pytest.raises(SpecError, match=r"no uv\.lock .* run `uv lock`"):
        read(uv=True)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("ubuntu", ("docker.io", "library/ubuntu", "latest", None)),
        ("docker://team/image:1.0", ("docker.io", "team/image", "1.0", None)),
        (f"registry.example:5000/a/b:c@{DIGEST}", ("registry.example:5000", "a/b", "c", DIGEST)),
        ("localhost/a", ("localhost", "a", "latest", None)),
    ],
)
def test_a_name_means_what_it_does_to_docker(text, parts):
    assert images.parse(text) == images.RegistryImage(*parts)


def test_relative_paths_start_at_the_job_file_or_the_current_folder():
    job = read(script("{command: 'true', image: a.sif, mount: 'sets:data/:ro'}", "jobs/job.yaml"))
    assert (job["image"], job["mount"]) == (f"{Path.cwd()}/jobs/a.sif", [f"{Path.cwd()}/jobs/sets:data:ro"])
    assert RunConfig(image="oci-archive:a.tar")._fields()["image"] == f"oci-archive:{Path.cwd()}/a.tar"


def test_an_operators_list_of_mounts_is_checked(monkeypatch):
    monkeypatch.setenv("FLEET_ALLOWED_MOUNTS", "/data/:ro, /scratch")
    assert Settings.load().allowed_mounts == {"/data": False, "/scratch": True}
    monkeypatch.setenv("FLEET_ALLOWED_MOUNTS", "/data:/scratch")
    with pytest.raises(SpecError, match="with commas between"):
        Settings.load()
