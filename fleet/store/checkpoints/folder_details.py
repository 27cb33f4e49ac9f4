"""The metadata of a folder that object storage drops, but that scripts resume by: times, links and empty folders."""

import contextlib
import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Self

from fleet.store import documents
from fleet.system import files

FILE = ".fleet-folder.json"
"""Holds the details of a checkpoint that was made from a plain script's folder."""
_NOT_TEXT = re.compile("[\ud800-\udfff]")


def is_text(name: str) -> bool:
    """Python gives each byte of a file's name that is not UTF-8 as a lone surrogate."""
    return not _NOT_TEXT.search(name)


@dataclass
class Details:
    folders: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)
    """Each link's target. Hard links are here too, for a worker of the first release."""
    hard_links: dict[str, str] = field(default_factory=dict)
    """Maps each extra name of a file to the name under which the file is stored."""
    times: dict[str, int] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)
    """For outputs: the files and folders that the attempt removed."""
    digests: dict[str, str] = field(default_factory=dict)
    """For the outputs of an attempt with several nodes: each file's SHA-256."""
    executables: list[str] = field(default_factory=list)
    """For outputs and plain folders: the files that their owner could run."""
    writers: dict[str, int] = field(default_factory=dict)
    """For a checkpoint: the node that wrote each file, unless that was node 0."""
    first_save: bool = False
    """For a checkpoint: no earlier save had shown which files belong together, so some may be missing."""
    is_plain: bool = False
    """It describes a folder that Fleet did not save, whose times may be those of a copy."""
    stored_as: dict[str, str] = field(default_factory=dict)
    """The name in storage of each file whose own is not UTF-8. The other fields use its own."""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        document = documents.parse(data, "the description of a saved folder")
        return cls(**{each.name: document[each.name] for each in fields(cls) if each.name in document})

    def encode(self) -> bytes:
        return json.dumps({"version": 1, **asdict(self)}).encode()

    def add_hard_link(self, name: str, stored_name: str) -> None:
        self.hard_links[name] = stored_name
        self.links[name] = os.path.relpath(f"/{stored_name}", os.path.dirname(f"/{name}"))

    def name_in_storage(self, name: str) -> str:
        """Choose and record it. Neither a manifest nor a key in S3 can hold a name that is not text."""
        if not is_text(name):
            self.stored_as[name] = f".fleet-renamed-{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}"
        return self.stored_as.get(name, name)

    def apply(self, folder: Path) -> None:
        """Recreate the folders, links and times in a folder that already has the stored files."""
        for name in self.folders:
            with contextlib.suppress(FileExistsError, NotADirectoryError):
                _safe_path(folder, name).mkdir(parents=True, exist_ok=True)
        for name, stored_name in self.stored_as.items():
            with contextlib.suppress(FileNotFoundError, IsADirectoryError, FileExistsError, NotADirectoryError):
                path = _safe_path(folder, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                _safe_path(folder, stored_name).replace(path)
        for name, target in self.links.items():
            with contextlib.suppress(IsADirectoryError, FileExistsError, NotADirectoryError):
                path = _safe_path(folder, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)
                if name in self.hard_links:
                    files.link_or_copy(_safe_path(folder, self.hard_links[name]), path)
                else:
                    path.symlink_to(target)
        for name in self.executables:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if not (path := _safe_path(folder, name)).is_symlink():
                    path.chmod((mode := path.stat().st_mode) | (mode & 0o444) >> 2)
        for name, time_ns in self.times.items():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                os.utime(_safe_path(folder, name), ns=(time_ns, time_ns), follow_symlinks=False)


def unpack(folder: Path) -> Details | None:
    """Apply a fetched checkpoint's details, if it has any."""
    if not (path := folder / FILE).exists():
        return None
    details = Details.parse(path.read_bytes())
    details.apply(folder)
    path.unlink()
    return details


def _safe_path(folder: Path, name: str) -> Path:
    """The path of `name` in the folder. Raises if it is below a link, which could point anywhere."""
    path = files.inside(folder, name)
    if any((folder / above).is_symlink() for above in Path(name).parents[:-1]):
        raise NotADirectoryError(path)
    return path
