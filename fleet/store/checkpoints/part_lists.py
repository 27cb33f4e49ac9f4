"""The lists of a checkpoint's files that are too long for Redis. They stay in its slot until the commit."""

import hashlib
import json
from dataclasses import dataclass, replace

from fleet.model import codec, layout, limits, rank_files
from fleet.model.checkpoints import Clashes, File, Part
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import SMALL_REQUESTS, in_parallel


@dataclass
class _FileList:
    files: list[File]
    requires: list[str]


def put_names(root: Storage, checkpoint_id: str, rank: int, names: list[str]) -> None:
    root.put(_key(checkpoint_id, f"{rank}.names"), json.dumps(names).encode())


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


def owners(root: Storage, clashes: Clashes) -> dict[str, int]:
    return json.loads(root.get(clashes.owners)) if isinstance(clashes.owners, str) else clashes.owners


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
