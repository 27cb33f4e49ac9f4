"""The private names of torch that Fleet uses. `fleet.system.versions` has the range that they are tested in."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import _pytree


def autograd_operations() -> int:
    """How many operations autograd has recorded in this thread."""
    return torch._C._autograd._get_sequence_nr()


def collectives_in(group: Any) -> int:
    """How many collectives this rank has started in a process group."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # Only gloo, NCCL, UCC and XCCL count them.
        return 0


def collectives() -> int:
    """How many collectives this rank has started in all of its process groups."""
    return sum(map(collectives_in, list(dist.distributed_c10d._world.pg_map))) if dist.is_available() else 0


def flatten_as_dict(kind: type) -> None:
    """Make `tree_map` and `torch.compile` look inside a subclass of dict."""
    if kind not in _pytree.SUPPORTED_NODES:
        _pytree.SUPPORTED_NODES[kind] = _pytree.SUPPORTED_NODES[dict]._replace(type=kind)


def before_gathers(hook: Callable[[Any, list[torch.Tensor], torch.Tensor], torch.Tensor]) -> None:
    """Call `hook(group, outputs, input)` before each gather of tensors, however it was imported. It gives the input."""

    def wrap_lists(gather: Any) -> Any:
        def hooked(group: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(inputs, list):
                inputs = [hook(group, outputs[0] if outputs else [], inputs[0])]
            return gather(group, outputs, inputs, *args, **kwargs)

        return hooked

    def wrap_single(gather: Any) -> Any:
        return lambda group, output, tensor, *args, **kwargs: gather(
            group, output, hook(group, [output], tensor), *args, **kwargs
        )

    kind: Any = dist.ProcessGroup
    kind.allgather, kind.gather = wrap_lists(kind.allgather), wrap_lists(kind.gather)
    single = "all_gather_single" if "all_gather_single" in vars(kind) else "_allgather_base"  # Its older name.
    setattr(kind, single, wrap_single(getattr(kind, single)))
