"""Recognises credentials, so that logs, specs and jobs are all kept clear of the same ones."""

import functools
import json
import re
from collections.abc import Mapping
from urllib.parse import unquote

from fleet.model.errors import SpecError

SECRET_PREFIX = "FLEET_SECRET_"
STORAGE = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
"""Jobs get these to read datasets, unless they came through a server."""

_SHORTEST_KEY = 12
"""A shorter one, such as "minio", may be in another variable by chance."""
_SERVICES = re.compile(
    r"FLEET_((DRIVER_)?REDIS_URL|RESULT_BACKEND|CELERY_CONFIG|WEBHOOK_(URL|SECRET)|(UI_)?TOKEN|FLOWER_AUTH)"
    r"|FLEET_PROXY_SECRET|FLOWER_(BASIC_AUTH|COOKIE_SECRET)"
    r"|REDIS_(APP|SUBMITTER|WORKER|COORDINATOR|DRIVER|VIEWER|FLOWER|OPERATOR|SERVER|REPLICA|SENTINEL|ADMIN"
    r"|AUTOSCALER)_PASSWORD(_OLD)?"
)
_IN_URL = re.compile(r'(://[^\s:/"]*:)([^\s/"]+)(?=@(?!sha256:))|([?&]ssl_password=)([^\s&"\\]+)')
_FOR_EVERY_JOB = re.compile(
    r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|(SESSION|SECURITY|CONTAINER_AUTHORIZATION)_TOKEN)|(?i:(https?|all)_proxy)"
)
_OF_STORAGE = re.compile(
    r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|(SESSION|SECURITY)_TOKEN|CONTAINER_\w+|WEB_IDENTITY_TOKEN_FILE|ROLE_ARN"
    r"|(DEFAULT_)?PROFILE|SHARED_CREDENTIALS_FILE)"
)
_CREDENTIAL_NAME = re.compile(
    r"(?:(?:^|_)(?:TOKEN|SECRET|PASS|PASSPHRASE|CREDENTIALS?|AUTH|PAT|DSN|CONNECTION_STRING|WEBHOOK(?:_URL)?)"
    r"|PASSW(?:OR)?D|_PWD|(?:API|AUTH|ACCESS)TOKEN"
    r"|(?:API|ACCESS|ACCOUNT|APP|AUTH|ENCRYPTION|LICEN[CS]E|PRIVATE|SECRET|SIGNING|STORAGE|KAGGLE|OPENAI|WANDB)_?KEY)"
    r"(?:_(?:\d+|OLD|NEW|READ|WRITE|PROD|DEV|B64|BASE64|JSON))?$",
    re.IGNORECASE,
)
_VOCABULARY_NAME = re.compile(
    r"(?:^|_)(?:PAD|EOS|BOS|UNK|SEP|CLS|MASK|STOP|START|END|EO[DT]|IMAGE|SPECIAL|PLACEHOLDER|INITIALIZER|TRIGGER"
    r"|INSTANCE|CLASS|PER|MAX|MIN|NUM)_TOKEN$|(?:FORWARD|BACKWARD|FIRST|SECOND|TRAIN|EVAL)_PASS$",
    re.IGNORECASE,
)
_SETTING_VALUE = re.compile(
    r"|true|false|yes|no|on|off|none|null|empty|auto|[\d.]{1,5}|<.*>|\[.*\]|\$\{?\w+\}?"
    r"|(?:~|\.\.?)?/[\w./-]{0,200}\.\w+|/(?:run|var|etc|home|mnt|opt|tmp)/[\w./-]+|[\w./-]+\.(?:json|pem|txt)",
    re.IGNORECASE,
)
"""A switch, a number, a placeholder or the path of a file is no credential, whatever its variable is called."""
_ISSUED_TOKEN = re.compile(
    r"(?<![A-Za-z0-9_-])(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{50,}|glpat-[\w-]{20,}"
    r"|sk-(?:(?:proj|svcacct|ant|or)-[\w-]{40,}|[A-Za-z0-9]{32,})|xox[abprs]-\d[\w-]{20,}|AIza[\w-]{35}"
    r"|pypi-AgE[\w-]{50,}|wandb_v1_\w{40,}|flt_[0-9a-f]{48})|-----BEGIN [A-Z ]{0,40}PRIVATE KEY(?: BLOCK)?-----",
    re.ASCII,
)
"""The forms that services give their tokens, so that they can be recognised."""
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+/]{32,}={0,2}")


def of_services(variables: Mapping[str, str]) -> set[str]:
    """The variables that hold the credentials of Fleet's services, or repeat the Redis password. No job gets them."""
    passwords = _passwords(variables.get("FLEET_REDIS_URL", ""))
    return {
        name
        for name, value in variables.items()
        if _SERVICES.fullmatch(name) or (passwords and (value in passwords or passwords & _passwords(value)))
    }


def of_storage(variables: Mapping[str, str]) -> set[str]:
    """The variables that hold the keys to the storage, lead to them, or repeat them."""
    keys = [variables[name] for name in STORAGE if len(variables.get(name, "")) >= _SHORTEST_KEY]
    return {
        name
        for name, value in variables.items()
        if _OF_STORAGE.fullmatch(name) or (any(key in value for key in keys) and not name.startswith(SECRET_PREFIX))
    }


def values(variables: Mapping[str, str]) -> dict[str, str]:
    """Each text that must not be shown, and the variable that it is from."""
    found: dict[str, str] = {}
    for name, value in variables.items():
        if name.endswith(("REDIS_URL", "RESULT_BACKEND")) and _SERVICES.fullmatch(name):
            found |= dict.fromkeys(_passwords(value), name)
        elif name in STORAGE or name.startswith(SECRET_PREFIX) or _SERVICES.fullmatch(name):
            found[value.strip()] = name
            if name.endswith("_AUTH"):  # USER:PASSWORD, perhaps several.
                found |= {login.partition(":")[2]: name for login in value.split(",")}
            elif name == "FLEET_WEBHOOK_URL":  # HTTP clients' errors quote the path alone, and the token is there.
                found[re.sub(r"^\w+://[^/]*", "", value.strip())] = name
        else:
            found |= dict.fromkeys([value.strip()] if _is_secret(name, value.strip()) else find(value), name)
    return found


@functools.lru_cache(maxsize=1024)  # A worker asks about each of its variables for every attempt.
def is_credential(name: str, value: str) -> bool:
    """Whether the variable's name, or the form of its value, shows that it holds one."""
    return bool(values({name: value}))


def on_request(variables: Mapping[str, str]) -> set[str]:
    """The names of a worker's credentials that a job gets only by listing them in `secrets`.

    The storage's keys and the proxy's login are not among them, since a job could read no dataset without those.
    """
    return {
        name
        for name in variables.keys() - of_services(variables)
        if is_credential(name, variables[name])
        and not (name.startswith(SECRET_PREFIX) or _FOR_EVERY_JOB.fullmatch(name))
    }


def find(text: str) -> set[str]:
    """The tokens, private keys' headers and URLs' passwords in any text. A `$NAME` only stands for a password."""
    passwords = {password for password in _passwords(text) if not password.startswith(("$", "{"))}
    return passwords | set(_ISSUED_TOKEN.findall(text))


def is_token(text: str) -> bool:
    return _ISSUED_TOKEN.fullmatch(text) is not None


def without_passwords(text: str) -> str:
    """Mask the password of every URL in the text."""
    return _IN_URL.sub(r"\1\3***", text)


def check_spec(env: Mapping[str, str], others: Mapping[str, object]) -> None:
    """Refuse a credential in a spec's `env`, or in its other fields, since whoever uses the fleet can read them."""
    for name, value in env.items():
        if is_credential(name, value):
            raise SpecError(
                f"env: {name} is a credential, and env is stored with the job; give it in secrets instead, as "
                f"--secret {name} does. Its value comes from your shell on the local fleet, else from the workers."
            )
    for field, given in others.items():
        if given and find(json.dumps(given, ensure_ascii=False)):
            raise SpecError(
                f"{field} holds a token or a password, and is stored with the job; have the job read it from a "
                "variable, and list that variable in secrets (--secret NAME)"
            )


def check_location(location: str) -> None:
    """Refuse a login in a storage URL. No bucket's name has a colon or an @, and a secret key may have a slash."""
    if re.match(r"\w+://([^/]*@|[^/:]*:.*@)", location):
        raise SpecError(
            "a storage URL cannot hold a login, since it is stored and shown; write s3://bucket/prefix, and set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )


@functools.lru_cache(maxsize=1024)
def _is_secret(name: str, value: str) -> bool:
    """Whether the whole value is a credential."""
    if _ISSUED_TOKEN.match(value):
        return True
    if name.upper().endswith("_KEY") and _RANDOM.fullmatch(value):
        return not re.search(r"CACHE|PUBLIC|GPG|RUN|DATA", name.upper())
    named = _CREDENTIAL_NAME.search(name) and not _VOCABULARY_NAME.search(name)
    return bool(named) and not _SETTING_VALUE.fullmatch(value)


def _passwords(text: str) -> set[str]:
    return {form(found[2] or found[4]) for found in _IN_URL.finditer(text) for form in (str, unquote)}
