"""How a training function, its callbacks and its errors travel."""

import argparse
import functools
import json
import pickle
import sys
import threading
from pathlib import Path

import pytest
import torch

from fleet import train
from fleet.client.submission import submitting
from fleet.model.errors import SpecError
from fleet.train import pickling
from fleet.train.torch import TorchTrainer
from tests.harness import until
from tests.train.helpers import by_rank, contents, finished, rank, report_files, trainer


class Recorder(train.UserCallback, train.ControllerCallback):
    """Callbacks run on a node, which in these tests shares our disk."""

    def __init__(self):
        self.path = Path("calls").absolute()

    def note(self, *facts):
        with self.path.open("a") as file:
            print(json.dumps(facts), file=file)

    def calls(self, hook=None):
        calls = [json.loads(line) for line in self.path.read_text().splitlines()]
        return [call[1:] for call in calls if call[0] == hook] if hook else [call[0] for call in calls]

    def after_controller_start(self, context):
        self.note("start", context.run_id, context.get_run_config().name, context.scaling_config.num_workers)

    def after_report(self, run_context, metrics, checkpoint):
        self.note("report", metrics, checkpoint and contents(checkpoint))

    def after_exception(self, run_context, worker_exceptions):
        self.note("exception", {rank: repr(error) for rank, error in worker_exceptions.items()})

    def before_controller_shutdown(self):
        self.note("shutdown", "torch" in sys.modules)

    def after_controller_finish(self, result):
        self.note("finish", result.metrics, type(result.error).__name__)


def test_a_closure_over_torch_runs_on_two_ranks_while_callbacks_run_without_torch(cluster):
    weights, recorder = torch.tensor([1.0, 2.0]), Recorder()

    def loop(config):
        assert recorder.calls()[0] == "start"
        total = weights * config["scale"] * (rank() + 1)
        torch.distributed.all_reduce(total)
        train.report({"total": total})

    config = {"scale": torch.tensor(2.0)}
    job = finished(trainer(loop, 2, kind=TorchTrainer, config=config, name="closure", callbacks=[recorder]).submit())
    assert recorder.calls() == ["start", "report", "shutdown", "finish"]
    assert recorder.calls("start") == [[job.id, "closure", 2]]
    assert recorder.calls("report") == [[[{"total": [6, 12]}] * 2, None]]
    assert recorder.calls("shutdown") == [[False]]
    assert recorder.calls("finish") == [[{"total": [6, 12]}, "NoneType"]]


def test_callbacks_hear_each_result_with_its_committed_checkpoint_and_each_failed_attempt(cluster):
    def loop():
        resumed = train.get_checkpoint() is not None
        for step in (2, 3) if resumed else (0, 1):
            metrics = {"step": step, "rank": rank()}
            report_files(metrics, {f"part{rank()}": step}) if step % 2 else train.report(metrics)
        train.collective.barrier()
        if rank() == 1:
            raise KeyError("second" if resumed else "first")

    recorder = Recorder()
    retry = train.FailureConfig(max_failures=1)
    with pytest.raises(train.WorkerGroupError, match="second"):
        trainer(loop, 2, spread=True, callbacks=[recorder], failure_config=retry).fit()
    assert recorder.calls() == ["start", *["report", "report", "exception"] * 2, "shutdown", "finish"]
    assert recorder.calls("report") == [
        [[{"step": n, "rank": 0}, {"step": n, "rank": 1}], {"part0": str(n), "part1": str(n)} if n % 2 else None]
        for n in range(4)
    ]
    assert recorder.calls("exception") == [[{"1": "KeyError('first')"}], [{"1": "KeyError('second')"}]]
    assert recorder.calls("finish") == [[{"step": 3, "rank": 0}, "WorkerGroupError"]]


def test_callbacks_hear_the_results_of_a_run_in_which_only_rank_zero_reports(cluster):
    def loop():
        for step in range(2 if rank() == 0 else 0):
            report_files({"step": step}, {"model": step})

    recorder = Recorder()
    trainer(loop, 2, callbacks=[recorder]).fit()
    assert recorder.calls("report") == [[[{"step": step}], {"model": str(step)}] for step in range(2)]


def test_callbacks_hear_the_end_of_a_cancelled_run(cluster):
    recorder = Recorder()
    job = trainer(lambda: train.report({"step": 0}) or threading.Event().wait(), callbacks=[recorder]).submit()
    until(job.metrics)
    job.cancel()
    with pytest.raises(train.TrainingFailedError, match="was cancelled"):
        job.result()
    assert recorder.calls() == ["start", "report", "shutdown", "finish"]
    assert recorder.calls("finish") == [[{"step": 0}, "TrainingFailedError"]]


@pytest.mark.parametrize("keeps_training", [True, False])
def test_a_callback_that_raises_fails_the_job_with_its_own_exception(cluster, keeps_training):
    class Strict(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            raise ArithmeticError(f"loss over {run_context.train_loop_config['limit']}")

    def loop():
        train.report({"loss": 9})
        if keeps_training:
            threading.Event().wait()

    with pytest.raises(train.ControllerError, match="loss over 5") as caught:
        trainer(loop, config={"limit": 5}, callbacks=[Strict()]).fit()
    assert type(caught.value.controller_failure) is ArithmeticError
    assert "in after_report" in str(caught.value)


def test_a_callback_whose_hook_would_never_be_called_is_refused():
    class Misspelt(train.UserCallback):
        def after_reports(self, *_): ...

    with pytest.raises(TypeError, match="after_reports would never be called"):
        trainer(lambda: None, callbacks=[Misspelt()])
    with pytest.raises(TypeError, match="must be an instance"):
        trainer(lambda: None, callbacks=[train.UserCallback])


class NotesLoading:
    def __reduce__(self):
        return exec, ("import sys; sys.order.append('function')",)


def test_a_worker_group_callback_runs_on_every_rank_before_the_function_is_loaded(cluster):
    def prepare(word):
        sys.order = [word]
        return rank(), "torch" in sys.modules

    class Prepare(train.WorkerGroupCallback):
        def after_worker_group_start(self, worker_group):
            assert worker_group.execute(prepare, word="all") == [(0, False), (1, False)]
            assert worker_group.execute_single(1, lambda: sys.order.append("one") or rank()) == len(worker_group) - 1
            with pytest.raises(RuntimeError, match=r"(?s)rank 1.*ZeroDivisionError"):
                worker_group.execute(lambda: 1 / (rank() - 1))

    def loop():
        train.report({"order": sys.order})

    job = finished(trainer(loop, 2, spread=True, config={"x": NotesLoading()}, callbacks=[Prepare()]).submit())
    assert by_rank(job) == [[{"order": ["all", "function"]}], [{"order": ["all", "one", "function"]}]]


def test_a_function_that_cannot_be_loaded_is_a_controller_error_and_is_not_retried(cluster):
    class NoTorch:
        def find_spec(self, name, *_):
            if name == "torch":
                raise ImportError("torch is off limits here")

    class Block(train.WorkerGroupCallback):
        def after_worker_group_start(self, worker_group):
            worker_group.execute(lambda: sys.meta_path.insert(0, NoTorch()))

    retry = train.FailureConfig(max_failures=3)
    job = trainer(lambda: torch.ones(1), 2, kind=TorchTrainer, callbacks=[Block()], failure_config=retry).submit()
    with pytest.raises(train.ControllerError, match="torch is off limits here") as caught:
        job.result()
    assert type(caught.value.controller_failure) is ImportError
    assert len(job.status()["attempts"]) == 1


def test_errors_survive_pickling_with_their_types_and_text():
    group = pickle.loads(pickle.dumps(train.WorkerGroupError("two failed", {2: KeyError("k"), 0: OSError("disk")})))
    assert (type(group), str(group)) == (train.WorkerGroupError, "two failed")
    assert repr(group.worker_failures) == "{2: KeyError('k'), 0: OSError('disk')}"
    controller = pickle.loads(pickle.dumps(train.ControllerError(ValueError("bad"))))
    assert (type(controller), str(controller)) == (train.ControllerError, "ValueError: bad")
    assert repr(controller.controller_failure) == "ValueError('bad')"


def test_an_exception_that_cannot_be_rebuilt_still_arrives_with_its_text(cluster):
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def loop():
        raise Awkward(1, 2)

    with pytest.raises(train.WorkerGroupError, match="Awkward: 1 and 2") as caught:
        trainer(loop).fit()
    again = pickle.loads(pickle.dumps(caught.value))
    assert (str(again), str(again.worker_failures[0])) == (str(caught.value), "Awkward: 1 and 2")


def test_an_unpicklable_closure_fails_before_submission_and_names_the_variable(cluster):
    guard, keys = threading.Lock(), set(cluster.redis.client.keys("*job-*"))
    with pytest.raises(TypeError, match=r"train_loop_per_worker -> variable 'guard' to the ranks: a lock cannot"):
        trainer(lambda: guard.locked()).fit()
    with pytest.raises(TypeError, match=r"train_loop_config -> \['rows'\] -> \[1\] to the ranks: a generator"):
        trainer(lambda: None, config={"rows": [0, (row for row in "ab")]}).fit()
    assert set(cluster.redis.client.keys("*job-*")) <= keys


def test_an_unpicklable_return_value_is_named_as_the_cause(cluster):
    with pytest.raises(train.WorkerGroupError, match="return value cannot be pickled"):
        trainer(lambda: threading.Lock()).fit()


@pytest.mark.parametrize("callbacks", [[], [train.ControllerCallback()]], ids=["alone", "with a driver"])
def test_another_python_version_on_the_node_is_named_as_the_cause(cluster, monkeypatch, callbacks):
    describe = submitting.Function
    monkeypatch.setattr(submitting, "Function", lambda **fields: describe(**{**fields, "python": "3.99"}))
    with pytest.raises(train.ControllerError, match=rf"Python 3\.99, and [ab] runs Python 3\.{sys.version_info.minor}"):
        trainer(lambda: None, callbacks=callbacks).fit()


@pytest.mark.parametrize(
    ("options", "node"), [({"label_selector": {"zone": "west"}}, "b"), ({"resources_per_worker": {"licence": 1}}, "a")]
)
def test_a_scaling_config_chooses_the_node(cluster, options, node):
    job = train.DataParallelTrainer(lambda: None, scaling_config=train.ScalingConfig(**options)).submit()
    assert finished(job).status()["attempts"][0]["nodes"] == [node]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: train.ScalingConfig(num_workers=0), "workers"),
        (lambda: train.ScalingConfig(resources_per_worker={"GPU": 1}), "contradicts"),
        (lambda: train.ScalingConfig(num_workers=(4, 2)), "the least, 4, is more than the most, 2"),
        (lambda: train.CheckpointConfig(num_to_keep=0), "keep"),
        (lambda: train.FailureConfig(max_failures=-2), "max_failures"),
        (lambda: train.RunConfig(worker_runtime_env={"java_jars": ["x"]}), "only 'env_vars'"),
        (lambda: train.DataParallelTrainer(lambda a, b: None), "no argument or one"),
    ],
)
def test_a_bad_or_unsupported_option_fails_where_it_is_written(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def token():
    return "hf_" + "".join(["a1"] * 17)


def capturing(value):
    return lambda: value


def with_global(value):
    return eval("lambda: HUB", {"HUB": value})


@pytest.mark.parametrize(
    "make",
    [
        capturing,
        with_global,
        lambda value: capturing(with_global({"headers": [f"Bearer {value}"]})),
        lambda value: capturing(argparse.Namespace(hub=value.encode())),
        lambda value: capturing(type("Settings", (), {"hub": value})),
        lambda value: lambda *, hub=value: None,
        lambda value: functools.partial(capturing(None), value),
    ],
)
def test_a_token_that_a_function_captures_is_refused(make):
    with pytest.raises(SpecError, match=r"captures .* holds a token") as raised:
        pickling.dumps(train_loop_per_worker=make(token()))
    assert token() not in str(raised.value)


def test_captured_data_and_a_token_that_is_not_pickled_are_accepted():
    class Client:
        def __getstate__(self):
            return {}

    client = Client()
    client.token = token()
    assert token().encode() not in pickling.dumps(loop=capturing(client))
    for value in ([token()] * 2000, "word " * 2000 + token(), ["hf_hub", "sk-learn", "ftp://guest:guest@host"]):
        assert pickle.loads(pickling.dumps(loop=capturing(value)))[0]() == value
