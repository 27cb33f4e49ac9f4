import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

import fleet
from tests.environments.helpers import ends, error_of, shell, trains_through_a_kill, waits_because
from tests.harness import cli, script, until
from tests.harness.jobs import pids
from tests.operations.test_run_as import CAPABILITIES, GID, UID, namespace

# A worker in a user namespace that may have none below it, as under Docker's default seccomp profile.
_WITHOUT_NAMESPACES = [
    *("unshare", "-r", "sh", "-c"),
    'echo 0 > /proc/sys/user/max_user_namespaces && echo 0 > /proc/sys/user/max_mnt_namespaces && exec "$@"',
    "sh",
]
_UNPRIVILEGED = ["unshare", "--map-user=1000", "--map-group=1000"]


@pytest.fixture
def data(datasets, tmp_path):
    script("mounted rows\n", datasets / tmp_path.name / "rows.csv")
    return datasets / tmp_path.name


@pytest.fixture(params=["outside", "in an image"])
def image(request):
    return None if request.param == "outside" else request.getfixturevalue("shell_image")


def downloaded(job):
    cli("download", job.id, "../got")
    return sorted(path.name for path in Path("../got").rglob("*") if path.is_file())


def uses_every_kind_of_mount(data, image):
    script("last week's rows", "sets/train/old.csv")
    mounts = [f"{data}:sets/train", f"{data}:/fleet-test/rows:ro", f"{data}/rows.csv:one.csv:ro"]
    text = """set -e; cat sets/train/rows.csv /fleet-test/rows/rows.csv one.csv; [ ! -e sets/train/old.csv ]
        echo new > sets/train/written; echo own > result
        if echo no > /fleet-test/rows/refused || echo no > one.csv; then exit 1; fi"""
    job = shell(text, mount=mounts, image=image)
    assert ends(job).count("mounted rows") == 3
    assert not os.path.exists("/fleet-test")
    return job


def test_mounts_appear_and_are_neither_stored_nor_deleted(nodes, data, image):
    job = uses_every_kind_of_mount(data, image)
    names = downloaded(job)
    assert "result" in names
    assert not {"rows.csv", "written", "one.csv"} & {*names}
    until(lambda: not list(nodes.folder.glob("home/nodes/*/attempts/*")), "the job's folder to be removed")
    assert sorted(os.listdir(data)) == ["rows.csv", "written"]


def test_a_worker_needs_no_privileges_for_mounts_or_images(new_cluster, datasets, data, torch_image):
    own = new_cluster(FLEET_ALLOWED_MOUNTS=datasets)
    own.add_coordinator()
    own.add_worker("a", wrapper=_UNPRIVILEGED)
    own.ready()
    source = "import os, sys; print('torch' in sys.modules, os.getuid(), open('data/rows.csv').read())"
    for image in (None, torch_image):
        uses_every_kind_of_mount(data, image)
        assert "True 1000 mounted rows" in ends(fleet.submit(script(source), mount=f"{data}:data:ro", image=image))


def test_a_worker_that_runs_jobs_as_another_user_gives_them_images_and_mounts(new_cluster, shell_image, request):
    # Unlike /tmp, this is not shared with containers as a whole.
    folder = Path(tempfile.mkdtemp(prefix="fleet-", dir="/var/tmp"))
    request.addfinalizer(lambda: shutil.rmtree(folder, ignore_errors=True))
    script("mounted rows\n", folder / "data/rows.csv")
    (folder / "passwd").write_text(f"root:x:0:0::/root:/bin/sh\ntrainer:x:{UID}:{GID}::{folder}:/bin/sh\n")
    (folder / "group").write_text(f"root:x:0:\ntrainer:x:{GID}:\n")
    for path in (folder, folder / "data"):
        path.chmod(0o777)
    own = new_cluster(request.getfixturevalue("s3").prefix(), FLEET_ALLOWED_MOUNTS=folder / "data")
    own.add_coordinator()
    wrapper = [*namespace(folder), "setpriv", "--no-new-privs", f"--bounding-set=-all,{CAPABILITIES}"]
    own.add_worker("a", "--run-as", "trainer", wrapper=wrapper, FLEET_HOME=folder / "home", TMPDIR=folder)
    own.ready()
    for image in (None, shell_image):
        uses_every_kind_of_mount(folder / "data", image)
        assert (folder / "data/written").stat().st_uid == UID
        (folder / "data/written").unlink()


def test_training_with_a_mount_resumes_warm(nodes, data):
    def has_the_mount(job):
        assert cli("exec", job.id, "--", "cat", "data/rows.csv").stdout == "mounted rows\n"

    trains_through_a_kill(has_the_mount, mount=f"{data}:data:ro")


def test_a_forked_script_may_be_in_a_mount_inside_an_image(nodes, data, torch_image):
    script("import sys; print('torch' in sys.modules, open('code/rows.csv').read())", data / "main.py")
    job = fleet.submit("code/main.py", mount=f"{data}:code:ro", image=torch_image, label_selector={"name": "a"})
    assert "True mounted rows" in ends(job)


@pytest.mark.parametrize("wrapper", [(), _WITHOUT_NAMESPACES], ids=["bound", "linked"])
def test_a_checkpoint_of_the_whole_folder_leaves_out_mounted_data(new_cluster, datasets, data, wrapper):
    own = new_cluster(FLEET_ALLOWED_MOUNTS=datasets)
    own.add_coordinator()
    own.add_worker("a", wrapper=wrapper)
    own.ready()
    text = f"cat data/rows.csv; echo more >> one.csv; ln -s {data}/rows.csv link; echo w > model.pt; touch .fleet-ready"
    job = shell(text, mount=[f"{data}:data", f"{data}/rows.csv:one.csv"], checkpoint_dir=".")
    assert "mounted rows" in ends(job)
    assert "model.pt" in downloaded(job)
    stored = [path for path in Path(own.storage).rglob("*") if path.is_file() and "/log" not in str(path)]
    assert not [path for path in stored if b"mounted rows" in path.read_bytes()]
    until(lambda: not list(own.folder.glob("home/nodes/*/attempts/*")), "the job's folder to be removed")
    assert (data / "rows.csv").read_text() == "mounted rows\nmore\n"
    if wrapper:
        waits_because(shell("true", mount=f"{data}:data:ro"), "node a lacks user namespaces")


def test_only_what_the_operator_allows_is_mounted(nodes, datasets, data, tmp_path):
    job = shell("true", mount=f"{tmp_path}:data")
    waits_because(job, f"each of a, b does not allow mounts of {tmp_path}")
    assert job.status()["attempts"] == []
    waits_because(shell("true", mount=f"{datasets}-other:data"), "does not allow mounts")
    waits_because(shell("true", mount=f"{datasets}/frozen:data"), "allows only read-only mounts")
    ends(shell("true", mount=f"{datasets}/frozen:data:ro"))
    (data / "out").symlink_to(tmp_path)
    (data / "thawed").symlink_to(datasets / "frozen")
    assert f"leads to {tmp_path}" in error_of(shell("true", mount=f"{data}/out:data"))
    assert "allows only read-only" in error_of(shell("true", mount=f"{data}/thawed:data"))
    assert "would cover" in error_of(shell("true", mount=f"{data}:{nodes.folder}"))


def test_a_job_waits_for_a_node_that_has_its_path(nodes, data):
    job = shell("cat data/file", mount=f"{data}/later:data")
    waits_because(job, f"each of a, b lacks the path {data}/later")
    assert f"lacks the path {data}/later" in cli("why", job.id).stdout
    script("it has come", data / "coming/file")
    (data / "coming").rename(data / "later")
    assert "it has come" in ends(job)
    assert job.status()["failures"] == 0


def test_an_experiment_runs_in_its_image_with_its_mounts_after_its_hook(nodes, data, shell_image):
    script("echo preparing; export FROM_THE_HOOK=$(cat /rows/rows.csv)", "startup-hook.sh")
    text = f"""
        entrypoint: greet; echo "got $FROM_THE_HOOK"
        environment: {{image: "{shell_image}"}}
        bind_mounts: [{{host_path: {data}, container_path: /rows, read_only: true}}]
    """
    log = ends(fleet.submit(script(text, "experiment.yaml")))
    assert all(each in log for each in ("startup-hook.sh: preparing", "hello from the image", "got mounted rows"))


def test_a_hook_installs_for_its_own_job_alone_and_its_failure_is_the_jobs(nodes):
    source = "import os, sys; print('forked', 'torch' in sys.modules, os.environ['CHOSEN'])"
    job = fleet.submit(script(source), startup_hook=script("export CHOSEN=yes", "hook.sh"))
    assert "forked True yes" in ends(job)
    job = fleet.submit(script("import cowsay"), startup_hook=script("pip install -q cowsay", "hook.sh"))
    ends(job)
    assert not list(Path(sys.prefix).glob("lib/*/site-packages/cowsay*"))
    job = shell("true", startup_hook=script("echo no licence >&2; false; echo unreached", "hook.sh"))
    assert error_of(job).endswith("no licence")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hook_may_be_saved_on_windows(nodes, encoding):
    Path("hook.sh").write_text("export CHOSEN=yes\n\n", encoding, newline="\r\n")
    assert "<yes>" in ends(shell('echo "<$CHOSEN>"', startup_hook="hook.sh"))


@pytest.mark.parametrize("text", ["trap 'echo bye' EXIT; export CHOSEN=yes", "export CHOSEN=yes; exit 0"])
def test_a_hook_may_set_a_trap_or_exit(nodes, image, text):
    assert "<yes>" in ends(shell('echo "<$CHOSEN>"', startup_hook=script(text, "hook.sh"), image=image))


def test_a_hook_whose_variables_cannot_be_read_fails_the_job(nodes):
    assert "its variables" in error_of(shell("true", startup_hook=script("export CHOSEN=yes; exec true", "hook.sh")))


def test_a_checkpoint_folder_may_contain_a_mount_through_a_restart(nodes, data, image):
    text = """set -e; cat out/data/rows.csv; echo $FLEET_ATTEMPT >> out/data/attempts; [ -e out/model.pt ] && exit
        echo w > out/model.pt; touch out/.fleet-ready; while [ -e out/.fleet-ready ]; do sleep 0.05; done; sleep 600"""
    job = shell(text, mount=f"{data}:out/data", checkpoint_dir="out", image=image, max_failures=1)
    until(job.checkpoints, "a checkpoint")
    os.kill(pids(job)[0], signal.SIGKILL)
    assert ends(job).count("mounted rows") == 2
    assert not {"rows.csv", "attempts"} & {*downloaded(job)}
    assert (data / "attempts").read_text() == "1\n2\n"


def test_a_mounts_source_in_the_users_checkpoint_folder_is_not_stored():
    script("mounted rows\n", "raw/rows.csv")
    job = shell("echo c > data/cache.pt; echo w > model.pt; touch .fleet-ready", mount="raw:data", checkpoint_dir=".")
    ends(job)
    assert {"model.pt", "cache.pt"} & {*downloaded(job)} == {"model.pt"}


def test_a_mount_may_not_hide_where_checkpoints_go(nodes, data, image):
    assert "would cover" in error_of(shell("true", mount=f"{data}:{nodes.storage}", image=image))


def test_a_mount_may_not_hide_the_users_checkpoint_folder(data):
    assert "would cover" in error_of(shell("true", mount=f"{data}:{Path.cwd()}/out", checkpoint_dir="out"))
