"""The lists of a checkpoint's files that are too long for Redis. They stay in its slot until the commit."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from fleet.model import codec, layout, limits, rank_files
from fleet.model.checkpoints import Clashes, File, Part
from fleet.model.errors import StorageError
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import SMALL_REQUESTS, in_parallel


@dataclass
class _FileList:
    files: list[File]
    requires: list[str]


def offer_names(root: Storage, checkpoint_id: str, rank: int, names: list[str], inline_limit: int) -> list[str] | None:
    """Return the names for an event to carry, or store them if they are too many."""
    "".join(names).encode()  # An event can hold only text.
    if len(names) <= inline_limit:
        return names
    put_text(root, checkpoint_id, f"{rank}.names", json.dumps(names))
    return None


def put_text(root: Storage, checkpoint_id: str, name: str, text: str) -> str:
    """Returns the key."""
    root.put(key := _key(checkpoint_id, name), text.encode())
    return key


def compare_names(root: Storage, checkpoint_id: str, names: dict[int, list[str] | None], blank: Clashes) -> Clashes:
    """Fill in which names the ranks share. A rank whose names are None has stored them."""

    def names_of(rank: int) -> list[str]:
        inline = names[rank]
        return json.loads(root.get(_key(checkpoint_id, f"{rank}.names"))) if inline is None else inline

    owners = rank_files.lowest_owners(dict(zip(names, in_parallel(names_of, names, SMALL_REQUESTS), strict=True)))
    if owners is None:
        return Clashes(blank.index)
    if len(owners) <= limits.INLINE_FILES:
        return replace(blank, owners=owners)
    data = json.dumps(owners, sort_keys=True).encode()
    # The key is made from the contents, since two leaders may both write it.
    key = _key(checkpoint_id, f"{hashlib.sha256(data).hexdigest()[:16]}.clashes")
    root.put(key, data)
    return replace(blank, owners=key)


def prefixes(root: Storage, rank: int, clashes: Clashes | None) -> Callable[[str], str]:
    """The folder in the slot to which each of a rank's files goes. With no answer, they are all put aside."""
    aside = f"{layout.PARTS}/{rank}"
    if clashes and (folder := clashes.folder) and rank not in clashes.absent:
        with contextlib.suppress(StorageError):
            owners = json.loads(root.get(clashes.owners)) if isinstance(clashes.owners, str) else clashes.owners
            return lambda name: folder if rank_files.keeps_name(rank, name, owners) else aside
    return lambda _: aside


def put_files(root: Storage, checkpoint_id: str, rank: int, files: list[File], requires: list[str]) -> None:
    root.put(_key(checkpoint_id, f"{rank}.files"), codec.encode(_FileList(files, requires)))


def with_files(root: Storage, checkpoint_id: str, parts: tuple[Part, ...]) -> list[Part]:
    """The parts, each with its list of files."""

    def fill(part: Part) -> Part:
        if not part.listed:
            return part
        stored = codec.decode(_FileList, root.get(_key(checkpoint_id, f"{part.rank}.files")))
        return replace(part, files=stored.files, requires=stored.requires)

    return in_parallel(fill, parts, SMALL_REQUESTS)


def _key(checkpoint_id: str, name: str) -> str:
    return f"{layout.slot(checkpoint_id)}/{layout.PARTS}/{name}"
