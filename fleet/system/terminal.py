"""Formatting for the terminal. Escape sequences are removed from users' text, except for colours."""

import json
import math
import re
from typing import Any

from fleet.model.metrics import by_name

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)?|[ -~])?|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def plain(line: str) -> str:
    return _ESCAPE.sub("", line)


def coloured(line: str) -> str:
    return _ESCAPE.sub(lambda match: match[0] if _COLOUR.fullmatch(match[0]) else "", line)


def cell(value: object) -> str:
    """One value, on one line."""
    return " ".join(plain(f"{value:.5g}" if isinstance(value, float) else str(value)).split())


def cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def tag(row: dict[str, Any]) -> str:
    """The prefix that says who wrote a log row."""
    if row["stream"] in ("fleet", "warning"):
        return "[fleet]" if row["stream"] == "fleet" else "[fleet] warning:"
    if "trial" in row:
        return f"[trial {row['trial']} rank {row['rank']}]" if row["rank"] else f"[trial {row['trial']}]"
    return "[driver]" if row["rank"] is None else f"[rank {row['rank']}]"


def metrics(values: dict[str, Any], most: int = 8) -> str:
    values = by_name(values)
    shown = [f"{cell(name)}={cell(value)[:40]}" for name, value in list(values.items())[:most]]
    if len(values) > most:
        shown.append("...")
    return " ".join(shown)


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{max(0, seconds):.1f}s"
    minutes, hours, days = int(seconds // 60) % 60, int(seconds // 3600) % 24, int(seconds // 86400)
    return f"{days}d{hours}h" if days else f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{int(seconds) % 60:02d}s"


def short_duration(seconds: float) -> str:
    """A duration that may be well under a second."""
    return f"{1000 * seconds:.3g}ms" if seconds < 0.9995 else duration(seconds)


def abbreviate(names: list[str], most: int = 8) -> str:
    """The first few names, and a count of the rest."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def aligned(lines: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(value.ljust(width) for value, width in zip(line, widths, strict=True)).rstrip() for line in lines]


def strict_json(value: object) -> str:
    return json.dumps(_strict(value), indent=2)


def _strict(value: object) -> object:
    """JSON has no NaN or infinity, so they become the strings that every language's float parser reads."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return [_strict(item) for item in value] if isinstance(value, list) else value
