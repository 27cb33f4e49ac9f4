"""Chooses this process's backend: a server, the fleet at FLEET_REDIS_URL, a driver's worker, or the local fleet."""

import atexit
import os
import threading
from dataclasses import dataclass, field, replace
from typing import Any

from fleet.client import driver_backend
from fleet.client.backend import Backend
from fleet.client.direct.backend import DirectBackend
from fleet.local.local_fleet import Shape
from fleet.system import server_login, worker_calls
from fleet.system.settings import Settings


@dataclass
class Defaults:
    """What `fleet.init` chose."""

    address: str | None = None
    shape: Shape = field(default_factory=lambda: Shape(stretch=True))
    fields: dict[str, Any] = field(default_factory=dict)
    """Defaults for every job's spec."""
    working_dir: str | None = None
    show_logs: bool = True


_direct: dict[Settings, DirectBackend] = {}
_defaults: Defaults | None = None
_lock = threading.Lock()


def current() -> Backend:
    """The backend that the settings now call for. It keeps a local fleet up until `close_all`."""
    if login := server_login.current():
        from fleet.client import server_backend

        return server_backend.connect(login)
    chosen, settings = defaults(), Settings.load()
    if (socket := os.environ.get(worker_calls.SOCKET_VARIABLE)) and not (chosen.address or settings.redis_url):
        return driver_backend.connect(socket)
    if chosen.address:
        settings = replace(settings, redis_url=None if chosen.address == "local" else chosen.address)
    with _lock:
        if settings not in _direct:
            _direct[settings] = DirectBackend(settings)
    _direct[settings].shape = chosen.shape
    return _direct[settings]


def defaults() -> Defaults:
    return _defaults or Defaults()


def configure(chosen: Defaults | None) -> None:
    global _defaults
    _defaults, server_login.address = chosen, chosen.address if chosen else None


def configured() -> bool:
    return _defaults is not None


@atexit.register
def close_all() -> None:
    for backend in list(_direct.values()):
        backend.close()
