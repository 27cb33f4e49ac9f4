"""A rank's part of a checkpoint as its node has it: a folder, whose large files may be in shared memory."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from fleet.system import files
from workers.node.shared_memory import Lease


@dataclass(eq=False)
class StagedFiles:
    folder: Path
    in_memory: dict[str, Lease] = field(default_factory=dict)
    """By name. The folder has an empty file in the place of each."""

    def path(self, name: str) -> Path:
        return lease.path if (lease := self.in_memory.get(name)) else self.folder / name

    def scan(self) -> tuple[dict[str, int], dict[str, str]]:
        """Return the files' sizes, and the file that each link leads to. This blocks."""
        names, real = list(files.walk(self.folder, strict=True)), self.folder.resolve()
        "".join(names).encode()  # A name that is not text could not be written in a manifest.
        links = {name: os.path.relpath((real / name).resolve(), real) for name in names if (real / name).is_symlink()}
        known = set(names)
        links = {name: target for name, target in links.items() if target in known}
        return {name: self.path(name).stat().st_size for name in names if name not in links}, links

    def copy_to(self, target: Path) -> None:
        """Fill a folder with plain files. This blocks."""
        sizes, links = self.scan()
        shutil.copytree(self.folder, target, copy_function=lambda *_: None, dirs_exist_ok=True)
        for name in (*sizes, *links):
            files.clone(self.path(links.get(name, name)), target / name)
