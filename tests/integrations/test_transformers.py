# ruff: noqa: F811
"""Transformers scripts with nothing added but the callback, and Ray Train's programs."""

import inspect
import shutil
from pathlib import Path

import numpy
import pytest
import torch
import transformers

import fleet
import fleet.data
from fleet import train
from fleet.train.huggingface.transformers import FleetTrainReportCallback, RayTrainReportCallback, prepare_trainer
from fleet.train.torch import TorchTrainer
from tests.harness import log_of
from tests.integrations.frameworks import _nodes, finish, kill_at, logged, nodes, pause_at, submit, weights  # noqa: F401

PRELOAD = ["transformers.Trainer", "transformers.GPT2LMHeadModel"]


def tiny(on_step=lambda step: None, data=None, callbacks=(), **arguments):
    """A Trainer of a small GPT-2 with dropout. On two ranks an epoch has four steps."""

    class Steps(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            on_step(state.global_step + 1)

    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))]
    defaults = {"per_device_train_batch_size": 2, "learning_rate": 0.01, "logging_steps": 1, "disable_tqdm": True}
    return transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        transformers.TrainingArguments("out", **{**defaults, **arguments}),
        **(data or {"train_dataset": rows, "eval_dataset": rows[:4]}),
        callbacks=[Steps(), *callbacks],
    )


def program(arguments):
    return f"""
import tempfile, transformers
from fleet.train.huggingface.transformers import FleetTrainReportCallback
{inspect.getsource(tiny)}
os.chdir(tempfile.mkdtemp())  # No rank sees another's files, nor an earlier attempt's.
trainer = tiny(at_step, callbacks=[FleetTrainReportCallback()], {arguments})
trainer.train()
train.log({{"weights": digest(trainer.model)}})
"""


def test_distilgpt2_is_killed_while_it_is_fine_tuned_and_ends_as_if_undisturbed(nodes):
    transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")  # The ranks find it in the cache.
    example = (Path(__file__).parents[2] / "examples/finetune_gpt2.py").read_text()
    source = example.replace(
        "trainer.train()\n",
        """class Steps(transformers.TrainerCallback):
    def on_optimizer_step(self, args, state, control, **_):
        at_step(state.global_step + 1)
trainer.add_callback(Steps())
trainer.train()
train.log({"weights": digest(model)})
""",
    )
    job = submit(source, [4], preload=PRELOAD, max_failures=1)
    kill_at(job, 4, checkpoints=1)
    assert weights(job) == weights(submit(source, preload=PRELOAD))
    assert logged(job, "did", attempt=2) == [4, 5, 6]
    first, last = job.result().metrics_history
    assert last["eval_loss"] < first["eval_loss"]
    transformers.AutoModelForCausalLM.from_pretrained(Path(job.result().checkpoint.path, "checkpoint"))


def test_ranks_that_share_no_folder_resume_with_their_own_random_streams(nodes):
    source = program("max_steps=10, save_steps=3, eval_strategy='steps', eval_steps=2")
    job = submit(source, [8], preload=PRELOAD, placement="STRICT_SPREAD", max_failures=1)
    kill_at(job, 8, checkpoints=2)
    assert weights(job) == weights(submit(source, preload=PRELOAD))
    assert logged(job, "did", attempt=2) == [7, 8, 9, 10]
    result = job.result()
    assert [each["step"] for each in result.metrics_history] == [2, 3, 4, 6, 8, 9, 10]
    assert {"loss", "eval_loss"} <= result.metrics.keys()
    assert len(logged(job, "train_loss")) == 1
    saved = {path.name for path in Path(result.checkpoint.path, "checkpoint").iterdir()}
    assert {"model.safetensors", "optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"} <= saved
    assert "warning:" not in log_of(job)


def test_a_pause_saves_though_the_trainer_never_would_and_repeats_no_step(nodes):
    source = program("max_steps=10, save_strategy='no', eval_strategy='epoch'")
    job = submit(source, [2, 8], preload=PRELOAD)
    pause_at(job, 2)
    pause_at(job, 8, attempt=2)  # An epoch's last step.
    assert weights(job) == weights(submit(source, preload=PRELOAD))
    assert [logged(job, "did", attempt) for attempt in (1, 2, 3)] == [[1, 2], [3, 4, 5, 6, 7, 8], [9, 10]]
    assert [each["step"] for each in job.result().metrics_history] == [2, 4, 8, 10]
    assert len(logged(job, "weights")) == 1  # A paused attempt does not run what follows `train`.


def test_a_ray_program_trains_on_dataset_shards_and_sees_each_row_once_an_epoch(nodes):
    def loop():
        import os

        def crash(step):
            if step == 7 and os.environ["FLEET_ATTEMPT"] == "1":
                raise RuntimeError("crash")

        shards = {name: train.get_dataset_shard(name).iter_torch_batches(batch_size=2) for name in ("train", "eval")}
        data = {f"{name}_dataset": batches for name, batches in shards.items()}
        trainer = tiny(crash, data, [RayTrainReportCallback()], max_steps=8, save_steps=6, eval_strategy="steps")

        def note(module, args, batch):
            if module.training:
                train.log({"rows": batch["input_ids"][:, 0]})

        trainer.model.register_forward_pre_hook(note, with_kwargs=True)
        checkpoint = train.get_checkpoint()
        prepare_trainer(trainer).train(checkpoint and os.path.join(checkpoint.path, "checkpoint"))
        trainer.compute_metrics = lambda prediction: {"rows": prediction.label_ids[:, 0].tolist()}
        for name, size in (("eval", 2), ("eval", 1), ("test", 4)):
            scored = trainer.predict(train.get_dataset_shard(name).iter_torch_batches(batch_size=size))
            rows = [scored.label_ids[:, 0], scored.metrics["test_rows"]]
            train.log({"scored": [*rows, len(scored.predictions)], "test_loss": scored.metrics["test_loss"]})

    tokens = [numpy.full(8, number) for number in range(16)]
    rows = fleet.data.from_items([{"input_ids": row, "labels": row} for row in tokens])
    job = TorchTrainer(
        loop,
        scaling_config=train.ScalingConfig(2),
        run_config=train.RunConfig(failure_config=train.FailureConfig(1), worker_runtime_env={"preload": PRELOAD}),
        datasets={"train": rows, "eval": rows.limit(9), "test": rows.limit(1)},
    ).submit()
    assert finish(job).result().metrics["eval_loss"] > 0
    kept = [logged(job, "rows", 1, rank)[:6] + logged(job, "rows", 2, rank) for rank in (0, 1)]
    assert sorted(numpy.ravel(kept)) == sorted([*range(16)] * 2)
    assert logged(job, "scored", 2) == [[list(range(count)), list(range(count)), count] for count in (9, 9, 1)]
    in_pairs, singly, _ = logged(job, "test_loss", 2)
    assert in_pairs == pytest.approx(singly)


def test_ranks_that_would_each_train_alone_are_refused(nodes):
    job = submit("os.environ['ACCELERATE_USE_CPU'] = '0'" + program("max_steps=1"), preload=PRELOAD)
    assert job.wait(200) == "failed"
    assert "the job has 2 ranks, but the Trainer spans 1" in log_of(job)


def test_a_finished_training_makes_no_more_steps_and_one_that_cannot_resume_says_so(tmp_path):
    def loop(config):
        steps = []
        trainer = tiny(steps.append, callbacks=[FleetTrainReportCallback()], max_steps=3)
        transformers.Trainer.train.__wrapped__(trainer) if config else trainer.train()
        return steps

    with train.Session(loop) as first:
        assert first.run() == [1, 2, 3]
        (saved,) = (result.checkpoint for result in iter(first.poll, None) if result.checkpoint)
        checkpoint = train.Checkpoint(shutil.copytree(saved.path, tmp_path / "saved"))
    with train.Session(loop, checkpoint=checkpoint) as second:
        assert second.run() == []
    with train.Session(loop, {"own_train": True}, checkpoint=checkpoint) as third, pytest.warns(match="STARTS OVER"):
        assert third.run() == [1, 2, 3]


def test_outside_fleet_the_callback_changes_nothing():
    trainers = prepare_trainer(tiny(callbacks=[FleetTrainReportCallback()], max_steps=2)), tiny(max_steps=2)
    losses = [(transformers.set_seed(0), trainer.train().training_loss) for trainer in trainers]
    assert losses[0] == losses[1]


def test_what_a_trainer_has_reported_is_not_stored_again_among_the_outputs(nodes):
    source = program("max_steps=2, save_steps=1").replace("os.chdir(tempfile.mkdtemp())", "")
    job = submit(source + "trainer.save_model()", preload=PRELOAD, working_dir=".")
    assert job.wait(200) == "succeeded", log_of(job)
    job.download("got")
    assert Path("got/checkpoint/checkpoint/optimizer.pt").exists()
    assert Path("got/outputs/out/model.safetensors").exists()
    assert not list(Path("got/outputs/out").glob("checkpoint-*"))
