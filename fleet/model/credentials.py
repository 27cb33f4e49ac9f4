"""Which variables hold credentials, so that logs, specs and jobs can all be kept clear of the same ones."""

import re
from collections.abc import Mapping
from urllib.parse import unquote

from fleet.model.errors import SpecError

SECRET_PREFIX = "FLEET_SECRET_"
STORAGE = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
"""Jobs do get these, since ranks read datasets themselves."""

_SERVICES = re.compile(
    r"FLEET_((DRIVER_)?REDIS_URL|WEBHOOK_(URL|SECRET)|UI_TOKEN|FLOWER_AUTH)|FLOWER_(BASIC_AUTH|COOKIE_SECRET)"
    r"|REDIS_(SUBMITTER|WORKER|COORDINATOR|DRIVER|VIEWER|FLOWER|OPERATOR|REPLICA|SENTINEL|ADMIN)_PASSWORD(_OLD)?"
)
_IN_URL = re.compile(r'(://[^\s:/"]*:)([^\s/"]+)(?=@)|([?&]ssl_password=)([^\s&"\\]+)')


def of_services(variables: Mapping[str, str]) -> set[str]:
    """The names of those that no job should have, and of any other that repeats the Redis password."""
    passwords = _passwords(variables.get("FLEET_REDIS_URL", ""))
    return {
        name
        for name, value in variables.items()
        if _SERVICES.fullmatch(name) or (passwords and (value in passwords or passwords & _passwords(value)))
    }


def values(variables: Mapping[str, str]) -> dict[str, str]:
    """Each text that must not be shown, and the variable that it is from."""
    found: dict[str, str] = {}
    for name, value in variables.items():
        if name.endswith("REDIS_URL") and _SERVICES.fullmatch(name):
            found |= dict.fromkeys(_passwords(value), name)
        elif name in STORAGE or name.startswith(SECRET_PREFIX) or _SERVICES.fullmatch(name):
            found[value.strip()] = name
            if name.endswith("_AUTH"):  # USER:PASSWORD, perhaps several.
                found |= {login.partition(":")[2]: name for login in value.split(",")}
            elif name == "FLEET_WEBHOOK_URL":  # HTTP clients' errors quote the path alone, and the token is there.
                found[re.sub(r"^\w+://[^/]*", "", value.strip())] = name
    return found


def is_credential(name: str, value: str) -> bool:
    return name in STORAGE or name.startswith(SECRET_PREFIX) or bool(values({name: value}))


def without_passwords(text: str) -> str:
    """Those in URLs, whoever's they are."""
    return _IN_URL.sub(r"\1\3***", text)


def check_location(location: str) -> None:
    """No bucket's name has a colon or an @, and a secret key may have a slash."""
    if re.match(r"\w+://([^/]*@|[^/:]*:.*@)", location):
        raise SpecError(
            "a storage URL cannot hold a login, since it is stored and shown; write s3://bucket/prefix, and set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )


def _passwords(text: str) -> set[str]:
    return {form(found[2] or found[4]) for found in _IN_URL.finditer(text) for form in (str, unquote)}
