"""Users, their tokens and their browser sessions.

They are in Redis alone, because every job can write to storage. Only the SHA-256 of a token or a session is kept.
"""

import hashlib
import hmac
import json
import re
import secrets
import time
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from fleet.model import users
from fleet.model.errors import SpecError
from fleet.model.users import Caller, Role
from fleet.store.documents import Document
from fleet.store.redis import keys

SESSION_S = 7 * 24 * 3600

acting: ContextVar[Caller | None] = ContextVar("caller", default=None)
"""Whom a server or a worker is working for. It is None in a client that has a Redis login of its own."""

_TOKEN = re.compile(rf"flt_[0-9a-f]{{48}}_({users.NAME})")
_CHANGE = """
local stored = redis.call('HGET', KEYS[1], ARGV[1])
if not stored then return 0 end
local user = cjson.decode(stored)
user[ARGV[2]] = ARGV[3]
redis.call('HSET', KEYS[1], ARGV[1], cjson.encode(user))
return 1
"""


def exist(redis: Any) -> bool:
    return bool(redis.exists(keys.USERS))


def stored(redis: Any) -> dict[str, Document]:
    """Each user's role, time of adding and token's digest, by name."""
    return {name.decode(): json.loads(data) for name, data in sorted(redis.hgetall(keys.USERS).items())}


def add(redis: Any, name: str, role: Role) -> str:
    """Returns the new user's token."""
    users.check_name(name)
    token = _new_token(name)
    user = json.dumps({"role": role, "digest": _digest(token), "added_at": int(time.time())})
    if not redis.hsetnx(keys.USERS, name, user):
        raise SpecError(f"there is a user {name} already; `fleet users token {name}` gives them a new token")
    return token


def restore(redis: Any, saved: Mapping[str, Document]) -> list[str]:
    """Add those of `stored`'s users who are absent, and return their names."""
    for name, user in saved.items():
        users.check_name(name)
        has_fields = isinstance(user, dict) and user.keys() == {"role", "digest", "added_at"}
        is_valid = has_fields and user["role"] in users.ROLES and type(user["added_at"]) is int
        if not (is_valid and re.fullmatch("[0-9a-f]{64}", str(user["digest"]))):
            raise SpecError(f"the entry of user {name} is not as `fleet users export` writes it")
    return [name for name, user in saved.items() if redis.hsetnx(keys.USERS, name, json.dumps(user))]


def remove(redis: Any, name: str) -> None:
    if not redis.hdel(keys.USERS, name):
        raise _unknown(name)


def replace_token(redis: Any, name: str) -> str:
    _change(redis, name, "digest", _digest(token := _new_token(name)))
    return token


def set_role(redis: Any, name: str, role: Role) -> None:
    _change(redis, name, "role", role)


def by_name(redis: Any, name: str) -> Caller | None:
    return _found(redis, name, None)


def by_token(redis: Any, token: str) -> Caller | None:
    match = _TOKEN.fullmatch(token)
    return _found(redis, match[1], _digest(token)) if match else None


def open_session(redis: Any, name: str, token: str) -> str:
    """Returns a cookie's value. It works only as long as the token does."""
    session = secrets.token_hex(24)
    redis.set(keys.session(_digest(session)), f"{name} {_digest(token)}", ex=SESSION_S)
    return session


def by_session(redis: Any, session: str) -> Caller | None:
    name, _, digest = (redis.get(keys.session(_digest(session))) or b"").decode().partition(" ")
    return _found(redis, name, digest) if name else None


def close_session(redis: Any, session: str) -> None:
    redis.delete(keys.session(_digest(session)))


def _found(redis: Any, name: str, digest: str | None) -> Caller | None:
    user = json.loads(redis.hget(keys.USERS, name) or "null")
    return (
        Caller(name, user["role"]) if user and (digest is None or hmac.compare_digest(user["digest"], digest)) else None
    )


def _change(redis: Any, name: str, field: str, value: str) -> None:
    """In one step, so that a user who is being removed does not come back."""
    if not redis.eval(_CHANGE, 1, keys.USERS, name, field, value):
        raise _unknown(name)


def _unknown(name: str) -> SpecError:
    return SpecError(f"there is no user {name[:120]!r}; `fleet users list` shows them")


def _new_token(name: str) -> str:
    return f"flt_{secrets.token_hex(24)}_{name}"


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
