"""Checks the files that a job's environment is built from, and makes its image's and its mounts' paths absolute."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fleet.model import images, mounts
from fleet.model.errors import FieldError

if TYPE_CHECKING:  # Ranks import this module, and may have no pydantic.
    from fleet.model.spec import JobSpec


def with_absolute_paths(fields: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Those of `image` and `mount` that are given, with relative paths taken from the folder."""
    changed: dict[str, Any] = {}
    if isinstance(image := fields.get("image"), str | os.PathLike):
        split = images.split_file(text := os.fspath(image))
        changed["image"] = split[0] + _absolute(split[1], folder) if split else text
    if isinstance(given := fields.get("mount"), str | list | tuple):
        changed["mount"] = [_mount(each, folder) for each in ([given] if isinstance(given, str) else given)]
    return changed


def files(spec: "JobSpec", folder: Path) -> list[Path]:
    """The files that must travel with the job. Raises if the folder lacks one."""
    wanted = [("uv", "pyproject.toml"), ("uv", "uv.lock")] if spec.uv else []
    wanted += [(key, name) for key in ("conda", "startup_hook") if (name := getattr(spec, key))]
    for key, name in wanted:
        if not (folder / name).is_file():
            advice = "; run `uv lock` there, or submit from the project's top folder" if key == "uv" else ""
            raise FieldError([((key,), f"{key}: there is no {name} in the working folder {folder}{advice}")])
    return [folder / name for _, name in wanted]


def is_on_the_nodes(spec: "JobSpec", folder: Path, name: str) -> bool:
    """Whether a script is in a mount or in the image, and so is not among the job's own files."""
    if any(mounts.is_within(os.path.normpath(name), mount.target) for mount in spec.mounts):
        return True
    return bool(spec.image) and os.path.isabs(name) and not (folder / name).is_file()


def _mount(entry: object, folder: Path) -> object:
    if not isinstance(entry, str) or entry.startswith(("/", ":")) or ":" not in entry:
        return entry
    source, _, rest = entry.partition(":")
    return f"{_absolute(source, folder)}:{rest}"


def _absolute(path: str, folder: Path) -> str:
    return os.path.abspath(folder / os.path.expanduser(path))
