"""Notices ranks that are no longer doing the same thing, before they hang or record a wrong result.

That is a mistake in the program if no rank has been replaced. Otherwise a replacement's loop has probably gone its own
way, because of something that it was not given, and the attempt restarts.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterable
from datetime import timedelta

from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from fleet.train.torch.recovery import healing, packing
from fleet.train.torch.recovery.groups import Groups
from fleet.train.torch.recovery.mirror import Kind, Record
from fleet.train.torch.recovery.orders import Orders
from fleet.train.torch.recovery.plan import Unrecoverable

_LEAST_WAIT_S, _WAIT_IN_UNITS, _LOOK_EVERY_S = 5.0, 3, 1.0
_CHECKED_UNITS = 1024
"""After a recovery, the ranks compare this many units before they begin them. It costs a small collective each."""
_BY_STEP = "a loop that ends a pass early has to count its batches from Recoverable.step"
_OTHER_CALLS = f"since a replacement, the ranks have come to different calls of their Recoverable; {_BY_STEP}"
_DIVERGED = {
    "passes": f"since a replacement, the ranks are in different passes over their data; {_BY_STEP}",
    "weights": (
        "since a replacement, the ranks' weights differ; name every optimizer and scheduler, and whatever else the "
        "step depends on"
    ),
}


class Agreement:
    def __init__(self, orders: Orders, groups: Groups) -> None:
        self._orders, self._groups, self._checks_left = orders, groups, 0
        self._under_way: tuple[int, Kind, float] | None = None
        self._mismatch = ""
        threading.Thread(target=self._watch, name="fleet-agreement", daemon=True).start()

    def begin(self, unit: int, kind: Kind) -> None:
        self._under_way = unit, kind, time.monotonic()

    def begin_checks(self) -> None:
        self._checks_left = _CHECKED_UNITS

    def check(self, kind: Kind, shared: Iterable[Tensor]) -> None:
        """Every rank calls it before a unit. Collectives that do not match may end a process, or mix up tensors."""
        if not self._checks_left:
            return
        # Replacements may have changed the shared tensors on their way in.
        sums = packing.checksum(shared) if self._checks_left == _CHECKED_UNITS else None
        if not self._groups.agree((kind, sums)):
            raise Unrecoverable(healing.DIFFERS if self._groups.agree(kind) else _OTHER_CALLS)
        self._checks_left -= 1

    def compare(self, own: Record, wards: Iterable[Record], ever_differed: frozenset[str]) -> frozenset[str]:
        """Returns all that has differed between the ranks. What did so before any replacement is the program's way."""
        for theirs in wards:
            if theirs.kind != own.kind:
                self._mismatch = self._describe(own.kind, theirs.kind)
                self.raise_mismatch()
            if theirs.outline != own.outline:
                new = {name for name in _DIVERGED if theirs.outline[name] != own.outline[name]} - ever_differed
                if new and self._orders.generation:
                    raise Unrecoverable(_DIVERGED[min(new)])
                ever_differed |= new
        return ever_differed

    def raise_mismatch(self) -> None:
        if self._mismatch and self._orders.generation:
            raise Unrecoverable(f"since a replacement, {self._mismatch}")
        if self._mismatch:
            self._orders.refuse(self._mismatch)
            raise RuntimeError(self._mismatch) from None

    def _describe(self, own: str, other: str) -> str:
        return (
            f"rank {self._groups.rank} is in Recoverable.{own} while another rank is in Recoverable.{other}; "
            "all ranks must make the same calls, and work that one rank does alone needs no Recoverable.call"
        )

    def _watch(self) -> None:
        """Ranks in different kinds of unit may each wait for the other. So a unit that takes long tells its kind."""
        told = None
        while not self._mismatch:
            time.sleep(_LOOK_EVERY_S)
            unit, orders = self._under_way, self._orders
            if unit is None or unit is told or orders.activity != "in a unit" or orders.is_pending:
                continue
            if time.monotonic() - unit[2] > max(_LEAST_WAIT_S, _WAIT_IN_UNITS * orders.longest_unit_s):
                told, first = unit, _first_kind(orders.generation, unit[0], unit[1])
                if first != unit[1] and self._under_way is unit and not orders.is_pending:
                    self._mismatch = self._describe(unit[1], first)
                    orders.break_groups()


def _first_kind(generation: int, unit: int, kind: Kind) -> str:
    """The training thread may hold the default store's connection, so this makes another."""
    with contextlib.suppress(RuntimeError):  # The store has gone with its node, which the coordinator notices.
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = TCPStore(*address, timeout=timedelta(seconds=_LEAST_WAIT_S), wait_for_workers=False)
        return store.compare_set(f"fleet/units/{generation}/{unit}", "", kind).decode()
    return kind
