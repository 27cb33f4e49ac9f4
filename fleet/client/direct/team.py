"""The `Backend` calls about users and the audit log."""

import itertools

from fleet.client.direct.redis_connection import RedisConnection
from fleet.model.errors import SpecError
from fleet.model.users import Role
from fleet.store import users
from fleet.store.documents import Document


class TeamCalls(RedisConnection):
    def users(self) -> list[Document]:
        with self.using(start=False) as redis:
            found = users.stored(redis) if redis else {}
        return [{"name": name, "role": each["role"], "added_at": each["added_at"]} for name, each in found.items()]

    def add_user(self, name: str, role: Role) -> str:
        if self.local:
            raise SpecError("the local fleet has no users; set FLEET_REDIS_URL to the fleet that the server is for")
        with self.using() as redis:
            return users.add(redis, name, role)

    def remove_user(self, name: str) -> None:
        with self.using() as redis:
            users.remove(redis, name)

    def set_role(self, name: str, role: Role) -> None:
        with self.using() as redis:
            users.set_role(redis, name, role)

    def replace_token(self, name: str) -> str:
        if (caller := users.acting.get()) and caller.name != name:
            caller.require("admin", "replace another user's token")
        with self.using() as redis:
            return users.replace_token(redis, name)

    def audit(self, count: int, user: str | None = None, subject: str | None = None) -> list[Document]:
        from fleet.store import audit

        with self.using(start=False) as redis:
            entries = audit.newest_first(redis) if redis else ()
            found = (each for each in entries if user in (None, each["user"]) and subject in (None, each["subject"]))
            return list(itertools.islice(found, count))
