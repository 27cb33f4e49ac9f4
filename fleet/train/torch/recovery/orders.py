"""Hears from the worker that ranks have been replaced, and gets the training thread out of its old process group."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from fleet.model.failures import PEER_ERROR
from fleet.train import rejoining
from fleet.train.link import Link
from fleet.train.torch.recovery.groups import Groups

Activity = Literal["between", "in a unit", "recovering"]

_ABORT_S = 30.0
_PATIENCE_IN_UNITS = 10
_AGAIN_S = 0.1
_STORE_ANSWERS_S = 2.0
"""A rank that has not taken its order by then may be waiting for a store whose node has gone."""


@dataclass(frozen=True)
class Order:
    generation: int
    variables: dict[str, str]
    nodes: list[str]
    replaced: list[int]


class Orders:
    def __init__(self, link: Link, groups: Groups, has_talked: Callable[[], bool]) -> None:
        self._link, self._groups, self._has_talked = link, groups, has_talked
        self.generation: int = link.greeting["generation"]
        """That of the process group which the rank is in, or is forming."""
        self.activity: Activity = "between"
        self.longest_unit_s = 0.0
        self._latest: Order | None = None
        self._is_stopping = False
        self._changed = threading.Condition()
        threading.Thread(target=self._listen, name="fleet-orders", daemon=True).start()

    @property
    def is_pending(self) -> bool:
        return self._latest is not None and self._latest.generation > self.generation

    def explains(self, error: Exception) -> bool:
        """Whether the error comes from the loss of a peer that is being replaced. This may wait to find out."""
        is_torchs = isinstance(error, RuntimeError) and PEER_ERROR.search(f"{type(error).__name__} {error}")
        if not (is_torchs or isinstance(error, rejoining.PeerReplacedError)):
            # An aborted NCCL collective can cause any error. One that is the program's own comes again.
            return self.is_pending and (self._groups.uses_nccl or self.activity == "recovering")
        if not self._link.ask("expect_order", after=self.generation):
            return False
        with self._changed:
            self._changed.wait_for(lambda: self.is_pending or self._is_stopping)
            return self.is_pending

    @contextlib.contextmanager
    def leaving_unit(self) -> Iterator[None]:
        """No group is broken during the block."""
        with self._changed:
            self.activity = "between"
            yield

    def take(self) -> Order:
        """Leave the present groups for the latest order's."""
        with self._changed:
            assert self._latest
            self.activity = "recovering"
            self._break_groups()
            self.generation = self._latest.generation
            return self._latest

    def break_groups(self) -> None:
        """Make the training thread raise, if it is waiting for other ranks."""
        with self._changed:
            self._break_groups()

    def refuse(self, reason: str) -> None:
        """No rank of this attempt is to be replaced."""
        self._link.tell("offer_recovery", obstacle=reason)

    def _listen(self) -> None:
        heard = self.generation
        with contextlib.suppress(OSError):  # The rank is ending.
            while answer := self._link.ask("next_order", after=heard):
                order = Order(**answer)
                heard = order.generation
                if self._groups.rank == min(set(range(self._groups.size)) - set(order.replaced)):
                    self._link.tell("post", topic=rejoining.ANSWERS_TOPIC, text=self._link.set_up.answers())
                with self._changed:
                    self._latest = order
                    self._changed.notify_all()
                threading.Thread(target=self._interrupt, args=[order], name="fleet-abort", daemon=True).start()
        with self._changed:
            self._is_stopping = True
            self._changed.notify_all()

    def _interrupt(self, order: Order) -> None:
        """Break the groups until the training thread has taken the order. It may be forming more meanwhile."""
        since, activity, broken_in = time.monotonic(), self.activity, None
        while True:
            with self._changed:
                if self._latest is not order or not self.is_pending:
                    return
                if self.activity != activity:
                    since, activity = time.monotonic(), self.activity
                if activity == "recovering" or time.monotonic() - since > _STORE_ANSWERS_S:
                    self._groups.hang_up_on_store()
                # Gloo counts a break as a call, which between units would pass for one of the program's own.
                is_in_the_way = activity != "between" or self._has_talked()
                if is_in_the_way and (activity != broken_in or activity == "recovering"):
                    self._break_groups()
                    broken_in = activity
            # Code that needs no other rank, such as an evaluation, may take any time.
            is_held_up = activity != "between" or (self._groups.uses_nccl and self._has_talked())
            patience_s = _ABORT_S + (activity != "recovering") * _PATIENCE_IN_UNITS * self.longest_unit_s
            if is_held_up and time.monotonic() - since > patience_s:
                self._give_up()
            time.sleep(max(_AGAIN_S, min(_STORE_ANSWERS_S, (time.monotonic() - since) / 4)))

    def _break_groups(self) -> None:
        hung = threading.Timer(_ABORT_S, self._give_up)
        hung.daemon = True
        hung.start()
        try:
            if self.activity != "between":  # The program's own calls would get no error, only wrong values.
                self._groups.break_nccl()
            self._groups.links.hang_up()
            self._groups.break_gloo()
        finally:
            hung.cancel()

    def _give_up(self) -> None:
        rejoining.give_up(self._link, f"the process group of rank {self._groups.rank} would not abort")
