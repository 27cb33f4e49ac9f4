"""The records of models' versions. None is rewritten, and a removed version keeps its record and so its number."""

import hashlib
import re
from typing import NamedTuple

from fleet.model import layout, model_names
from fleet.model.errors import SpecError
from fleet.store import documents
from fleet.store.documents import Document
from fleet.store.objects.storage import Storage, open_storage
from fleet.store.objects.transfers import SMALL_REQUESTS, in_parallel

_FOLDER = f"{layout.MODELS}/versions"
_KEY = re.compile(r"(?P<folder>.*)/(?P<number>\d+)\.(?P<request>\w+)\.(?:removed|(?P<token>\w+)\.json)")


class Version(NamedTuple):
    """What a listing says of a version. That is enough to keep its files even if its record is damaged."""

    key: str
    number: int
    request: str
    """The digest of the request that added it."""
    token: str
    """Names its copy of the checkpoint."""
    removals: list[str]
    """The digests of the requests that removed it."""


def digest(text: str) -> str:
    """Users' text goes into keys only like this, so that no name is special to a disk or to a listing."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def checkpoint_id(token: str) -> str:
    """A copy has an id of its own, so jobs that name it are found as for any checkpoint, and retention is not."""
    return layout.checkpoint_id(f"model-{token}", 1, 1)


def root(storage: Storage) -> Storage:
    """It has `manifests/` and `checkpoints/`, as a job's root does."""
    return open_storage(layout.join(storage.url, layout.MODELS))


def record_key(name: str, number: int, request: str, token: str) -> str:
    return f"{_FOLDER}/{digest(name)}/{number:06d}.{request}.{token}.json"


def removal_key(name: str, number: int, request: str) -> str:
    return f"{_FOLDER}/{digest(name)}/{number:06d}.{request}.removed"


def listed(storage: Storage, name: str | None = None) -> list[Version]:
    """Every version that there has been, in order. Of two records with one number, the one stored first is first."""
    folder = _FOLDER if name is None else f"{_FOLDER}/{digest(name)}"
    stored = sorted(storage.describe_folder(folder).items(), key=lambda item: item[1].modified)
    matches = [match for key, _ in stored if (match := _KEY.fullmatch(f"{folder}/{key}"))]
    removals: dict[tuple[str, str], list[str]] = {}
    for match in matches:
        if not match["token"]:
            removals.setdefault((match["folder"], match["number"]), []).append(match["request"])
    found = [
        Version(m[0], int(m["number"]), m["request"], m["token"], removals.get((m["folder"], m["number"]), []))
        for m in matches
        if m["token"]
    ]
    return sorted(found, key=lambda version: version.number)


def numbered(versions: list[Version], number: int) -> Version | None:
    return next((each for each in versions if each.number == number), None)


def owner(storage: Storage, versions: list[Version]) -> str | None:
    """Each of a name's records has its owner, so one that is damaged does not give the name away."""
    records = (documents.read_if_intact(storage, each.key) for each in versions)
    return next((record["model"]["owner"] for record in records if record), None)


def read(storage: Storage, version: Version) -> Document:
    return _view(storage, version, documents.parse(storage.get(version.key), layout.join(storage.url, version.key)))


def read_all(storage: Storage, name: str | None) -> list[Document]:
    """The versions that have not been removed, newest first. One whose record is damaged is left out."""
    kept = [each for each in listed(storage, name) if not each.removals]
    records = in_parallel(lambda each: documents.read_if_intact(storage, each.key), kept, SMALL_REQUESTS)
    found = [_view(storage, each, record) for each, record in zip(kept, records, strict=True) if record]
    return sorted(found, key=lambda model: (0 if name else model["added_at"], model["version"]), reverse=True)


def path_of(storage: Storage, text: str) -> str | None:
    """The path of the model that the text names. None if there has never been one, since it may be a job's name."""
    if not ((named := model_names.match(text)) and (version := numbered(listed(storage, named[0]), named[1]))):
        return None
    if version.removals:
        raise SpecError(f"model {text} has been removed; `fleet models list` lists those that remain")
    return str(read(storage, version)["path"])


def _view(storage: Storage, version: Version, record: Document) -> Document:
    """The path is not stored, since the storage may be moved."""
    path = layout.join(storage.url, layout.MODELS, layout.slot(checkpoint_id(version.token)), record["folder"])
    return {**record["model"], "path": path}
