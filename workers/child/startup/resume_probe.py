"""For `fleet check-resume`: gives the worker checksums of each optimizer step, and lets it hold the process there.

`workers.attempt.resume_drill` is the other end. The probe only reads, and draws from no random stream.
"""

from __future__ import annotations

import ctypes
import functools
import json
import os
import socket
import sys
import threading
import zlib

from .after_import import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Sequence
    from typing import Any


def install() -> None:
    after_import("torch.optim", lambda _: _Probe(sys.modules["torch"]).attach())


class _Probe:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._local = threading.local()
        self._seen: dict[str, object] = {}
        """What is known so far of the coming step."""
        self._input_hook: Any = None
        self._is_new_pass = False

    def attach(self) -> None:
        optimizers = sys.modules["torch.optim.optimizer"]
        if not hasattr(optimizers, "register_optimizer_step_pre_hook"):  # Before torch 2.0, only reports are seen.
            return
        from torch.utils.data import DataLoader

        optimizers.register_optimizer_step_pre_hook(self._before_step)
        optimizers.register_optimizer_step_post_hook(self._after_step)
        begin_pass = DataLoader.__iter__

        @functools.wraps(begin_pass)
        def note_pass(loader: Any) -> Any:
            self._is_new_pass = True
            return begin_pass(loader)

        DataLoader.__iter__ = note_pass  # type: ignore[method-assign]
        self._await_input()

    def _await_input(self) -> None:
        """The hook is removed at the step's first batch, so that the model's inner modules run without it."""
        from torch.nn.modules.module import register_module_forward_pre_hook

        self._input_hook = self._input_hook or register_module_forward_pre_hook(self._before_forward)

    def _before_forward(self, module: Any, arguments: Sequence[object]) -> None:
        if self._is_compiling() or not self._input_hook:
            return
        if not (self._torch.is_grad_enabled() and module.training):
            self._is_new_pass = False  # That pass was an evaluation's.
        elif tensors := list(self._tensors_in(arguments)):
            self._input_hook.remove()
            self._input_hook = None
            self._note("batch", lambda: self._ordered_checksum(tensors))
            self._seen["new_pass"] = self._is_new_pass

    def _before_step(self, optimizer: Any, *_: object) -> None:
        if self._is_compiling():
            return
        self._ask("step")
        parameters = _parameters(optimizer)
        states = (optimizer.state.get(parameter, {}) for parameter in parameters)
        self._note("weights", lambda: self._checksum(parameters))
        self._note("optimizer", lambda: self._checksum(state[key] for state in states for key in sorted(state)))
        self._note("rates", lambda: [float(group["lr"]) for group in optimizer.param_groups])
        self._note("is_nan", lambda: bool(_local(parameters[-1]).detach().isnan().any()))

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if self._is_compiling():
            return
        self._note("gradients", lambda: self._checksum(parameter.grad for parameter in _parameters(optimizer)))
        self._note("streams", self._streams)
        seen, self._seen, self._is_new_pass = self._seen, {}, False
        self._ask("stepped", seen=seen)
        self._await_input()

    def _note(self, name: str, measure: Callable[[], object]) -> None:
        """A tensor or an optimizer of an unusual kind costs only that piece of evidence."""
        try:
            self._seen[name] = measure()
        except Exception:
            self._seen[name] = None

    def _streams(self) -> dict[str, int]:
        torch, streams = self._torch, {}
        streams["torch"] = self._ordered_checksum([torch.get_rng_state()])
        if torch.cuda.is_initialized():
            streams["CUDA"] = self._ordered_checksum([torch.cuda.get_rng_state()])
        if numpy := sys.modules.get("numpy"):
            _, words, position, *_ = numpy.random.get_state()
            streams["numpy"] = zlib.crc32(words.tobytes(), position)
        streams["Python"] = hash(sys.modules["random"].getstate()[1])
        return streams

    def _checksum(self, values: Iterable[object]) -> int:
        """Adds up each tensor's bits where it lies, so a GPU's weights are never copied to the host."""
        torch = self._torch
        numbers: list[object] = []
        sums: dict[object, list[Any]] = {}
        for value in values:
            if isinstance(value, torch.Tensor):
                tensor = _local(value.detach())
                tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
                kind = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
                if tensor.numel():
                    sums.setdefault(tensor.device, []).append(tensor.reshape(-1).view(kind).sum(dtype=kind).long())
            elif isinstance(value, (int, float)):
                numbers.append(value)
        return zlib.crc32(repr((numbers, [torch.stack(each).tolist() for each in sums.values()])).encode())

    def _ordered_checksum(self, tensors: Iterable[Any]) -> int:
        checksum = 0
        for tensor in tensors:
            flat = _local(tensor.detach()).cpu().contiguous()
            if not flat.data_ptr():
                continue
            checksum = zlib.crc32(ctypes.string_at(flat.data_ptr(), flat.numel() * flat.element_size()), checksum)
        return checksum

    def _tensors_in(self, value: object) -> Iterator[Any]:
        if isinstance(value, self._torch.Tensor):
            yield value
        elif isinstance(value, (dict, list, tuple)):
            for item in value.values() if isinstance(value, dict) else value:
                yield from self._tensors_in(item)

    def _is_compiling(self) -> bool:
        compiler: Any = getattr(self._torch, "compiler", None)
        return hasattr(compiler, "is_compiling") and bool(compiler.is_compiling())

    def _ask(self, point: str, **fields: object) -> None:
        """Returns when the worker lets this process go on."""
        if getattr(self._local, "pid", None) != os.getpid():
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(None)
                connection.connect(os.environ["FLEET_RANK_SOCKET"])
                self._local.pid, self._local.worker = os.getpid(), connection.makefile("rwb")
        group = self._torch.distributed
        group_rank = group.get_rank() if group.is_available() and group.is_initialized() else 0
        message = {"op": "drill", "point": point, "group_rank": group_rank, **fields}
        self._local.worker.write(json.dumps(message).encode() + b"\n")
        self._local.worker.flush()
        self._local.worker.readline()


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _local(tensor: Any) -> Any:
    """This rank's shard of a DTensor, or any other tensor itself."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
