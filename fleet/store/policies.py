"""The pools and the projects' terms that operators declare. Storage keeps a copy for `fleet recover`."""

import json
from typing import Any

from fleet.model import layout
from fleet.model.errors import SpecError
from fleet.store import documents
from fleet.store.documents import Document
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import in_parallel
from fleet.store.redis import keys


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
    from fleet.store.jobs import inbox

    project = codec.from_document(state.Project, terms)
    storage.put(layout.join(layout.PROJECTS, layout.segment(project.key)), codec.encode(project))
    inbox.send(redis, events.ProjectConfigured(project))


def restore(redis: Any, storage: Storage) -> None:
    """Copy the pools and projects from storage into Redis. Storage is written first, so its copy is never the older."""
    from fleet.model import codec, events, state
    from fleet.store.jobs import inbox

    def read_all(folder: str) -> list[Document]:
        stored = [layout.join(folder, name) for name in storage.children(folder)]
        return list(filter(None, in_parallel(lambda key: documents.read_if_intact(storage, key), stored)))

    declared, terms = in_parallel(read_all, [layout.POOLS, layout.PROJECTS])
    for pool in declared:
        redis.sadd(keys.POOLS, pool["name"])
    for project in (codec.from_document(state.Project, each) for each in terms):
        known = redis.hget(keys.PROJECTS, project.key)
        if known is None or codec.decode(state.Project, known) != project:
            inbox.send(redis, events.ProjectConfigured(project))


def queue_summaries(redis: Any) -> dict[str, Document]:
    """The scheduler's latest summary of each pool's queue, by the pool's name."""
    found = sorted(redis.hgetall(keys.QUEUE_SUMMARIES).items())
    return {pool.decode(): documents.parse(data, "a pool's queue") for pool, data in found}
