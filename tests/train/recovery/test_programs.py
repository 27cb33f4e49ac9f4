"""Other shapes of program. Each either recovers live, or restarts and says why; none gives another result."""

import os
import re
import shutil
import signal
import textwrap
from pathlib import Path

import pytest
import torch

import fleet
import fleet.data
from fleet import train
from fleet.train.torch import Recoverable, TorchTrainer, prepare_model
from tests.harness import Gate, cli, log_of, reported, run, until
from tests.train.recovery import helpers
from tests.train.recovery.helpers import replacements
from tests.train.recovery.scripts import PLAIN_LOOP, assert_live, assert_restarted, calm_and_killed, source

LIVE = {
    "batches from the global stream": """
        training = Recoverable(model=model, optimizer=optimizer)
        def step(inputs, plain=step):
            return plain(inputs.mul_(2))

        for number in range(training.step, 10):
            for group in optimizer.param_groups:
                group["lr"] = 0.01 / (1 + number)
            train.report({"loss": training.run(step, torch.randn(4, 8))})
        end(model)
    """,
    "epochs of a loader that is not named": """
        loader = prepare_data_loader(DataLoader(data, 4, shuffle=True))
        training = Recoverable(model=model, optimizer=optimizer)
        for epoch in range(training.step // len(loader), 4):
            loader.sampler.set_epoch(epoch)
            for (inputs,) in loader:
                train.report({"epoch": epoch, "loss": training.run(step, inputs)})
        end(model)
    """,
    "a sampler whose division is found by comparing ranks": """
        sampler = torch.utils.data.SubsetRandomSampler(range(RANK * 8, RANK * 8 + 16))
        loader = prepare_data_loader(DataLoader(data, 4, sampler=sampler))
        training = Recoverable(model=model, optimizer=optimizer, loader=loader)
        while training.step < 12:
            for (inputs,) in loader:
                train.report({"loss": training.run(step, inputs)})
        end(model)
    """,
    "a message between two of the ranks after each step": """
        training = Recoverable(model=model, optimizer=optimizer)
        while training.step < 10:
            loss = training.run(step, torch.randn(4, 8)).detach()
            if RANK < 2:
                (dist.send if RANK else dist.recv)(loss, 1 - RANK)
            train.report({"loss": loss})
        end(model)
    """,
    "gradients that accumulate from one run to the next": """
        def part(inputs, is_last):
            with contextlib.nullcontext() if is_last else model.no_sync():
                (loss := (model(inputs) - inputs).square().mean()).backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()
            fault(training.step)
            return loss

        training = Recoverable(model=model, optimizer=optimizer)
        while training.step < 12:
            train.report({"loss": training.run(part, batch(training.step), training.step % 4 == 3)})
        end(model)
    """,
    "two optimizers, a teacher and plain values": """
        critic = prepare_model(network())
        second = torch.optim.SGD(critic.parameters(), 0.01, 0.9)
        teacher = copy.deepcopy(model.module).requires_grad_(False)

        def both(inputs):
            second.zero_grad()
            critic(model.module(inputs).detach()).mean().backward()
            second.step()
            fault(training.step)
            loss = step(inputs + teacher(inputs) * dice.random())
            for slow, fast in zip(teacher.parameters(), model.parameters()):
                slow.data.lerp_(fast.data, 0.1)
            return loss

        dice = random.Random(RANK)
        others = {"critic": critic, "second": second, "teacher": teacher, "dice": dice, "best": 9.0}
        training = Recoverable(model=model, optimizer=optimizer, **others)
        while training.step < 10:
            loss = training.run(both, batch(training.step)).item()
            training.values["best"] = min(training.values["best"], loss)
            train.report({"loss": loss, "best": training.values["best"]})
        end(model, critic, teacher)
    """,
    "gradients that are views of buckets, and frozen layers": """
        net = network()
        net[2].requires_grad_(False)
        model = prepare_model(net, parallel_strategy_kwargs={"gradient_as_bucket_view": True, "bucket_cap_mb": 0.002})
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
    """
    + textwrap.indent(textwrap.dedent(PLAIN_LOOP), " " * 8),
}
RESTARTS = {
    "is sharded": """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        torch.manual_seed(0)
        model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.Adam(model.parameters())
    """,
    "process groups of its own": "pair = dist.new_group([0, 1])",
    "a communication hook": """
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
        model.register_comm_hook(None, allreduce_hook)
    """,
    "makes a torch.distributed call before its first step": "dist.broadcast(seed := torch.tensor(RANK), 0)",
    "FLEET_LIVE_RECOVERY=0": "os.environ['FLEET_LIVE_RECOVERY'] = '0'",
    "more than one Recoverable": "Recoverable(model=model)",
    "change them only inside Recoverable.run": """
        def batch(number, plain=batch):
            with torch.no_grad():
                model.module[0].weight.mul_(0.99)
            return plain(number)
    """,
    "weights are not the ones": """
        def batch(number, plain=batch):
            model.module[2].weight.data[-1, -1] += 0.01  # Outside the sample that each step's record has.
            return plain(number)
    """,
    "has no position": """
        loader = prepare_data_loader(DataLoader(data, 1, num_workers=1, in_order=False, generator=torch.Generator()))
        batches = (each for _ in itertools.count() for each in loader)

        def batch(number, plain=batch):
            next(batches)
            return plain(number)
    """,
    "changes or uses up its arguments": """
        def batch(number, plain=batch):
            yield plain(number)

        def step(inputs, plain=step):
            return plain(next(inputs))
    """,
    "came to another batch": """
        calls = itertools.count()

        def batch(number, plain=batch):
            return plain(number if ATTEMPT > 1 else next(calls))
    """,
    "fetches batches": """
        loader = prepare_data_loader(DataLoader(data, 1))
        batches = (each for _ in itertools.count() for each in loader)

        def step(_, plain=step):
            return plain(next(batches)[0])
    """,
}


@pytest.mark.parametrize("name", LIVE)
def test_the_program_recovers_live(cluster, name):
    assert_live(calm_and_killed(source(LIVE[name]), "0@6"))


OWN_SHARES = """
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(data.tensors[0][RANK * 8 :][: (20, 12, 16)[RANK]])

    def fault(step, where="step"):
        marker = Path(os.environ["GATES"], f"{os.environ['FLEET_JOB_ID']}.{step}")
        if f"{RANK}@{step}:{where}" in os.getenv("FAULTS", "").split() and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    loader = prepare_data_loader(DataLoader(Stream(), 4))
    training = Recoverable(model=model, optimizer=optimizer, loader=loader)
    while training.step < 30:
        for inputs in loader:
            train.report({"loss": training.run(step, inputs)})
            fault(training.step, "between")
    end(model)
"""


def test_ranks_with_unequal_shares_of_their_own_stay_in_step_through_replacements(cluster):
    """An epoch is five steps. Ranks 1 and 2 repeat batches at its end, and wait to hear whether rank 0 has more."""
    faults = "1@0:step 0@1:step 1@4:step 0@5:step 0@9:between 0@15:between 1@20:between 2@22:step 1@28:between"
    options = {"workers": 3, "placement": "SPREAD", "cpus_per_worker": 0.5}
    calm = run(source(OWN_SHARES), **options)
    killed = run(source(OWN_SHARES), **options, max_failures=9, env={"FAULTS": faults})
    assert (len(killed.status()["attempts"]), len(replacements(killed))) == (1, 9), log_of(killed)
    assert [reported(killed, rank) for rank in range(3)] == [reported(calm, rank) for rank in range(3)]


@pytest.mark.parametrize("reason", RESTARTS)
def test_where_a_rank_cannot_be_replaced_the_attempt_restarts_and_the_log_says_why(cluster, reason):
    assert_restarted(calm_and_killed(source(RESTARTS[reason], PLAIN_LOOP), "1@6", workers=2), reason)


def test_a_rank_and_its_buddy_are_too_many(cluster):
    job = helpers.start(4, [(0, 10, "forward", "kill"), (2, 10, "forward", "kill")], max_failures=1)
    assert len(helpers.finish(job).status()["attempts"]) == 2
    assert "too many ranks were lost at once" in log_of(job)
    assert helpers.values(helpers.rows(job)) == helpers.values(helpers.undisturbed(4))


@pytest.mark.parametrize("ranks", ["RANK == 1", "True"])
def test_a_bug_spends_max_failures_and_ends_the_job_with_its_traceback(cluster, ranks):
    bug = f"""
        def step(inputs, plain=step):
            if training.step == 6 and {ranks}:
                raise KeyError("a bug")
            return plain(inputs)
    """
    status = run(source(bug, PLAIN_LOOP), "failed", workers=2, max_failures=2).status()
    assert (status["failures"], status["error"]["type"]) == (3, "KeyError")
    assert "in step" in status["error"]["traceback"]


def test_a_failure_after_the_last_step_restarts_from_the_checkpoint(cluster):
    tail = "if (RANK, ATTEMPT) == (0, 1):\n    raise KeyError('late')"
    job = run(source(PLAIN_LOOP, tail), workers=2, max_failures=1)
    first, _ = job.status()["attempts"]
    assert first["error"]["type"] == "KeyError"


def test_a_job_is_paused_after_a_replacement_and_still_ends_as_an_undisturbed_one(cluster):
    job = helpers.start(2, [(0, 3, "forward", "kill"), (1, 10, "forward", "wait"), (0, 18, "fetch", "kill")])
    helpers.reached(job, 1)
    job.pause()
    until(lambda: "stopping" in job.status()["reason"])
    Gate.open("on")
    until(lambda: job.status()["state"] == "paused")
    job.resume()
    ends = [
        {rank: each[-1][2] for rank, each in found.items()}
        for found in (helpers.rows(helpers.finish(job)), helpers.undisturbed(2))
    ]
    assert ends[0] == ends[1]
    assert (len(job.status()["attempts"]), len(replacements(job))) == (2, 2), log_of(job)


def train_on_dataset(config):
    rank = train.get_context().get_world_rank()
    torch.manual_seed(rank)
    model = prepare_model(torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)))
    optimizer = torch.optim.Adam(model.parameters())

    def step(ids):
        optimizer.zero_grad()
        (loss := model(ids.float().view(-1, 1) / 50).square().mean()).backward()
        optimizer.step()
        marker = Path(config["gates"], f"fault{training.step}")
        if (rank, training.step) in config["faults"] and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return loss.item()

    training = Recoverable(model=model, optimizer=optimizer)
    for _ in range(training.step // 6, 3):
        for batch in train.get_dataset_shard("train").iter_torch_batches(batch_size=4):
            train.report({"loss": training.run(step, batch["id"]), "ids": batch["id"].tolist()})
    return training.step


def test_a_trainers_dataset_goes_on_from_the_lost_ranks_place(cluster):
    def fit(faults):
        return TorchTrainer(
            train_on_dataset,
            train_loop_config={"faults": faults, "gates": str(Gate.folder())},
            scaling_config=train.ScalingConfig(2),
            run_config=train.RunConfig(failure_config=train.FailureConfig(len(faults))),
            datasets={"train": fleet.data.range(48).random_shuffle(seed=1)},
        ).fit()

    calm, killed = fit([]), fit([(0, 3), (0, 6), (0, 7), (1, 14)])
    assert killed.metrics_history == calm.metrics_history
    assert (killed.return_value, len(calm.metrics_history)) == (18, 18)
    job = fleet.get_job(killed.path.rpartition("/")[2])
    assert (len(job.status()["attempts"]), len(replacements(job))) == (1, 4), log_of(job)


def test_the_example_prints_the_same_with_kills_as_without(cluster):
    example = shutil.copy(Path(__file__).parents[3] / "examples/live_recovery.py", ".")
    options = ("run", "--workers", 3, "--max-failures", 2, example, "--epochs", 5)
    calm, killed = cli(*options), cli(*options, "--kill-at", 40, 90)
    assert re.findall("accuracy 0.9.*", killed.stdout) == re.findall("accuracy 0.9.*", calm.stdout) != []
    assert (killed.stderr + killed.stdout).count("has its state from its peers") == 2


def test_outside_a_job_it_only_counts_steps():
    training = Recoverable(model=torch.nn.Linear(1, 1), best=1.0)
    assert (training.run(lambda a, function: a + function, 1, function=2), training.call(int, "4")) == (3, 4)
    assert (training.step, training.values) == (1, {"best": 1.0})
    with pytest.raises(TypeError, match="through prepare_data_loader"):
        Recoverable(loader=torch.utils.data.DataLoader([1]))
    with pytest.raises(TypeError, match="counts the steps itself"):
        Recoverable(step=3)
