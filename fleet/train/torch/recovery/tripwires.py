"""A replacement goes through some of its predecessor's code without quite that one's state.

It has the weights from after the step that it enters at, and not that step's gradients. Code that would save the one or
read the other has the attempt restart instead.
"""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from fleet.train import rejoining, session

_SAVES = (
    "the program takes a state_dict on its way to a step, where a replacement has the weights from after that step; "
    "save with Recoverable.save, or after the step"
)
_READS = "the program reads gradients after a step, which a replacement lacks; return what it needs from the step"
_READ_NO_VALUE = {"__get__", "__set__", "detach", "detach_", "requires_grad_", "zero_", "_foreach_zero_"}


class LostGradient(torch.Tensor):
    """Zeros that stand in for a gradient which an optimizer has used."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _READ_NO_VALUE:
            _give_up(_READS)
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]


class SavingTripwire:
    def __init__(self, objects: Iterable[Any]) -> None:
        layers = (each.modules() if isinstance(each, torch.nn.Module) else [each] for each in objects)
        holders = (each for found in layers for each in found if hasattr(each, "register_state_dict_pre_hook"))
        self._handles = [each.register_state_dict_pre_hook(self) for each in holders]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def __call__(self, *_: object) -> None:
        if self._handles:
            _give_up(_SAVES)

    def __deepcopy__(self, memo: object) -> "SavingTripwire":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """As when a whole model is saved, with its hooks."""
        self()
        return SavingTripwire, ([],)


def _give_up(reason: str) -> NoReturn:
    current = session.current()
    assert current
    rejoining.give_up(current.link, reason)
