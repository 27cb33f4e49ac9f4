import os
import subprocess
from pathlib import Path

import psutil

import fleet
from fleet import train, tune
from fleet.train.torch import TorchTrainer
from tests.environments.helpers import ends, error_of, says, shell, trains_through_a_kill, waits_because
from tests.harness import cli, gone, memory_programs, script, until
from tests.harness.images import LOGIN, PROGRAMS, Image, Registry
from tests.harness.jobs import Gate, log_of, pids, reported, start
from tests.harness.memory_programs import LIMIT
from tests.harness.team import Server, add_users
from tests.train.recovery.scripts import PLAIN_LOOP, assert_live
from tests.train.recovery.scripts import source as recoverable

ON_A = {"label_selector": {"name": "a"}}
SECRETS = ["APPTAINER_DOCKER_USERNAME", "APPTAINER_DOCKER_PASSWORD"]


def versioned(folder, version, size=0):
    return Image(folder / f"image-{version}", files={"version": f"version {version}\n", "ballast": "x" * size})


def until_open(gate):
    return f"while [ ! -e {Gate.folder() / gate} ]; do sleep 0.05; done"


def test_training_on_two_nodes_resumes_warm_in_an_image_without_fleet(nodes, torch_image):
    job, ranks = trains_through_a_kill(image=torch_image, placement="STRICT_SPREAD")
    assert ranks["torch"].startswith("/opt/python/")
    assert log_of(job).count("pulling") == 2


def test_scripts_and_functions_can_use_fleets_library_in_an_image_that_lacks_it(nodes, torch_image):
    source = """
        import importlib.util, tempfile, torch
        from fleet import train
        assert not importlib.util.find_spec("pydantic")
        with tempfile.TemporaryDirectory() as folder:
            torch.save(torch.ones(1), f"{folder}/state.pt")
            train.report({"done": 1}, train.Checkpoint.from_directory(folder))
    """
    ends(job := fleet.submit(script(source), image=torch_image, **ON_A))
    assert (reported(job), len(job.checkpoints())) == ([{"done": 1}], 1)

    def loop():
        import torch

        train.report({"torch": torch.__file__})

    scaling = train.ScalingConfig(2, label_selector=ON_A["label_selector"])
    result = TorchTrainer(loop, scaling_config=scaling, run_config=train.RunConfig(image=torch_image)).fit()
    assert result.metrics["torch"].startswith("/opt/python/")


def test_trials_in_an_image_can_share_a_process(nodes, torch_image):
    def objective(config):
        with open("mine.txt", "x"):
            tune.report({"inside": os.path.exists("/app/main.py"), "pid": os.getpid()})

    # With three trials in turn on two nodes, one node gets at least two.
    tuning = tune.TuneConfig(num_samples=3, max_concurrent_trials=1, reuse_actors=True)
    results = tune.Tuner(objective, tune_config=tuning, run_config=tune.RunConfig(image=torch_image)).fit()
    assert [result.metrics["inside"] for result in results] == [True] * 3
    assert len({result.metrics["pid"] for result in results}) < 3


def test_a_sweep_of_a_function_and_an_experiments_trial_run_in_an_image(nodes, torch_image):
    def objective(config):
        tune.report({"inside": os.path.exists("/app/main.py")})

    run_config = tune.RunConfig(image=torch_image)
    results = tune.Tuner(objective, param_space={"n": tune.grid_search([1, 2])}, run_config=run_config).fit()
    assert [result.metrics["inside"] for result in results] == [True, True]
    source = """
        import torch
        from fleet.launch import pytorch

        class Line(pytorch.PyTorchTrial):
            def __init__(self, context):
                assert torch.__file__.startswith("/opt/python/")
                self.context, self.model = context, context.wrap_model(torch.nn.Linear(1, 1))
                self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.1))

            def build_training_data_loader(self):
                return pytorch.DataLoader(torch.ones(8, 1), batch_size=2)

            build_validation_data_loader = build_training_data_loader

            def train_batch(self, batch, epoch_idx, batch_idx):
                self.context.backward(loss := self.model(batch).square().mean())
                self.context.step_optimizer(self.optimizer)
                return {"loss": loss}

            def evaluate_batch(self, batch, batch_idx):
                return {"loss": self.model(batch).square().mean()}
    """
    script(source, "model.py")
    text = f"""
        entrypoint: model:Line
        searcher: {{metric: loss, max_length: {{batches: 3}}}}
        environment: {{image: "{torch_image}"}}
        max_restarts: 0
    """
    ends(job := fleet.submit(script(text, "experiment.yaml"), workers=2, **ON_A))
    assert job.checkpoints()


def test_a_pull_may_be_slow_but_not_silent(new_cluster, registry, tmp_path):
    source = f"""\
        #!/bin/sh
        case "$*" in
            *build*/slow@*) for _ in 1 2 3 4 5 6 7 8 9 10; do head -c 100000 /dev/zero; sleep 0.5; done ;;
            *build*/silent@*) sleep 999 ;;
        esac
        exec {PROGRAMS}/apptainer "$@"
    """
    script(source, tmp_path / "bin/apptainer").chmod(0o755)
    own = new_cluster()
    own.add_coordinator()
    own.add_worker("a", PATH=f"{tmp_path}/bin{os.pathsep}{os.environ['PATH']}", FLEET_STORAGE_TIMEOUT_S=3)
    own.ready()
    image = versioned(tmp_path, 1)
    slow, silent = (shell("true", image=registry.push(f"{name}:1", image)) for name in ("slow", "silent"))
    assert "a has the image after" in ends(slow)
    assert "made no progress pulling" in error_of(silent)


def test_the_images_own_script_runs_and_pip_adds_to_its_packages(nodes, torch_image):
    assert "found its neighbour" in ends(fleet.submit("/app/main.py", image=torch_image, **ON_A))
    assert "does not exist" in error_of(fleet.submit("/app/absent.py", image=torch_image, **ON_A))
    job = fleet.submit(
        ["python", "-c", "import six, torch; print(torch.__file__)"], image=torch_image, pip="six", **ON_A
    )
    assert "/opt/python/" in ends(job)


def test_a_plain_command_needs_no_python_and_gets_the_images_variables(nodes, shell_image):
    text = 'greet; echo "$SET_BY_THE_WORKER $SET_BY_THE_JOB $PASSED_ON $RANK [$ODD]"; echo made > result; exit 7'
    job = shell(text, image=f"docker://{shell_image}", env={"SET_BY_THE_JOB": "job"})
    log = ends(job, "failed")
    assert "hello from the image" in log
    assert "image job worker 0 [a b $HOME `id` 'c']" in log
    assert job.status()["error"]["exit_code"] == 7
    cli("download", job.id, "got")
    assert Path("got/outputs/result").read_text() == "made\n"
    assert "no such executable in the job's image" in error_of(fleet.submit(script(""), image=shell_image))


def test_a_rank_gets_its_signal_can_be_entered_and_leaves_no_process(nodes, shell_image):
    job = shell(
        "trap 'echo saving; exit 0' TERM; setsid sleep 999 & echo up; while :; do sleep 0.1; done", image=shell_image
    )
    says(job, "[rank 0] up")
    family = [pids(job)[0], *(child.pid for child in psutil.Process(pids(job)[0]).children(recursive=True))]
    entered = cli("exec", job.id, "--", "sh", "-c", "greet; echo $RANK $SET_BY_THE_WORKER; exit 3", code=3)
    assert entered.stdout == "hello from the image\n0 image\n"
    job.cancel()
    assert "saving" in ends(job, "cancelled")
    until(lambda: all(map(gone, family)), "its processes to end")


def test_a_memory_limit_ends_only_the_rank_that_passes_it(nodes, torch_image):
    job = fleet.submit(script(memory_programs.RANK_1_LEAKS), workers=2, image=torch_image, memory_limit=LIMIT)
    ends(job, "failed")
    assert (job.status()["error"]["type"], job.status()["error"]["rank"]) == ("MemoryLimit", 1)
    ends(fleet.submit(script(memory_programs.INNOCENT), image=torch_image, memory_limit=LIMIT))


def test_a_shell_opens_in_an_image_without_python(nodes, shell_image):
    assert "hello from the image" in cli("shell", "--image", shell_image, input="greet\n").stdout


def test_jobs_that_ask_at_once_share_one_pull(nodes, registry, tmp_path):
    reference = registry.push("shared:1", image := versioned(tmp_path, "shared"))
    registry.freeze()
    jobs = [shell("cat /version", image=reference, cpus_per_worker=0.5, **ON_A) for _ in range(3)]
    until(lambda: all(job.status()["state"] == "running" for job in jobs))
    registry.thaw()
    assert sum(ends(job).count("pulling") for job in jobs) == 1
    assert registry.downloads(image) == 1


def test_a_job_keeps_its_digest_on_every_node_although_the_tag_moves(nodes, registry, tmp_path):
    reference = registry.push("moving:latest", first := versioned(tmp_path, 1))
    job = shell(f"cat /version; {until_open('go')}", image=reference)
    says(job, "version 1")
    registry.push("moving:latest", versioned(tmp_path, 2))
    (node,) = job.status()["attempts"][0]["nodes"]
    try:
        cli("drain", node)
        until(lambda: log_of(job).count("] version") == 2, "an attempt on the other node")
    finally:
        cli("undrain", node)
    Gate.open("go")
    assert ends(job).count("version 1") == 2
    assert job.status()["image_digest"] == first.digest
    assert f"pinned to {first.digest}" in cli("status", job.id).stdout
    assert "version 1" in ends(fleet.rerun(job))
    assert "version 2" in ends(shell("cat /version", image=reference))


def test_a_sweeps_trials_run_one_digest(nodes, registry, tmp_path):
    reference = registry.push("swept:latest", first := versioned(tmp_path, 1))
    script(f"cat /version; {until_open('go')}", "trial.sh")
    section = {"space": {"n": {"grid_search": [1, 2]}}, "max_concurrent_trials": 1}
    sweep = fleet.submit({"command": "sh trial.sh {n}", "image": reference, "sweep": section})
    until(lambda: sweep.status()["image_digest"] or sweep.status()["finished_at"], "the pin")
    registry.push("swept:latest", versioned(tmp_path, 2))
    Gate.open("go")
    ends(sweep)
    for trial in (fleet.get_job(f"{sweep.id}-{number:05}") for number in range(2)):
        assert ("version 1" in log_of(trial), trial.status()["image_digest"]) == (True, first.digest)


def test_an_archive_and_a_sif_run_and_a_replaced_file_is_another_image(nodes, tmp_path):
    archive = versioned(tmp_path, 1).archive(tmp_path / "image.tar")
    subprocess.run(["apptainer", "--quiet", "build", "--disable-cache", "../image.sif", archive], check=True)
    assert "version 1" in ends(shell("cat /version", image="oci-archive:../image.tar", **ON_A))
    assert "version 1" in ends(shell("cat /version", image="../image.sif"))
    versioned(tmp_path, 2).archive(tmp_path / "image.tar")
    assert "version 2" in ends(shell("cat /version", image=archive, **ON_A))


def test_an_image_that_cannot_be_had_fails_the_job_with_the_cause(nodes, registry, tmp_path):
    assert "has no image" in error_of(shell("true", image=f"{registry.address}/absent:1"))
    assert "No such file" in error_of(shell("true", image=tmp_path / "absent.sif"))
    assert "cannot pull" in error_of(shell("true", image=script("not an image", tmp_path / "bad.sif")))


def test_a_cached_private_image_is_only_for_jobs_with_its_login(new_cluster, registry, tmp_path, request):
    private = Registry(tmp_path / "private", private=True)
    request.addfinalizer(private.kill)
    reference = private.start().push("private:1", image := versioned(tmp_path, 1))
    offered = {f"FLEET_SECRET_{name}": value for name, value in zip(SECRETS, LOGIN, strict=True)}
    own = new_cluster()
    own.add_coordinator()
    own.add_worker("a", **offered)
    own.ready()
    job = shell(
        f"cat /version; {until_open('go')}; [ $FLEET_ATTEMPT = 2 ]", image=reference, secrets=SECRETS, max_failures=1
    )
    says(job, "version 1")
    for name in (reference, f"{reference}@{image.digest}"):
        assert "refuses access" in error_of(shell("cat /version", image=name))
    private.kill()  # A restart does not need the registry.
    Gate.open("go")
    assert LOGIN[1] not in ends(job) + own.logs()


def test_the_cache_evicts_only_images_that_no_job_uses(new_cluster, registry, tmp_path):
    own = new_cluster(FLEET_IMAGE_CACHE_MIB=1).start("a")
    images = [versioned(tmp_path, f"big{number}", 1 << 20) for number in range(3)]
    held, evicted, last = (registry.push(f"big:{number}", image) for number, image in enumerate(images))
    running = shell(f"echo up; {until_open('go')}; cat /version", image=held)
    says(running, "[rank 0] up")
    ends(shell("true", image=evicted))
    until(lambda: len(os.listdir(own.folder / "home/nodes/a/attempts")) == 1, "its attempt to be closed")
    ends(shell("true", image=last))
    cached = {path.read_text() for path in own.folder.glob("home/nodes/a/images/*/root/version")}
    assert cached == {"version big0\n", "version big2\n"}
    Gate.open("go")
    assert "version big0" in ends(running)

    family = own.workers["a"].family()
    own.workers["a"].kill()
    until(lambda: all(gone(member.pid) for member in family), "its containers to end with the worker")


def test_a_node_without_apptainer_does_not_get_the_job(new_cluster, shell_image, tmp_path):
    own = new_cluster()
    own.add_coordinator()
    (programs := tmp_path / "programs").mkdir()
    own.add_worker("plain", PATH=programs)
    own.ready()
    job = shell("greet", image=shell_image)
    waits_because(job, "node plain lacks apptainer")
    assert "node plain lacks apptainer" in cli("why", job.id).stdout
    assert job.status()["attempts"] == []
    (programs / "apptainer").symlink_to(PROGRAMS / "apptainer")
    assert "hello from the image" in ends(job)


def test_only_a_job_with_gpus_gets_the_driver_and_it_sees_only_its_own(new_cluster, shell_image, tmp_path):
    calls = tmp_path / "calls"
    recorder = script(f'#!/bin/sh\necho "$@" >> {calls}\nexec {PROGRAMS}/apptainer "$@"', tmp_path / "bin/apptainer")
    recorder.chmod(0o755)
    own = new_cluster()
    own.add_coordinator()
    own.add_worker("a", "--gpus", 2, PATH=f"{recorder.parent}{os.pathsep}{os.environ['PATH']}")
    own.ready()
    for gpus in (0, 1):
        job = shell("echo sees [$CUDA_VISIBLE_DEVICES]", image=shell_image, gpus_per_worker=gpus)
        assert f"sees [{'0' * gpus}]" in ends(job)
        assert calls.read_text().split().count("--nv") == gpus


def test_the_local_fleet_runs_a_job_in_an_image_in_the_users_folder(shell_image, tmp_path):
    script("from the mount", "../local-data/file")
    job = shell("cat data/file > copied", image=shell_image, mount="../local-data:data:ro")
    ends(job)
    assert (Path("copied").read_text(), os.listdir("data")) == ("from the mount", [])


def test_a_live_rank_is_replaced_inside_an_image(nodes, torch_image, datasets):
    text = recoverable("assert torch.__file__.startswith('/opt/python/') and os.path.isdir('data/frozen')", PLAIN_LOOP)
    options = {"image": torch_image, "mount": f"{datasets}:data:ro", "workers": 2, **ON_A}
    ends(calm := start(text, **options))
    ends(killed := start(text, **options, max_failures=1, env={"FAULT": "1@6"}))
    assert_live(killed)
    assert reported(killed, 1) == reported(calm, 1)


def test_a_job_from_the_server_saves_and_resumes_in_an_image(new_cluster, s3, torch_image, datasets, monkeypatch):
    own = new_cluster(s3.prefix(), FLEET_ALLOWED_MOUNTS=datasets, **s3.env_vars).start("a")
    script("mounted rows", datasets / "team/rows.csv")
    text = """
        import os, pathlib, tempfile
        from fleet import train
        assert "AWS_SECRET_ACCESS_KEY" not in os.environ
        if checkpoint := train.get_checkpoint():
            print("resumed with", pathlib.Path(checkpoint.to_directory(), "state").read_text())
        else:
            pathlib.Path(folder := tempfile.mkdtemp(), "state").write_text(open("data/rows.csv").read())
            train.report({}, checkpoint=train.Checkpoint.from_directory(folder))
            raise SystemExit(1)
    """
    with Server(own) as server:
        server.sign_in(monkeypatch, add_users(own)["ada"])
        job = fleet.submit(script(text), image=torch_image, mount=f"{datasets}/team:data:ro", max_failures=1)
        assert "resumed with mounted rows" in ends(job)
        fleet.shutdown()


def test_a_pull_ends_with_its_worker_and_what_it_left_is_not_used(new_cluster, registry, tmp_path):
    gates = Gate.folder()
    source = f"""\
        #!/bin/sh
        case "$*" in *--sandbox*) [ -e {gates}/pulling ] || {{
            {PROGRAMS}/apptainer "$@"; find "$HOME/.." -name version -delete; echo $$ > {gates}/pulling; sleep 999
        }} ;; esac
        exec {PROGRAMS}/apptainer "$@"
    """
    script(source, tmp_path / "bin/apptainer").chmod(0o755)
    own = new_cluster()
    own.add_coordinator()
    worker = own.add_worker("a", PATH=f"{tmp_path}/bin{os.pathsep}{os.environ['PATH']}")
    own.ready()
    job = shell("cat /version", image=registry.push("interrupted:1", versioned(tmp_path, 1)))
    puller = int(until(lambda: (gates / "pulling").exists() and (gates / "pulling").read_text(), "the pull"))
    worker.kill()
    until(lambda: gone(puller), "the pull to end with its worker")
    worker.start()
    assert "version 1" in ends(job)
