"""Programs on Determined's Core API."""

import json
from pathlib import Path

import pytest

import fleet
from fleet.launch import determined_ids
from tests.compat.determined.experiments import LAYER, outside_a_job, results, submit, write
from tests.harness import Gate, cli, log_of, until
from tests.launch.trials import finished

# Each rank's value depends on every step of every rank, so a step that is lost or repeated shows.
LOOP = """
info = det.get_cluster_info()
SHARD, END = info.user_data.get("shard", False), info.user_data.get("end", 8)
with det.core.init(distributed=det.core.DistributedContext.from_torch_distributed()) as core:
    rank, step, value = core.distributed.rank, 0, 1
    name = f"rank{rank}.json" if SHARD else "state.json"
    if info.latest_checkpoint:
        with core.checkpoint.restore_path(info.latest_checkpoint) as path:
            step, value, trial, uuid = json.loads((path / name).read_text())
        assert trial == info.trial.trial_id == int(os.environ["DET_TRIAL_ID"])
        assert uuid == info.latest_checkpoint == os.environ["DET_LATEST_CHECKPOINT"]
        assert step == int(os.environ["DET_STEPS_COMPLETED"]) == core.checkpoint.get_metadata(uuid)["steps_completed"]
    while step < END:
        step += 1
        value = (sum(core.distributed.allgather(value)) * 31 + step + rank * SHARD) % 10007
        if (step, ATTEMPT) == (4, 1) and is_open("faults") and rank == core.distributed.size - 1:
            wait_for("kill")
            os.kill(os.getpid(), signal.SIGKILL)
        while (step, ATTEMPT) == (5, 2) and not core.preempt.should_preempt():
            Path(os.environ["GATES"], "pausable").touch()
            time.sleep(0.01)
        if rank == 0:
            core.train.report_training_metrics(step, {"value": value})
            loss = info.trial.hparams.get("offset", 0) + 1 / step
            core.train.report_validation_metrics(step, {"loss": loss, "value": value, "batches": step})
        preempted = core.preempt.should_preempt()
        if (step % 2 == 0 or preempted) and (SHARD or rank == 0):
            with core.checkpoint.store_path({"steps_completed": step}, shard=SHARD) as (path, uuid):
                (path / name).write_text(json.dumps([step, value, info.trial.trial_id, uuid]))
        if preempted:
            break
    core.distributed.allgather(None)
    print("left at", step)
"""
ASHA = {"name": "async_halving", "num_rungs": 2, "divisor": 2, "max_trials": 3, "max_concurrent_trials": 1}
WORSE_AND_WORSE = {"space": {"offset": {"grid_search": [0, 1, 2]}}, "num_samples": 1}


def values(job):
    return {row["step"]: row["value"] for row in results(job) if "value" in row}


def undisturbed(shard):
    ranks, expected = [1, 1], {}
    for step in range(1, 9):
        ranks = [(sum(ranks) * 31 + step + rank * shard) % 10007 for rank in (0, 1)]
        expected[step] = ranks[0]
    return expected


def last_steps(sweep):
    trials = [fleet.get_job(trial["job"]) for trial in sweep.trials()]
    return [(results(trial)[-1]["step"], trial.checkpoints()[-1]["metrics"]["step"]) for trial in trials]


@pytest.mark.parametrize("shard", [False, True])
def test_a_program_resumes_exactly_through_a_kill_and_a_pause(cluster, shard):
    Gate.open("faults")
    spread = {"placement": "STRICT_SPREAD"} if shard else {}
    job = submit(LOOP, LAYER + "python3 program.py", 2, data={"shard": shard}, max_restarts=1, **spread)
    until(job.checkpoints, "a checkpoint")
    Gate.open("kill")
    until((Gate.folder() / "pausable").exists, "the second attempt")
    job.pause()
    until(lambda: job.status()["state"] == "paused", "the pause")
    assert job.checkpoints()[-1]["metrics"]["step"] == 5
    job.resume()
    assert values(finished(job)) == undisturbed(shard)
    assert [row["step"] for row in results(job) if "value" not in row] == list(range(1, 9))
    status = job.status()
    assert (len(status["attempts"]), status["failures"], status["warnings"]) == (3, 1, [])
    (kept,) = until(lambda: len(kept := job.checkpoints()) == 1 and kept, "pruning")
    assert set(kept["files"]) >= ({"rank0.json", "rank1.json"} if shard else {"state.json"}) | {"metadata.json"}


@pytest.mark.parametrize("shard", [False, True])
def test_asha_stops_a_trial_which_then_saves_on_every_rank(cluster, shard):
    searcher = {**ASHA, "time_metric": "batches", "max_time": 6}
    sweep = submit(LOOP, LAYER + "python3 program.py", 2, searcher, data={"shard": shard}, sweep=WORSE_AND_WORSE)
    assert last_steps(finished(sweep)) == [(6, 6), (3, 3), (3, 3)]
    stopped = fleet.get_job(sweep.trials()[1]["job"])
    assert log_of(stopped).count("left at 3") == 2
    assert stopped.checkpoints()[-1]["ranks"] == ([0, 1] if shard else [0])
    assert [trial["state"] for trial in sweep.trials()] == ["succeeded"] * 3


def test_ranks_that_ask_independently_all_hear_of_a_stop(cluster):
    source = """
    peers, offset = det.core.DistributedContext.from_torch_distributed(), det.get_cluster_info().trial.hparams["offset"]
    with det.core.init(distributed=peers, preempt_mode=det.core.PreemptMode.WorkersAskMaster) as core:
        if RANK == 0:
            core.train.report_validation_metrics(1, {"loss": offset + 1, "batches": 2})
            print("best", core.train.get_experiment_best_validation())
        while not core.preempt.should_preempt():
            time.sleep(0.01)
        print("heard")
    """
    searcher, space = {**ASHA, "time_metric": "batches", "max_time": 2}, {"offset": {"grid_search": [0, 1]}}
    sweep = finished(
        submit(source, LAYER + "python3 program.py", 2, searcher, sweep={"space": space, "num_samples": 1})
    )
    log = log_of(fleet.get_job(sweep.trials()[1]["job"]))
    assert (log.count("heard"), log.count("best 1.0")) == (2, 1)


def test_operations_follow_the_rungs_and_a_promoted_trial_goes_on_from_its_checkpoint(cluster):
    source = """
    info = det.get_cluster_info()
    with det.core.init() as core:
        step = core.checkpoint.get_metadata(info.latest_checkpoint)["steps_completed"] if info.latest_checkpoint else 0
        assert core.searcher.get_configured_units() is det.core.Unit.EPOCHS
        for operation in core.searcher.operations():
            print("from", step, "to", step := operation.length)
            core.train.report_validation_metrics(step, {"loss": (loss := info.trial.hparams["offset"] + 1 / step)})
            with core.checkpoint.store_path({"steps_completed": step}):
                pass
            operation.report_completed(loss)
    """
    searcher = {**ASHA, "max_length": {"epochs": 4}}
    sweep = finished(submit(source, searcher=searcher, sweep=WORSE_AND_WORSE))
    logs = [log_of(fleet.get_job(trial["job"])) for trial in sweep.trials()]
    assert [("from 0 to 2" in log, "from 2 to 4" in log) for log in logs] == [
        (True, True),
        (True, False),
        (True, False),
    ]
    assert "from 2 to 2" not in logs[0]
    assert "warning" not in log_of(sweep)


@pytest.mark.parametrize("slots", [1, 2])
def test_the_best_checkpoint_is_kept_although_its_validation_comes_after_it(cluster, slots):
    source = """
    with det.core.init(distributed=det.core.DistributedContext.from_torch_distributed()) as core:
        for step, loss in enumerate([3, 1, 2, 4, 5], 1):
            with core.checkpoint.store_path({"steps_completed": step}, shard=True) as (path, uuid):
                (path / f"rank{RANK}").write_text(str(step))
            if RANK == 0:
                core.train.report_validation_metrics(step, {"loss": loss})
    """
    job = finished(submit(source, LAYER + "python3 program.py", slots))
    assert ([each["metrics"]["step"] for each in job.checkpoints()], job.status()["warnings"]) == ([2, 5], [])
    client = """
    import sys
    from determined.experimental import client
    print(open(client.get_experiment(sys.argv[1]).top_checkpoint().download() + "/rank0").read())
    """
    assert outside_a_job(client, job.id) == "2\n"
    assert job.checkpoint("best").path == job.checkpoints()[0]["path"]
    cli("gc", job.id, "--keep", "best")
    assert [each["metrics"]["loss"] for each in job.checkpoints()] == [1]


def test_ranks_upload_one_folder_between_them_and_read_it_back_by_its_uuid(cluster):
    source = """
    peers = det.core.DistributedContext.from_torch_distributed()
    with det.core.init(distributed=peers) as core:
        assert peers.gather_local(RANK) == ([0, 1] if RANK == 0 else None)
        assert peers.broadcast_local(RANK) == 0 and peers.allgather_local(RANK) == [0, 1]
        Path("out/sub").mkdir(parents=True, exist_ok=True)
        for name in (f"sub/{RANK}", f"skipped{RANK}"):
            Path("out", name).write_text(str(RANK))
        metadata = {"steps_completed": 1, "by": {str(RANK): RANK}}
        uuid = core.checkpoint.upload("out", metadata, shard=True, selector=lambda name: name.startswith("sub/"))
        Path(f"out/sub/{RANK}").write_text("changed")
        assert core.checkpoint.get_metadata(uuid) == {"steps_completed": 1, "by": {"0": 0, "1": 1}}
        core.checkpoint.download(uuid, "back", selector=lambda name: name == f"sub/{RANK}")
        assert {file.name: file.read_text() for file in Path("back").glob("*/*")} == {"0": "0", "1": "1"}
        try:
            core.checkpoint.upload("out", {"steps_completed": RANK}, shard=True)
        except RuntimeError as error:
            print("refused:", error)
    """
    job = finished(submit(source, LAYER + "python3 program.py", 2, placement="STRICT_PACK"))
    (checkpoint,) = job.checkpoints()
    assert sorted(checkpoint["files"]) == [determined_ids.LABEL_FILE, "metadata.json", "sub/0", "sub/1"]
    assert log_of(job).count("differ in steps_completed") == 2


def test_an_entrypoint_that_is_its_own_launcher_starts_one_process_for_each_slot(cluster):
    source = """
    import subprocess
    info = det.get_cluster_info()
    slots, node, nodes = len(info.slot_ids), info.container_rank, len(info.container_addrs)
    if not sys.argv[1:]:
        wrapper = [sys.executable, "-m", "determined.launch.wrap_rank", "0", "--"]
        children = [subprocess.Popen([*wrapper, sys.executable, __file__, str(slot)]) for slot in range(slots)]
        sys.exit(max(child.wait() for child in children))
    slot = int(sys.argv[1])
    peers = det.core.DistributedContext(
        rank=node * slots + slot, size=nodes * slots, local_rank=slot, local_size=slots,
        cross_rank=node, cross_size=nodes,
    )
    with det.core.init(distributed=peers) as core:
        ranks = peers.gather(peers.rank)
        if peers.rank == 0:
            core.train.report_validation_metrics(1, {"loss": 0, "ranks": ranks})
    """
    assert results(finished(submit(source, slots=2))) == [{"step": 1, "loss": 0, "ranks": [0, 1]}]


def test_a_checkpoint_starts_another_experiment_by_its_uuid_whoever_wrote_it(cluster, tmp_path):
    source = """
    info = det.get_cluster_info()
    with det.core.init() as core:
        with core.checkpoint.restore_path(info.latest_checkpoint) as path:
            text = (path / "text").read_text()
        with core.checkpoint.store_path({"steps_completed": info.trial._steps_completed + 1}) as (path, uuid):
            (path / "text").write_text(text + "+")
        core.train.report_validation_metrics(1, {"loss": 0, "text": text, "uuid": uuid})
    """
    theirs = "0f0e0d0c-0b0a-4908-8706-050403020100"
    (folder := tmp_path / "storage" / theirs).mkdir(parents=True)
    (folder / "text").write_text("theirs")
    storage = {"type": "shared_fs", "host_path": str(folder.parent)}
    first = results(finished(submit(source, searcher={"source_checkpoint_uuid": theirs}, checkpoint_storage=storage)))
    second = results(finished(submit(source, searcher={"source_checkpoint_uuid": first[-1]["uuid"]})))
    assert (first[-1]["text"], second[-1]["text"], second[0]["step"]) == ("theirs", "theirs+", 1)


def test_several_slots_need_a_distributed_context_and_fail_without_a_retry(cluster):
    job = finished(submit("det.core.init()", slots=2, max_restarts=3), "failed")
    assert "det.core.init needs distributed=" in job.status()["error"]["message"]
    assert len(job.status()["attempts"]) == 1


def test_outside_a_job_checkpoints_are_folders_and_what_is_absent_is_named():
    source = """
    import determined as det
    assert det.get_cluster_info() is None
    with det.core.init() as core:
        with core.checkpoint.store_path({"a": 1}) as (path, uuid):
            (path / "file").write_text("kept")
        with core.checkpoint.restore_path(uuid) as path:
            print((path / "file").read_text(), core.checkpoint.get_metadata(uuid), core.preempt.should_preempt())
    for statement in ("from determined import keras", "import determined.common.api", "det.horovod.hvd.init"):
        try:
            exec(statement)
        except (ImportError, AttributeError) as error:
            print(error)
    """
    kept, keras, api, horovod = outside_a_job(source).splitlines()
    assert kept == "kept {'a': 1} False"
    assert "determined.keras" in keras
    assert "PyTorchTrial" in keras
    assert "determined.experimental.client" in api
    assert "torch.distributed" in horovod


def test_the_client_lists_trials_and_finds_checkpoints(cluster):
    searcher = {"name": "grid"}
    hyperparameters = {"offset": {"type": "categorical", "vals": [1, 0]}}
    write(LOOP, searcher=searcher, hyperparameters=hyperparameters, data={"end": 2})
    source = """
    import json
    from determined.experimental import client
    experiment = client.get_experiment(client.create_experiment("experiment.json", ".").id)
    assert experiment.wait() is client.ExperimentState.COMPLETED
    trials = experiment.list_trials(client.TrialSortBy.BEST_VALIDATION_METRIC)
    best = experiment.top_checkpoint()
    assert best.training.trial_id == trials[0].id == client.get_trial(trials[0].id).id
    assert client.get_checkpoint(best.uuid).metadata == {"steps_completed": 2}
    assert json.load(open(best.download("best") + "/state.json"))[2:] == [trials[0].id, best.uuid]
    assert experiment.id in [each.id for each in client.list_experiments()]
    losses = [each.metrics["loss"] for each in trials[1].iter_metrics("validation")]
    print(json.dumps([[trial.hparams for trial in trials], losses, len(experiment.top_n_checkpoints(5))]))
    """
    printed = outside_a_job(source)
    assert json.loads(printed) == [[{"offset": 0}, {"offset": 1}], [2, 1.5], 2]
    assert Path("best/metadata.json").is_file()


@pytest.mark.parametrize("job", ["job-ffffffffffff", "sweep-0000000000", "sweep-ffffffffff-99999"])
def test_a_number_and_a_uuid_lead_back_to_their_job(job):
    assert determined_ids.job_id(determined_ids.number(job)) == job
    assert determined_ids.job_of(determined_ids.new_uuid(job)) == job


def test_a_program_deletes_its_own_checkpoints_but_never_its_resume_point(cluster):
    source = """
    with det.core.init() as core:
        made = {}
        for step, loss in enumerate([3, 1, 4, 2, 5, 6], 1):
            with core.checkpoint.store_path({"steps_completed": step}) as (path, made[step]):
                (path / "step").write_text(str(step))
            core.train.report_validation_metrics(step, {"loss": loss})
            if step in (2, 5, 6):
                core.checkpoint.delete(made[step])
        core.checkpoint.delete(made[2])
        core.checkpoint.delete("11111111-1111-4111-8111-111111111111")
    """
    job = finished(submit(source, checkpoint_storage={"type": "directory", "container_path": "kept"}))
    assert [each["metrics"]["step"] for each in job.checkpoints()] == [4, 6]
    assert sorted(file.read_text() for file in Path("kept").rglob("step")) == ["4", "6"]
    assert log_of(job).count("a trial can delete only its own") == 1


@pytest.mark.parametrize("lag", [0, 2])
def test_the_best_checkpoint_is_found_although_training_has_gone_on_before_its_validation(cluster, lag):
    source = f"""
    with det.core.init() as core:
        for step in range(1, 9):
            with core.checkpoint.store_path({{"steps_completed": step}}):
                pass
            core.train.report_training_metrics(step + 1, {{"loss": 0}})
            if (validated := step - {lag}) > 0:
                core.train.report_validation_metrics(validated, {{"loss": abs(validated - 2), "step": 100 * validated}})
    """
    client = """
    import sys
    from determined.experimental import client
    for each in client.get_trial(sys.argv[1]).list_checkpoints():
        print(each.metadata["steps_completed"], each.training.validation_metrics["avgMetrics"].get("step"))
    try:
        each.delete()
    except AttributeError as error:
        assert "fleet rm" in str(error)
    else:
        sys.exit("it has delete")
    """
    job = finished(submit(source))
    assert outside_a_job(client, job.id) == f"2 200\n8 {None if lag else 800}\n"
    assert job.checkpoint("best").path == job.checkpoints()[0]["path"]


def test_a_checkpoint_is_ranked_by_a_validation_that_follows_a_restart(cluster):
    source = """
    with det.core.init() as core:
        if ATTEMPT == 1:
            with core.checkpoint.store_path({"steps_completed": 1}):
                pass
            sys.exit(1)
        core.train.report_validation_metrics(1, {"loss": 1})
        core.train.report_validation_metrics(2, {"loss": 2})
        with core.checkpoint.store_path({"steps_completed": 2}):
            pass
    """
    job = finished(submit(source, max_restarts=1))
    assert [each["metrics"]["loss"] for each in job.checkpoints()] == [1, 2]
    assert job.checkpoint("best").path == job.checkpoints()[0]["path"]
