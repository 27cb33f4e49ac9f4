"""Makes a rendezvous store that rank 0 hosts listen only on the rendezvous address.

torch listens on every interface, whatever address it is given, unless it is handed a socket. The store has no login.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

_MODULE = "torch.distributed.rendezvous"


def install() -> None:
    if _MODULE in sys.modules:
        _wrap_store(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _wrap_store(module)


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
