"""Access control for the dashboard and Flower. Either can be installed alone, so this uses no web framework."""

import base64
import hashlib
import hmac
import re
import secrets
import time
from dataclasses import dataclass, field
from typing import Protocol
from urllib.parse import parse_qs

from fleet.system import network

_LOGIN_S = 7 * 24 * 3600


class Headers(Protocol):
    def get(self, name: str, default: str, /) -> str: ...


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: str
    headers: Headers

    @property
    def reads(self) -> bool:
        return self.method in ("GET", "HEAD")


@dataclass(frozen=True)
class Reply:
    """What to answer in place of the page that was asked for."""

    status: int
    message: str
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Access:
    secret: str = field(repr=False)
    loopback_name: str | None
    """What the server was told to listen on, if it is to answer only to loopback's names."""
    basic: bool = False
    """The secret is USER:PASSWORD, and not a token."""
    generated: bool = False

    @classmethod
    def for_owner(cls, loopback_name: str) -> "Access":
        """Access by a new token, shown only to whoever starts the server, since every local user can reach loopback."""
        return cls(secrets.token_hex(24), loopback_name, generated=True)

    def link(self, host: str, port: int) -> str:
        """The server's address. It signs its visitor in if the token was generated."""
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}/"
        return f"{address}?token={self.secret}" if self.generated else address

    def check(self, request: Request, *, needs_login: bool = True) -> Reply | None:
        """The reply to give in place of the page, or None to let the request through."""
        if self.loopback_name and not self._is_own_host(request.headers.get("host", "")):
            return Reply(403, "this server is on loopback, and answers only to localhost or its address")
        if is_from_another_site(request):
            return Reply(403, "requests from other sites are refused")
        token = parse_qs(request.query).get("token", [""])[0]
        if self.generated and request.reads and request.path == "/" and same(token, self.secret):
            return Reply(303, "signed in", {"Location": "./", "Set-Cookie": self.cookie(request)})
        if not needs_login or self.has_secret(request) or self._has_cookie(request):
            return None
        if self.basic:
            challenge = 'Basic realm="fleet", charset="UTF-8"'
            return Reply(401, "sign in with the user and password", {"WWW-Authenticate": challenge})
        how = "open the link that the server printed as it started" if self.generated else "sign in"
        message = f"{how}, or send the token in an `Authorization: Bearer` header"
        return Reply(401, message, {"WWW-Authenticate": "Bearer"})

    def has_secret(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        wanted = basic(self.secret).replace("Basic", "basic", 1) if self.basic else f"bearer {self.secret}"
        return same(f"{scheme.lower()} {given.strip()}", wanted)

    def cookie(self, request: Request) -> str:
        """A Set-Cookie header. It holds a signed date, not the secret: browsers send it to every port of the host."""
        return set_cookie(request, self._signed(int(time.time()) + _LOGIN_S), _LOGIN_S)

    def _is_own_host(self, host: str) -> bool:
        """Another site can point its own name at loopback, but cannot change the name that the browser sends."""
        name = re.sub(r":[0-9]+$", "", host).lower()
        return network.is_loopback(name) or name == str(self.loopback_name).lower()

    def _has_cookie(self, request: Request) -> bool:
        found = re.fullmatch(r"(([0-9]{1,12})\.\w+)", cookie_of(request))
        return found is not None and same(found[1], self._signed(int(found[2]))) and int(found[2]) > time.time()

    def _signed(self, expiry: int) -> str:
        return f"{expiry}.{hmac.new(_encode(self.secret), b'fleet ui %d' % expiry, 'sha256').hexdigest()}"


def basic(login: str) -> str:
    """The Authorization header for USER:PASSWORD."""
    return f"Basic {base64.b64encode(_encode(login)).decode()}"


def set_cookie(request: Request, value: str, lifetime_s: int) -> str:
    """A Set-Cookie header."""
    secure = "; Secure" if request.headers.get("origin", "").startswith("https://") else ""
    return f"{_cookie_name(request)}={value}; Max-Age={lifetime_s}; Path=/; HttpOnly; SameSite=Lax{secure}"


def cookie_of(request: Request) -> str:
    found = re.search(rf"(?:^|; *){_cookie_name(request)}=([\w.]+)", request.headers.get("cookie", ""))
    return found[1] if found else ""


def is_from_another_site(request: Request) -> bool:
    """Following a link is allowed. Browsers send Sec-Fetch-* only to loopback or HTTPS, and Origin with a POST."""
    if request.reads and request.headers.get("sec-fetch-dest", "") == "document":
        return False
    if site := request.headers.get("sec-fetch-site", ""):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin", "")
    return bool(origin) and origin.partition("://")[2] != request.headers.get("host", "")


def _cookie_name(request: Request) -> str:
    """Two servers on one host must not sign each other out."""
    port = re.search(r":([0-9]+)$", request.headers.get("host", ""))
    return f"fleet_ui_{port[1]}" if port else "fleet_ui"


def same(given: str, wanted: str) -> bool:
    """Compare digests, so that the time taken reveals neither the secret nor its length."""
    return hmac.compare_digest(hashlib.sha256(_encode(given)).digest(), hashlib.sha256(_encode(wanted)).digest())


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
