"""The files that a job's processes see, which differ from the worker's in an image or under a mount."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fleet.model.mounts import Mount, is_within

_MOST_LINKS = 40


@dataclass(frozen=True)
class View:
    """The default is the node's own files. The methods that take a path block."""

    container: tuple[int, int] | None = None
    """A process in the container, and the number of its mount namespace."""
    digest: str = ""
    """The image's."""
    binds: tuple[Mount, ...] = ()
    """What each process mounts for itself. Their sources are paths in the container, if there is one."""
    scratch: str = ""
    programs: dict[str, str] = field(default_factory=dict)
    """Where the container has the node's programs, such as uv."""
    unprivileged: bool = False
    """A process of root's is to see itself as an ordinary user."""

    def described(self, *, joined: bool = False) -> dict[str, Any]:
        """For `workers.child.namespaces`. A process that is `joined` is in the container already."""
        binds = [(each.source, each.target, each.read_only) for each in self.binds]
        view = {"container": None if joined else self.container, "binds": binds, "scratch": binds and self.scratch}
        return {name: value for name, value in {**view, "unprivileged": self.unprivileged}.items() if value}

    def where(self, node: str) -> str:
        return "in the job's image" if self.container else f"on {node}"

    def on_node(self, path: str | Path) -> Path:
        """A path by which the worker can read the file that the job has at this absolute one."""
        return Path(self._unlinked(self.real(path)) if self.container or self.binds else path)

    def real(self, path: str | Path) -> str:
        """As `os.path.realpath` in the job. The kernel would follow an image's absolute links to the node's files."""
        done, ahead, links = "/", list(Path(path).parts[:0:-1]), 0
        while ahead:
            step = os.path.normpath(os.path.join(done, ahead.pop()))
            if links < _MOST_LINKS and step != "/" and os.path.islink(self._unlinked(step)):
                ahead += reversed(Path(os.readlink(self._unlinked(step))).parts)
                links += 1
            else:
                done = step
        return done

    def which(self, name: str | Path, search_path: str | None) -> str | None:
        """As `shutil.which` in the job."""
        folders = [""] if "/" in str(name) else (search_path or os.defpath).split(os.pathsep)
        for path in (os.path.join(folder, name) for folder in folders):
            if os.path.isabs(path) and os.path.isfile(file := self.on_node(path)) and os.access(file, os.X_OK):
                return path
        return None

    def is_same_python(self, python: str, other: str) -> bool:
        """The same binary in another folder is another virtual environment."""
        return python == other or all(self.real(of(python)) == self.real(of(other)) for of in (os.path.dirname, str))

    def _unlinked(self, path: str) -> str:
        if bind := next((each for each in self.binds if is_within(path, each.target)), None):
            path = bind.source + path.removeprefix(bind.target)
        return f"/proc/{self.container[0]}/root{path}" if self.container else path
