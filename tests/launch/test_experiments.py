"""Determined's experiment files."""

import json
import os
from pathlib import Path

import pytest

import fleet
from fleet.launch import submitting
from fleet.model import codec, resources
from fleet.model.errors import SpecError
from fleet.model.nodes import NodeInfo
from fleet.model.pool_capacity import PoolCapacity
from fleet.store.redis import autoscaling
from tests.harness import cli, log_of, reported, run, script
from tests.launch.trials import finished

EXAMPLE = Path(__file__).parents[2] / "examples/classifier"
ENTRY = "entrypoint: model_def:Trial\n"


def read(text, *assignments):
    Path("exp.yaml").write_text(text)
    request = submitting.read("exp.yaml", {}, assignments, submitting=False)
    return request.resolved(), request.warnings


def test_each_key_becomes_the_jobs_own():
    job, warnings = read(
        """
name: 2024
entrypoint: python3 -m determined.launch.horovod --autohorovod --trial model_def:Trial
hyperparameters:
  global_batch_size: {type: const, val: 64}
  decay: .0001
  optimizer: {type: adam, lr: 1e-3, betas: [0.9, 0.99], steps: {type: const, val: {uniform: [1, 2]}}}
searcher: {name: single, metric: accuracy, smaller_is_better: false, max_length: {epochs: 2}}
resources: {slots_per_trial: 4, priority: 10, is_single_node: true, weight: 1}
max_restarts: 2
bind_mounts: []
checkpoint_storage: {type: s3, bucket: runs, prefix: /pre/.//fix/, save_trial_best: 2, save_trial_latest: 3}
environment:
  environment_variables: [NCCL_DEBUG=INFO, "A=b=c"]
preload: [sklearn]
"""
    )
    assert warnings == ()
    assert job["command"][2:4] == ["fleet.launch.horovod", "--autohorovod"]
    optimizer = {"type": "adam", "lr": 0.001, "betas": [0.9, 0.99], "steps": {"uniform": [1, 2]}}
    assert job["params"] == {"global_batch_size": 64, "decay": 0.0001, "optimizer": optimizer}
    expected = {
        "name": "2024",
        "workers": 4,
        "placement": "STRICT_PACK",
        "max_failures": 2,
        "preload": ["sklearn"],
        "keep_checkpoints": 2,
        "keep_latest_checkpoints": 3,
        "checkpoint_order": "max",
    }
    assert job.items() >= expected.items()
    assert job["storage_path"].rstrip("/") == "s3://runs/pre/fix"
    assert job["env"].items() >= {"NCCL_DEBUG": "INFO", "A": "b=c"}.items()
    assert job["priority"] > read(ENTRY)[0]["priority"] == 0 > read(ENTRY, "resources.priority=90")[0]["priority"]


def test_what_cannot_be_honoured_is_named_with_its_line_and_no_credential_is_kept():
    Path("exp.yaml").write_text(
        ENTRY
        + """debug: true
environment:
  registry_auth: {username: me, password: hunter22}
checkpoint_storage: {type: s3, bucket: runs, secret_key: hunter22}
data: {url: here, secrets: {token: hunter22}}
searcher: {name: single, max_trials: 3}
hyperparameters: {lr: {type: log, minval: 0.001, maxval: 0.1}}
"""
    )
    done = cli("validate", "exp.yaml", env={**os.environ, "FLEET_REDIS_URL": "redis://127.0.0.1:9"})
    named = [line.removeprefix("[fleet] warning: exp.yaml, ").split()[1:3] for line in done.stderr.splitlines()]
    assert named == [
        ["2:", "debug"],
        ["4:", "environment.registry_auth"],
        ["5:", "checkpoint_storage.secret_key"],
        ["6:", "data.secrets"],
        ["7:", "searcher.max_trials"],
        ["8:", "hyperparameters.lr"],
    ]
    assert "hunter22" not in done.stdout + done.stderr
    assert json.loads(json.loads(done.stdout)["env"]["FLEET_EXPERIMENT"])["data"] == {"url": "here"}


def test_an_experiments_image_mounts_and_hook_become_the_jobs():
    script("", "startup-hook.sh")
    text = (
        ENTRY
        + """environment: {image: {cpu: team/cpu:1, cuda: team/cuda:1}, force_pull_image: true}
bind_mounts:
  - {host_path: /nfs/runs, container_path: /runs}
  - {host_path: /nfs/sets, container_path: data, read_only: true}
checkpoint_storage: {type: directory, container_path: /runs/mine}
"""
    )
    job, warnings = read(text)
    assert (job["image"], job["startup_hook"], warnings) == ("team/cpu:1", "startup-hook.sh", ())
    assert job["mount"] == ["/nfs/runs:/runs", "/nfs/sets:data:ro"]
    assert job["storage_path"].rstrip("/") == "/nfs/runs/mine"
    assert read(text, "gpus_per_worker=1")[0]["image"] == "team/cuda:1"
    assert read(ENTRY + "environment: {image: both}")[0]["image"] == "both"


def test_an_accuracy_is_not_minimized_by_default():
    job, warnings = read(ENTRY + "searcher: {metric: val_accuracy}")
    assert (job["checkpoint_order"], "a higher val_accuracy counts as better" in warnings[0]) == ("max", True)
    assert read(ENTRY + "searcher: {metric: val_accuracy, smaller_is_better: true}")[0]["checkpoint_order"] == "min"


def test_an_experiment_starts_from_the_checkpoint_or_the_trial_that_its_searcher_names(cluster):
    def submitted(searcher):
        return fleet.submit(script(f"entrypoint: 'true'\nsearcher: {{{searcher}}}", "exp.yaml"))

    donor = run("save({}, {'w': 1}), save({}, {'w': 2})")
    first, last = donor.checkpoints()
    job = submitted(f"source_checkpoint_uuid: {first['id']}")
    sweep = submitted(f"name: random, metric: m, max_trials: 1, source_trial_id: {donor.id}")
    assert [each.status()["spec"]["start_from"] for each in (job, sweep)] == [first["path"], last["path"]]
    with pytest.raises(SpecError, match=r"line 2: searcher\.source_trial_id: there is no checkpoint to start from"):
        submitted("source_trial_id: absent")


def test_an_experiment_that_is_a_named_run_goes_on_only_with_the_same_settings(cluster):
    script("import os; open(os.environ['FLEET_CHECKPOINT_DIR'] + '/w', 'w').write('1')")
    file = script("name: run\nstorage_path: runs\nentrypoint: python3 train.py\ndata: {set: a}", "exp.yaml")
    finished(fleet.submit(file))
    with pytest.raises(SpecError, match=r"data\.set was 'a', and is now 'b'"):
        fleet.submit(file, data={"set": "b"})
    assert "resumes from its latest checkpoint" in log_of(finished(fleet.submit(file, max_restarts=1)))


def test_a_grid_has_evenly_spaced_points():
    space = read(
        ENTRY
        + """searcher: {name: grid, metric: loss}
hyperparameters:
  few: {type: int, minval: 0, maxval: 2, count: 100}
  middle: {type: int, minval: 0, maxval: 4, count: 1}
  drop: {type: double, minval: .1, maxval: .5, count: 3}
  group: {lr: {type: log, minval: -5, maxval: -3, count: 3}, kind: {type: categorical, vals: [a, 1]}}
  size: {type: log, base: 2, minval: 3, maxval: 3}
"""
    )[0]["sweep"]["space"]
    assert space == {
        "few": {"grid_search": [0, 1, 2]},
        "middle": {"grid_search": [2]},
        "drop": {"grid_search": [0.1, 0.3, 0.5]},
        "group": {"lr": {"grid_search": [1e-5, 1e-4, 1e-3]}, "kind": {"grid_search": ["a", 1]}},
        "size": 8,
    }


@pytest.mark.parametrize(
    ("searcher", "expected"),
    [
        ("name: adaptive_asha, max_trials: 500, max_length: {batches: 2560}", ("batches", 10, 3, True)),
        ("name: adaptive_asha, max_trials: 16, max_length: {epochs: 32}, mode: aggressive", ("epochs", 2, 1, True)),
        ("name: adaptive_asha, max_trials: 99, max_time: 16, time_metric: t, mode: conservative", ("t", 1, 3, False)),
        ("name: async_halving, max_trials: 9, num_rungs: 3, divisor: 3, max_length: 90", ("batches", 10, 1, True)),
    ],
)
def test_halving_has_the_rungs_and_brackets_that_the_file_calls_for(searcher, expected):
    job, _ = read(f"{ENTRY}searcher: {{metric: loss, {searcher}}}\nresources: {{slots_per_trial: 2, max_slots: 7}}")
    scheduler = job["sweep"]["scheduler"]
    assert tuple(scheduler[key] for key in ("time_attr", "grace_period", "brackets", "promote")) == expected
    assert job["sweep"]["max_concurrent_trials"] == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hyperparameters: {a: 1}", "exp.yaml: entrypoint: Field required"),
        (ENTRY + "max_restart: 1", r"line 2: unknown key 'max_restart' \(did you mean 'max_restarts'"),
        (ENTRY + "resources:\n  slot_per_trial: 2", r"line 3: .*did you mean 'slots_per_trial'"),
        (ENTRY + "searcher: {source_trial_id: 41}", "line 2: searcher.source_trial_id: 41 is an id of Determined's"),
        (
            ENTRY + "searcher:\n  source_checkpoint_uuid: 0f0e0d0c-0b0a-4908-8706-050403020100",
            "line 3: searcher.source_checkpoint_uuid: .* is an id of Determined's",
        ),
        (ENTRY + "name: a\nresume: true\ncheckpoint_storage: {type: s3, bucket: b}", "line 3: resume: each submission"),
        (ENTRY + "resources: 2", "line 2: resources should hold keys and values"),
        (ENTRY + "searcher: {name: pbt}", "line 2: searcher.name: should be 'single', 'random'"),
        (ENTRY + "searcher: {name: random, metric: m}", "line 2: the searcher random needs max_trials"),
        (ENTRY + "searcher: {name: adaptive_asha, metric: m, max_trials: 4}", "needs max_time and time_metric, or max"),
        (ENTRY + "searcher:\n  max_length: {batch: 5}", r"line 3: .*unknown unit 'batch' \(did you mean 'batches'"),
        (ENTRY + "min_validation_period: 5", r"line 2: .*should be one of \{batches: N\}"),
        (ENTRY + "hyperparameters:\n  a:\n    type: float\n    minval: 0", "line 4: .*should be one of const"),
        (ENTRY + "hyperparameters:\n  a: {type: int, minval: 2, maxval: 1}", "line 3: .*minval is above maxval"),
        (ENTRY + "hyperparameters:\n  a: {type: int, minval: 1, maxval: 2, cont: 2}", "did you mean 'count'"),
        (ENTRY + "hyperparameters:\n  a: {type: log, minval: 1, maxval: 1000}", "are exponents"),
        (ENTRY + "hyperparameters:\n  a: {type: categorical, vals: []}", "line 3: .*vals: cannot be empty"),
        (
            ENTRY + "searcher: {name: grid, metric: m}\nhyperparameters:\n  a: {type: int, minval: 1, maxval: 2}",
            "line 4: hyperparameters.a needs a count",
        ),
        (ENTRY + "checkpoint_storage: {type: s3}", "line 2: .*needs bucket"),
        (ENTRY + "environment: {environment_variables: [A]}", "line 2: .*NAME=VALUE"),
        (ENTRY + "gpus_per_worker: many", "line 2: gpus_per_worker: should be a valid number"),
        ("entrypoint: python3 -m determined.launch.tensorflow a.py", "line 1: .*torch_distributed, deepspeed, horovod"),
        ("\nentrypoint: python3 absent.py", "line 2: there is no script absent.py"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, message):
    with pytest.raises(SpecError, match=message):
        read(text)


@pytest.mark.parametrize("name", ["const.yaml", "adaptive.yaml"])
def test_the_examples_load_without_a_warning(name):
    request = submitting.read(EXAMPLE / name, {}, submitting=False)
    assert request.resolved()["command"][-1] == "model_def:ClassifierTrial"
    assert request.warnings == ()


def test_a_seed_gives_the_same_trials_again_and_a_script_reads_its_own(cluster):
    script("""
        import os, sys, fleet.launch, fleet.train
        info = fleet.launch.get_experiment()
        fleet.train.report({"m": 0, "got": [info.hparams, info.trial_seed, info.user_data, sys.argv[1:], os.listdir()]})
    """)
    Path(".detignore").write_text("*.yaml\n.detignore\n")
    Path("exp.yaml").write_text("""
entrypoint: python3 train.py '{lr}' $FLEET_ATTEMPT
data: {size: 1e3}
searcher: {name: random, metric: m, max_trials: 2}
hyperparameters: {lr: {type: log, minval: -4, maxval: -3}, layers: {type: int, minval: 1, maxval: 2}}
reproducibility: {experiment_seed: 5}
""")
    jobs = [fleet.submit("exp.yaml"), fleet.submit("exp.yaml"), fleet.submit("exp.yaml", reproducibility=None)]
    first, again, unseeded = ([trial["metrics"]["got"] for trial in finished(job).trials()] for job in jobs)
    assert first == again != unseeded
    assert first[0][1] != first[1][1]
    for hparams, _, *rest in first:
        assert 1e-4 <= hparams["lr"] <= 1e-3
        assert rest == [{"size": 1000.0}, ["{lr}", "1"], ["train.py"]]


def test_a_slot_is_a_gpu_in_an_empty_pool_whose_autoscaler_starts_nodes_with_them(new_cluster):
    own = new_cluster().start()
    node = NodeInfo("", "", "", resources.to_units({resources.CPU: 8, resources.GPU: 2}))
    autoscaling.publish(own.redis.client, "default", codec.encode(PoolCapacity(node, max_nodes=2)))
    Path("exp.yaml").write_text("entrypoint: echo")
    assert fleet.submit("exp.yaml").status()["spec"]["gpus_per_worker"] == 1


def test_a_slot_is_a_gpu_where_the_nodes_have_them(new_cluster):
    own = new_cluster()
    own.add_coordinator()
    own.add_worker("a", "--gpus", 2)
    own.ready()
    Path("exp.yaml").write_text("""
entrypoint: [sh, -c, 'echo "on $KIND $CUDA_VISIBLE_DEVICES."']
environment:
  environment_variables: {cpu: [KIND=cpu], cuda: [KIND=cuda]}
""")
    assert "on cuda 0." in log_of(finished(fleet.submit("exp.yaml")))
    assert "on cpu ." in log_of(finished(fleet.submit("exp.yaml", resources={"slots_per_trial": 0})))


def test_a_launch_module_that_does_not_exist_fails_the_experiment_which_still_has_a_profile(cluster):
    Path("exp.yaml").write_text("entrypoint: python3 -m nonexistent_launcher --trial model_def:Trial\nmax_restarts: 0")
    job = finished(fleet.submit("exp.yaml"), "failed")
    assert "No module named nonexistent_launcher" in log_of(job)
    assert "code 1" in log_of(job)
    assert job.status()["error"]["exit_code"] == 1
    assert [rank["rank"] for rank in json.loads(cli("profile", job.id, "--json").stdout)["ranks"]] == [0]


def test_a_file_takes_up_a_sweep_again(cluster):
    script("""
        import json, os, fleet.train
        params = json.loads(os.environ["FLEET_PARAMS"])
        fleet.train.report({"value": 1 / (params["x"] + params["offset"])})
    """)
    Path("job.yaml").write_text("command: train.py\nsweep: {space: {x: {grid_search: [0, 1]}, offset: 0}}")
    first = finished(fleet.submit("job.yaml"))
    changes = (f"sweep.restore={first.id}", "sweep.errored=restart", "sweep.space.offset=4")
    second = finished(submitting.read("job.yaml", {}, changes).submit())
    assert [trial["metrics"]["value"] for trial in second.trials()] == [0.25, 1]


def test_a_plain_job_gets_its_params(cluster):
    script("import fleet.launch, fleet.train; fleet.train.report(fleet.launch.get_experiment().hparams)")
    Path("job.yaml").write_text("command: train.py\nparams: {lr: 1e-3, model: {name: '1e-3'}}")
    assert reported(finished(fleet.submit("job.yaml"))) == [{"lr": 0.001, "model": {"name": "1e-3"}}]
