"""save_state and load_state."""

import json
import os
import random
import signal
import threading
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import fleet
from fleet import train
from fleet.train import Session
from fleet.train.torch import TorchTrainer, load_state, prepare_data_loader, prepare_model, save_state
from tests.train.helpers import by_rank, finished, rank, report_files, trainer


def saved(name="saved", **state):
    """A checkpoint of `state`, made in this process."""
    with Session(lambda: save_state({}, **state)) as session:
        session.run()
        return train.Checkpoint(session.get_next().checkpoint.to_directory(name))


def network():
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.ReLU(), nn.Dropout(0.3), nn.Linear(7, 3))


def distributed(strategy):
    model = network()
    if strategy == "fully_shard":
        mesh = torch.distributed.init_device_mesh("cpu", [train.get_context().get_world_size()])
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)
    options = {"use_orig_params": True} if strategy == "fsdp with original parameters" else {}
    return prepare_model(model, parallel_strategy=strategy.split()[0], parallel_strategy_kwargs=options)


def take_step(model, optimizer, inputs=None):
    model(torch.randn(4, 5) if inputs is None else inputs).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def whole(model, optimizer):
    """Unsharded, by torch's own means, as plain lists."""
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    moments = {f"{name}/{key}": value for name, entry in state["state"].items() for key, value in entry.items()}
    return {name: tensor.tolist() for name, tensor in {**weights, **moments}.items()}


def draws():
    return [torch.rand(1).item(), numpy.random.rand(), random.random()]


def seed(number):
    torch.manual_seed(number)
    numpy.random.seed(number)
    random.seed(number)


def training(config):
    seed(rank())
    model = distributed(config["strategy"])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20)
    loader = prepare_data_loader(DataLoader(TensorDataset(torch.arange(120.0).sin().view(24, 5)), 4, shuffle=True))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    start = load_state(**state, epoch=0)["epoch"]
    for epoch in range(start, 4):
        loader.sampler.set_epoch(epoch)
        for (inputs,) in loader:
            take_step(model, optimizer, inputs + numpy.random.rand() * random.random())
            scheduler.step()
            if config["die"] and (epoch, rank(), os.environ["FLEET_ATTEMPT"]) == (2, 1, "1"):
                os.kill(os.getpid(), signal.SIGKILL)
        save_state({"epoch": epoch}, **state, epoch=epoch + 1)
    train.log(whole(model, optimizer))
    return start


@pytest.mark.parametrize(("strategy", "workers"), [("ddp", 2), ("ddp", 4), ("fsdp", 2), ("fully_shard", 3)])
def test_a_killed_run_resumes_to_the_very_weights_of_an_undisturbed_one(cluster, strategy, workers):
    calm, killed = (
        trainer(
            training,
            workers,
            kind=TorchTrainer,
            spread=True,
            config={"strategy": strategy, "die": die},
            failure_config=train.FailureConfig(max_failures=int(die)),
        ).submit()
        for die in (False, True)
    )
    assert by_rank(finished(killed), "log") == by_rank(finished(calm), "log")
    assert (calm.result().return_value, killed.result().return_value) == (0, 2)
    assert killed.result().metrics_history == [{"epoch": epoch} for epoch in range(4)]
    assert [attempt["checkpoint_read"] for attempt in killed.status()["attempts"]] == [False, True]
    assert killed.status()["warnings"] == []


def train_then_save(config):
    model = distributed(config["strategy"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    for _ in range(2):
        take_step(model, optimizer)
    with torch.no_grad():
        model(torch.randn(4, 5))  # As an evaluation does, this leaves some parameters unsharded.
    save_state({}, adam=optimizer, model=model, step=2)
    return whole(model, optimizer)


def load_then_train(config):
    model = distributed(config["strategy"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
    assert load_state(adam=optimizer, model=model) == {"step": 2}
    assert optimizer.param_groups[0]["lr"] == 0.05
    loaded = whole(model, optimizer)
    take_step(model, optimizer)
    assert whole(model, optimizer)["0.weight/step"] == 3
    return loaded


@pytest.mark.parametrize(
    ("strategy", "others"),
    [
        ("fsdp", [("fsdp", 2), ("fsdp with original parameters", 2), ("fsdp", 1)]),
        ("fully_shard", [("fully_shard", 2), ("ddp", 2), ("fully_shard", 1)]),
    ],
    ids=["fsdp", "fully_shard"],
)
def test_state_sharded_over_four_ranks_loads_equal_on_two_and_on_one(cluster, strategy, others):
    job = finished(trainer(train_then_save, 4, kind=TorchTrainer, config={"strategy": strategy}).submit())
    result = job.result()
    assert sum(name.endswith(".distcp") for name in job.checkpoints()[0]["files"]) == 4
    for other, workers in others:
        loading = trainer(
            load_then_train, workers, kind=TorchTrainer, config={"strategy": other}, start=result.checkpoint
        )
        assert loading.fit().return_value == result.return_value

    model = network()
    assert load_state(result.checkpoint, model=model) == {"step": 2}
    assert {name: tensor.tolist() for name, tensor in model.state_dict().items()}.items() < result.return_value.items()


@pytest.mark.parametrize("alike", [False, True])
def test_ranks_keep_their_own_streams_and_values_and_new_ranks_differ_only_if_seeded_to(cluster, alike):
    def loop():
        seed(0 if alike else rank())
        if not (values := load_state()):
            draws()
            save_state({}, owner=rank())
        train.log({"draws": draws(), **values})
        torch.distributed.barrier()  # Gloo fails a rank that is still connecting when its peer exits.

    first = finished(trainer(loop, 2, kind=TorchTrainer).submit())
    second = finished(trainer(loop, 4, kind=TorchTrainer, start=first.result().checkpoint).submit())
    before, after = ([only for (only,) in by_rank(job, "log")] for job in (first, second))
    assert [log["owner"] for log in after] == [0, 1, 0, 0]
    assert [log["draws"] for log in after[:2]] == [log["draws"] for log in before]
    assert len({number for log in after for number in log["draws"]}) == (3 if alike else 12)


def test_a_rank_is_told_that_it_cannot_load_the_share_that_it_has_just_saved(cluster):
    with pytest.raises(train.WorkerGroupError, match="only its own share"):
        trainer(lambda: save_state({}, step=1) or load_state(), 2, kind=TorchTrainer).fit()


def test_with_nothing_to_resume_the_defaults_come_back_and_nothing_changes():
    model = network()
    optimizer, before = torch.optim.Adam(model.parameters()), torch.get_rng_state()
    with Session(lambda: load_state(model=model, optimizer=optimizer, step=0)) as session:
        assert session.run() == {"step": 0}
    assert load_state(model=model) == {}
    assert not optimizer.state
    assert torch.equal(torch.get_rng_state(), before)


class Tally:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_objects_get_back_keys_that_they_did_not_have_and_plain_values_keep_their_types():
    values = {"step": 3, "best": float("inf"), "seen": {1: (2, "x")}, "none": None, "empty": {}, "path": Path("a")}
    checkpoint = saved(tally=Tally(counts={7: torch.ones(2)}, names=["a"]), mean=torch.tensor([1.5]), **values)
    tally = Tally()
    loaded = load_state(checkpoint.path, tally=tally, step=0, added_since=9)
    assert loaded == {**values, "mean": torch.tensor([1.5]), "added_since": 9}
    assert (tally.state["counts"][7].tolist(), tally.state["names"]) == ([1, 1], ["a"])


def test_generators_lone_parameters_and_lazy_tied_or_empty_modules_are_restored_in_place():
    def build(number):
        torch.manual_seed(number)
        tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).to(torch.bfloat16))
        tied[1].weight = tied[0].weight
        scale, generator = nn.Parameter(torch.rand(1)), torch.Generator().manual_seed(number)
        return {"tied": tied, "lazy": nn.LazyLinear(2), "loss": nn.MSELoss(), "scale": scale, "generator": generator}

    old, new = build(1), build(2)
    old["lazy"](torch.ones(3))
    assert load_state(saved(**old), **new) == {}
    for name in ("tied", "lazy"):
        torch.testing.assert_close(new[name].state_dict(), old[name].state_dict(), rtol=0, atol=0)
    assert new["scale"] == old["scale"]
    assert torch.equal(new["generator"].get_state(), old["generator"].get_state())


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.SGD])
def test_an_optimizer_over_two_models_and_unused_parameters_goes_on_as_if_never_saved(kind, steps):
    def build(number):
        torch.manual_seed(number)
        body, head, spare = nn.Linear(5, 4), nn.Linear(4, 2), nn.Parameter(torch.ones(3))
        return {"body": body, "head": head, "optimizer": kind([*head.parameters(), spare, *body.parameters()], lr=0.1)}

    def advance(state, count):
        def loss():
            state["optimizer"].zero_grad()
            value = state["head"](state["body"](torch.eye(5)).tanh()).sub(3).pow(4).mean()
            value.backward()
            return value

        for _ in range(count):
            state["optimizer"].step(loss)
        return state["body"].weight.tolist()

    expected, old, new = advance(build(1), steps + 2), build(1), build(2)
    advance(old, steps)
    load_state(saved(**old), **new)
    assert advance(old, 2) == advance(new, 2) == expected


def test_random_streams_are_restored_unless_declined():
    checkpoint, expected = saved(), draws()
    load_state(checkpoint, restore_rng=False)
    assert not set(draws()) & set(expected)
    load_state(checkpoint)
    assert draws() == expected


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_own_loader_reads_the_model_under_its_unwrapped_names():
    model, state = network(), {"model": network().state_dict()}
    dcp.load(state, checkpoint_id=saved(model=torch.compile(model, backend="eager")).path)
    torch.testing.assert_close(state["model"], model.state_dict(), rtol=0, atol=0)


def test_saving_neither_copies_files_nor_syncs_them_nor_warns(monkeypatch, recwarn):
    monkeypatch.delattr("shutil.copyfile")
    monkeypatch.setattr("os.fsync", lambda _: pytest.fail("synced"))
    model = network()
    with Session(lambda: save_state({"loss": 1}, model=model, checkpoint_dir_name="last")) as session:
        session.run()
        result, expected = session.get_next(), model[0].weight.clone()
        nn.init.zeros_(model[0].weight)
        load_state(result.checkpoint, model=model)
    assert result.metrics == {"loss": 1}
    assert torch.equal(model[0].weight, expected)
    assert [str(warning.message) for warning in recwarn] == []


def test_a_state_of_the_first_format_always_opens():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    values = load_state(Path(__file__).with_name("state_v1"), model=model, optimizer=optimizer)
    assert (values, model.weight.tolist()) == ({"step": 7}, [[1, 2]])
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[3, 4]]


def test_a_newer_format_is_refused_by_name():
    checkpoint = saved(step=1)
    index = Path(checkpoint.path, "fleet_state.json")
    index.write_text(json.dumps({**json.loads(index.read_text()), "version": 2}))
    with pytest.raises(fleet.FleetError, match="format version 2, and this Fleet reads version 1"):
        load_state(checkpoint)


def test_a_checkpoint_that_save_state_did_not_make_is_named_as_such():
    session = Session(lambda: report_files({}, {"model.pt": 1}) or load_state())
    with session, pytest.raises(fleet.FleetError, match="not made by save_state"):
        session.run()


def test_loading_into_something_else_says_what_differs():
    model = nn.Linear(2, 2)
    checkpoint = saved(model=model, optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match=r"no module named 'net'; it has model \(module\), optimizer"):
        load_state(checkpoint, net=model)
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        load_state(checkpoint, model=nn.Linear(3, 2))
    with pytest.raises(ValueError, match=r"model\.bias differs"):
        load_state(checkpoint, model=model, optimizer=torch.optim.SGD([model.weight]))
    with pytest.raises(ValueError, match="different number of parameter groups"):
        load_state(checkpoint, model=model, optimizer=torch.optim.SGD([{"params": [p]} for p in model.parameters()]))


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"notes": {"lock": threading.Lock()}}, r"cannot save notes -> \['lock'\]"),
        ({"models": [nn.ReLU()]}, "pass each under a name of its own"),
        ({"complete": True}, "takes no 'complete'"),
    ],
)
def test_what_cannot_be_saved_is_named_and_nothing_is_reported(state, words):
    with Session(lambda: save_state({}, **state)) as session:
        with pytest.raises(TypeError, match=words):
            session.run()
        assert session.poll() is None


def test_the_index_is_read_once_however_many_objects_are_loaded(monkeypatch):
    checkpoint, reads = saved(first=network(), second=network()), []
    read = dcp.FileSystemReader.read_metadata
    monkeypatch.setattr(dcp.FileSystemReader, "read_metadata", lambda self: reads.append(self) or read(self))
    load_state(checkpoint, first=network(), second=network())
    assert len(reads) == 1
