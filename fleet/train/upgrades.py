"""During a rolling upgrade a gang may have ranks of two releases, which divide data and compare weights differently."""

import sys

from fleet.train import session


class OlderPeers(Exception):
    """The coordinator recognises this class by its name; see `fleet.model.failures.OLDER_PEERS`."""


def has_older_peers() -> bool:
    current = session.current()
    return bool(current and current.link.greeting.get("older_peers"))


def require_upgraded_peers(what: str) -> None:
    """End the attempt if some of its ranks run the previous release. The job then waits for upgraded nodes."""
    if has_older_peers() and (current := session.current()):
        message = f"{what} needs the same release of Fleet on every node"
        current.link.fail(OlderPeers(message), "node", f"fleet: {message}")
        sys.exit(1)
