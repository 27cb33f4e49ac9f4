"""The device that a rank computes on, and at what precision."""

from dataclasses import dataclass, field

import torch

from fleet.model.errors import SessionMisuseError
from fleet.train import session


def get_devices() -> list[torch.device]:
    """All of this rank's devices, when it has reserved several GPUs."""
    current = session.current()
    gpus = current.link.greeting["gpus"] if current else None
    if gpus is None:  # Nothing was reserved for us: use what is there, as any script would.
        return [torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")]
    if gpus and not torch.cuda.is_available():
        raise RuntimeError(
            "this rank has a GPU reserved, but torch cannot use CUDA; check the node's torch build and driver"
        )
    return [torch.device("cuda", index) for index in gpus] or [torch.device("cpu")]


@dataclass(frozen=True)
class Accelerator:
    """What `prepare_model` moves a model to, and the dtype, if any, that its forward pass is autocast to."""

    device: torch.device = field(default_factory=lambda: get_devices()[0])
    mixed_precision: torch.dtype | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", torch.device(self.device))
        if self.mixed_precision not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"mixed_precision must be torch.bfloat16 or torch.float16, not {self.mixed_precision!r}")


def get_accelerator() -> Accelerator:
    """The session's accelerator. Unless one has been set, the default is built on first use."""
    current = _session("get_accelerator")
    accelerator: Accelerator = current.accelerator or Accelerator()
    current.accelerator = accelerator
    return accelerator


def set_accelerator(accelerator: Accelerator) -> None:
    """Choose the session's accelerator: once, and before anything has used the default."""
    current = _session("set_accelerator")
    if current.accelerator is not None:
        raise RuntimeError("the session already has an accelerator; set it once, before prepare_model")
    current.accelerator = accelerator


def get_device() -> torch.device:
    """This rank's device."""
    current = session.current()
    return current.accelerator.device if current and current.accelerator else get_devices()[0]


def _session(caller: str) -> session.RankSession:
    if current := session.current():
        return current
    raise SessionMisuseError(f"{caller}() works only inside a training function, in a Fleet job or a Session")
