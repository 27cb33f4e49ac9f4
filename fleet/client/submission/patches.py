"""Chooses which uncommitted changes may be stored with a job, where everyone on the fleet can read them."""

import os
import re
from pathlib import Path

from fleet.client.submission import packing
from fleet.model import credentials, limits

_REMOTE_URLS = (".gitmodules", ".lfsconfig")
_SHORTEST_SECRET = 8
_FILE_START = re.compile(rb"(?m)^(?=diff --git )")
_NAME = re.compile(r"[A-Za-z_][\w-]{2,100}")
_LITERAL = re.compile(r"""["']([^\s"'\\]{8,500})\\?["']|([^\s"'\\=:,;()\[\]{}]{8,500})(?![\w(\[])""")
_NEARBY = 200
_RANDOM_WORD = re.compile(r"(?<![\w/])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{32,200}(?!\w)")


def storable_files(top: Path, folder: Path, names: list[str], *, source_only: bool) -> list[str]:
    """Those that would be sent with a job in `folder`. The names are relative to the repository's `top`."""
    inside = {str(top / name): name for name in names if (top / name).is_relative_to(folder)}
    sent = packing.would_send(folder, inside, source_only=source_only)
    return [inside[path] for path in sent if os.path.basename(path) not in _REMOTE_URLS and _is_small_file(path)]


def storable_text(diff: bytes, changed: int) -> bytes:
    """Leave out each file that is binary, shows a credential or does not fit. `changed` counts all changed files."""
    secrets = [text for text in credentials.values(os.environ) if len(text) >= _SHORTEST_SECRET]
    kept, room = [], limits.PATCH_BYTES
    for part in filter(None, _FILE_START.split(diff)):
        if len(part) <= room and b"\nBinary files " not in part and not _shows_credential(part, secrets):
            kept.append(part)
            room -= len(part)
    if len(kept) < changed:  # `git apply` skips whatever comes before the first file.
        kept.insert(0, f"# Fleet left out {changed - len(kept)} of the {changed} changed files.\n".encode())
    return b"".join(kept)


def _is_small_file(path: str) -> bool:
    """A deleted file counts. A folder that has taken a file's name does not, since Git would show all that is in it."""
    return not os.path.exists(path) or (os.path.isfile(path) and os.path.getsize(path) <= limits.PATCH_BYTES)


def _shows_credential(part: bytes, secrets: list[str]) -> bool:
    """Removed lines and context count too. A line's first character is the diff's own."""
    text = re.sub(r"(?m)^index .*|^[-+ ]", "", part.decode(errors="replace"))
    if credentials.find(text) or _RANDOM_WORD.search(text) or any(secret in text for secret in secrets):
        return True
    return any(_is_given_a_literal(name, text) for name in _NAME.finditer(text))


def _is_given_a_literal(name: re.Match[str], text: str) -> bool:
    """Whether this is a credential's name with a value after it on its line, in any syntax. It errs towards yes."""
    variable = "PASSWORD" if name[0] == "login" else name[0].replace("-", "_")
    if not credentials.is_credential(variable, "a-value"):
        return False
    rest = text[name.end() : name.end() + _NEARBY].partition("\n")[0]
    literals = (quoted or bare for quoted, bare in _LITERAL.findall(rest) if quoted or re.search(r"\d", bare))
    # A literal such as "HF_TOKEN" is only another name.
    return any(credentials.is_credential(variable, each) and not re.fullmatch("[A-Z_]+", each) for each in literals)
