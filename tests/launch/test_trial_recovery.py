"""A Trial's rank is replaced with no change to its code, and the trial ends as an undisturbed one does."""

import json
import textwrap

import pytest
import torch

import fleet
from tests.harness import log_of, reported
from tests.launch.trials import experiment, finished, weights, write
from tests.train.recovery.helpers import replacements

TRIAL = """
    def fault(point, batch):
        for number, wanted in enumerate(json.loads(os.getenv("FAULTS", "[]"))):
            marker = Path(os.environ["GATES"], f"{os.environ['FLEET_JOB_ID']}.{number}")
            if wanted == [RANK, batch, point] and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)

    class Counting(pytorch.PyTorchCallback):
        def __init__(self, context):
            self.context, self.ended = context, []

        def on_training_epoch_end(self, epoch_idx):
            self.ended.append(epoch_idx)

        def on_checkpoint_save_start(self, checkpoint):
            fault("save", self.context.current_train_batch())

        def state_dict(self):
            return {"ended": self.ended}

        def load_state_dict(self, state):
            self.ended = state["ended"]

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(records(45))

    class Trial(Base):
        def __init__(self, context):
            super().__init__(context)
            decay = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
            context.wrap_lr_scheduler(decay, pytorch.LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP)
            self.sizes = context.wrap_reducer(sum, "seen", for_validation=False)
            self.offset = context.distributed.broadcast(0.01 + RANK)
            self.counting = Counting(context)

        def build(self):
            return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))

        def build_callbacks(self):
            return {"counting": self.counting}

        def build_training_data_loader(self):
            if self.context.get_hparams().get("stream"):
                return pytorch.DataLoader(Stream(), self.context.get_per_slot_batch_size())
            return super().build_training_data_loader()

        def train_batch(self, batch, epoch_idx, batch_idx):
            self.sizes.update(batch[2].sum().item())
            fault("before", batch_idx)
            result = super().train_batch((batch[0] + self.offset, batch[1]), epoch_idx, batch_idx)
            fault("after", batch_idx)
            return result

        def evaluate_batch(self, batch):
            fault("validation", self.context.current_train_batch())
            return {"loss": self.loss(batch), "epochs_ended": len(self.counting.ended)}
"""
FAULTS = [[0, 1, "after"], [2, 4, "before"], [0, 8, "validation"], [1, 12, "save"], [0, 15, "after"]]
PERIODS = {"scheduling_unit": 6, "min_validation_period": {"batches": 8}, "min_checkpoint_period": {"batches": 12}}


@pytest.mark.parametrize("stream", [False, True])
def test_a_trial_loses_no_step_and_no_metric_to_killed_ranks(cluster, stream):
    write(TRIAL)
    hparams = {"global_batch_size": 9, "count": 45, "stream": stream}
    options = {"hparams": hparams, "optimizations": {"aggregation_frequency": 2}, **PERIODS}
    calm = finished(experiment(3, 20, **options))
    killed = finished(experiment(3, 20, **options, max_restarts=5, env={"FAULTS": json.dumps(FAULTS)}))
    assert len(killed.status()["attempts"]) == 1, log_of(killed)
    assert [each["rank"] for each in replacements(killed)] == [rank for rank, *_ in FAULTS]
    assert torch.equal(weights(killed), weights(calm))
    assert [reported(killed, rank) for rank in range(3)] == [reported(calm, rank) for rank in range(3)]
    assert len(killed.checkpoints()) == len(calm.checkpoints())


SHUFFLED_VALIDATION = """
    import random

    class Shuffled(torch.utils.data.IterableDataset):
        passes = 0

        def __iter__(self):
            rows = list(records(21))
            if os.getenv("COUNTS"):
                self.passes += 1
            else:
                random.shuffle(rows)
            return iter(rows)

    class Mean(nn.Module):
        total = count = 0

        def forward(self, value):
            self.total, self.count = self.total + value, self.count + 1

    class Averaging(pytorch.MetricReducer):
        def __init__(self, mean):
            self.mean = mean

        def reset(self):
            self.mean.total = self.mean.count = 0

        def per_slot_reduce(self):
            return self.mean.total / self.mean.count

        def cross_slot_reduce(self, means):
            return sum(means)

    class Trial(Trial):
        def __init__(self, context):
            super().__init__(context)
            self.mean = Mean()
            context.wrap_reducer(Averaging(self.mean), "mean", for_validation=False)

        def build_validation_data_loader(self):
            return pytorch.DataLoader(Shuffled(), 4)

        def train_batch(self, batch, epoch_idx, batch_idx):
            self.mean(batch[0].sum().item())
            return super().train_batch(batch, epoch_idx, batch_idx)
"""


def test_a_shuffled_validation_stream_and_a_metrics_module_outlast_replacements(cluster):
    write(textwrap.dedent(TRIAL) + textwrap.dedent(SHUFFLED_VALIDATION))
    options = {"hparams": {"global_batch_size": 8, "count": 32}, **PERIODS}
    faults = {"FAULTS": json.dumps([[1, 10, "after"], [0, 16, "validation"]])}
    calm, killed = (
        finished(experiment(2, 24, **options)),
        finished(experiment(2, 24, **options, max_restarts=2, env=faults)),
    )
    assert (len(killed.status()["attempts"]), len(replacements(killed))) == (1, 2), log_of(killed)
    assert reported(killed, 0) == reported(calm, 0)
    late = {"FAULTS": json.dumps([[1, 18, "after"]]), "COUNTS": "1"}
    counting = finished(experiment(2, 20, **options, max_restarts=1, env=late))
    assert "Shuffled keeps state of its own" in log_of(counting)


def test_a_sweep_sees_each_result_of_a_trial_whose_rank_0_is_replaced_once(cluster):
    write(TRIAL)
    searcher = {"name": "async_halving", "max_trials": 1, "num_rungs": 2, "divisor": 2}
    faults = {"FAULTS": json.dumps([[0, 8, "before"], [0, 12, "before"]])}
    hparams = {"global_batch_size": 8, "count": 32}
    sweep = finished(experiment(2, 16, hparams, searcher, max_restarts=2, env=faults, **PERIODS))
    (result,) = sweep.result()
    assert [row["training_iteration"] for row in result.metrics_history] == [1, 2, 3, 4]
    assert [row["batches"] for row in result.metrics_history] == [6, 8, 12, 16]
    trial = fleet.get_job(sweep.trials()[0]["id"])
    assert len(replacements(trial)) == 2
    assert not any(attempt["error"] for attempt in trial.status()["attempts"]), log_of(trial)


def test_a_trials_own_bug_ends_it_after_as_many_attempts_as_ever(cluster):
    write("""
        class Trial(Base):
            def train_batch(self, batch, epoch_idx, batch_idx):
                assert (RANK, batch_idx) != (1, 3), "a bug"
                return super().train_batch(batch, epoch_idx, batch_idx)
    """)
    status = finished(experiment(2, 8, max_restarts=2), "failed").status()
    assert (len(status["attempts"]), status["failures"]) == (3, 3)
    assert "a bug" in status["error"]["traceback"]
