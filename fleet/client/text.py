"""Users' text on a terminal: it may have colours, and can do nothing else."""

import re

from fleet.store.documents import Document

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)?|[ -~])?|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def plain(line: str) -> str:
    return _ESCAPE.sub("", line)


def coloured(line: str) -> str:
    return _ESCAPE.sub(lambda match: match[0] if _COLOUR.fullmatch(match[0]) else "", line)


def cell(value: object) -> str:
    """One value, on one line."""
    return " ".join(plain(f"{value:.5g}" if isinstance(value, float) else str(value)).split())


def tag(row: Document) -> str:
    if row["stream"] in ("fleet", "warning"):
        return "[fleet]" if row["stream"] == "fleet" else "[fleet] warning:"
    return "[driver]" if row["rank"] is None else f"[rank {row['rank']}]"


def metrics(values: Document, most: int = 8) -> str:
    shown = [f"{cell(name)}={cell(value)[:40]}" for name, value in list(values.items())[:most]]
    return " ".join(shown) + " ..." * (len(values) > most)


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{max(0, seconds):.1f}s"
    minutes, hours, days = int(seconds // 60) % 60, int(seconds // 3600) % 24, int(seconds // 86400)
    return f"{days}d{hours}h" if days else f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{int(seconds) % 60:02d}s"
