"""Runs each unit of a program's work, such as a step or a save, so that it happens on all ranks or on none.

A unit ends with each rank giving its own state to its buddy, and none returns before all have. So when ranks are lost,
the survivors are at most one unit past a point of which they have the lost ranks' state. They undo that unit, and run
it again. A replacement enters the program's loop at the last step, whose call returns the recorded result, and goes
through the program's code from there until it comes to the same unit.
"""

import contextlib
import functools
import json
import math
import pickle
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fleet.model import limits
from fleet.system import activity, torch_internals
from fleet.train import rejoining, replacement_set_up
from fleet.train.row_log import RowLog
from fleet.train.session import RankSession
from fleet.train.torch import ddp_buckets, group_store, shard_detection, shard_files
from fleet.train.torch.accelerator import get_device
from fleet.train.torch.recovery import healing, positions
from fleet.train.torch.recovery.groups import Groups
from fleet.train.torch.recovery.mirror import Kind, Mirror, Record
from fleet.train.torch.recovery.orders import Orders
from fleet.train.torch.recovery.plan import Status, Unrecoverable
from fleet.train.torch.recovery.positions import Position, Positions
from fleet.train.torch.recovery.state import Capture, OwnState, TrainingState, fingerprint_of, sample_views
from fleet.train.torch.recovery.undo import UndoCopy

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_COMPARE_EVERY = 1024
"""Ranks compare their large tensors after this many steps, and at each power of two before."""
_MOST_ARGUMENT_BYTES = 8 * limits.MIB
_FETCHES = "the step's function fetches batches; fetch them before, and pass them as arguments"


@dataclass
class _Notes:
    """A rank's own state, beside that of the named objects."""

    step: int
    counts: dict[str, int]
    session: tuple[Any, ...]
    models: list[tuple[bool, bool]]
    """What each DDP model's next forward and backward pass will synchronise."""
    positions: dict[str, Position]
    result: Any = None
    rows: list[tuple[str, bool]] = field(default_factory=list)
    arguments: Arguments | None = None
    batch_sample: int | None = None
    """Of the step's tensor arguments, if a replacement's loop has to come to the same ones."""


@dataclass
class _Unit:
    number: int
    kind: Kind
    arguments: Arguments
    has_talked: bool
    entry: Capture | None = None
    exit: Capture | None = None
    is_untouched: bool = True
    cannot_undo: str = ""
    undo_arguments: Callable[[], None] = lambda: None
    result: Any = None
    rows: list[tuple[str, bool]] = field(default_factory=list)


class Units:
    def __init__(self, objects: Mapping[str, Any], current: RankSession, step: int, *, is_implicit: bool) -> None:
        self._session, self._link, self.step = current, current.link, step
        sources = {name: obj for name, obj in objects.items() if positions.is_source(obj)}
        self._positions = Positions(sources, current, self)
        others = {name: objects[name] for name in objects.keys() - sources.keys()}
        self._state = TrainingState(others, get_device(), limits.TRIAL_OWN_STATE_BYTES if is_implicit else math.inf)
        self._is_implicit = is_implicit
        self._probation: dict[str, int] = {}
        self._groups = Groups(self._state.device)
        self._mirror, self._undo = Mirror(self._groups.rank), UndoCopy(self._groups.size)
        self._rows = current.row_log = current.row_log or RowLog(muted=False)
        self._finished = self._steps_here = 0
        """The number of the last unit that all ranks have finished, and how many steps this attempt has made."""
        self._has_summed = [False] * len(self._state.replicated)
        self._gradient_orders: list[list[int]] = [[] for _ in self._state.replicated]
        self._talk_so_far, self._has_talked = 0, False
        self._obstacle = ""
        """Why the code since the last step cannot be repeated."""
        self._changes_arguments: dict[Kind, bool] = {}
        """Whether such a unit has been seen to change a tensor that it was given. Until one has run, it may."""
        self._after_step: OwnState | None = None
        self._to_repeat: list[Record] = []
        self._inherited: Capture | None = None
        self._orders = Orders(self._link, self._groups, lambda: self._count_talk() != self._talk_so_far)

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
        unit.entry = self._capture(self._notes())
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
        for model in self._state.replicated if self._groups.uses_nccl else ():
            torch_internals.set_ddp_group(model, self._groups.for_gradients)
        self._rows.counts = self._link.ask("counts")
        self._state.compare(self._groups.gather, self._groups.agree)
        self._mirror.own.add(self._record(0, "start", self._capture(self._notes())))
        self._mirror.connect(self._groups.own, self._link.greeting["nodes"])
        self._talk_so_far = self._count_talk()

    def join(self) -> None:
        """A replacement calls it instead. If anything fails now, the coordinator replaces this process in its turn."""
        if torch_internals.world_collectives():
            rejoining.give_up(self._link, replacement_set_up.TALKED_ALONE)
        self._link.set_up.is_over = True
        with self._as_replacement():
            self._inherit()
            if self._to_repeat[0].kind == "start":
                self._enter()

    def run(self, kind: Kind, function: Callable[..., Any], arguments: Arguments) -> tuple[Any, bool]:
        """Returns the function's result, and whether it was called here, and not by this rank's predecessor."""
        if self._rows.held is not None:
            raise RuntimeError("Recoverable's run, call and save cannot be used inside one another")
        if self._to_repeat:
            with self._as_replacement():
                notes = self._repeat(kind, arguments)
            self._send(notes.rows)
            if notes.arguments is None:
                return notes.result, False
            arguments = notes.arguments
        try:
            return self._run_with_peers(kind, function, arguments), True
        except Unrecoverable as error:
            rejoining.give_up(self._link, str(error))

    def _run_with_peers(self, kind: Kind, function: Callable[..., Any], arguments: Arguments) -> Any:
        if self._inherited:
            self._inherited = None
            self._link.tell("skip_rows", count=self._rows.skip_numbers())
        unit, began = self._next_unit(kind, arguments), time.monotonic()
        try:
            while not self._try(unit, function):
                if self._recover(unit):
                    break
                unit, began = _Unit(unit.number, kind, arguments, unit.has_talked), time.monotonic()
        except Exception:
            # The program may catch this and go on, as when all ranks skip a batch.
            self._obstacle = "an exception has left a step since the last one that finished"
            self._send(self._rows.held or [])
            raise
        finally:
            self._leave_unit()
        self._orders.longest_unit_s = max(self._orders.longest_unit_s, time.monotonic() - began)
        self._finished = unit.number
        if self._probation:
            self._link.tell("recovered", **self._probation)
            self._probation = {}
        if kind == "run":
            self._after_step = unit.exit.own if unit.exit else None
            self._end_step()
        self._send(unit.rows)
        return unit.result

    def _next_unit(self, kind: Kind, arguments: Arguments) -> _Unit:
        self._has_talked |= self._count_talk() != self._talk_so_far
        self._mirror.wants_entries |= self._has_talked
        return _Unit(self._finished + 1, kind, arguments, self._has_talked)

    def _leave_unit(self) -> None:
        with self._orders.leaving_unit():
            self._rows.held, self._talk_so_far = None, self._count_talk()

    def _try(self, unit: _Unit, function: Callable[..., Any]) -> bool:
        """Returns False if a peer was lost."""
        self._orders.activity, self._rows.held = "in a unit", []
        notes = self._notes()
        unit.entry, places = self._capture(notes), self._positions.places()
        leaves = torch_internals.tree_leaves(unit.arguments)
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        versions = _versions(tensors)
        copies = [each.detach().clone() for each in tensors] if self._changes_arguments.get(unit.kind, True) else None
        # Where the batch came from random streams or a named object, a replacement's loop first gets another.
        if unit.kind == "run" and self._after_step and unit.entry.own.is_as(self._after_step):
            notes.batch_sample = _sample(leaves)
        try:
            self._require_peers()
            if unit.kind == "run":
                if self._mirror.keeps_entries:
                    self._mirror_entry(unit, notes, leaves)
                self._undo.take(unit.entry, self._mirror.slices)
                self._state.begin_step()
            self._mirror.expect()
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
            if not self._orders.explains(error):
                raise
        if copies:
            unit.undo_arguments = functools.partial(torch_internals.copy_each, tensors, copies)
        if (_versions(tensors) != versions and not copies) or any(isinstance(leaf, Iterator) for leaf in leaves):
            unit.cannot_undo = "the step changes or uses up its arguments, so it cannot be run again with them"
        elif self._positions.places() != places:
            unit.cannot_undo = _FETCHES
        return False

    def _finish(self, unit: _Unit, at_entry: _Notes) -> None:
        unit.rows = self._rows.held or []
        if unit.kind == "run" and _is_comparison_due(self._steps_here + 1):
            self._state.compare(self._groups.gather, self._groups.agree)
        notes = self._notes(at_entry.positions if unit.kind == "run" else None)
        notes.result, notes.rows, notes.batch_sample = unit.result, unit.rows, at_entry.batch_sample
        unit.exit = self._capture(notes)
        unit.exit.own.obstacle = unit.exit.own.obstacle or unit.cannot_undo
        self._mirror.send(self._record(unit.number, unit.kind, unit.exit), self._rows.take_unsent())
        self._mirror.confirm()

    def _mirror_entry(self, unit: _Unit, notes: _Notes, leaves: list[Any]) -> None:
        """A replacement could not repeat the code that led here, so it is to start here, with these arguments."""
        assert unit.entry
        if not unit.has_talked:
            self._mirror.send(None, [])
            return
        if sum(getattr(leaf, "nbytes", 0) for leaf in leaves) <= _MOST_ARGUMENT_BYTES:
            capture = self._capture(replace(notes, arguments=unit.arguments))
        else:
            why = "the program talks to other ranks between steps whose batches are too large to keep a copy of"
            capture = replace(unit.entry, own=OwnState(obstacle=f"{why}; move that into the step's function"))
        self._mirror.send(self._record(unit.number, "run", capture, is_entry=True), self._rows.take_unsent())

    def _end_step(self) -> None:
        self.step, self._steps_here = self.step + 1, self._steps_here + 1
        self._has_talked, self._obstacle = False, ""
        self._positions.end_step()
        self._mirror.forget_before(self._finished)

    def _require_peers(self) -> None:
        if self._orders.is_pending:
            raise rejoining.PeerReplacedError

    # A survivor's recovery.

    def _recover(self, unit: _Unit) -> bool:
        """Go on with the replacements. Returns whether the unit counts as finished. If not, it has been undone."""
        models = self._state.replicated
        self._state.reset_flags()
        self._gradient_orders = [
            ddp_buckets.present_order(model) or order
            for model, order in zip(models, self._gradient_orders, strict=True)
        ]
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
        layout = healing.give(self._groups, plan, self._mirror, capture, self._gradient_orders)
        self._install(capture, layout.gradient_orders, only_closed=True)
        unit.is_untouched |= not is_kept
        self._mirror.own.records = [each for each in self._mirror.own.records if each.unit <= plan.last_unit]
        return is_kept

    def _meet(self) -> None:
        """The last part of a recovery, for which the survivors wait until the replacements have entered their loops."""
        self._mirror.connect(self._groups.own, self._link.greeting["nodes"])
        self._session.generation = self._orders.generation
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

    def _inherit(self) -> None:
        self._link.set_up.answers()  # The next replacement may need them from this rank.
        self._groups.add_to_default()
        plan = healing.agree_on_plan(self._groups, None)
        trail, self._inherited, layout = healing.take(self._groups, plan, self._state)
        trail.records = [
            each for each in trail.records if each.unit <= plan.last_unit + each.is_entry * plan.from_entry
        ]
        exits = [each for each in trail.records if not each.is_entry]
        step = max(at for at, each in enumerate(exits) if each.kind in ("start", "run"))
        self._to_repeat = trail.records[-1:] if plan.from_entry else exits[step:]
        self._mirror.own, self._finished = replace(trail, records=exits[step:]), plan.last_unit
        self._install(self._inherited_capture(self._to_repeat[0]), layout.gradient_orders, only_closed=False)
        self._talk_so_far = self._count_talk()

    def _inherited_capture(self, record: Record) -> Capture:
        assert self._inherited
        own, self._steps_here = pickle.loads(record.data)
        if own.obstacle:
            raise Unrecoverable(own.obstacle)
        return replace(self._inherited, own=own)

    def _repeat(self, kind: Kind, arguments: Arguments) -> _Notes:
        """Take the predecessor's next record. It stands in for the unit, unless it has arguments to run that with."""
        record = self._to_repeat[0]
        if self.is_entering and kind == "save":
            return self._notes()  # It belongs to the step before.
        if kind != record.kind:
            raise Unrecoverable(f"the replacement came to Recoverable.{kind} where its predecessor used {record.kind}")
        if self.is_entering:
            notes = self._enter(_sample(torch_internals.tree_leaves(arguments)))
        else:
            notes = self._install_next()
        if record.is_entry:
            self._has_talked = True
        elif kind == "run":
            self.step, self._steps_here = self.step + 1, self._steps_here + 1
            self._positions.end_step()
            activity.stand_in_for_step()
        return notes

    def _enter(self, batch_sample: int | None = None) -> _Notes:
        """The program's code may have changed anything on its way here, so the state is installed once more."""
        if self._count_talk() != self._talk_so_far:
            raise Unrecoverable("a replacement has to repeat code that talks to other ranks")
        record, notes = self._to_repeat[0], self._install_next()
        self._positions.check(notes.positions)
        if not record.is_entry and notes.batch_sample not in (None, batch_sample):
            raise Unrecoverable(
                "the replacement's loop came to another batch than its predecessor's; take batches from a loader that "
                "is among Recoverable's names, or choose them by Recoverable.step"
            )
        self._link.tell("catch_up", **self._rows.go_on_from(notes.counts, list(self._mirror.own.rows)))
        self._meet()
        finished = self.step + (record.kind == "run" and not record.is_entry)
        recovered = {"generation": self._orders.generation, "step": finished}
        self._link.tell("recovered", **recovered, on_probation=self._is_implicit)
        self._probation = recovered if self._is_implicit else {}
        self._talk_so_far = self._count_talk()
        return notes

    def _install_next(self) -> _Notes:
        notes = self._install(self._inherited_capture(self._to_repeat.pop(0)), None, only_closed=True)
        self._link.set_up.is_alone = bool(self._to_repeat)
        return notes

    # State.

    def _notes(self, at_entry: dict[str, Position] | None = None) -> _Notes:
        models = [(each.require_forward_param_sync, each.require_backward_grad_sync) for each in self._state.replicated]
        places = self._positions.capture(at_entry)
        return _Notes(self.step, dict(self._rows.counts), self._session.counters(), models, places)

    def _capture(self, notes: _Notes) -> Capture:
        capture = self._state.capture(vars(notes))
        pairs = zip(self._has_summed, self._state.replicated, strict=True)
        capture.own.has_summed = self._has_summed = [known or ddp_buckets.has_summed(model) for known, model in pairs]
        capture.own.obstacle = capture.own.obstacle or self._positions.obstacle()
        return capture

    def _record(self, unit: int, kind: Kind, capture: Capture, *, is_entry: bool = False) -> Record:
        return Record(unit, kind, is_entry, pickle.dumps((capture.own, self._steps_here), pickle.HIGHEST_PROTOCOL))

    def _install(self, capture: Capture, gradient_orders: list[list[int]] | None, *, only_closed: bool) -> _Notes:
        """With `gradient_orders`, the DDP models move to the new group. Every rank must then call it."""
        if self._state.fingerprint(capture.shared) != capture.own.fingerprint:
            raise Unrecoverable(healing.DIFFERS)
        models, self._has_summed = self._state.replicated, list(capture.own.has_summed)
        if gradient_orders is not None:
            pairs = zip(gradient_orders, self._has_summed, strict=True)
            self._gradient_orders = [order if has_summed else [] for order, has_summed in pairs]
            self._state.reset_flags()
            self._groups.move(models, self._gradient_orders)
        notes = _Notes(**self._state.install(capture))
        for model, (forward, backward) in zip(models, notes.models, strict=True):
            model.require_forward_param_sync, model.require_backward_grad_sync = forward, backward
        self._positions.restore(notes.positions, only_closed=only_closed)
        self._session.set_counters(notes.session)
        self.step = notes.step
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


def _sample(leaves: list[Any]) -> int:
    return fingerprint_of(sample_views(leaf for leaf in leaves if shard_files.is_dense(leaf)))


def _why(error: Exception) -> str:
    return str(error) if isinstance(error, Unrecoverable) else f"{type(error).__name__}: {error}"[:500]
