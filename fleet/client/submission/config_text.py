"""A config file's content without its comments and layout, which have no effect on a run."""

import ast
import contextlib
import json
import re
import tomllib
import warnings

import yaml


def normalized(name: str, data: bytes) -> str:
    """A file that does not parse, or has no parser here, loses only its blank lines and its lines of comment."""
    text = data.decode(errors="surrogateescape")
    with contextlib.suppress(ValueError, SyntaxError, RecursionError, yaml.YAMLError):
        if name.endswith((".yaml", ".yml")):
            return "\n".join(map(_yaml_event, yaml.parse(text, yaml.SafeLoader)))
        if name.endswith((".json", ".toml")):
            value = json.loads(data) if name.endswith(".json") else tomllib.loads(text)
            return json.dumps(value, default=str, ensure_ascii=False)
        if name.endswith(".py"):
            with warnings.catch_warnings(action="ignore"):
                return ast.unparse(ast.parse(data))
    return "\n".join(line for line in text.splitlines() if not re.fullmatch(r"\s*(#.*)?", line))


def _yaml_event(event: yaml.Event) -> str:
    """Events, unlike loaded values, need no constructor for a program's own tags, and do not expand aliases."""
    if isinstance(event, yaml.ScalarEvent):
        quote = "'" if event.style else ""
        return f"{event.anchor or ''} {event.tag or ''} {quote}{event.value}{quote}"
    return f"<{type(event).__name__}{getattr(event, 'anchor', None) or ''}{getattr(event, 'tag', None) or ''}>"
