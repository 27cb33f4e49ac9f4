"""save_state takes any module or optimizer whose own state round-trips, and weights that differ by rank."""

import copy
import re
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Replicate

from fleet import train
from fleet.train import Session
from fleet.train.torch import TorchTrainer, load_state, prepare_model, save_state
from tests.train.helpers import by_rank, finished, rank, trainer


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def with_adam(model):
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.05)}


class Counting(torch.optim.SGD):
    """Has state that belongs to no parameter."""

    def step(self):
        self.state["steps"] = self.state.get("steps", 0) + 1
        self.state["scale"] = self.state.get("scale", torch.ones(())) * 0.9
        for group in self.param_groups:
            group["lr"] = float(self.state["scale"]) / 10 / self.state["steps"]
        super().step()


class Halving:
    """Wraps an optimizer, and has a state of its own form."""

    def __init__(self, inner):
        self.inner, self.count = inner, 0

    def step(self):
        self.count += 1
        self.inner.param_groups[0]["lr"] = 0.1 / self.count
        self.inner.step()

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return [self.inner.state_dict(), self.count]

    def load_state_dict(self, state):
        self.inner.load_state_dict(state[0])
        self.count = state[1]


class HalvingOptimizer(Halving, torch.optim.Optimizer):
    param_groups = property(lambda self: self.inner.param_groups)


class Versioned(nn.Sequential):
    """Gives a state that is no flat dict, through methods that a wrapper cannot call."""

    def state_dict(self):
        return {"version": 3, "layers": [layer.state_dict() for layer in self]}

    def load_state_dict(self, state):
        for layer, own in zip(self, state["layers"], strict=True):
            layer.load_state_dict(own)


def rename_keys(model):
    def rename(state, old, new):
        for key in [key for key in state if key.endswith(old)]:
            state[key.removesuffix(old) + new] = state.pop(key).t()

    model.register_state_dict_post_hook(lambda _, state, *__: rename(state, "weight", "kernel.value"))
    model.register_load_state_dict_pre_hook(lambda _, state, *__: rename(state, "kernel.value", "weight"))
    return model


def renamed():
    return with_adam(prepare_model(rename_keys(layers())))


def renamed_outside_ddp():
    return with_adam(rename_keys(prepare_model(layers())))


def frozen_layer_omitted():
    def omit(_, state, prefix, __):
        del state[f"{prefix}0.weight"], state[f"{prefix}0.bias"]

    model = layers()
    for parameter in model[0].parameters():
        nn.init.constant_(parameter, 0.1).requires_grad_(False)
    model.register_state_dict_post_hook(omit)
    return with_adam(prepare_model(model))


def own_form():
    return with_adam(prepare_model(Versioned(*layers())))


def inner_wrappers():
    model = layers()
    model[0] = torch.compile(checkpoint_wrapper(prepare_model(model[0])), backend="eager", disable=True)
    model[2] = prepare_model(nn.utils.parametrizations.weight_norm(model[2]))
    return with_adam(model)


def tied_and_listed_twice():
    model = layers()
    model[2].weight = model[0].weight
    listed = [parameter for layer in model for parameter in layer.parameters()]
    return {"model": prepare_model(model), "optimizer": torch.optim.Adam(listed, 0.05)}


def counting():
    model = prepare_model(layers())
    return {"model": model, "optimizer": Counting(model.parameters(), 0.1, momentum=0.9)}


def wrap(state, wrapper):
    return {**state, "optimizer": wrapper(state["optimizer"])}


def wrapped():
    return wrap(with_adam(prepare_model(layers())), HalvingOptimizer)


def sharded(mesh=None):
    return with_adam(fully_shard(layers(), mesh=mesh or dist.init_device_mesh("cpu", [dist.get_world_size()])))


def wrapped_and_sharded():
    return wrap(sharded(), HalvingOptimizer)


def sharded_in_a_plain_object():
    return wrap(sharded(), Halving)


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = prepare_model(layers())
    return {"model": model, "optimizer": ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.05)}


def zero_in_a_plain_object():
    return wrap(zero(), Halving)


def wrapped_zero():
    return wrap(zero(), HalvingOptimizer)


def experts():
    return with_adam(layers())


class Holder:
    """Is no module, and gives the state of one. What each rank counts beside it is no weight."""

    def __init__(self, model, copies=False):
        self.parts, self.copies, self.seen = {"model": model}, copies, torch.tensor(rank())

    def state_dict(self):
        state = self.parts["model"].state_dict()
        return {"weights": copy.deepcopy(state) if self.copies else state, "seen": self.seen}

    def load_state_dict(self, state):
        self.parts["model"].load_state_dict(state["weights"])


class Unsaved:
    """A model that is not itself passed to save_state."""

    def __init__(self, model):
        self.model, self.parameters = model, model.parameters

    def __call__(self, inputs):
        return self.model(inputs)


def holding(model, **options):
    return {
        "model": Unsaved(model),
        "holder": Holder(model, **options),
        "optimizer": torch.optim.SGD(model.parameters()),
    }


def replicas_in_a_plain_object():
    model = layers()
    model.register_buffer("own", torch.tensor(rank()))
    return holding(prepare_model(model))


def experts_in_a_plain_object():
    return holding(layers())


def copied_experts_in_a_plain_object():
    return holding(layers(), copies=True)


def optimizer_in_a_plain_object():
    return wrap(with_adam(prepare_model(layers())), Halving)


def experts_optimizer_in_a_plain_object():
    state = wrap(experts(), Halving)
    return {**state, "model": Unsaved(state["model"]), "weights": Holder(state["model"])}


def experts_of_different_shapes():
    return with_adam(nn.Sequential(nn.Linear(4, 2 + rank()), nn.Linear(2 + rank(), 4)))


def lone_parameters():
    class Scale:
        weight = nn.Parameter(torch.rand(4))
        __call__ = weight.mul
        parameters = [weight].copy

    return {"model": Scale(), "weight": Scale.weight, "optimizer": torch.optim.Adam([Scale.weight], 0.05)}


def copied_parameter_in_a_plain_object():
    class Scale:
        def __init__(self, weight):
            self.weight = weight

        def state_dict(self):
            return {"saved": self.weight.detach().clone()}

        def load_state_dict(self, state):
            self.weight.data.copy_(state["saved"])

    state = lone_parameters()
    return {**state, "weight": Scale(state["weight"]), "optimizer": torch.optim.SGD([state["weight"]])}


def grid():
    return dist.init_device_mesh("cpu", [2, dist.get_world_size() // 2], mesh_dim_names=("across", "within"))


def sharded_experts():
    return sharded(grid()["within"])


def flattened_experts():
    return with_adam(FullyShardedDataParallel(layers(), grid().get_group("within"), device_id=torch.device("cpu")))


class Drifting(nn.Module):
    """Its placements say that the ranks have replicas, and yet each has weights of its own."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(DTensor.from_local(torch.rand(4), grid(), [Replicate(), Replicate()]))

    def forward(self, inputs):
        return inputs * self.weight.to_local()


def drifting_replicas():
    return with_adam(Drifting())


def stages():
    """Four layers, divided among the ranks under their own names."""
    whole = {str(number): nn.Linear(4, 4) for number in range(4)}
    model = nn.Sequential()
    for name in list(whole)[rank() :: dist.get_world_size() if dist.is_initialized() else 1]:
        model.add_module(name, whole[name])
    return with_adam(model)


RESHARDED = [renamed, renamed_outside_ddp, frozen_layer_omitted, own_form, inner_wrappers, tied_and_listed_twice]
RESHARDED += [counting, wrapped, replicas_in_a_plain_object, optimizer_in_a_plain_object]
RESHARDED_IN_A_GROUP = [wrapped_and_sharded, sharded_in_a_plain_object, zero]
SAME_SIZE_ONLY = [zero_in_a_plain_object, wrapped_zero, experts, experts_of_different_shapes, lone_parameters]
SAME_SIZE_ONLY += [sharded_experts, flattened_experts, experts_in_a_plain_object, copied_experts_in_a_plain_object]
SAME_SIZE_ONLY += [experts_optimizer_in_a_plain_object, copied_parameter_in_a_plain_object]
CASES = [*RESHARDED, *RESHARDED_IN_A_GROUP, *SAME_SIZE_ONLY, drifting_replicas, stages]


def build(case, seed):
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):  # Of the tied weight, and of what ZeRO's module imports.
        return case()


def advance(state):
    """Two steps on inputs that are the same for every rank."""
    for _ in range(2):
        state["optimizer"].zero_grad()
        state["model"](torch.eye(4)).sub(1).square().mean().backward()
        for parameter in state["model"].parameters():
            if isinstance(parameter, DTensor):  # Under torch 2.7 and gloo, its gradient depends on the world size.
                parameter.grad = parameter.detach().sin()
        state["optimizer"].step()
    return state


def weights(state, *, whole):
    tensors = list(state["model"].parameters())
    if isinstance(tensors[0], DTensor):
        tensors = [tensor.full_tensor() if whole else tensor.to_local() for tensor in tensors]
    return [number for tensor in tensors for number in tensor.flatten().tolist()]


def named(case, state):
    things = {name: thing for name, thing in state.items() if name != "model" or isinstance(thing, nn.Module)}
    return {f"{case.__name__}_{name}": thing for name, thing in things.items()}


def outcome(case, state):
    return weights(advance(state), whole=case in RESHARDED_IN_A_GROUP)


def save_all():
    states = {case: advance(build(case, rank())) for case in CASES}
    save_state({}, **{name: thing for case in CASES for name, thing in named(case, states[case]).items()})
    held = {key: tensor.tolist() for key, tensor in states[stages]["model"].state_dict().items()}
    train.log({"held": held, **{case.__name__: outcome(case, states[case]) for case in CASES}})


def load_all():
    outcomes = {}
    for case in CASES:
        state = build(case, 100 + rank())
        try:
            load_state(**named(case, state))
        except ValueError as error:
            outcomes[case.__name__] = str(error)
        else:
            outcomes[case.__name__] = outcome(case, state)
    train.log(outcomes)
    dist.barrier()


def logs(function, size, start=None):
    job = finished(trainer(function, size, kind=TorchTrainer, start=start).submit())
    return job.result().checkpoint, [only for (only,) in by_rank(job, "log")]


def test_every_kind_resumes_exactly_at_the_same_size_and_is_resharded_or_refused_at_another(cluster):
    checkpoint, undisturbed = logs(save_all, 4)
    resumed, resized = (logs(load_all, size, checkpoint)[1] for size in (4, 2))
    for case in CASES:
        name = case.__name__
        assert [log[name] for log in resumed] == [log[name] for log in undisturbed], name
        if case in SAME_SIZE_ONLY:
            assert all(re.fullmatch(f"{name}_.* differed .* load it on 4 ranks", str(log[name])) for log in resized), (
                name
            )
        elif case in RESHARDED + RESHARDED_IN_A_GROUP:
            assert [log[name] for log in resized] == [pytest.approx(undisturbed[0][name], abs=1e-5)] * 2, name
        else:
            assert [type(log[name]) for log in resized] == [list, list], name
    assert "_optimizer.0.state.0." in resized[0]["experts_optimizer_in_a_plain_object"]

    with checkpoint.as_directory() as folder:
        assert_stages_join_into_one_model(folder, undisturbed)
        assert_zero_loads_into_the_plain_optimizer(folder, undisturbed)
        assert_only_different_weights_are_stored_for_each_rank(folder)


def assert_stages_join_into_one_model(folder, undisturbed):
    state = build(stages, 7)
    load_state(folder, **named(stages, state))
    loaded = {key: tensor.tolist() for key, tensor in state["model"].state_dict().items()}
    assert loaded == {key: value for log in undisturbed for key, value in log["held"].items()}
    assert [state["optimizer"].state[parameter]["step"] for parameter in state["model"].parameters()] == [2] * 8


def assert_zero_loads_into_the_plain_optimizer(folder, undisturbed):
    state = with_adam(layers())
    load_state(folder, **named(zero, state))
    assert outcome(zero, state) == pytest.approx(undisturbed[0]["zero"], abs=1e-5)


def assert_only_different_weights_are_stored_for_each_rank(folder):
    keys = sorted(FileSystemReader(folder).read_metadata().state_dict_metadata)
    assert [key for key in keys if key.startswith("counting_model.0.weight")] == ["counting_model.0.weight"]
    assert [key for key in keys if key.startswith("experts_model.0.weight")] == [
        f"experts_model.0.weight{suffix}" for suffix in ("", "@rank1", "@rank2", "@rank3")
    ]


def test_a_key_that_a_module_gives_and_would_not_take_back_is_an_error():
    model = nn.Linear(2, 2)
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(kernel=state.pop("weight").half()))
    with Session(lambda: save_state({}, model=model)) as session:
        session.run()
        with pytest.raises(RuntimeError, match="state_dict has kernel, which its load_state_dict ignores"):
            load_state(session.get_next().checkpoint, model=model)
