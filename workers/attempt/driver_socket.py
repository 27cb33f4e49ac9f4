"""The Unix socket on which a driver or a rank reaches its fleet. `fleet.system.worker_calls` is the other end.

Each connection has a thread, so a call that waits for Redis or storage holds up neither the worker nor any other call.
"""

import contextlib
import functools
import inspect
import json
import pickle
import socket
import threading
import typing
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from fleet.client.backend import Backend, PackedJob
from fleet.client.driver_backend import DriverBackend
from fleet.client.interactive.calls import TunnelCalls
from fleet.model import codec
from fleet.model.effects import Effect
from fleet.model.errors import FleetError, NotAllowedError, SpecError
from fleet.model.events import Prioritized, Requested, TraceAsked
from fleet.model.provenance import Provenance
from fleet.model.run_inputs import RunInputs
from fleet.model.spec import JobSpec, Sweep
from fleet.system.worker_calls import TYPE_KEY
from workers.attempt.context import AttemptContext
from workers.attempt.driver_operations import FILE_METHODS, DriverOperations
from workers.attempt.listener import Listener

_METHODS = {name for name in dir(DriverBackend) if not name.startswith("_")}
_OPERATORS_METHODS = {"drain", "undrain", "forget", "set_project", "add_pool"}
_USERS_METHODS = {"add_user", "remove_user", "set_role", "replace_token", "export_users", "import_users"}
"""With these, a job could get a token, and so go on acting for its owner after it has ended."""
_TUNNEL_METHODS = {name for name in dir(TunnelCalls) if not name.startswith("_")}
_RANKS_METHODS = {name for name in dir(Backend) if not name.startswith("_")} - _OPERATORS_METHODS | FILE_METHODS
_UNION_MEMBERS = {kind.__name__: kind for kind in (*typing.get_args(Effect), Requested, Prioritized, TraceAsked)}
"""The dataclasses that a parameter's annotation does not single out."""


class DriverSocket:
    def __init__(self, ctx: AttemptContext, path: Path) -> None:
        self._ctx = ctx
        self._operations: DriverOperations | None = None
        """Made at the first connection, since most ranks make none."""
        self._peers: set[socket.socket] = set()
        self.listener = Listener(ctx, path, self._connected)

    def close(self) -> None:
        """Disconnect whatever has outlived the driver. Calls that are under way run to their end."""
        self.listener.close()
        for peer in list(self._peers):
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
        if self._operations:
            self._ctx.node.in_thread(self._operations.redis().close)

    def _connected(self, peer: socket.socket) -> None:
        peer.setblocking(True)
        self._peers.add(peer)
        self._operations = self._operations or DriverOperations(self._ctx)
        threading.Thread(target=self._serve, args=[peer], name="driver", daemon=True).start()

    def _serve(self, peer: socket.socket) -> None:
        """However this ends, the connection is closed, so the caller is never left waiting."""
        with peer, contextlib.suppress(EOFError, OSError, ValueError):
            try:
                with Connection(peer.dup().detach()) as connection:
                    while True:
                        count, _, call = connection.recv_bytes().partition(b" ")
                        blobs = [connection.recv_bytes() for _ in range(int(count))]
                        connection.send_bytes(self._answer(call, blobs))
            finally:
                self._peers.discard(peer)

    def _answer(self, call: bytes, blobs: list[bytes]) -> bytes:
        try:
            method, arguments = _parse(call, blobs)
            if not (self._ctx.is_driver or method in _RANKS_METHODS):
                raise FleetError(f"a rank may submit, read and steer jobs, but may not call {method}")
            if method in _USERS_METHODS:
                raise NotAllowedError(f"a job may not call {method}")
            if method in _TUNNEL_METHODS:
                raise NotAllowedError("a job may not enter a job; run this command outside any job")
            assert self._operations
            with contextlib.nullcontext() if method == "sign_read" else self._operations.using():
                return pickle.dumps((True, self._operations.call(method, arguments)))
        except FleetError as error:
            return pickle.dumps((False, error))
        except Exception as error:
            self._ctx.log.exception("a driver's call failed")
            return pickle.dumps((False, FleetError(f"the driver's worker failed: {type(error).__name__}: {error}")))


def _parse(call: bytes, blobs: list[bytes]) -> tuple[str, dict[str, Any]]:
    """Return the method's name and its arguments, each checked against its annotation in `DriverBackend`."""
    try:
        method, arguments, options = json.loads(call, object_hook=functools.partial(_from_json, blobs))
        if method not in _METHODS:
            raise ValueError(f"there is no method {method!r}")
        signature, validators = _parameters(method)
        _, *given = signature.bind(None, *arguments, **options).arguments.items()
        return method, {name: validators[name](value) for name, value in given}
    except (LookupError, TypeError, ValueError) as error:
        raise SpecError(f"the driver's worker cannot understand this call: {error}") from None


@functools.cache
def _parameters(method: str) -> tuple[inspect.Signature, dict[str, Callable[[Any], Any]]]:
    function = getattr(DriverBackend, method)
    hints = typing.get_type_hints(function, localns={**_UNION_MEMBERS, "Effect": Effect, "Sweep": Sweep})
    return inspect.signature(function), {name: _validator(kind) for name, kind in hints.items() if name != "return"}


def _validator(kind: Any) -> Callable[[Any], Any]:
    if kind is PackedJob:  # Its annotations name classes that its module does not import.
        return _packed_job
    # Before Python 3.12, pydantic refuses a `typing.TypedDict`.
    return TypeAdapter(dict if typing.is_typeddict(kind) else kind).validate_python


def _packed_job(fields: dict[str, Any]) -> PackedJob:
    inputs = fields["inputs"] and codec.from_document(RunInputs, fields["inputs"])
    spec, provenance = JobSpec.model_validate(fields["spec"]), codec.from_document(Provenance, fields["provenance"])
    return PackedJob(spec, fields["blobs"], fields["import_path"], inputs, provenance)


def _from_json(blobs: list[bytes], fields: dict[str, Any]) -> object:
    name = fields.pop(TYPE_KEY, None)
    if name == "bytes":
        return blobs[fields["index"]]
    return codec.from_document(_UNION_MEMBERS[name], fields) if name in _UNION_MEMBERS else fields
