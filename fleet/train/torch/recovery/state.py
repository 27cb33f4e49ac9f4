"""Takes the named objects' state apart into what all ranks share and what is a rank's own, and puts it back.

DDP keeps its parameters the same on every rank, and their optimizer state follows. Any other large tensor is compared
between the ranks now and then, and is shared if they agree. All the rest is the rank's own, and is copied at each step.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from fleet.model import limits
from fleet.system import torch_internals
from fleet.train.torch import modules, optimizers, replication, rng, shard_files, stateful
from fleet.train.torch.recovery import packing
from fleet.train.torch.recovery.packing import Form, Key
from fleet.train.torch.recovery.plan import Unrecoverable
from fleet.train.torch.recovery.tripwires import LostGradient, SavingTripwire
from fleet.train.torch.recovery.values import STREAMS

Sharing = Literal["changing", "constant"]
UsedGradients = Literal["kept", "zeros", "lost"]
"""What becomes of the gradients that an optimizer had used when a state was taken, which that state does not hold."""


_LARGE_BYTES = 64 * limits.KIB
_REPLICA, _EXTRAS = ".replica", ".extras"


@dataclass
class OwnState:
    """What only one rank has. It holds no reference to the program's objects, and can be pickled."""

    pickles: dict[str, bytes] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    """How many tensors each name has, apart from those that DDP replicates."""
    packed: packing.Packed = field(default_factory=list)
    streams: bytes = b""
    generators: list[bytes] = field(default_factory=list)
    sharing: dict[Key, Sharing] = field(default_factory=dict)
    has_summed: list[bool] = field(default_factory=list)
    """For each DDP model, whether it has summed gradients yet, after which it lays them out anew."""
    fingerprint: int = 0
    """Of a sample of the shared tensors, which shows whether they are the ones that go with this state."""
    checksum: list[int] = field(default_factory=list)
    """In a record, of every element of those that may have ceased to be shared since the ranks compared them."""
    obstacle: str = ""

    @property
    def all_streams(self) -> object:
        return self.streams, self.generators, self.pickles.get(STREAMS)


@dataclass
class Capture:
    own: OwnState
    shared: dict[Key, Tensor]
    """The program's tensors themselves, in an order that is the same on all ranks."""
    optimizer_states: dict[str, dict[int, dict[str, Any]]]
    """Shallow copies, for the parameters that DDP replicates, by their positions."""
    private: dict[Key, Tensor] = field(default_factory=dict)
    """The program's tensors of which `own` has a copy."""


class TrainingState:
    def __init__(self, objects: Mapping[str, Any], device: torch.device, most_own_bytes: float) -> None:
        self._objects, self.device, self._most_own_bytes = objects, device, most_own_bytes
        self._kinds = {name: _kind_of(name, objects[name]) for name in sorted(objects)}
        self.replicated = [each for name in self._named("module") for each in torch_internals.ddps_in(objects[name])]
        """The DDP models."""
        in_ddp = modules.replicated_parameters(*self.replicated)
        every = (each for name in self._named("module") for each in objects[name].parameters())
        self._replicas = [each for each in dict.fromkeys(every) if id(each) in in_ddp and each.requires_grad]
        self._replica_ids = set(map(id, self._replicas))
        self._layers = {name: list(objects[name].modules()) for name in self._named("module")}
        self._slots = {name: list(self._slots_of(layers)) for name, layers in self._layers.items()}
        self._with_extra_state = {
            name: [each for each in layers if type(each).get_extra_state is not Module.get_extra_state]
            for name, layers in self._layers.items()
        }
        self._flagged = {name: list(objects[name].parameters()) for name in self._layers}
        self._first_flags = {each: each.requires_grad for flagged in self._flagged.values() for each in flagged}
        self._sharing: dict[Key, Sharing] = {}
        self._digests: dict[Key, bytes] = {}
        self._versions: dict[Key, int] = {}
        self._sampled: list[int] = []
        self._samples: list[list[Tensor]] = []
        self._with_lost_gradients: list[Tensor] = []
        self._accumulating: set[str] = set()
        """The optimizers that have not stepped since the latest step began, and whose gradients therefore count."""
        for name in self._optimizers():
            objects[name].register_step_post_hook(functools.partial(_note_step, self._accumulating, name))

    def begin_step(self) -> None:
        self._accumulating.update(self._optimizers())
        while self._with_lost_gradients:
            if isinstance((parameter := self._with_lost_gradients.pop()).grad, LostGradient):
                parameter.grad = torch.zeros_like(parameter)

    def refuse_saving(self) -> SavingTripwire:
        return SavingTripwire(self._objects[name] for name in (*self._named("module"), *self._optimizers()))

    def reset_flags(self) -> None:
        """Have the parameters need gradients as they did when DDP was built, until `install` is called."""
        for parameter, flag in self._first_flags.items():
            parameter.requires_grad_(flag)

    def capture(self, extras: object) -> Capture:
        """`extras` is anything else of the rank's own, which `install` returns."""
        own = OwnState(sharing=self._sharing, streams=rng.capture_bytes(self.device))
        own.generators = [self._objects[name].get_state().numpy().tobytes() for name in self._named("generator")]
        states: dict[str, dict[int, dict[str, Any]]] = {}
        shared: dict[Key, Tensor] = {(_REPLICA, number): each for number, each in enumerate(self._replicas)}
        private: dict[Key, Tensor] = {}
        for name, tensors in self._take_apart(own, states, extras):
            own.counts[name] = len(tensors)
            for number, tensor in enumerate(tensors):
                (shared if (name, number) in self._sharing else private)[name, number] = tensor
        for name, by_position in states.items():
            for position, state in by_position.items():
                shared.update({(name, position, key): each for key, each in state.items() if isinstance(each, Tensor)})
        if any(torch_internals.version_of(shared[key]) != was for key, was in self._versions.items() if key in shared):
            own.obstacle = "a tensor that had never changed has begun to, and its earlier value was not kept"
        if sum(map(len, own.pickles.values())) + sum(each.nbytes for each in private.values()) > self._most_own_bytes:
            own.pickles, private = {}, {}
            own.obstacle = f"a rank has over {limits.size(int(self._most_own_bytes))} of state that its peers lack"
        own.packed, own.fingerprint = packing.pack(private), self.fingerprint(shared)
        return Capture(own, shared, states, private)

    def install(self, capture: Capture, used_gradients: UsedGradients) -> Any:
        """Put back a rank's own state. The shared tensors must have their values already."""
        own = capture.own
        tensors = capture.shared | packing.unpack(own.packed, self.device)

        def load(name: str) -> tuple[Any, list[Tensor]]:
            found = [tensors[name, number] for number in range(own.counts[name])]
            return packing.loads(own.pickles[name], found), found

        order = sorted(self._kinds, key=lambda name: (self._kinds[name] != "module", self._kinds[name] != "optimizer"))
        with torch.no_grad():
            for name in order:
                self._put_back(name, *load(name), capture.optimizer_states.get(name, {}))
            (gradients, extras), _ = load(_EXTRAS)
            self._put_back_gradients(gradients, used_gradients)
        self._sharing, self._digests = own.sharing, {}
        self._note_versions(self._large_tensors() if "constant" in own.sharing.values() else {})
        self.install_streams(own)
        return extras

    def install_streams(self, own: OwnState) -> None:
        rng.restore_bytes(own.streams, self.device)
        for name, data in zip(self._named("generator"), own.generators, strict=True):
            self._objects[name].set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))
        if STREAMS in self._objects:
            self._objects[STREAMS].load_state_dict(packing.loads(own.pickles[STREAMS], []))

    def extras_of(self, own: OwnState) -> Any:
        tensors = packing.unpack(own.packed, self.device)
        return packing.loads(own.pickles[_EXTRAS], [tensors[_EXTRAS, at] for at in range(own.counts[_EXTRAS])])[1]

    def compare(self, gather: Callable[[object], list[Any]], agree: Callable[[object], bool]) -> None:
        """Find out which large tensors all ranks share, and which of those never change. Every rank must call it."""
        found = self._large_tensors()
        digests = {key: replication.digest(tensor) for key, tensor in found.items()}
        everyones = [digests] if agree(digests) else gather(digests)
        alike = [key for key, digest in digests.items() if all(other.get(key) == digest for other in everyones)]
        # After a recovery no rank has the earlier digests, and what was constant counts as being so still.
        before = self._digests or {key: digests[key] for key in alike if self._sharing.get(key) == "constant"}
        steady = {key for key in alike if before.get(key) == digests[key]}
        self._sharing = {key: "constant" if key in steady else "changing" for key in alike}
        self._digests = digests
        self._note_versions(found)

    def fingerprint(self, shared: Mapping[Key, Tensor]) -> int:
        tensors = list(shared.values())
        if (addresses := list(map(Tensor.data_ptr, tensors))) != self._sampled:
            self._sampled, self._samples = addresses, packing.sample_views(tensors)
        return packing.fingerprint_of(self._samples)

    def checksum(self, capture: Capture) -> list[int]:
        sharing, shared = capture.own.sharing, capture.shared
        return packing.checksum(shared[key] for key in sharing if sharing[key] == "changing" and key in shared)

    def allocate(self, forms: Mapping[Key, Form], states: dict[str, dict[int, dict[str, Any]]]) -> dict[Key, Tensor]:
        """On a replacement: where a peer's shared tensors are to go. `states` is given them too.

        Raises LookupError if this rank's objects are not built as the peer's are.
        """
        present: dict[Key, Tensor] = {(_REPLICA, number): each for number, each in enumerate(self._replicas)}
        for name, slots in self._slots.items():
            present |= {(name, number): tensor for number, tensor in enumerate(_filled(slots))}
        shared = {}
        for key, form in forms.items():
            if key in present and Form.of(present[key]) == form:
                shared[key] = present[key]
            elif key[0] == _REPLICA:
                raise LookupError(key)
            elif len(key) == 3:
                parameter = optimizers.parameters_of(self._objects[key[0]])[key[1]]
                like = torch.empty_like(parameter) if Form.of(parameter) == form else form.allocate(self.device)
                shared[key] = states[key[0]][key[1]][key[2]] = like
            else:
                shared[key] = form.allocate(self.device)
        return shared

    def _large_tensors(self) -> dict[Key, Tensor]:
        return {
            (name, number): tensor
            for name, tensors in self._take_apart(OwnState(), {}, None)
            for number, tensor in enumerate(tensors)
            if name != _EXTRAS and tensor.nbytes >= _LARGE_BYTES
        }

    def _take_apart(
        self, own: OwnState, states: dict[str, dict[int, dict[str, Any]]], extras: object
    ) -> Iterator[tuple[str, list[Tensor]]]:
        """Pickle each object's state into `own`, and yield its tensors, which the pickle only names."""
        for name in (*self._kinds, _EXTRAS):
            tensors: list[Tensor] = list(_filled(self._slots.get(name, ())))
            is_extras = name == _EXTRAS
            try:
                value = (self._gradients(), extras) if is_extras else self._value_of(name, states)
                own.pickles[name] = packing.dumps(value, tensors)
            except Unrecoverable as reason:
                own.obstacle = str(reason)
            except Exception as error:
                what = "a step's result" if is_extras else repr(name)
                own.obstacle = f"the state of {what} cannot be pickled ({type(error).__name__}: {error})"[:300]
            yield name, tensors

    def _value_of(self, name: str, states: dict[str, dict[int, dict[str, Any]]]) -> Any:
        obj = self._objects[name]
        match self._kinds[name]:
            case "module":
                return (
                    bytes([slots[key] is not None for slots, key in self._slots[name]]),
                    bytes([layer.training for layer in self._layers[name]]),
                    bytes([parameter.requires_grad for parameter in self._flagged[name]]),
                    [layer.get_extra_state() for layer in self._with_extra_state[name]],
                )
            case "optimizer":
                others: dict[int, dict[str, Any]] = {}
                states[name] = {}
                for position, parameter in enumerate(optimizers.parameters_of(obj)):
                    if state := obj.state.get(parameter):
                        # A list of tensors, such as L-BFGS's history, changes in place, so it is the rank's own.
                        is_shared = id(parameter) in self._replica_ids and _is_flat(state)
                        (states[name] if is_shared else others)[position] = state.copy()
                return [{k: v for k, v in group.items() if k != "params"} for group in obj.param_groups], others
            case "parameter":
                return obj
            case "generator":
                return None
        return obj.state_dict()

    def _put_back(self, name: str, value: Any, tensors: list[Tensor], states: dict[int, dict[str, Any]]) -> None:
        obj = self._objects[name]
        match self._kinds[name]:
            case "module":
                filled, modes, flags, extra_states = value
                found = iter(tensors)
                for (slots, key), is_filled in zip(self._slots[name], filled, strict=True):
                    _fill(slots, key, next(found) if is_filled else None)
                for layer, mode in zip(self._layers[name], modes, strict=True):
                    layer.training = bool(mode)
                for parameter, flag in zip(self._flagged[name], flags, strict=True):
                    parameter.requires_grad_(bool(flag))
                for layer, extra in zip(self._with_extra_state[name], extra_states, strict=True):
                    layer.set_extra_state(extra)
            case "optimizer":
                groups, others = value
                for group, saved in zip(obj.param_groups, groups, strict=True):
                    group.update({key: _kept_in_place(group.get(key), each) for key, each in saved.items()})
                parameters = optimizers.parameters_of(obj)
                torch_internals.mark_as_stepped(obj)
                obj.state.clear()
                obj.state.update({parameters[at]: copy.copy(state) for at, state in sorted((states | others).items())})
            case "parameter":
                obj.copy_(value)
            case "object":
                torch_internals.forget_unfinished_step(obj)
                obj.load_state_dict(value)

    def _gradients(self) -> dict[str, Any]:
        """Gradients that an optimizer has used are only there to be zeroed, so only their presence is kept."""
        found: dict[str, Any] = {}
        for name in self._optimizers():
            gradients = [parameter.grad for parameter in optimizers.parameters_of(self._objects[name])]
            found[name] = gradients if name in self._accumulating else bytes([each is not None for each in gradients])
        return found

    def _put_back_gradients(self, found: dict[str, Any], used: UsedGradients) -> None:
        wanted: dict[Tensor, Any] = {} if used == "kept" else dict.fromkeys(self._replicas)
        for name, gradients in found.items():
            wanted.update(zip(optimizers.parameters_of(self._objects[name]), gradients, strict=True))
        for parameter, each in wanted.items():
            if not isinstance(each, int):
                parameter.grad = each
            elif not each:
                parameter.grad = None
            elif used == "lost":
                parameter.grad = torch.zeros_like(parameter).as_subclass(LostGradient)
                self._with_lost_gradients.append(parameter)
            elif used == "zeros" or parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self._accumulating.clear()
        self._accumulating.update(name for name, gradients in found.items() if isinstance(gradients, list))

    def _note_versions(self, tensors: Mapping[Key, Tensor]) -> None:
        constants = (key for key, sharing in self._sharing.items() if sharing == "constant")
        self._versions = {key: torch_internals.version_of(tensors[key]) for key in constants if key in tensors}

    def _slots_of(self, layers: list[Module]) -> Iterator[tuple[dict[str, Any], str]]:
        """The places of the tensors that DDP does not keep alike. A program may put another tensor in one."""
        for layer in layers:
            for slots in torch_internals.tensor_slots(layer):
                yield from ((slots, key) for key, tensor in slots.items() if id(tensor) not in self._replica_ids)

    def _named(self, kind: str) -> list[str]:
        return [name for name, each in self._kinds.items() if each == kind]

    def _optimizers(self) -> list[str]:
        return self._named("optimizer")


def _kind_of(name: str, obj: object) -> str:
    kind = stateful.kind_of(name, obj)
    return "object" if kind == "optimizer" and type(obj).state_dict is not Optimizer.state_dict else kind  # type: ignore[attr-defined]


def _note_step(accumulating: set[str], name: str, *_: object) -> None:
    accumulating.discard(name)


def _is_flat(state: dict[str, Any]) -> bool:
    return all(
        each is None or isinstance(each, int | float | str) or shard_files.is_dense(each) for each in state.values()
    )


def _filled(slots: Any) -> Iterator[Tensor]:
    return (tensor for holder, key in slots if (tensor := holder[key]) is not None)


def _fill(slots: dict[str, Any], key: str, tensor: Tensor | None) -> None:
    if isinstance(present := slots[key], torch.nn.Parameter) and tensor is not None and present.shape != tensor.shape:
        present.data = tensor
    else:
        slots[key] = _kept_in_place(present, tensor)


def _kept_in_place(present: Any, wanted: Any) -> Any:
    """Other objects may refer to the present tensor, so it is given the value where it can be."""
    if isinstance(present, Tensor) and isinstance(wanted, Tensor) and Form.of(present) == Form.of(wanted):
        return present if present is wanted else present.copy_(wanted)
    return wanted
