"""Keeping secrets from the jobs that have not named them, and out of all that a job stores."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Any

from fleet.model.state import Failure

SECRET_PREFIX = "FLEET_SECRET_"
_SHORTEST = 6
"""Anything shorter turns up in logs by chance, and blanking it out would only say what it is."""


def shareable(variables: Mapping[str, str]) -> dict[str, str]:
    return {k: value for k, value in variables.items() if k != "FLEET_REDIS_URL" and not k.startswith(SECRET_PREFIX)}


class Redactor:
    """Puts a secret's name in its place. It finds values as they are, or as Python or JSON quotes them."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._pattern: re.Pattern[str] | None = None
        self.longest = 0

    def learn(self, secrets: Mapping[str, str]) -> None:
        # Logs are stored by the line, so each line of a key counts by itself.
        lines = {line.strip(): name for name, value in secrets.items() for line in value.splitlines()}
        self._names = {
            form: name
            for line, name in lines.items()
            if len(line) >= _SHORTEST
            for form in (line, repr(line)[1:-1], json.dumps(line)[1:-1])
        }
        self.longest = max(map(len, self._names), default=0)
        if self._names:
            self._pattern = re.compile("|".join(map(re.escape, sorted(self._names, key=len, reverse=True))))

    def fields(self, value: Any) -> Any:
        if self._pattern is None:
            return value
        if isinstance(value, str):
            return self._pattern.sub(lambda found: f"[secret {self._names[found[0]]}]", value)
        if isinstance(value, dict):
            return {self.fields(key): self.fields(item) for key, item in value.items()}
        return [self.fields(item) for item in value] if isinstance(value, list) else value

    def failure(self, failure: Failure) -> None:
        failure.message, failure.traceback = self.fields([failure.message, failure.traceback])
        pickled = base64.b64decode(failure.pickled or "")
        if any(value.encode(errors="surrogateescape") in pickled for value in self._names):
            failure.pickled = None

    def metrics(self, text: bytes) -> bytes:
        return text if self._pattern is None else json.dumps(self.fields(json.loads(text))).encode()
