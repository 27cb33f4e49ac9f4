"""Removes secrets from text: known values wherever they appear, and unknown ones by their patterns."""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

REMOVED = "[removed]"

_NAME = (
    r"secret|token|passw(?:or)?d|passphrase|credential|authorization|cookie|signature|(?:api|access|private)[_-]?key"
)
_SECRET_VARIABLE = re.compile(rf"{_NAME}|webhook|auth|(?:^|_)(?:key|pass|pat|dsn)(?:_|$)", re.IGNORECASE)
_SECRET_OPTION = re.compile(rf"(?:--?)?[\w.-]*(?:{_NAME})(?:[_-]?(?:id|key))?", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)([^\s/:@]{0,200}:)?([^\s/]{1,2000})(?=@)")
_SHAPES = [
    re.compile(pattern)
    for pattern in (
        r"(?s)()-----BEGIN [A-Z ]{0,40}PRIVATE KEY-----.*?(?:-----END [A-Z ]{0,40}PRIVATE KEY-----|\Z)",
        r"(?i)(\b(?:bearer|basic) +)[\w.~+/=-]{8,}",
        rf"""(?i)((?:{_NAME})(?:[_-]?(?:id|key))?\\?["']? ?[=:] ?)(?:\\?"[^"\n]+"|'[^'\n]+'|[^\s"',&]+)""",
        rf"(?i)(--[\w-]{{0,40}}(?:{_NAME}) +)\S+",
        r"()\b(?:AKIA|ASIA)[0-9A-Z]{16}\b",
        r"()\b(?:gh[pousr]_|github_pat_|glpat-|hf_|sk-|xox[a-z]-|AIza|pypi-)[\w-]{16,}",
        r"()\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
        r"()(?m:^[A-Za-z0-9+/]{60,}={0,2}$)",  # A line of a key whose first line has been cut off.
    )
]
_RANDOM = re.compile(r"[A-Za-z0-9+]{32,}")
_SHORTEST, _SHORTEST_PLAIN = 4, 8


class Scrubber:
    def __init__(self) -> None:
        self._known: set[str] = set()

    def add_environment(self, variables: Mapping[str, str]) -> None:
        for name, value in variables.items():
            if _SECRET_VARIABLE.search(name):
                self.add_secret(value)
            # An unescaped / in a password makes no URL, and is no less a password.
            for password in re.findall(r"://[^\s/:@]*:(\S+)@", value):
                self.add_secret(password)

    def add_spec(self, spec: Mapping[str, Any]) -> None:
        """Add a job's env values. Those as short as `1` or `INFO` are removed from the spec, but not from logs."""
        self.add_environment(variables := spec.get("env") or {})
        for value in variables.values():
            if len(value) >= _SHORTEST_PLAIN:
                self.add_secret(value)

    def add_secret(self, secret: str) -> None:
        for part in (secret, unquote(secret), *(line for line in secret.splitlines() if len(line) >= _SHORTEST_PLAIN)):
            if len(part) >= _SHORTEST:
                raw = part.encode(errors="surrogateescape")
                self._known |= {quote(raw, safe=""), quote_plus(raw)}
                self._known |= {twice for once in _escaped(part) for twice in _escaped(once)}

    def text(self, text: str) -> str:
        for secret in sorted(filter(text.__contains__, self._known), key=len, reverse=True):
            text = text.replace(secret, REMOVED)
        text = _LOGIN.sub(lambda match: (match[1] or "") + REMOVED, text)
        for shape in _SHAPES:
            text = shape.sub(rf"\1{REMOVED}", text)
        return _RANDOM.sub(lambda match: REMOVED if _is_mixed(match[0]) else match[0], text)

    def value(self, value: Any) -> Any:
        """Scrub a value before it becomes JSON, whose escapes could hide a secret and which a pattern could break."""
        if isinstance(value, dict):
            return {self.text(str(name)): self._field(str(name), item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            options = [str(item) if str(item).startswith("-") else "" for item in value]
            return [self._field(option, item) for option, item in zip(["", *options], value, strict=False)]
        return self.text(value) if isinstance(value, str) else value

    def _field(self, name: str, item: Any) -> Any:
        if name == "env" and isinstance(item, dict):
            return dict.fromkeys(map(self.text, item), REMOVED)
        return REMOVED if item and len(name) < 100 and _SECRET_OPTION.fullmatch(name) else self.value(item)


def _escaped(text: str) -> set[str]:
    return {text, json.dumps(text)[1:-1], repr(text)[1:-1]}


def _is_mixed(word: str) -> bool:
    """Whether a word looks random. Hexadecimal hashes do not count, since a checkpoint's or a blob's is useful."""
    return word != word.lower() and word != word.upper() and sum(map(str.isdigit, word)) >= 2
