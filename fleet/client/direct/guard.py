"""Checks and records the calls that a server or a worker makes for someone who has no Redis login."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from fleet.client import permissions, wire
from fleet.client.backend import Backend
from fleet.client.direct import submission_checks, submitting
from fleet.client.direct.backend import DirectBackend
from fleet.model.errors import FleetError, SpecError
from fleet.model.events import Prioritized, Requested, TraceAsked
from fleet.model.spec import parse_spec, step_range
from fleet.model.users import Caller
from fleet.store import audit, users
from fleet.store.objects.roots import Roots


def caller() -> Caller:
    found = users.acting.get()
    assert found is not None, "a guarded call was made for nobody"
    return found


class Guard:
    """A `Backend` for whoever `users.acting` names.

    With `roots`, it reaches no storage outside them, and neither do the jobs that it submits.
    """

    def __init__(self, backend: DirectBackend, roots: Callable[[], Roots] | None = None) -> None:
        self._backend, self._roots = backend, roots

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_") or not hasattr(Backend, method):
            raise AttributeError(method)
        return functools.partial(self._call, method)

    @contextlib.contextmanager
    def recording(self, action: str, subject: str) -> Iterator[None]:
        """The entry comes first, so that no action lacks one. If the action fails, a second entry says why."""
        self._record(action, subject)
        try:
            yield
        except FleetError as error:
            with contextlib.suppress(FleetError):
                self._record(action, subject, str(error))
            raise

    def _call(self, method: str, /, *arguments: Any, **options: Any) -> Any:
        declared, who = getattr(Backend, method), caller()
        level, action = permissions.of(declared)
        given = wire.named_arguments(method, arguments, options)
        subject: Any = next(iter(given.values()), "")
        if method == "request":
            action, subject = _described(subject), subject.job_id
        elif action:
            action = action.format_map(given)
        with (
            self.recording(action, str(subject) if isinstance(subject, str) else "")
            if action
            else contextlib.nullcontext()
        ):
            who.require("user" if level == "owner" else level, action or f"call {method}")
            if level == "owner":
                job_id = subject if method == "request" else given["job_id"]
                who.require_owner(self._backend.get(job_id).get("owner"), f"job {job_id}")
            roots = self._roots() if self._roots and given.keys() & {"home", "start_from", "packed"} else None
            if roots:
                roots.require(given.get("home"))
                roots.require_for_start(given.get("start_from"))
            if method == "submit" and submission_checks.is_repeat(self._backend, who, roots, **given):
                return submitting.store_sweep(self._backend, given["job_id"], given["packed"])
            if method == "submit" and roots:
                spec = given["packed"].spec.model_copy(update={"confined_to": roots.all})
                given["packed"] = dataclasses.replace(given["packed"], spec=spec)
            return getattr(self._backend, method)(**given)

    def _record(self, action: str, subject: str, error: str | None = None) -> None:
        with self._backend.using() as redis:
            audit.add(redis, caller(), action, subject, error)


def _described(request: Requested | Prioritized | TraceAsked) -> str:
    """It also checks the request's numbers, which the coordinator trusts."""
    if isinstance(request, Requested):
        return request.action
    if isinstance(request, Prioritized):
        return f"set priority {parse_spec({'command': ['-'], 'priority': request.priority}).priority}"
    try:
        step_range(f"{request.request.first + 1}:{request.request.first + 1 + request.request.steps}")
    except ValueError as error:
        raise SpecError(f"a trace {error}") from None
    return "trace"
