"""Once the new process group has formed: undoes the interrupted step, and gives the replacements their state."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from fleet.system import torch_internals
from fleet.train.torch.recovery import plan, undo
from fleet.train.torch.recovery.groups import Groups
from fleet.train.torch.recovery.mirror import Mirror, Trail
from fleet.train.torch.recovery.packing import Form, Key
from fleet.train.torch.recovery.plan import Plan, Status, Unrecoverable
from fleet.train.torch.recovery.state import Capture, OwnState, TrainingState

DIFFERS = (
    "the ranks' weights are not the ones that go with the lost rank's state; change them only inside Recoverable.run, "
    "their moving averages too, and keep them the same on all ranks"
)


@dataclass(frozen=True)
class Layout:
    """What a replacement needs in order to take the shared tensors."""

    forms: dict[Key, Form]
    slices: dict[Key, int]
    optimizer_states: dict[str, dict[int, dict[str, Any]]]
    """With None for each tensor."""
    gradient_orders: list[list[int]]
    """See `fleet.train.torch.ddp_buckets`."""

    @classmethod
    def of(cls, capture: Capture, world_size: int, gradient_orders: list[list[int]]) -> "Layout":
        states = {
            name: {at: {k: None if torch.is_tensor(v) else v for k, v in state.items()} for at, state in each.items()}
            for name, each in capture.optimizer_states.items()
        }
        forms = {key: Form.of(tensor) for key, tensor in capture.shared.items()}
        return cls(forms, undo.slices(capture, world_size), states, gradient_orders)


def agree_on_plan(groups: Groups, own: Status | None) -> Plan:
    """A replacement has no status."""
    everyones = groups.gather(own)
    replaced = [rank for rank, status in enumerate(everyones) if status is None]
    return plan.choose([status for status in everyones if status], replaced, groups.size)


def give(groups: Groups, chosen: Plan, mirror: Mirror, capture: Capture, gradient_orders: list[list[int]]) -> Layout:
    """A survivor's side. `capture` is from the plan's point, and its tensors hold this rank's slices of that."""
    own = Layout.of(capture, groups.size, gradient_orders)
    layout = _share_layout(groups, chosen, own)
    _confirm(groups, fits=replace(own, gradient_orders=layout.gradient_orders) == layout)
    for rank, holder in chosen.holders.items():
        if holder == groups.rank:
            dist.send_object_list([mirror.wards[rank]], rank, groups.own)
    _share_tensors(groups, chosen, layout, capture.shared)
    return layout


def take(groups: Groups, chosen: Plan, state: TrainingState) -> tuple[Trail, Capture, Layout]:
    """A replacement's side. The capture has the shared state, and is yet to be given a rank's own."""
    layout = _share_layout(groups, chosen, None)
    try:
        shared = state.allocate(layout.forms, layout.optimizer_states)
    except LookupError:
        shared = {}
    _confirm(groups, fits=shared.keys() == layout.forms.keys())
    box: list[Any] = [None]
    dist.recv_object_list(box, chosen.holders[groups.rank], groups.own)
    _share_tensors(groups, chosen, layout, shared)
    return box[0], Capture(OwnState(), shared, layout.optimizer_states), layout


def _share_layout(groups: Groups, chosen: Plan, own: Layout | None) -> Layout:
    box = [own]
    dist.broadcast_object_list(box, chosen.sources[0], groups.own, torch.device("cpu"))
    assert box[0]
    return box[0]


def _confirm(groups: Groups, *, fits: bool) -> None:
    if not (groups.agree(fits) and fits):
        raise Unrecoverable("the ranks' models and optimizers are not built alike")


def _share_tensors(groups: Groups, chosen: Plan, layout: Layout, shared: dict[Key, torch.Tensor]) -> None:
    by_source: dict[tuple[int, bool], list[torch.Tensor]] = {}
    for key, tensor in shared.items():
        by_source.setdefault((chosen.sources[layout.slices.get(key, 0)], tensor.is_cpu), []).append(tensor.detach())
    for (source, on_host), tensors in by_source.items():
        torch_internals.broadcast_together(groups.own if on_host else groups.for_gradients, tensors, source)
    groups.check_gradients()
