"""Job files: a spec in YAML or JSON."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from fleet.model import limits
from fleet.model.errors import SpecError
from fleet.model.spec import CLIENT_FIELDS

SUFFIXES = (".yaml", ".yml", ".json")

_PATHS = ("working_dir", "storage_path", "start_from")
_MOST_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    """Leaves every value as the text that was typed. The spec knows which are numbers, so `1.10`, `no` and
    `010` reach a command or a variable unchanged."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return node


def load(path: Path) -> dict[str, Any]:
    """The file's fields. Relative paths in it are taken from the file's folder."""
    try:
        with path.open("rb") as file:
            data = file.read(limits.SPEC_BYTES + 1)
    except OSError as error:
        raise SpecError(f"cannot read the job file {path}: {error.strerror}") from None
    if len(data) > limits.SPEC_BYTES:
        raise SpecError(f"{path} is over the limit of {limits.size(limits.SPEC_BYTES)} for a job file")
    try:
        fields = _parse(_decode(data), path.suffix.lower() == ".json")
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SpecError(f"{path}{line}: {error.problem}") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise SpecError(f"{path}: {' '.join(str(error).split())}") from None
    if not isinstance(fields, dict):
        raise SpecError(f"{path} should hold keys and values, such as `command: [python, train.py]`")
    for name in CLIENT_FIELDS & fields.keys():
        raise SpecError(f"{path}: unknown key {name!r}")
    for name in _PATHS:
        if isinstance(fields.get(name), str) and "://" not in fields[name]:
            fields[name] = os.path.abspath(path.parent / os.path.expanduser(fields[name]))
    return {name: value for name, value in fields.items() if value is not None}


def _decode(data: bytes) -> str:
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def _parse(source: str, is_json: bool) -> object:
    if is_json:
        return json.loads(source, object_pairs_hook=_no_repeats, parse_float=str)
    loader = _Loader(source)
    root = loader.get_single_node()
    # Aliases can make a few lines stand for billions of values, so count before building them.
    waiting, count = [root] if root else [], 0
    while waiting:
        node, count = waiting.pop(), count + 1
        if count > _MOST_VALUES:
            raise ValueError(f"its aliases expand to over {_MOST_VALUES} values")
        if isinstance(node, yaml.CollectionNode):
            waiting += [item[1] if isinstance(item, tuple) else item for item in node.value]
    return loader.construct_document(root) if root else None


def _no_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is repeated")
        found[key] = value
    return found
