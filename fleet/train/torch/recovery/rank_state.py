"""All of a rank's state: that of the named objects, its place in the data, and Fleet's own counts."""

import math
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

from fleet.model import limits
from fleet.model.errors import DataError
from fleet.train.row_log import RowLog
from fleet.train.session import RankSession
from fleet.train.torch import ddp_buckets, lockstep
from fleet.train.torch.accelerator import get_device
from fleet.train.torch.recovery import healing, positions
from fleet.train.torch.recovery.batch_sample import BatchSample
from fleet.train.torch.recovery.groups import Groups
from fleet.train.torch.recovery.mirror import Kind, Record, Site
from fleet.train.torch.recovery.plan import Unrecoverable
from fleet.train.torch.recovery.positions import Position, Positions
from fleet.train.torch.recovery.state import Capture, OwnState, TrainingState, UsedGradients

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Notes:
    """A rank's own state, beside that of the named objects."""

    step: int
    counts: dict[str, int]
    session: tuple[Any, ...]
    models: list[tuple[bool, bool]]
    """What each DDP model's next forward and backward pass will synchronise."""
    positions: dict[str, Position]
    ever_differed: frozenset[str]
    has_always_fetched: bool
    result: Any = None
    rows: list[tuple[str, bool]] = field(default_factory=list)
    arguments: Arguments | None = None
    batch_sample: BatchSample | None = None
    """None unless a replacement's loop has to come to the same arguments."""


class RankState:
    def __init__(
        self,
        objects: Mapping[str, Any],
        current: RankSession,
        groups: Groups,
        recovery: lockstep.Recovery,
        step: int,
        *,
        is_implicit: bool,
    ) -> None:
        self._session, self._groups, self.step = current, groups, step
        self.steps_here = 0
        """How many of the steps this attempt has made."""
        sources = {name: obj for name, obj in objects.items() if positions.is_source(obj)}
        self.positions = Positions(sources, current, recovery)
        others = {name: objects[name] for name in objects.keys() - sources.keys()}
        self.named = TrainingState(others, get_device(), limits.TRIAL_OWN_STATE_BYTES if is_implicit else math.inf)
        self.rows = current.row_log = current.row_log or RowLog(muted=False)
        self.ever_differed: frozenset[str] = frozenset()
        """See `fleet.train.torch.recovery.agreement`."""
        self.has_always_fetched = True
        """Whether the program has taken new batches from one of Fleet's sources for each of its steps."""
        self._obstacle = ""
        self._has_summed = [False] * len(self.named.replicated)
        self.gradient_orders: list[list[int]] = [[] for _ in self.named.replicated]

    def end_step(self) -> None:
        self.step, self.steps_here = self.step + 1, self.steps_here + 1
        self.positions.end_step()

    def note_gradient_orders(self) -> None:
        """Call this before a recovery gives the DDP models new reducers."""
        self.named.reset_flags()
        pairs = zip(self.named.replicated, self.gradient_orders, strict=True)
        self.gradient_orders = [ddp_buckets.present_order(model) or order for model, order in pairs]

    def read(self, record: Record) -> OwnState:
        own, self.steps_here = own_state(record)
        return own

    def notes(self, at_entry: dict[str, Position] | None = None) -> Notes:
        models = [(each.require_forward_param_sync, each.require_backward_grad_sync) for each in self.named.replicated]
        try:
            places, self._obstacle = self.positions.capture(at_entry), self.positions.obstacle()
        except (ValueError, DataError) as error:  # As when batches may overtake each other.
            places, self._obstacle = {}, f"a loader has no position: {error}"
        habits = self.ever_differed, self.has_always_fetched
        return Notes(self.step, dict(self.rows.counts), self._session.counters(), models, places, *habits)

    def capture(self, notes: Notes) -> Capture:
        capture = self.named.capture(vars(notes))
        pairs = zip(self._has_summed, self.named.replicated, strict=True)
        capture.own.has_summed = self._has_summed = [known or ddp_buckets.has_summed(model) for known, model in pairs]
        capture.own.obstacle = capture.own.obstacle or self._obstacle
        return capture

    def record(
        self, unit: int, kind: Kind, capture: Capture, notes: Notes, site: Site = (), *, is_entry: bool = False
    ) -> Record:
        own = replace(capture.own, checksum=self.named.checksum(capture)) if capture.own.sharing else capture.own
        passes = self.positions.passes(notes.positions) if kind == "run" else None
        data = pickle.dumps((own, self.steps_here), pickle.HIGHEST_PROTOCOL)
        return Record(unit, kind, is_entry, data, {"weights": own.fingerprint, "passes": passes}, site)

    def result_of(self, record: Record) -> Any:
        return self.named.extras_of(own_state(record)[0])["result"]

    def install(
        self, capture: Capture, gradient_orders: list[list[int]] | None, used: UsedGradients, *, only_closed: bool
    ) -> Notes:
        """With `gradient_orders`, the DDP models move to the new group. Every rank must then call it."""
        if self.named.fingerprint(capture.shared) != capture.own.fingerprint:
            raise Unrecoverable(healing.DIFFERS)
        if capture.own.checksum and self.named.checksum(capture) != capture.own.checksum:
            raise Unrecoverable(
                "a large tensor that all ranks shared has begun to differ, and no peer has the lost one"
            )
        models, self._has_summed = self.named.replicated, list(capture.own.has_summed)
        if gradient_orders is not None:
            pairs = zip(gradient_orders, self._has_summed, strict=True)
            self.gradient_orders = [order if has_summed else [] for order, has_summed in pairs]
            self.named.reset_flags()
            self._groups.move(models, self.gradient_orders)
        notes = Notes(**self.named.install(capture, used))
        for model, (forward, backward) in zip(models, notes.models, strict=True):
            model.require_forward_param_sync, model.require_backward_grad_sync = forward, backward
        self.positions.restore(notes.positions, only_closed=only_closed)
        self._session.set_counters(notes.session)
        self.step, self.ever_differed = notes.step, notes.ever_differed
        self.has_always_fetched = notes.has_always_fetched
        return notes


def own_state(record: Record) -> tuple[OwnState, int]:
    """With the number of steps that the attempt had made."""
    own, steps_here = cast(tuple[OwnState, int], pickle.loads(record.data))
    if own.obstacle:
        raise Unrecoverable(own.obstacle)
    return own, steps_here
