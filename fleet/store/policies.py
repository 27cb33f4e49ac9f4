"""What operators declare: pools, and projects' terms. Storage keeps a copy, for `fleet recover`."""

import json
from typing import Any

from fleet.model import layout
from fleet.model.errors import SpecError
from fleet.store import documents, keys
from fleet.store.documents import Document
from fleet.store.storage import Storage


def pools(redis: Any) -> list[str]:
    return sorted({"default", *(name.decode() for name in redis.smembers(keys.POOLS))})


def check_pool(redis: Any, name: str) -> None:
    if name not in (known := pools(redis)):
        raise SpecError(
            f"there is no pool {name!r}; there are {', '.join(known)}. For one whose nodes are yet to start, "
            f"run `fleet pools --add {name}`"
        )


def add_pool(redis: Any, storage: Storage, name: str) -> None:
    storage.put(layout.join(layout.POOLS, layout.segment(name)), json.dumps({"version": 1, "name": name}).encode())
    redis.sadd(keys.POOLS, name)


def projects(redis: Any) -> list[Document]:
    return [documents.parse(data, "a project's terms") for _, data in sorted(redis.hgetall(keys.PROJECTS).items())]


def set_project(redis: Any, storage: Storage, terms: Document) -> None:
    from fleet.model import codec, events, state
    from fleet.store import inbox

    project = codec.from_document(state.Project, terms)
    storage.put(layout.join(layout.PROJECTS, layout.segment(project.key)), codec.encode(project))
    inbox.send(redis, events.Configured(project))


def restore(redis: Any, storage: Storage) -> None:
    """Whatever of them Redis lacks."""
    for name in storage.children(layout.POOLS):
        redis.sadd(keys.POOLS, documents.parse(storage.get(layout.join(layout.POOLS, name)), "a pool")["name"])
    for name in storage.children(layout.PROJECTS):
        terms = documents.parse(storage.get(layout.join(layout.PROJECTS, name)), "a project's terms")
        if not redis.hexists(keys.PROJECTS, f"{terms['pool']}/{terms['name']}"):
            set_project(redis, storage, terms)


def outlooks(redis: Any) -> dict[str, Document]:
    found = sorted(redis.hgetall(keys.OUTLOOKS).items())
    return {pool.decode(): documents.parse(data, "a pool's queue") for pool, data in found}
