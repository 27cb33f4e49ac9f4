"""The training session, in this process and on real ranks."""

import multiprocessing
import os
import subprocess
import sys
import threading
import traceback
import warnings
from pathlib import Path

import pytest
import torch

from fleet import train
from fleet.train import Session, functions
from fleet.train.torch import Accelerator, get_accelerator, get_device, prepare_model, set_accelerator
from tests.harness import until
from tests.train.helpers import by_rank, contents, finished, rank, report_files, trainer


def place():
    context = train.get_context()
    return [
        context.get_world_rank(),
        context.get_world_size(),
        context.get_local_rank(),
        context.get_local_world_size(),
        context.get_node_rank(),
    ]


def count_to(limit, passed):
    def count():
        for step in range(limit):
            train.report({"step": step})
            passed.append(step)

    return count


def everything(session):
    return list(iter(session.get_next, None))


def test_a_process_has_one_session_until_it_is_shut_down():
    with Session(lambda: None, world_size=3).start():
        with pytest.raises(ValueError, match="one session"):
            Session(lambda: None).start()
        assert train.get_context().get_world_size() == 3
    assert train.get_context().get_world_size() == 1
    with Session(lambda: "next") as second:
        assert second.run() == "next"


def test_run_uses_the_callers_thread_and_passes_the_config():
    with Session(lambda config: (threading.current_thread(), config), {"lr": 1}) as session:
        assert session.run() == (threading.current_thread(), {"lr": 1})


def test_context_is_as_given_inside_and_a_lone_rank_outside():
    with Session(place, world_rank=5, world_size=8, local_rank=1, local_world_size=2, node_rank=3) as session:
        assert session.run() == [5, 8, 1, 2, 3]
    assert place() == [0, 1, 0, 1, 0]


def test_ranks_know_their_places_on_two_nodes(cluster):
    def loop():
        train.report({"place": place(), "name": train.get_context().get_experiment_name()})

    reports = [only for (only,) in by_rank(finished(trainer(loop, 3, name="places").submit()))]
    assert [report["place"] for report in reports] == [[0, 3, 0, 2, 0], [1, 3, 1, 2, 0], [2, 3, 0, 1, 1]]
    assert {report["name"] for report in reports} == {"places"}


def test_results_arrive_in_order():
    with Session(count_to(200, [])).start() as session:
        assert [result.metrics["step"] for result in everything(session)] == list(range(200))


@pytest.mark.parametrize("ask", ["get_next", "poll", "finish", "interrupt"])
def test_asking_before_the_start_is_an_error(ask):
    with pytest.raises(RuntimeError, match="has not started"):
        getattr(Session(lambda: None), ask)()


def test_a_poll_gives_none_while_nothing_is_pending():
    go = threading.Event()
    with Session(lambda: go.wait() and train.report({"done": True})).start() as session:
        assert session.poll() is None
        assert session.get_next(timeout=0.01) is None
        go.set()
        assert until(session.poll).metrics == {"done": True}
        assert session.poll() is None


def bad_report():
    train.report([1, 2])


def bad_maths():
    train.report({"step": 0})
    return 1 / 0


@pytest.mark.parametrize("collect", [everything, Session.finish, Session.run])
@pytest.mark.parametrize(("function", "kind"), [(bad_report, TypeError), (bad_maths, ZeroDivisionError)])
def test_an_error_reaches_the_caller_with_only_the_users_frames(function, kind, collect):
    with Session(function) as session, pytest.raises(kind) as caught:
        collect(session if collect is Session.run else session.start())
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert {frame.filename for frame in frames} == {__file__}
    assert frames[-1].name == function.__name__


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [(bad_report, TypeError, "must be a mapping"), (bad_maths, ZeroDivisionError, "division by zero")],
)
def test_a_ranks_error_reaches_fit_with_only_the_users_frames(cluster, function, kind, words):
    with pytest.raises(train.WorkerGroupError, match=words) as caught:
        trainer(lambda: function() if rank() == 1 else None, 2).fit()
    assert {number: type(error) for number, error in caught.value.worker_failures.items()} == {1: kind}
    frames = [line for line in str(caught.value).splitlines() if line.startswith("  File ")]
    assert [line.rpartition(" in ")[2] for line in frames] == ["<lambda>", function.__name__]
    assert all(__file__ in line for line in frames)


def test_a_report_after_the_function_has_returned_is_dropped_quietly(monkeypatch):
    monkeypatch.setattr(functions, "_warned", set())
    with Session(lambda: train.report({"step": 0})).start() as session, warnings.catch_warnings(action="error"):
        session.finish()
        train.report({"late": True})
        report_files({"late": True}, {"a": 1})
        assert [result.metrics for result in everything(session)] == [{"step": 0}]


def test_a_function_that_outlives_its_session_reports_to_no_other():
    go, done = threading.Event(), threading.Event()

    def straggler():
        go.wait()
        train.report({"from": "straggler"})
        done.set()

    Session(straggler).start().shutdown()
    with Session(lambda: go.set() or done.wait(60)).start() as session:
        assert session.finish()
        assert everything(session) == []


def report_from_helpers():
    thread = threading.Thread(target=train.report, args=[{"from": "thread"}])
    fork = multiprocessing.get_context("fork").Process(target=report_files, args=[{"from": "fork"}, {"a": "forked"}])
    for helper in (thread, fork):
        helper.start()
        helper.join()
    subprocess.run([sys.executable, "-c", "from fleet import train; train.report({'from': 'program'})"], check=True)
    train.report({"from": "rank"})


def test_helper_threads_and_child_processes_report_as_logs():
    with Session(report_from_helpers).start() as session:
        results = everything(session)
        assert contents(results[1].checkpoint) == {"a": "forked"}
    assert [(result.kind, result.metrics["from"]) for result in results] == [
        ("log", "thread"), ("log", "fork"), ("log", "program"), ("report", "rank"),
    ]  # fmt: skip


def test_a_real_ranks_helpers_report_as_logs(cluster):
    job = finished(trainer(report_from_helpers, 2).submit())
    assert [sorted(log["from"] for log in logs) for logs in by_rank(job, "log")] == [["fork", "program", "thread"]] * 2
    assert by_rank(job) == [[{"from": "rank"}]] * 2
    assert contents(job.result().checkpoint) == {"a": "forked"}


def save_three():
    assert train.get_checkpoint() is None
    held = []
    for step in range(3):
        files = {f"{rank()}/step": str(step)}
        report_files({"step": step}, files)
        held.append(train.get_checkpoint())
        assert contents(held[-1]) == files
    train.report({"step": 3})
    assert train.get_checkpoint() == held[-1]
    return [contents(checkpoint)[f"{rank()}/step"] for checkpoint in held]


def test_reported_checkpoints_load_back():
    with Session(save_three) as session:
        assert session.run() == ["0", "1", "2"]
        *saved, last = everything(session)
        assert [contents(result.checkpoint) for result in saved] == [{"0/step": str(step)} for step in range(3)]
        assert last.checkpoint is None
    assert not os.path.exists(saved[0].checkpoint.path)


def test_real_ranks_checkpoints_load_back_as_the_union_of_their_files(cluster):
    result = trainer(save_three, 2, spread=True).fit()
    assert result.return_value == ["0", "1", "2"]
    assert [(contents(checkpoint), metrics) for checkpoint, metrics in result.best_checkpoints] == [
        ({"0/step": str(step), "1/step": str(step)}, {"step": step}) for step in range(3)
    ]


def test_a_session_offers_its_starting_checkpoint_and_datasets():
    Path("step").write_text("7")

    def loop():
        return contents(train.get_checkpoint()), [train.get_dataset_shard(name) for name in ("train", None, "test")]

    with Session(loop, checkpoint=train.Checkpoint("."), datasets={"train": [1]}) as session:
        assert session.run() == ({"step": "7"}, [[1], [1], None])


def test_report_can_name_the_checkpoints_folder_wait_for_storage_and_delete_the_original(cluster):
    def loop():
        os.mkdir("mine")
        Path("mine/a").write_text("1")
        train.report({}, train.Checkpoint("mine"), "epoch=1", train.CheckpointUploadMode.SYNC, True)
        return os.path.exists("mine")

    result = trainer(loop).fit()
    assert result.return_value is False
    assert result.checkpoint.path.endswith("/epoch=1")
    assert contents(result.checkpoint) == {"a": "1"}


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (lambda: train.report({}, "."), TypeError, "must be a Checkpoint"),
        (lambda: report_files({}, {"a": 1}, checkpoint_dir_name="../up"), ValueError, "one folder's name"),
        (lambda: report_files({}, {}, complete=True), ValueError, "has no files"),
        (lambda: report_files({}, {"caf\udce9": 1}), ValueError, r"caf\\xe9' is not in UTF-8"),
    ],
)
def test_a_bad_checkpoint_is_refused_in_the_call(function, kind, words):
    with Session(function) as session, pytest.raises(kind, match=words):
        session.run()


def test_unconsumed_reports_hold_the_function_back():
    passed = []
    with Session(count_to(50, passed), max_pending=3).start() as session:
        for taken in range(40):
            until(lambda taken=taken: len(passed) >= taken + 3)
            assert len(passed) == taken + 3
            assert session.get_next().metrics == {"step": taken}


def test_with_nobody_to_take_them_only_the_newest_reports_are_kept():
    with Session(count_to(50, []), max_pending=3) as session:
        session.run()
        assert [result.metrics["step"] for result in everything(session)] == [47, 48, 49]


def test_lockstep_holds_the_function_until_its_result_is_taken_or_the_session_finishes():
    passed = []
    with Session(count_to(50, passed), lockstep=True).start() as session:
        for taken in range(20):
            until(lambda taken=taken: len(passed) >= taken)
            assert len(passed) == taken
            assert session.get_next().metrics == {"step": taken}
        session.finish()
        assert len(passed) == 50


def test_an_interrupt_reaches_the_caller():
    passed = []
    with Session(count_to(50, passed), lockstep=True).start() as session:
        session.get_next()
        until(lambda: passed)
        session.interrupt()
        with pytest.raises(KeyboardInterrupt):
            session.finish()
    assert passed == [0]


def test_outside_a_session_each_function_warns_once_by_name(monkeypatch):
    monkeypatch.setattr(functions, "_warned", set())
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert [train.report({}), train.get_checkpoint(), train.get_dataset_shard("train")] == [None] * 3
    assert [str(warning.message).split()[0] for warning in caught] == [
        "fleet.train.report()", "fleet.train.get_checkpoint()", "fleet.train.get_dataset_shard()",
    ]  # fmt: skip
    assert {warning.filename for warning in caught} == {__file__}


def test_the_default_accelerator_is_built_once_and_then_cannot_be_set():
    def loop():
        assert get_accelerator() is get_accelerator()
        assert get_accelerator() == Accelerator(get_device(), None)
        set_accelerator(Accelerator())

    with Session(loop) as session, pytest.raises(RuntimeError, match="already has an accelerator"):
        session.run()


def test_an_accelerator_is_set_once_and_prepare_model_uses_it():
    def loop():
        chosen = Accelerator("meta")
        set_accelerator(chosen)
        with pytest.raises(RuntimeError, match="already has an accelerator"):
            set_accelerator(Accelerator())
        assert get_accelerator() is chosen
        return get_device().type, prepare_model(torch.nn.Linear(1, 1)).weight.device.type

    for _ in range(2):  # Each session has its own.
        with Session(loop) as session:
            assert session.run() == ("meta", "meta")


def test_there_is_no_accelerator_outside_a_session():
    with pytest.raises(train.SessionMisuseError, match="get_accelerator"):
        get_accelerator()
    with pytest.raises(train.SessionMisuseError, match="set_accelerator"):
        set_accelerator(Accelerator())
