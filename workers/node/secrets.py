"""Withholds secrets from jobs that have not asked for them, and redacts them from what a job stores."""

import base64
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from fleet.model import credentials
from fleet.model.failures import Failure
from workers.node import run_as

_SHORTEST = 6
"""A shorter value appears in logs by chance, and redacting it would only reveal it."""


def inheritable(variables: Mapping[str, str], *, submitters_own: bool = False) -> dict[str, str]:
    """Return the variables that a job may inherit, without the worker's credentials that jobs must ask for.

    The storage's keys are left out too, so that no process which jobs share has them. `storage_keys` gives those.
    """
    private = credentials.of_services(variables) | credentials.of_storage(variables)
    if not submitters_own:
        private |= credentials.on_request(variables)
    kept = {k: value for k, value in variables.items() if not (k in private or k.startswith(credentials.SECRET_PREFIX))}
    return kept | run_as.variables()


def storage_keys(variables: Mapping[str, str], *, submitters_own: bool, is_confined: bool) -> dict[str, str]:
    """A job that came through a server gets only the keys that the operator has set aside for jobs."""
    if is_confined:
        prefix = credentials.SECRET_PREFIX
        offered = {name.removeprefix(prefix): value for name, value in os.environ.items() if name.startswith(prefix)}
        return {name: offered[name] for name in credentials.of_storage(offered) if name.startswith("AWS_")}
    withheld = credentials.of_services(variables) | (set() if submitters_own else credentials.on_request(variables))
    return {name: variables[name] for name in credentials.of_storage(variables) - withheld}


def for_pip() -> dict[str, str]:
    """The worker's logins to package indexes, which pip gets and the job does not."""
    return {name: os.environ[name] for name in credentials.on_request(os.environ) if name.startswith("PIP_")}


def to_redact(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the credentials to redact among these variables. A short one, such as "testing", could name a metric."""
    found = credentials.values({k: v for k, v in variables.items() if credentials.is_credential(k, v)}).items()
    return {name: "\n".join(v for v, source in found if source == name and len(v) >= 12) for _, name in found}


class Redactor:
    """Replaces a secret's value with its name. It finds values as they are, or as Python or JSON quotes them."""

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
        if self._pattern is None or not self._pattern.search(text.decode(errors="replace")):
            return text
        return json.dumps(self.fields(json.loads(text))).encode()
