"""Every job has a profile, and a trace on request. The effects that these tests plant dwarf a busy machine's noise."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import fleet
from fleet import tune
from fleet.model import limits
from fleet.model.errors import SpecError
from fleet.model.spec import parse_spec
from fleet.profiling import analysis
from fleet.store.feeds import segments
from fleet.store.jobs import admission, recovery
from fleet.store.jobs.history import History
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from fleet.system import step_timer
from tests.harness import cli, log_of, until
from tests.harness.jobs import Gate, attempt, run, start
from workers.node import nvml
from workers.telemetry import usage
from workers.telemetry.profile import interval_s

MODEL = """
    import torch
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch=torch.ones(2, 4)):
        model(batch).sum().backward()
        optimizer.step()
"""


def names_in(path):
    return [event.get("name") for event in json.loads(Path(path).read_text())["traceEvents"]]


def test_the_rank_that_others_wait_for_is_named_with_its_cause(cluster):
    job = run(
        MODEL
        + """
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 16
        def __getitem__(self, index):
            time.sleep(0.15 * (RANK == 1))
            return torch.ones(2, 4)

    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.BatchNorm1d(4), model))
    other = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    for number, batch in enumerate(torch.utils.data.DataLoader(Slow(), batch_size=None)):
        if number % 2:
            torch.distributed.barrier()
        step(batch)
        other.step()
    """,
        workers=2,
    )
    found = job.profile()
    assert [(each["kind"], each["ranks"]) for each in found["findings"]] == [("straggler", [1]), ("data_wait", [1])]
    assert [rank["steps"] for rank in found["ranks"]] == [16, 16]
    step = found["ranks"][1]["step"]
    assert 0.15 <= step["data_wait_s"] <= step["own_s"] <= step["mean_s"] <= step["max_s"]
    shown = cli("profile", job.id).stdout
    assert "rank 1 is a straggler" in shown
    assert "most of the difference is its wait for data" in shown
    assert job.profile(rank=0)["findings"] == []


def test_a_running_rank_is_sampled_with_its_children_and_its_profile_outlives_redis(cluster):
    child = "import os, sys; held = os.urandom(1024) * 300_000; sys.stdin.read()"
    job = start(
        f"""
        import subprocess
        child = subprocess.Popen([sys.executable, "-c", {child!r}], stdin=subprocess.PIPE)
        wait_for("seen")
        child.communicate()
        """,
        memory_per_worker="100MiB",
    )
    until(lambda: job.profile()["nodes"] and job.profile()["nodes"][0]["series"], "samples")
    until(lambda: job.profile()["ranks"][0]["series"][-1]["memory"] > 300e6, "a sample after the child has grown")
    (rank,) = job.profile()["ranks"]
    assert (rank["final"], rank["peak_memory"] > 300e6) == (False, True)
    Gate.open("seen")
    job.result(100)
    found = json.loads(cli("profile", job.id, "--json").stdout)
    assert "over the 100 MiB reserved" in found["findings"][0]["message"]

    stored = History(None, job._backend.storage)
    record = stored.record(job.id)
    rows = [*stored.rows(job.id, "profile"), *stored.rows(job.id, "results")]
    assert analysis.view(record, record["attempts"][0], rows) == found


def test_a_command_that_fails_at_once_has_totals_for_each_attempt_and_stores_no_samples(cluster):
    job = fleet.submit("python -m missing", max_failures=1)
    assert job.result(100, raise_on_error=False).error
    for number in (1, 2):
        (rank,) = job.profile(attempt=number)["ranks"]
        assert (rank["final"], rank["exit_code"], rank["steps"]) == (True, 1, 0)
        assert min(rank["wall_s"], rank["cpu_s"], rank["peak_rss"]) > 0
    sampled = any(job.profile(attempt=number)["ranks"][0]["series"] for number in (1, 2))  # Only on a slow machine.
    assert bool(segments.archived_length(job._backend.storage(), job.id, "profile")) == sampled
    assert "no steps of a torch optimizer" in cli("profile", job.id).stdout
    for wrong, message in (({"attempt": 3}, "no attempt 3; it has 1 to 2"), ({"rank": 1}, "no rank 1")):
        with pytest.raises(SpecError, match=message):
            job.profile(**wrong)
    with pytest.raises(fleet.FleetError, match="no running ranks to trace"):
        job.trace(1)


def test_a_sweep_points_to_its_trials(cluster):
    tune.Tuner(lambda config: None, run_config=tune.RunConfig(name="profiled", verbose=0)).fit()
    (trial,) = (sweep := fleet.get_job("profiled")).profile()["trials"]
    assert fleet.get_job(trial).profile()["ranks"][0]["final"]
    with sweep._backend.history() as history:
        assert all(row["kind"] != "usage" for row in history.rows(sweep.id, "results"))


def test_traces_come_on_request_and_survive_a_failure(cluster):
    job = start(
        MODEL
        + """
    wait_for("go")
    while not is_open("fail"):
        step()
        time.sleep(0.01)
    raise RuntimeError("later")
    """,
        workers=2,
        trace_steps="2:5",
    )
    attempt(job)
    with pytest.raises(TimeoutError, match="has not finished 1 more steps of a torch optimizer"):
        job.trace(1, rank=1, timeout=0.1)
    Gate.open("go")
    paths = cli("profile", job.id, "--trace", 2, "--timeout", 150).stdout.split()
    assert [names_in(path).count("aten::linear") for path in paths] == [2, 2]
    until(lambda: len(job.profile()["traces"]) == 5, "the other traces")
    Gate.open("fail")
    assert job.wait(100) == "failed"
    assert len(job.traces("all")) == 5
    assert names_in("all/attempt1.steps2-5.rank0.json").count("aten::linear") == 3


def test_a_trace_gives_way_to_the_job_s_own_profiler_and_says_why_it_is_missing(cluster):
    job = run(
        MODEL
        + """
    from torch.profiler import profile, schedule
    if RANK == 0:  # Its own is warming up when ours is due.
        with profile(schedule=schedule(wait=0, warmup=3, active=1, repeat=1)) as own:
            for _ in range(4):
                step()
                own.step()
    elif RANK == 1:  # Its own starts in the middle of ours.
        for _ in range(3):
            step()
        with profile() as own:
            step()
    elif RANK == 2:  # It ends in the middle of ours.
        for _ in range(4):
            step()
    assert RANK > 1 or any(event.name == "aten::linear" for event in own.events())
    """,
        workers=4,
        trace_steps="2:9",
    )
    assert [(trace["steps"], trace["problem"]) for trace in job.profile()["traces"]] == [
        (0, "the job's own torch.profiler was running"),
        (1, None),
        (2, None),
        (0, "it ended without a step of a torch optimizer"),
    ]
    assert "rank 3 has no trace" in log_of(job)


def test_the_hooks_leave_tracebacks_and_compiled_code_alone(cluster):
    job = run(
        MODEL
        + """
    import pickle, traceback
    from fleet import data

    try:
        next(iter(torch.utils.data.DataLoader([1], collate_fn=lambda batch: 1 / 0)))
    except ZeroDivisionError:
        assert "step_hooks" not in traceback.format_exc(), traceback.format_exc()
    pickle.dumps((optimizer, torch.utils.data.DataLoader([1])))

    class Plain(torch.optim.Optimizer):
        def step(self):
            self.param_groups[0]["params"][0].data.mul_(0.5)

    graphs = []
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch._dynamo.config.error_on_recompile = True
    plain = Plain(model.parameters(), {})
    whole = torch.compile(lambda: plain.step(), backend=backend, fullgraph=True)
    compiled = torch.compile(step, backend=backend)
    for batch in data.range(5).iter_batches(batch_size=1):
        whole()
        compiled()
    assert len(graphs) == 3, graphs  # One for each optimizer, and the model's.
    """
    )
    (rank,) = job.profile()["ranks"]
    assert rank["steps"] == 5
    assert rank["step"]["data_wait_s"] > 0


@pytest.mark.parametrize("steps", ["5", 615, "0:3", "4:4", "1:5000", "a:b"])
def test_a_range_that_cannot_be_traced_is_refused(steps):
    with pytest.raises(SpecError, match="trace_steps"):
        fleet.submit("true", trace_steps=steps)


def test_a_recovered_job_s_samples_follow_its_stored_ones(new_cluster, tmp_path):
    redis, storage = new_cluster().redis.client, open_storage(str(tmp_path / "storage"))
    admission.submit(redis, storage, "job", parse_spec({"command": "true"}))
    for text in ("before", "after"):
        redis.xadd(keys.feed("profile", "job"), {"d": json.dumps([{"kind": text}])}, "0-*")
        segments.roll_over(redis, [storage], "job", "profile")
        redis.flushall()
        recovery.restore(redis, storage, *recovery.missing(redis, storage))
    kinds = [row["kind"] for row in History(redis, lambda: storage).rows("job", "profile")]
    assert [kind for kind in kinds if kind != "recovered"] == ["before", "after"]


def test_waits_count_once_and_optimizers_that_take_turns_make_one_step(monkeypatch):
    clock = iter(range(1, 100))
    monkeypatch.setattr(step_timer, "monotonic", lambda: next(clock))
    watch, figures = step_timer.StepTimer(), [0.0] * len(step_timer.TIMINGS)
    watch.start(figures)
    outer = watch.begin_wait()
    watch.end_wait(watch.begin_wait(), step_timer.DATA)
    watch.end_wait(outer, step_timer.DATA)
    assert figures[step_timer.DATA] == 1
    assert [watch.step(optimizer) for optimizer in (1, 2, 1, 2, 3, 3, 3)] == [1, 0, 1, 0, 0, 1, 1]


def totals(own, step, data=0.0):
    """A rank's row at its exit, from the seconds of each step."""
    return {
        "steps": len(own) + 1, "step_s": sum(step), "step_data_s": data * len(own), "wall_s": sum(step),
        "own_s": sum(own), "own_squares": sum(each**2 for each in own),
    }  # fmt: skip


def analyse(ranks, rows=()):
    placed = {"number": 1, "ranks": [{"node": "a", "resources": {}, "exit_code": 0}] * len(ranks)}
    ended = [{"kind": "usage", "attempt": 1, "rank": number, **row} for number, row in enumerate(ranks)]
    return analysis.view({"id": "job", "state": "succeeded"}, placed, [*rows, *ended])


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([totals([own] * 99, [0.3] * 99, 0.01) for own in (0.1, 0.11, 0.09)], []),
        ([totals([own] * 99, [0.4] * 99) for own in (0.1, 0.1, 0.2)], [("straggler", [2])]),
        ([totals([0.1] * 98 + [own], [0.3] * 98 + [60]) for own in (60, 0.1)], []),
        ([totals([own] * 99, [own + 0.2] * 99) for own in (0.1, 0.5)], []),
        ([totals([own] * 3, [1] * 3) for own in (0.1, 0.9)], []),
        ([totals([0.2] * 99, [0.3] * 99, 0.12)] * 2, [("data_wait", [0, 1])]),
    ],
    ids=["healthy", "straggler", "one long save", "ranks that never meet", "too few steps", "starved"],
)
def test_findings_need_a_large_and_steady_effect(ranks, expected):
    assert [(each["kind"], each["ranks"]) for each in analyse(ranks)["findings"]] == expected


def test_gpus_are_read_through_nvml_and_averaged_over_time(monkeypatch):
    import pynvml

    def utilization(handle):
        if handle == "MIG-1":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=10 * handle)

    answers = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 4,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetHandleByUUID": lambda name: name,
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle}abc",
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(used=limits.GIB, total=8 * limits.GIB),
        "nvmlDeviceGetUtilizationRates": utilization,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.setattr(nvml, "handle_of", nvml.handle_of.__wrapped__)
    read = usage.gpus(["1", "GPU-3a", "GPU-9", "MIG-1"])
    assert [(gpu["card"], gpu["utilization"]) for gpu in read] == [("1", 0.1), ("GPU-3a", 0.3), ("MIG-1", None)]

    sample = {"kind": "sample", "attempt": 1, "rank": 0, "memory": 1}
    rows = [{**sample, "time": at, "wall_s": at, "gpus": [{**read[0], "utilization": busy}]}
            for at, busy in ((10, 1.0), (100, 0.1))]  # fmt: skip
    (finding,) = analyse([{"wall_s": 100}], rows)["findings"]
    assert finding["message"] == "the GPUs of rank 0 were busy only 19% of the time"


def test_a_process_that_has_gone_gives_no_sample():
    with subprocess.Popen([sys.executable, "-c", ""]) as process:
        process.wait()
    assert usage.ProcessTree(process.pid).read() == {}
    assert usage.ProcessTree(os.getpid()).read()["memory"] > 0


@pytest.mark.parametrize(("ranks", "most"), [(1, 1150), (1024, 200), (limits.WORKERS, 110)])
def test_a_week_takes_a_bounded_number_of_samples(ranks, most):
    age_s, count = 1.0, 0
    while age_s < 7 * 86_400:
        age_s, count = age_s + interval_s(age_s, ranks), count + 1
    assert count <= most


def test_a_replaced_rank_shows_its_newest_process_although_a_cut_off_one_goes_on_reporting():
    def rows(kind, began, *ages):
        head = {"kind": kind, "attempt": 1, "rank": 0, "memory": 1}
        return [{**head, "time": began + age, "wall_s": age, "cpu_s": age, "steps": age} for age in ages]

    placed = {"number": 1, "ranks": [{"node": "a", "resources": {}, "exit_code": None}]}
    placed["recovery"] = {"generations": {"0": 2}}
    found = [*rows("sample", 119.7, 1, 2), *rows("usage", 119, 0.5), *rows("sample", 100, 1, 10, 60)]
    (rank,) = analysis.view({"id": "job", "state": "running"}, placed, found + rows("usage", 100, 61))["ranks"]
    assert (rank["generation"], rank["final"], rank["steps"]) == (2, False, 2)
    assert [(point["steps"], point["cpus"]) for point in rank["series"]] == [(1, 1), (2, 1)]
