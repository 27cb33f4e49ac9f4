"""The messages by which an attempt's nodes agree on a snapshot. An attempt on one node sends none."""

import json
import time
from dataclasses import asdict, dataclass

from workers.attempt.context import AttemptContext

_HEARTBEAT_S = 15.0
_SILENCE_S = 120.0


@dataclass(frozen=True)
class FolderStatus:
    """The status of one node's checkpoint folder."""

    ready: bool = True
    """The folder holds no half-written save."""
    unsaved: bool = False
    """The folder has changes that need a snapshot."""
    involved: bool = False
    """The node's ranks have written or deleted something."""
    saves: int = 0
    marked: bool = False
    exact: bool = False
    gone: bool = False
    """The node's ranks have exited."""
    finished: bool = False
    """The ranks had done all of their work when they exited."""


@dataclass(frozen=True)
class SnapshotRequest:
    """Node 0 asks these nodes for their parts of a snapshot."""

    serial: int
    members: list[int]
    saves: list[int]
    """The save to take from each member. By the time that a member answers, it may have made the next one."""
    number: int
    needs_all_shards: bool
    repeats: bool = False
    """The last snapshot is to be stored again, now that its score has been reported."""
    may_repeat: bool = False
    """Members keep their copies, since the script may write over its files before it reports their score."""


class Peers:
    def __init__(self, ctx: AttemptContext) -> None:
        self._ctx = ctx
        self.alone = len({rank.node for rank in ctx.plan.attempt.trainers}) == 1
        self.sharing = False
        """This node is waiting for the other members of a snapshot."""
        self._own: FolderStatus | None = None
        self._posted_at = 0.0
        self._heard: dict[int, tuple[str, FolderStatus, float]] = {}

    def publish(self, status: FolderStatus) -> None:
        """Publish this node's status. It is repeated as a heartbeat while any node waits for a snapshot."""
        now = time.monotonic()
        due = now - self._posted_at > _HEARTBEAT_S and any(each.unsaved or each.gone for each in self.all().values())
        if not self.alone and (status != self._own or due):
            self._ctx.peer_messages.post("folder", self._ctx.node_rank, json.dumps([asdict(status), now]))
            self._posted_at = now
        self._own = status

    def all(self) -> dict[int, FolderStatus]:
        """Return each node's status by node rank. A worker of release 0.1.0 never publishes one."""
        for node_rank, text in ({} if self.alone else self._ctx.peer_messages.latest("folder")).items():
            if node_rank not in self._heard or self._heard[node_rank][0] != text:
                self._heard[node_rank] = text, FolderStatus(**json.loads(text)[0]), time.monotonic()
        heard = {node_rank: status for node_rank, (_, status, _) in self._heard.items()}
        return heard | ({self._ctx.node_rank: self._own} if self._own else {})

    def silent_node(self, since: float) -> str | None:
        for node_rank, (_, _, heard_at) in self._heard.items():
            if time.monotonic() - max(heard_at, since) > _SILENCE_S:
                return self._ctx.nodes[node_rank]
        return None

    def send_request(self, request: SnapshotRequest) -> None:
        if len(request.members) > 1:
            self._ctx.peer_messages.post("snapshot", 0, json.dumps(asdict(request)))

    def last_request(self) -> SnapshotRequest | None:
        text = self._ctx.peer_messages.latest("snapshot").get(0)
        return SnapshotRequest(**json.loads(text)) if text else None

    async def share(self, request: SnapshotRequest, stage: str, text: str) -> dict[int, str]:
        """Give each member this node's text, and wait for theirs."""
        if len(request.members) == 1:
            return {0: text}
        topic = f"snapshot:{request.serial}:{stage}"
        self._ctx.peer_messages.post(topic, self._ctx.node_rank, text)
        self.sharing = True
        try:
            texts = await self._ctx.peer_messages.gather(topic, len(request.members))
            return dict(zip(request.members, texts, strict=True))
        finally:
            self.sharing = False
