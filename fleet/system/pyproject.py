"""The dependencies that a pyproject.toml declares, as lines for pip."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fleet.model.errors import SpecError
from fleet.system import files


def dependencies(path: Path, data: bytes, extras: list[str], read_lines: Callable[[Path], list[str]]) -> list[str]:
    """The project's dependencies and those of its extras. The project itself is left out: the job sends its code."""
    try:
        document = tomllib.loads(files.decode(data))
        return _resolve(path, document, extras, read_lines)
    except SpecError:
        raise
    except (ValueError, TypeError, AttributeError) as error:
        raise SpecError(f"cannot read the requirements in {path}: {error}") from None


def _resolve(
    path: Path, document: dict[str, Any], extras: list[str], read_lines: Callable[[Path], list[str]]
) -> list[str]:
    project, tools = document.get("project"), document.get("tool", {})
    if project is None or "dependencies" in project.get("dynamic", ()):
        names = tools.get("setuptools", {}).get("dynamic", {}).get("dependencies", {}).get("file")
        if not (project and names):
            raise SpecError(f"{path} lists no dependencies under [project]; export a requirements.txt, and give that")
        names = [names] if isinstance(names, str) else names
        waiting = [line for name in names for line in read_lines(path.parent / name)]
    else:
        waiting = list(project.get("dependencies", ()))
    own_name = canonicalize_name(project.get("name", "project"))
    optional = {canonicalize_name(name): lines for name, lines in project.get("optional-dependencies", {}).items()}
    elsewhere = set(map(canonicalize_name, tools.get("uv", {}).get("sources", {})))
    elsewhere |= {
        canonicalize_name(name)
        for name, given in tools.get("poetry", {}).get("dependencies", {}).items()
        if isinstance(given, dict) and given.keys() & {"source", "git", "path", "url"}
    }
    waiting.append(f"{own_name}[{','.join(extras)}]")
    lines: list[str] = []
    taken: set[str] = set()
    while waiting:
        requirement = Requirement(line := waiting.pop(0))
        name = canonicalize_name(requirement.name)
        if name == own_name:  # An extra may name others, as in `all = ["project[a,b]"]`.
            for extra in sorted(set(map(canonicalize_name, requirement.extras)) - taken):
                if extra not in optional:
                    raise SpecError(f"{path} has no extra {extra!r}; it has {', '.join(optional) or 'none'}")
                taken.add(extra)
                waiting += optional[extra]
        elif name in elsewhere:
            raise SpecError(
                f"{path} takes {name} from a source of its own, which pip would not use; export a requirements.txt "
                "that names the source, and give that"
            )
        else:
            lines.append(line)
    return lines
