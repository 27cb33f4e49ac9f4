"""Makes a rendezvous store that rank 0 hosts listen only on the rendezvous address.

torch listens on every interface, whatever address it is given, unless it is handed a socket. The store has no login.
"""

from __future__ import annotations

import sys

from .after_import import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install() -> None:
    after_import("torch.distributed.rendezvous", _wrap_store)


def _wrap_store(rendezvous: Any) -> None:
    original = getattr(rendezvous, "TCPStore", None)  # A build without torch.distributed has none.
    version = tuple(int(part) for part in sys.modules["torch"].__version__.split(".")[:2])
    if original is None or version < (2, 1):  # Older releases of torch take no socket.
        return

    def create(*arguments: Any, **options: Any) -> Any:
        given = {**dict(zip(("host_name", "port", "world_size", "is_master"), arguments)), **options}  # noqa: B905
        listener = _listen(given["host_name"], given["port"]) if given.get("is_master") else None
        if listener is not None:
            options["master_listen_fd"] = listener
            if (2, 4) <= version < (2, 8):  # These releases' default server takes no socket, but the older one does.
                options["use_libuv"] = False
        return original(*arguments, **options)

    rendezvous.TCPStore = create


def _listen(host: str, port: int) -> int | None:
    """Return a listening socket, or None to let torch reuse this process's store on the port or report the error."""
    import socket

    host = "127.0.0.1" if host == "localhost" else host
    try:
        # A name may mean another address on other hosts, so only a number says where the ranks will connect.
        family, _, _, _, address = socket.getaddrinfo(host, port, flags=socket.AI_NUMERICHOST)[0]
        return socket.create_server(address, family=family, backlog=4096).detach()
    except OSError:
        return None
