"""Which requests reach Flower."""

import base64
import hmac
import ipaddress

from tornado.httputil import HTTPServerRequest

_POSTS = ("/tasks/datatable", "/api/task/revoke/")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def basic(login: str) -> str:
    return f"Basic {base64.b64encode(login.encode(errors='surrogateescape')).decode()}"


def objection(request: HTTPServerRequest, login: str | None) -> tuple[int, str] | None:
    """The status and the reason with which to refuse it."""
    headers, reads = request.headers, request.method in ("GET", "HEAD")
    if reads and request.path == "/healthcheck":
        return None
    # Another site can point its own name at 127.0.0.1, and a browser then lets its pages read ours.
    if login is None and not is_loopback(request.host_name):
        return 403, "Without FLEET_FLOWER_AUTH, Flower answers only to localhost and loopback addresses."
    if _is_cross_site(request) and not (reads and headers.get("Sec-Fetch-Dest") == "document"):
        return 403, "Requests from other sites are refused."
    if login and not hmac.compare_digest(headers.get("Authorization", "").encode(), basic(login).encode()):
        return 401, "Log in with the user and password in FLEET_FLOWER_AUTH."
    if not (reads or (request.method == "POST" and request.path.startswith(_POSTS))):
        return 403, "Terminate is the only control here. See `fleet drain`, `fleet cancel` and `fleet submit`."
    return None


def _is_cross_site(request: HTTPServerRequest) -> bool:
    """Browsers send Sec-Fetch-Site only to loopback and over HTTPS, but Origin with every POST."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    return origin is not None and origin.partition("://")[2] != request.host
