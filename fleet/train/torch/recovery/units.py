"""Runs each unit of a program's work, such as a step or a save, so that it happens on all ranks or on none.

A unit ends with each rank giving its own state to its buddy, and none returns before all have. So when ranks are lost,
the survivors are at most one unit past a point of which they have the lost ranks' state. They undo that unit, and run
it again. A replacement enters the program's loop at the last step, whose call returns the recorded result, and goes
through the program's code from there until it comes to the same unit.
"""

import contextlib
import functools
import json
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fleet.model import limits
from fleet.system import torch_internals
from fleet.train import rejoining, replacement_set_up
from fleet.train.session import RankSession
from fleet.train.torch import group_store, shard_detection, shard_files
from fleet.train.torch.accelerator import get_device
from fleet.train.torch.recovery import healing
from fleet.train.torch.recovery.agreement import Agreement
from fleet.train.torch.recovery.batch_sample import BatchSample
from fleet.train.torch.recovery.groups import Groups
from fleet.train.torch.recovery.inheritance import Inheritance
from fleet.train.torch.recovery.mirror import Kind, Mirror, Site
from fleet.train.torch.recovery.orders import Orders
from fleet.train.torch.recovery.plan import Status, Unrecoverable
from fleet.train.torch.recovery.rank_state import Arguments, Notes, RankState
from fleet.train.torch.recovery.state import Capture, OwnState, UsedGradients
from fleet.train.torch.recovery.undo import UndoCopy

_COMPARE_EVERY = 1024
"""Ranks compare their large tensors after this many steps, and at each power of two before."""
_MOST_ARGUMENT_BYTES = 8 * limits.MIB
_FETCHES = "the step's function fetches batches; fetch them before, and pass them as arguments"
_REUSES = (
    "the program has begun to use batches again that it fetched earlier, as itertools.cycle does, and a replacement "
    "has fetched only some of them; begin a new pass instead"
)


@dataclass
class _Unit:
    number: int
    kind: Kind
    arguments: Arguments
    has_talked: bool
    site: Site = ()
    entry: Capture | None = None
    exit: Capture | None = None
    is_untouched: bool = True
    cannot_undo: str = ""
    undo_arguments: Callable[[], None] = lambda: None
    result: Any = None
    rows: list[tuple[str, bool]] = field(default_factory=list)


class Units:
    def __init__(self, objects: Mapping[str, Any], current: RankSession, step: int, *, is_implicit: bool) -> None:
        self._session, self._link, self._is_implicit = current, current.link, is_implicit
        self._groups = Groups(get_device())
        self._state = RankState(objects, current, self._groups, self, step, is_implicit=is_implicit)
        self._mirror, self._undo = Mirror(self._groups), UndoCopy(self._groups.size)
        self._rows, self._positions = self._state.rows, self._state.positions
        self._finished = 0
        """The number of the last unit that all ranks have finished."""
        self._talk_so_far, self._has_talked = 0, False
        self._obstacle = ""
        """Why the code since the last step cannot be repeated."""
        self._changes_arguments: dict[Kind, bool] = {}
        """Whether such a unit has been seen to change a tensor that it was given. Until one has run, it may."""
        self._streams_after_unit: object = None
        self._inheritance: Inheritance | None = None
        self._is_replacement = current.link.set_up.is_alone
        self._orders = Orders(self._link, self._groups, lambda: self._count_talk() != self._talk_so_far)
        self._agreement = Agreement(self._orders, self._groups)

    @property
    def step(self) -> int:
        return self._state.step

    @property
    def is_entering(self) -> bool:
        """Whether this is a replacement whose program has yet to call its first step."""
        return self._rows.muted

    @property
    def is_between_units(self) -> bool:
        return self._orders.activity == "between"

    def attend(self, error: Exception | None = None) -> bool:
        """Recover between two units, for a loader that waits there for other ranks. Returns whether it has."""
        if not (self._orders.explains(error) if error else self._orders.is_pending):
            return False
        if self.is_entering:
            rejoining.wait_to_be_stopped()
        if not self.is_between_units:
            raise rejoining.PeerReplacedError
        unit = self._next_unit("call", ((), {}))
        unit.entry = self._state.capture(self._state.notes())
        try:
            self._recover(unit)
        except Unrecoverable as reason:
            rejoining.give_up(self._link, str(reason))
        self._leave_unit()
        return True

    def start(self) -> None:
        """Every rank of a new attempt calls it."""
        self._link.set_up.is_over = True
        self._groups.add_to_default()
        for model in self._state.named.replicated if self._groups.uses_nccl else ():
            torch_internals.set_ddp_group(model, self._groups.for_gradients)
        self._rows.counts = self._link.ask("counts")
        self._state.named.compare(self._groups.gather, self._groups.agree)
        capture = self._state.capture(notes := self._state.notes())
        self._mirror.own.add(self._state.record(0, "start", capture, notes))
        self._streams_after_unit = capture.own.all_streams
        self._mirror.connect(self._link.greeting["nodes"])
        self._talk_so_far = self._count_talk()

    def join(self) -> None:
        """A replacement calls it instead. If anything fails now, the coordinator replaces this process in its turn."""
        if torch_internals.world_collectives():
            rejoining.give_up(self._link, replacement_set_up.TALKED_ALONE)
        self._link.set_up.is_over = True
        with self._as_replacement():
            self._inheritance = Inheritance(self._link, self._groups, self._state, self._mirror, self._is_implicit)
            self._finished, self._talk_so_far = self._inheritance.last_unit, self._count_talk()
            if self._inheritance.is_from_start:
                self._repeat("start", ((), {}))

    def run(self, kind: Kind, function: Callable[..., Any], arguments: Arguments) -> tuple[Any, bool]:
        """Returns the function's result, and whether it was called here, and not by this rank's predecessor."""
        if self._rows.held is not None:
            raise RuntimeError("Recoverable's run, call and save cannot be used inside one another")
        site = _call_site() if kind == "call" else ()
        if self._inheritance and self._inheritance.to_repeat:
            with self._as_replacement():
                if self.is_entering and kind != "run":  # It comes before the step that the replacement enters at.
                    return self._inheritance.result_at(site) if kind == "call" else None, False
                notes = self._repeat(kind, arguments)
            self._send(notes.rows)
            if notes.arguments is None:
                return notes.result, False
            arguments = notes.arguments
        try:
            return self._run_with_peers(kind, function, arguments, site), True
        except Unrecoverable as error:
            rejoining.give_up(self._link, str(error))

    def _run_with_peers(self, kind: Kind, function: Callable[..., Any], arguments: Arguments, site: Site) -> Any:
        if self._inheritance and not self._inheritance.before_unit():
            self._inheritance = None
        if kind == "run" and self._state.has_always_fetched and not self._positions.has_fetched():
            if self._is_replacement and self._state.steps_here and not self._is_implicit:
                raise Unrecoverable(_REUSES)
            self._state.has_always_fetched = False
        unit, began = self._next_unit(kind, arguments, site), time.monotonic()
        try:
            while not self._try(unit, function):
                if self._recover(unit):
                    break
                unit, began = _Unit(unit.number, kind, arguments, unit.has_talked, site), time.monotonic()
        except Exception:
            # The program may catch this and go on, as when all ranks skip a batch.
            self._obstacle = "an exception has left a step since the last one that finished"
            self._send(self._rows.held or [])
            raise
        finally:
            self._leave_unit()
        self._orders.longest_unit_s = max(self._orders.longest_unit_s, time.monotonic() - began)
        self._finished = unit.number
        if self._inheritance:
            self._inheritance.after_unit()
        self._streams_after_unit = unit.exit and unit.exit.own.all_streams
        if kind == "run":
            self._end_step()
        self._send(unit.rows)
        return unit.result

    def _next_unit(self, kind: Kind, arguments: Arguments, site: Site = ()) -> _Unit:
        self._has_talked |= self._count_talk() != self._talk_so_far
        self._mirror.wants_entries |= self._has_talked
        return _Unit(self._finished + 1, kind, arguments, self._has_talked, site)

    def _leave_unit(self) -> None:
        with self._orders.leaving_unit():
            self._rows.held, self._talk_so_far = None, self._count_talk()

    def _try(self, unit: _Unit, function: Callable[..., Any]) -> bool:
        """Returns False if a peer was lost."""
        self._agreement.begin(unit.number, unit.kind)
        self._orders.activity, self._rows.held = "in a unit", []
        notes = self._state.notes()
        unit.entry, places = self._state.capture(notes), self._positions.places()
        leaves = torch_internals.tree_leaves(unit.arguments)
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        versions = _versions(tensors)
        copies = [each.detach().clone() for each in tensors] if self._changes_arguments.get(unit.kind, True) else None
        # A new pass draws its seeds from the streams and a resumed one does not, so later draws would not be the same.
        has_drawn_seeds = unit.entry.own.all_streams != self._streams_after_unit and self._positions.has_begun_a_pass()
        if unit.kind == "run" and not has_drawn_seeds:
            notes.batch_sample = BatchSample.of(unit.arguments, set(map(id, unit.entry.private.values())))
        try:
            self._require_peers()
            self._agreement.check(unit.kind, unit.entry.shared.values())
            if unit.kind == "run":
                if self._mirror.keeps_entries:
                    self._mirror_entry(unit, notes, leaves)
                self._undo.take(unit.entry, self._mirror.slices)
                self._state.named.begin_step()
            unit.is_untouched = unit.kind != "run"
            unit.result = function(*unit.arguments[0], **unit.arguments[1])
            self._groups.check_gradients()
            if self._groups.uses_nccl:
                self._require_peers()  # An abort may have cut one of the function's collectives short.
            if self._positions.places() != places:
                unit.cannot_undo = _FETCHES
            self._changes_arguments[unit.kind] = (
                self._changes_arguments.get(unit.kind) or _versions(tensors) != versions
            )
            self._finish(unit, notes)
            return True
        except Exception as error:
            self._agreement.raise_mismatch()
            if isinstance(error, Unrecoverable) or not self._orders.explains(error):
                raise
        if copies:
            unit.undo_arguments = functools.partial(_put_back, tensors, copies, versions)
        if (_versions(tensors) != versions and not copies) or any(isinstance(leaf, Iterator) for leaf in leaves):
            unit.cannot_undo = "the step changes or uses up its arguments, so it cannot be run again with them"
        elif self._positions.places() != places:
            unit.cannot_undo = _FETCHES
        return False

    def _finish(self, unit: _Unit, at_entry: Notes) -> None:
        unit.rows = self._rows.held or []
        if unit.kind == "run" and _is_comparison_due(self._state.steps_here + 1):
            self._state.named.compare(self._groups.gather, self._groups.agree)
        notes = self._state.notes(at_entry.positions if unit.kind == "run" else None)
        notes.result, notes.rows, notes.batch_sample = unit.result, unit.rows, at_entry.batch_sample
        unit.exit = self._state.capture(notes)
        unit.exit.own.obstacle = unit.exit.own.obstacle or unit.cannot_undo
        record = self._state.record(unit.number, unit.kind, unit.exit, notes, unit.site)
        wards = self._mirror.send(record, self._rows.take_unsent())
        self._state.ever_differed = self._agreement.compare(record, wards, self._state.ever_differed)
        self._mirror.confirm()

    def _mirror_entry(self, unit: _Unit, notes: Notes, leaves: list[Any]) -> None:
        """A replacement could not repeat the code that led here, so it is to start here, with these arguments."""
        assert unit.entry
        if not unit.has_talked:
            self._mirror.send(None, [])
            return
        if sum(getattr(leaf, "nbytes", 0) for leaf in leaves) <= _MOST_ARGUMENT_BYTES:
            capture = self._state.capture(replace(notes, arguments=unit.arguments))
        else:
            why = "the program talks to other ranks between steps whose batches are too large to keep a copy of"
            capture = replace(unit.entry, own=OwnState(obstacle=f"{why}; move that into the step's function"))
        record = self._state.record(unit.number, "run", capture, notes, is_entry=True)
        self._mirror.send(record, self._rows.take_unsent())

    def _end_step(self) -> None:
        self._state.end_step()
        self._has_talked, self._obstacle = False, ""
        self._mirror.forget_before(self._finished)

    def _require_peers(self) -> None:
        if self._orders.is_pending:
            raise rejoining.PeerReplacedError

    # A survivor's recovery.

    def _recover(self, unit: _Unit) -> bool:
        """Go on with the replacements. Returns whether the unit counts as finished. If not, it has been undone."""
        self._state.note_gradient_orders()
        while True:
            order = self._orders.take()
            try:
                self._groups.form_again(order.variables)
                self._positions.move_to_new_store()
                is_kept = self._heal(unit)
                self._link.greeting["nodes"] = order.nodes
                self._meet()
            except Exception as error:
                if isinstance(error, Unrecoverable) or not self._orders.explains(error):
                    raise Unrecoverable(_why(error)) from None
            else:
                self._link.tell("recovered", generation=order.generation, step=self.step)
                return is_kept

    def _heal(self, unit: _Unit) -> bool:
        assert unit.entry
        trails = {rank: [(r.unit, r.is_entry) for r in trail.records] for rank, trail in self._mirror.wards.items()}
        status = Status(
            *(self._groups.rank, unit.number, unit.kind, unit.exit is not None, unit.is_untouched, self._undo.held),
            *(unit.cannot_undo or unit.entry.own.obstacle or self._obstacle, unit.has_talked, trails),
        )
        plan = healing.agree_on_plan(self._groups, status)
        is_kept = plan.last_unit == unit.number
        capture = unit.exit if is_kept else unit.entry
        assert capture
        if not is_kept:
            unit.exit = None
            unit.undo_arguments()
            if not unit.is_untouched:
                self._undo.put_back(capture)
        layout = healing.give(self._groups, plan, self._mirror, capture, self._state.gradient_orders)
        used: UsedGradients = "kept" if is_kept or unit.is_untouched else "zeros"
        self._state.install(capture, layout.gradient_orders, used, only_closed=True)
        unit.is_untouched |= not is_kept
        self._mirror.own.records = [each for each in self._mirror.own.records if each.unit <= plan.last_unit]
        return is_kept

    def _meet(self) -> None:
        """The last part of a recovery, for which the survivors wait until the replacements have entered their loops."""
        self._mirror.connect(self._link.greeting["nodes"])
        self._session.generation = self._orders.generation
        self._agreement.begin_checks()
        group_store.start_afresh()
        shard_detection.start_afresh()

    # A replacement's way in.

    @contextlib.contextmanager
    def _as_replacement(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, Unrecoverable) and self._orders.explains(error):
                rejoining.wait_to_be_stopped()  # A peer has failed, and this process is replaced in its turn.
            rejoining.give_up(self._link, _why(error))

    def _repeat(self, kind: Kind, arguments: Arguments) -> Notes:
        """Take the predecessor's next record. It stands in for the unit, unless it has arguments to run that with."""
        assert self._inheritance
        if not self.is_entering:
            return self._inheritance.take(kind)
        if self._count_talk() != self._talk_so_far:
            raise Unrecoverable("a replacement has to repeat code that talks to other ranks")
        notes = self._inheritance.enter(kind, arguments)
        self._meet()
        self._inheritance.announce(self._orders.generation)
        self._talk_so_far, self._has_talked = self._count_talk(), notes.arguments is not None
        return notes

    def _count_talk(self) -> int:
        """A number that changes whenever the program uses other ranks."""
        return torch_internals.world_collectives() + self._session.collectives + group_store.accesses

    def _send(self, rows: list[tuple[str, bool]]) -> None:
        self._rows.held = None
        for text, is_report in rows:
            self._session.emit(json.loads(text), report=is_report)


def _is_comparison_due(steps: int) -> bool:
    return steps % _COMPARE_EVERY == 0 or steps & (steps - 1) == 0


def _versions(tensors: list[torch.Tensor]) -> list[int]:
    return list(map(torch_internals.version_of, tensors))


def _put_back(tensors: list[torch.Tensor], copies: list[torch.Tensor], versions: list[int]) -> None:
    """Only those that have changed, since others may be ones that cannot be written, such as expanded ones."""
    for tensor, copy, was in zip(tensors, copies, versions, strict=True):
        if torch_internals.version_of(tensor) != was or (shard_files.is_dense(tensor) and not tensor.equal(copy)):
            tensor.detach().copy_(copy)


def _call_site() -> Site:
    """The lines of the program that have led here. They are the same in a replacement, although its folder is not."""
    site = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        package, function = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name
        if package not in ("fleet", "workers"):
            site.append((function, line))
        if package == "workers" or (package, function) == ("__main__", "<module>"):
            break
    return tuple(site)


def _why(error: Exception) -> str:
    return str(error) if isinstance(error, Unrecoverable) else f"{type(error).__name__}: {error}"[:500]
