"""Coordination between ranks that needs no torch. Every rank must make the same calls in the same order."""

from typing import TypeVar, cast

from fleet.model import limits
from fleet.train import link, rejoining, session

__all__ = ["barrier", "broadcast_from_rank_zero"]

T = TypeVar("T")


def barrier() -> None:
    """Wait until every rank has called this."""
    if (current := session.current()) and not current.link.set_up.is_alone:
        _exchange(current, "")


def broadcast_from_rank_zero(data: T) -> T:
    """Return rank 0's `data` on every rank. It travels through Redis, so keep it small."""
    current = session.current()
    if current is None:
        return data
    text = link.pack(data) if current.context.get_world_rank() == 0 else ""
    if (size := len(text) * 3 // 4) > limits.BROADCAST_BYTES:
        raise ValueError(
            f"the value is {limits.size(size)}, over the limit of {limits.size(limits.BROADCAST_BYTES)}; "
            "use torch.distributed for large ones"
        )
    first = current.link.set_up.agreed(lambda: _exchange(current, text))
    return cast(T, link.unpack(first)) if first else data


def _exchange(current: session.RankSession, text: str) -> str:
    """Wait for all ranks, and return rank 0's text."""
    current.collectives += 1
    texts = current.link.ask("collective", text=text, generation=current.generation)
    if texts is None:
        raise rejoining.PeerReplacedError("another rank has failed")
    return str(texts[0])
