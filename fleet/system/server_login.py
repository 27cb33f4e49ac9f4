"""Which Fleet server this process talks to, if any, and with what token."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from fleet.model.errors import SignInError, SpecError
from fleet.system import files
from fleet.system.settings import Settings

_URL = re.compile(r"https?://(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(:[0-9]{1,5})?(/[\w./~-]*)?", re.ASCII)

address: str | None = None
"""What `fleet.init` was given. It wins over the variables and the saved login."""


@dataclass(frozen=True)
class Login:
    url: str
    token: str = field(repr=False)
    ca_file: str | None = None


def current() -> Login | None:
    """A job reaches its fleet through its worker, whatever logins its node has."""
    if address:
        return _for_url(address) if address.startswith(("http://", "https://")) else None
    if "FLEET_DRIVER_SOCKET" in os.environ or "FLEET_NODE" in os.environ:
        return None
    if url := _variable("FLEET_URL"):
        return _for_url(url)
    if _variable("FLEET_REDIS_URL"):
        return None
    if (login := saved()) is None and _variable("FLEET_TOKEN"):
        raise SpecError("FLEET_TOKEN is set and FLEET_URL is not; set both, or unset the token to use the local fleet")
    return login and _for_url(login.url)


def ignore() -> None:
    """For a service, which must reach Redis and storage itself."""
    for name in ("FLEET_URL", "FLEET_TOKEN"):
        os.environ.pop(name, None)


def checked(url: str, token: str, ca_file: str | None) -> Login:
    if not _URL.fullmatch(url):  # It is not quoted, since it may hold a password.
        raise SpecError("a server's URL is https://HOST[:PORT][/PATH], with no login or query in it")
    if not token:
        raise SignInError(f"there is no token for {url}; run `fleet login {url}`, or set FLEET_TOKEN")
    if not re.fullmatch(r"[!-~]{1,200}", token):
        raise SignInError("that is not a token; `fleet users add` prints one, as one word that begins with flt_")
    return Login(url.rstrip("/"), token, ca_file and os.path.abspath(os.path.expanduser(ca_file)))


def saved() -> Login | None:
    try:
        return Login(**json.loads(_file().read_bytes()))
    except (OSError, TypeError, ValueError):
        if not os.path.exists(_file()):
            return None
        raise SignInError(f"{_file()} cannot be read; run `fleet login` again, or `fleet logout`") from None


def save(login: Login) -> None:
    files.make_private_folder(_file().parent)
    files.write_private(_file(), json.dumps(asdict(login)))


def forget() -> bool:
    existed = _file().exists()
    _file().unlink(missing_ok=True)
    return existed


def _for_url(url: str) -> Login:
    """A saved token is sent only to the server that it was saved for."""
    login = saved()
    token, ca_file = (login.token, login.ca_file) if login and login.url == url.rstrip("/") else ("", None)
    return checked(url, _variable("FLEET_TOKEN") or token, _variable("FLEET_CA_FILE") or ca_file)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _file() -> Path:
    return Settings.load().home / "login.json"
