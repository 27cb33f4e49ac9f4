"""Reading YAML and JSON files as people write them, and knowing the line of each key."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from fleet.launch import pasted_text
from fleet.model import limits
from fleet.model.errors import FieldError, SpecError
from fleet.system import files

Keys = tuple[Any, ...]

_MAX_VALUES = 100_000
_MAX_DEPTH = 50
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?\d)*)")
_FLOAT = re.compile(r"[-+]?((\d(_?\d)*)?\.\d+|\d(_?\d)*\.|(?=\d+[eE])\d+)([eE][-+]?\d+)?")
_WORDS = {"true": True, "false": False, ".inf": float("inf"), "-.inf": float("-inf")}


class Unquoted(str):
    """A value that was typed without quotes. It stays text until `typed` is asked what it looks like."""

    __slots__ = ()


class _Loader(yaml.SafeLoader):
    """The spec knows which values are numbers, so `1.10`, `no` and `010` reach a command or a variable unchanged."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"it is nested over {_MAX_DEPTH} deep", problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key {key.value!r} is repeated"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def _text(loader: _Loader, node: Any) -> str:
    text = str(loader.construct_scalar(node))
    return text if node.style else Unquoted(text)


_Loader.add_constructor("tag:yaml.org,2002:str", _text)


@dataclass
class Document:
    fields: dict[str, Any]
    path: Path | None = None
    lines: dict[Keys, int] = field(default_factory=dict)
    """Each key's line number, or 0 for a key that was set from outside the file."""

    def set(self, assignment: str) -> None:
        """Apply an assignment such as `a.b=value`, where the value is YAML."""
        name, equals, text = assignment.partition("=")
        if not (equals and all(keys := tuple(name.split(".")))):
            raise SpecError(f"--set takes KEY=VALUE, as in sweep.num_samples=20 (got {assignment!r})")
        try:
            # Anything else is one value, whatever colons or hashes it holds.
            value = _yaml(text, {}) if text == "null" or text.startswith(("[", "{", '"', "'")) else Unquoted(text)
        except (yaml.YAMLError, ValueError) as error:
            raise SpecError(f"--set {name}: {getattr(error, 'problem', error)}") from None
        self.fields = _with_value(self.fields, keys, value, name)
        self.lines = {known: line for known, line in self.lines.items() if known[: len(keys)] != keys} | {keys: 0}

    def where(self, keys: Keys) -> str:
        """A prefix for a message about these keys, such as `job.yaml, line 3: `."""
        line = next((self.lines[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in self.lines), None)
        if self.path is None or line == 0:
            return ""
        return f"{self.path}, line {line}: " if line else f"{self.path}: "

    @contextlib.contextmanager
    def locating_errors(self, *keys: Any) -> Iterator[None]:
        """Add the file and line to errors: the line of the error's own keys, or else the line of `keys`."""
        try:
            yield
        except FieldError as error:
            raise SpecError("; ".join(self.where(at or keys) + text for at, text in error.problems)) from None
        except SpecError as error:
            if self.path and str(error).startswith(str(self.path)):
                raise
            raise SpecError(f"{self.where(keys)}{error}") from None


def load(path: Path, example: str = "command: [python, train.py]") -> Document:
    try:
        with path.open("rb") as file:
            data = file.read(limits.SPEC_BYTES + 1)
    except OSError as error:
        raise SpecError(f"cannot read the job file {path}: {error.strerror}") from None
    if len(data) > limits.SPEC_BYTES:
        raise SpecError(f"{path} is over the limit of {limits.size(limits.SPEC_BYTES)} for a job file")
    lines: dict[Keys, int] = {}
    try:
        fields = _parse(pasted_text.cleaned(_decode(data)), lines, is_json=path.suffix.lower() == ".json")
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        context = f"{error.context}, " if str(error.problem).startswith("but") else ""
        raise SpecError(f"{path}{line}: {context}{error.problem}") from None
    except json.JSONDecodeError as error:
        raise SpecError(f"{path}, line {error.lineno}: {error.msg}") from None
    except RecursionError:
        raise SpecError(f"{path}: it is nested over {_MAX_DEPTH} deep") from None
    except (ValueError, yaml.YAMLError) as error:
        raise SpecError(f"{path}: {' '.join(str(error).split())}") from None
    if not isinstance(fields, dict):
        raise SpecError(f"{path} should hold keys and values, such as `{example}`")
    return Document(fields, path, lines)


def typed(value: Any) -> Any:
    """Convert unquoted values to numbers and booleans as YAML 1.2 does: `1e-3` is a number, `no` is text."""
    if isinstance(value, dict):
        return {str(key) if isinstance(key, Unquoted) else key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if _INTEGER.fullmatch(value):
        return int(value)
    return float(value) if _FLOAT.fullmatch(value) else _WORDS.get(value.lower(), str(value))


def _decode(data: bytes) -> str:
    try:
        return files.decode(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def _parse(source: str, lines: dict[Keys, int], *, is_json: bool) -> Any:
    if flaw := pasted_text.invisible_character(source):
        raise _at_line(*flaw)
    try:
        return _json(source, lines) if is_json else _yaml(source, lines)
    except json.JSONDecodeError as error:
        flaw = pasted_text.likely_cause(source.replace("\t", " "), error.lineno - 1)
        if flaw is None:
            raise
    except (yaml.scanner.ScannerError, yaml.parser.ParserError) as error:
        if "\t" in source and (spaced := pasted_text.without_tabs(source)):
            with contextlib.suppress(yaml.scanner.ScannerError, yaml.parser.ParserError):
                return _yaml(spaced, lines)
        flaw = pasted_text.likely_cause(source, error.problem_mark.line if error.problem_mark else -1)
        if flaw is None:
            raise
    raise _at_line(*flaw)


def _at_line(line: int, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=yaml.Mark("", 0, line, 0, None, 0))


def _yaml(source: str, lines: dict[Keys, int]) -> Any:
    loader = _Loader(source)
    root = loader.get_single_node()
    if root is None:
        return None
    _record_lines(root, lines)
    return loader.construct_document(root)


def _json(source: str, lines: dict[Keys, int]) -> Any:
    value = json.loads(source, parse_float=Unquoted)
    # Apart from tabs, JSON is valid YAML, and the YAML parser finds line numbers and repeated keys.
    with contextlib.suppress(yaml.scanner.ScannerError, yaml.parser.ParserError, yaml.reader.ReaderError):
        if root := _Loader(source.replace("\t", " ")).get_single_node():
            _record_lines(root, lines)
    return value


def _record_lines(root: yaml.Node, lines: dict[Keys, int]) -> None:
    """Aliases can make a few lines stand for billions of values, so they are counted before they are built."""
    waiting: list[tuple[Keys, yaml.Node]] = [((), root)]
    for _ in range(_MAX_VALUES):
        if not waiting:
            return
        keys, node = waiting.pop()
        if len(keys) > _MAX_DEPTH:
            raise ValueError(f"its aliases are nested over {_MAX_DEPTH} deep")
        for position, item in enumerate(node.value if isinstance(node, yaml.CollectionNode) else ()):
            key, child = item if isinstance(item, tuple) else (item, item)
            if not isinstance(item, tuple):
                below = (*keys, position)
            elif isinstance(key, yaml.ScalarNode):
                below = keys if key.value == "<<" else (*keys, key.value)
            else:
                raise yaml.MarkedYAMLError(
                    problem="a key should be a name; put text in braces in quotes", problem_mark=key.start_mark
                )
            lines.setdefault(below, key.start_mark.line + 1)
            waiting.append((below, child))
    raise ValueError(f"it has over {_MAX_VALUES} values, counting what its aliases stand for")


def _with_value(node: Any, keys: Keys, value: object, name: str) -> Any:
    """A copy of `node` with the value set. It is not changed in place, since an alias may share it."""
    if not keys:
        return value
    if isinstance(node, list) and keys[0].isdecimal() and (at := int(keys[0])) < len(node):
        return [*node[:at], _with_value(node[at], keys[1:], value, name), *node[at + 1 :]]
    if not isinstance(node, dict | None):
        raise SpecError(f"cannot set {name}: what comes before {keys[0]!r} has no such key")
    changed = {**(node or {}), keys[0]: _with_value((node or {}).get(keys[0]), keys[1:], value, name)}
    return {key: item for key, item in changed.items() if item is not None or key != keys[0]}
