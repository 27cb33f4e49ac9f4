"""Why an attempt failed, and whose fault it was."""

import re
from dataclasses import dataclass
from typing import Literal

NODE_UNFIT = "NodeUnfit"
"""The type of a `node` failure in which the node is alive, and its own trouble has stopped the attempt."""

STORAGE_AWAY = "StorageUnavailable"
"""The type of a `node` failure in which storage stayed silent for too long. It says nothing against the node."""

OLDER_PEERS = "OlderPeers"
"""The type of a `node` failure in which a rank cannot work with its peers on nodes that have yet to be upgraded."""

HANG = "Hang"
"""The type of a `process` failure of a rank that is alive, and has made no progress for `hang_timeout_s`."""

LATE = "LateRank"
"""The type of a `process` failure of a rank that did not fail itself, but kept others waiting until they did."""

MEMORY_LIMIT = "MemoryLimit"
"""The type of a `process` failure of a rank that was killed for passing the job's `memory_limit`."""

PEER_ERROR = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Read error|Connection refused|connectFullMesh"
    r"|gloo/transport|NCCL (error|communicator)|ncclRemoteError|Dist(Network|Store|Backend)Error"
    r"|Horovod has been shut down|Application timeout caused pair closure|PeerReplaced"
)
"""Matches the type and message of what a rank sees when a peer has gone. It is the root cause only if alone."""


@dataclass(slots=True)
class Failure:
    """Why a process ended badly. `kind` says whose fault it was, and so whether to retry.

    process: the job's own code; spends `max_failures`.
    setup: it could not start, or a callback or storage failed; a retry would fail the same way.
    node: the node was lost, left or is in trouble, or storage was away; retried for free.
    checkpoint: the resume point is damaged; retried for free from an older one.
    """

    kind: Literal["process", "setup", "node", "checkpoint"]
    type: str
    message: str
    traceback: str = ""
    rank: int | None = None
    node: str | None = None
    exit_code: int | None = None
    pickled: str | None = None
    echoed: bool = False
    """The traceback was read from the rank's own output, so followers have seen it already."""
    local: bool = False
    """With `setup`: this node lacks something that others may have, such as a mount, so they are tried first."""

    def headline(self) -> str:
        who = " on ".join(filter(None, (None if self.rank is None else f"rank {self.rank}", self.node)))
        first_line = self.message.strip().partition("\n")[0][:500]
        return ": ".join(filter(None, (who, self.type, first_line)))
