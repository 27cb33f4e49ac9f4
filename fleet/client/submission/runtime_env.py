"""Turns Ray's `runtime_env` into a spec's fields."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fleet.model.errors import SpecError
from fleet.system.requirements import requirements

_FIELDS = {
    "env_vars": "env",
    "py_executable": "python",
    "image_uri": "image",
    **{name: name for name in ("pip", "conda", "preload", "secrets")},
}


def runtime_fields(runtime_env: Mapping[str, Any], argument: str) -> dict[str, Any]:
    """The keys of `runtime_env`, renamed as the spec names them."""
    if unknown := runtime_env.keys() - _FIELDS.keys():
        raise SpecError(f"{argument}[{unknown.pop()!r}] is not supported; only {', '.join(map(repr, _FIELDS))} are")
    fields = {_FIELDS[key]: value for key, value in runtime_env.items()}
    if isinstance(pip := fields.get("pip"), Mapping):
        if unknown := pip.keys() - {"packages"}:
            raise SpecError(f"{argument}['pip'][{unknown.pop()!r}] is not supported; only 'packages' is")
        fields["pip"] = pip.get("packages", [])
    return fields | ({"pip": requirements(fields["pip"], Path.cwd())} if "pip" in fields else {})


def interpreter(given: Any, folder: Path) -> Any:
    """A relative path starts at the folder. A bare name is for the nodes' PATH, and `~` is their home."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    return os.path.abspath(folder / text) if isinstance(text, str) and "/" in text and text[0] != "~" else text
