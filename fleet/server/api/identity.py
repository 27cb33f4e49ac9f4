"""Who sent a request: by a token, by a trusted proxy's word, or by a browser's session."""

import re
from dataclasses import dataclass, field, replace

from fleet.client.direct.backend import DirectBackend
from fleet.model.errors import NotAllowedError, SignInError
from fleet.model.users import NAME, Caller, Role
from fleet.server import auth
from fleet.server.auth import Request
from fleet.store import users

PROXY_SECRET_HEADER = "x-fleet-proxy-secret"


@dataclass(frozen=True)
class TrustedProxy:
    header: str
    """It has the name of the user whom the proxy has signed in."""
    secret: str = field(repr=False)
    """Jobs can reach the server too, so an address would not prove that a request came through the proxy."""
    default_role: Role | None
    """For a name that is not among the users. With None, it is refused."""


class Identities:
    def __init__(self, backend: DirectBackend, proxy: TrustedProxy | None) -> None:
        self._backend, self._proxy = backend, proxy

    def caller(self, request: Request, address: str) -> Caller:
        """Redis is asked every time, so that a revoked token stops working at once on every server."""
        token, proxy = _token(request), self._proxy
        with self._backend.using() as redis:
            if token:
                found = users.by_token(redis, token)
            elif proxy and auth.same(request.headers.get(PROXY_SECRET_HEADER, ""), proxy.secret):
                name = request.headers.get(proxy.header, "")
                if not re.fullmatch(NAME, name):
                    raise SignInError(f"the proxy has put no valid user's name in {proxy.header}")
                found = users.by_name(redis, name) or (proxy.default_role and Caller(name, proxy.default_role))
                if not found:
                    raise NotAllowedError(
                        f"{name} is not a user of this fleet; an admin can run `fleet users add {name}`"
                    )
            elif session := auth.cookie_of(request):
                found = users.by_session(redis, session)
            else:
                raise SignInError("sign in, or send your token in an `Authorization: Bearer` header")
            if not found and not users.exist(redis):
                raise SignInError("this fleet has no users; its operator can add them, or run `fleet users import`")
        if not found:
            raise SignInError("the token is wrong, or has been revoked; ask an admin for a new one, and sign in again")
        return replace(found, via=address)

    def sign_in(self, request: Request, caller: Caller) -> str:
        """Returns a Set-Cookie header."""
        if not (caller.name and (token := _token(request))):
            raise SignInError("signing in takes a token")
        with self._backend.using() as redis:
            return auth.set_cookie(request, users.open_session(redis, caller.name, token), users.SESSION_S)

    def sign_out(self, request: Request) -> str:
        with self._backend.using() as redis:
            users.close_session(redis, auth.cookie_of(request))
        return auth.set_cookie(request, "", 0)


def _token(request: Request) -> str:
    """A proxy may pass on a bearer token of its own, which is not taken for one of Fleet's."""
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    is_ours = given.strip().startswith("flt_") or not request.headers.get(PROXY_SECRET_HEADER, "")
    return given.strip() if scheme.lower() == "bearer" and is_ours else ""
