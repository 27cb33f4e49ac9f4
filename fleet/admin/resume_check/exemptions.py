"""Decides which metrics, files and saved values may differ between two runs without showing a fault."""

import fnmatch
import re
from collections.abc import Collection, Sequence

from fleet.model import file_names

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MEASURES = re.compile(
    r"(run|wall|up)?times?|timestamp|timers?|timings?|elapsed|duration|wall|clock|date|eta|dt|sec(ond)?s?|ms"
    r"|speed|throughput|latency|[fist]ps|mfu|[gt]?flops|mem(ory)?|rss|pid|host(name)?|attempt"
)
_PER_SECOND = re.compile(r"(_|/|per_?)s$")
_RESULTS = re.compile(r"loss|acc(uracy)?|err(or)?|r?mse|mae|score|reward")
_STREAMS = re.compile(r"(?<![a-z])(rng|random_?states?)(?![a-z])", re.IGNORECASE)
_SETTINGS = re.compile(r"(\w+_)?(args|config|cfg|hparams)|hyper_parameters|flags|options")


class Exemptions:
    def __init__(self, patterns: Collection[str]) -> None:
        self._patterns = patterns
        self._used: set[str] = set()

    @property
    def unused_patterns(self) -> list[str]:
        return [pattern for pattern in self._patterns if pattern not in self._used]

    def of_metric(self, name: str) -> str | None:
        """Why the metric is not compared, or None if it is. The other methods answer in the same way."""
        return self._asked_for(name) or ("timings" if _is_measurement(name) else None)

    def of_file(self, path: str) -> str | None:
        if file_names.is_log_or_metrics(path):
            return "logs"
        if file_names.is_settings(path):
            return "settings"
        return self._asked_for(path) or ("random streams" if _STREAMS.search(path) else None)

    def of_entry(self, path: str, keys: Sequence[str], *, is_tensor: bool) -> str | None:
        """A stream's state matters only through what is drawn from it, and that is compared."""
        name = ".".join(keys)
        if reason := self._asked_for(name, f"{path}:{name}"):
            return reason
        if _STREAMS.search(name):
            return "random streams"
        if is_tensor:
            return None
        if any(map(_SETTINGS.fullmatch, keys[:-1])):  # They include the option that makes the script resume.
            return "settings"
        last = next((key for key in reversed(keys) if not key.isdecimal()), "")
        return "timings" if _is_measurement(last) else None

    def _asked_for(self, *names: str) -> str | None:
        matching = {each for each in self._patterns if any(fnmatch.fnmatchcase(name, each) for name in names)}
        self._used |= matching
        return "--ignore" if matching else None


def _is_measurement(name: str) -> bool:
    """Whether the name suggests a measurement of the machine, such as a time, a rate or an amount of memory."""
    words = [word.lower() for word in _WORDS.findall(name)]
    if any(map(_RESULTS.fullmatch, words[-1:])):
        return False
    return any(map(_MEASURES.fullmatch, words)) or bool(_PER_SECOND.search(name))
