"""The `Backend` calls about users and the audit log."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from fleet.client.direct.redis_connection import RedisConnection
from fleet.model.errors import SpecError
from fleet.model.users import Caller, Role
from fleet.store import users
from fleet.store.documents import Document


class TeamCalls(RedisConnection):
    def users(self) -> list[Document]:
        with self.using(start=False) as redis:
            found = users.stored(redis) if redis else {}
        return [{"name": name, "role": each["role"], "added_at": each["added_at"]} for name, each in found.items()]

    def add_user(self, name: str, role: Role) -> str:
        with self._changing_users(f"add a user with the role {role}", name) as redis:
            return users.add(redis, name, role)

    def remove_user(self, name: str) -> None:
        with self._changing_users("remove a user", name) as redis:
            _keep_an_admin(redis, name)
            users.remove(redis, name)

    def set_role(self, name: str, role: Role) -> None:
        with self._changing_users(f"give the role {role}", name) as redis:
            if role != "admin":
                _keep_an_admin(redis, name)
            users.set_role(redis, name, role)

    def replace_token(self, name: str) -> str:
        if (caller := users.acting.get()) and caller.name != name:
            caller.require("admin", "replace another user's token")
        with self._changing_users("replace a token", name) as redis:
            return users.replace_token(redis, name)

    def export_users(self) -> dict[str, Document]:
        with self.using(start=False) as redis:
            return users.stored(redis) if redis else {}

    def import_users(self, saved: dict[str, Document]) -> list[str]:
        with self._changing_users("import users", "") as redis:
            return users.restore(redis, saved)

    def audit(self, count: int, user: str | None = None, subject: str | None = None) -> list[Document]:
        from fleet.store import audit

        def is_wanted(entry: Document) -> bool:
            """A model's name stands for each of its versions too."""
            subjects = (None, entry["subject"], entry["subject"].rpartition("@")[0] or None)
            return user in (None, entry["user"]) and subject in subjects

        with self.using(start=False) as redis:
            return list(itertools.islice(filter(is_wanted, audit.newest_first(redis) if redis else ()), count))

    @contextlib.contextmanager
    def _changing_users(self, action: str, name: str) -> Iterator[Any]:
        """Yields Redis, and records a change that is made with a Redis login. The guard records any other."""
        from fleet.store import audit

        if self.local:
            raise SpecError("the local fleet has no users; set FLEET_REDIS_URL to the fleet that the server is for")
        with self.using() as redis:
            yield redis
            if users.acting.get() is None:
                audit.add(
                    redis, Caller(None, "admin", f"the Redis user {self._address.user or 'default'}"), action, name
                )


def _keep_an_admin(redis: Any, name: str) -> None:
    admins = [each for each, user in users.stored(redis).items() if user["role"] == "admin"]
    if users.acting.get() and admins == [name]:
        raise SpecError(f"{name} is the only admin; make another one first")
