"""What every part of one attempt on one node needs: its plan, its folder, and ways to speak and to store."""

import json
import time
from collections.abc import Callable
from typing import TypeVar

import structlog

from fleet.model import events
from fleet.model.errors import StorageError
from fleet.model.state import Plan
from fleet.store import feeds
from fleet.store.storage import patiently
from workers.node import Node
from workers.secrets import Redactor

T = TypeVar("T")


class SetupError(Exception):
    """The attempt cannot start here, and another would fare no better."""


class Scope:
    def __init__(self, node: Node, plan: Plan) -> None:
        self.node, self.plan, self.spec = node, plan, plan.spec
        self.job_id, self.token, self.number = plan.job_id, plan.attempt.token, plan.attempt.number
        self.ids = plan.job_id, plan.attempt.token
        self.is_driver = plan.attempt.role == "driver"
        self.world_size = len(plan.attempt.trainers)
        self.ranks = [number for number, rank in enumerate(plan.attempt.ranks) if rank.node == node.name]
        self.trainers = [number for number in self.ranks if number < self.world_size]
        self.nodes = list(dict.fromkeys(rank.node for rank in plan.attempt.ranks))
        self.node_rank = self.nodes.index(node.name)
        self.folder = node.folder / "attempts" / self.token
        self.log = structlog.get_logger().bind(job=self.job_id, attempt=self.number)
        self.redactor = Redactor()
        self.closed = False

    def note(self, text: str, *, warning: bool = False) -> None:
        row = feeds.note_row(time.time(), text, warning)
        self.node.uplink.row("log", self.job_id, self.token, json.dumps(row).encode())

    def trouble(self, text: str) -> None:
        """Tell the job's user, in its log and its status."""
        self.log.warning(text)
        self.node.uplink.event(events.Troubled(self.job_id, f"on {self.node.name}: {text}"))

    async def store(self, action: Callable[[], T]) -> T:
        """Do something with storage, in a thread, retrying through an outage and saying so."""
        told = False

        def on_trouble(error: StorageError) -> None:
            nonlocal told
            if self.closed or isinstance(error.__context__, PermissionError):  # A file here that we may not read.
                raise error
            if not told:
                told = True
                self.node.loop.call_soon_threadsafe(self.trouble, f"{error}; retrying")

        return await self.node.in_thread(lambda: patiently(action, self.node.settings.storage_timeout_s, on_trouble))
