"""`Backend`, through a Fleet server. Each call is one request, which `fleet.server.api` answers."""

import functools
import hashlib
import itertools
import os
from collections.abc import Callable
from typing import Any, cast

from fleet.client import wire
from fleet.client.backend import Backend, FleetInfo, PackedJob
from fleet.model import layout, limits
from fleet.model.errors import FleetError, SpecError, UnavailableError
from fleet.store.objects.roots import containing
from fleet.store.objects.served import Served
from fleet.system import server_requests
from fleet.system.server_login import Login

_UNREPEATED = ("add_user", "remove_user", "replace_token", "follow", "unfollow")
"""A second try at the first three would fail although the first had worked, and a follower does its own retrying."""
_ANSWER_S = 30.0
_OPERATION_S = 6 * 3600.0
"""A server answers only when an operator's command has ended, and each of its steps has its own timeout."""
_WORTH_ASKING = 1 * limits.MIB
"""Smaller code is sent without asking whether the fleet has it."""


class ServerBackend:
    def __init__(self, login: Login) -> None:
        self.server = server_requests.connect(login)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method not in wire.METHODS:
            raise AttributeError(method)
        return functools.partial(self._call, method)

    def info(self) -> FleetInfo:
        return FleetInfo(local=False, stopped=False, established=self.server.has_answered)

    def connect(self, start: bool = True) -> bool:
        return bool(self.server.session)

    def user(self) -> str | None:
        return str(self.server.session["user"])

    def kept_source(self, job_id: str) -> None:
        return None

    def unfollow(self, follower: str) -> None:
        """The server frees an idle follower by itself, so nothing is lost if it is away."""
        try:
            self._call("unfollow", follower)
        except FleetError:
            return

    def resolve_start(self, start_from: str) -> str:
        return str(self._call("resolve_start", self._reachable(start_from)))

    def submit(self, job_id: str, packed: PackedJob, place: tuple[str, str] | None = None) -> None:
        """The body is a line of JSON and then the blobs, so the job exists only once all of it has arrived."""
        spec = packed.spec.model_dump(mode="json", exclude_defaults=True)
        spec |= {"resume": packed.spec.resume, "checkpoint_order": packed.spec.checkpoint_order}
        if packed.spec.start_from:
            spec["start_from"] = self._reachable(packed.spec.start_from)
        blobs, session = dict(packed.blobs), self.server.session
        if len(code := blobs.get("code", b"")) >= _WORTH_ASKING:
            digest = hashlib.sha256(code).hexdigest()
            if Served(self.server, session["roots"][0]).exists(layout.blob(digest)):
                spec["code"], _ = digest, blobs.pop("code")
        if (size := sum(map(len, blobs.values()))) > limits.UPLOAD_BYTES:
            raise SpecError(f"the job is {limits.size(size)}, and a server takes {limits.size(limits.UPLOAD_BYTES)}")
        head: dict[str, object] = {"job_id": job_id, "spec": spec, "place": place, "import_path": packed.import_path}
        head |= {
            "inputs": packed.inputs,
            "provenance": packed.provenance,
            "blobs": {n: len(b) for n, b in blobs.items()},
        }
        line = wire.dumps(head) + b"\n"
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(len(line) + size)}
        try:
            self.server.request("POST", "submit", lambda: itertools.chain([line], blobs.values()), headers)
        except UnavailableError as error:
            raise UnavailableError(f"{error}. See `fleet status {job_id}` before you submit the job again") from None

    def _reachable(self, start_from: str) -> str:
        """A folder that only this machine has is uploaded."""
        folder = layout.split_start(start_from)[0]
        if not folder.startswith("/") or containing(self.server.session["roots"], folder):
            return start_from
        if not os.path.isdir(folder):
            found = "is a file; give its folder" if os.path.exists(folder) else "is not on this machine"
            raise SpecError(f"there is no checkpoint to start from: {folder} {found}")
        from fleet.client.submission import uploading

        return uploading.store(self.server, start_from)

    def _call(self, method: str, /, *arguments: object, **options: object) -> Any:
        declared = getattr(Backend, method)
        given = wire.named_arguments(method, arguments, options)
        silence_s = given["wait_s"] + _ANSWER_S if "wait_s" in given else None
        answer = self.server.call(method, wire.dumps(given), repeat=method not in _UNREPEATED, silence_s=silence_s)
        return wire.result_from_json(declared, answer)


def operate(login: Login, route: str, **arguments: object) -> Any:
    """Have the server run an operator's command."""
    return server_requests.connect(login).call(route, wire.dumps(arguments), repeat=False, silence_s=_OPERATION_S)


@functools.cache
def connect(login: Login) -> Backend:
    return cast(Backend, ServerBackend(login))
