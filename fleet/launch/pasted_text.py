"""Undoing what web pages, chats and editors do to YAML and JSON. Every line keeps its number."""

import contextlib
import re

import yaml

_FENCED = re.compile(r"\A(\s*)(```+|~~~+)[ \w-]*(\r?\n.*\n)\s*\2\s*\Z", re.DOTALL)
_ODD_SPACE = re.compile("[\u00a0\u2002-\u200a\u202f\u3000]")
_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")
_INDENT = re.compile(r"^[ \t]+(?=[^\s#])", re.MULTILINE)
_CURLY_QUOTED = re.compile("(?:^|[\\s=\\[{,])([\u201c\u201e\u2018])")
_QUOTES = ("'", '"')


def cleaned(source: str) -> str:
    """Without a Markdown fence around it, and with ordinary spaces for no-break ones, except between quotes."""
    source = _FENCED.sub(r"\1\3", source)
    return _outside_quotes(source, _ODD_SPACE.sub(" ", source))


def without_tabs(source: str) -> str | None:
    """For YAML that has failed to parse. None if both tabs and spaces indent it, since a tab's width is not known."""
    if {" ", "\t"} <= set("".join(_INDENT.findall(source))):
        return None
    return _outside_quotes(source, source.replace("\t", " "))


def likely_cause(source: str, line: int) -> tuple[int, str] | None:
    """The line, counted from 0, and the character that explain a parser's error on this line."""
    lines = source.splitlines()
    for number, text in enumerate(lines):
        if re.match(r"\s*(```|~~~)", text):
            return number, "this is a Markdown code fence; keep only the lines between the fences"
    for number in (line, line - 1):
        text = lines[number] if 0 <= number < len(lines) else ""
        if "\t" in text:
            return number, "this line has a tab, and YAML is indented and separated by spaces; replace the tab"
        if _CURLY_QUOTED.search(text):
            return number, "this line has curly quotes; replace them with straight ones"
    return None


def invisible_character(source: str) -> tuple[int, str] | None:
    """A zero-width character outside quotes would become part of a key or an argument."""
    if _INVISIBLE.search(source):
        spaced = _INVISIBLE.sub("_", source)
        kept = _outside_quotes(source, spaced)
        for found in _INVISIBLE.finditer(source):
            if kept[found.start()] == "_":
                problem = f"this line has an invisible character (U+{ord(found[0]):04X}); type it again"
                return source.count("\n", 0, found.start()), problem
    return None


def _outside_quotes(source: str, changed: str) -> str:
    """`changed`, which is as long as `source`, with the quoted values of `source` put back."""
    if changed == source:
        return source
    characters = list(changed)
    with contextlib.suppress(yaml.YAMLError):  # The caller's own parse reports it.
        for token in yaml.scan(changed.replace("\t", " ")):
            if isinstance(token, yaml.ScalarToken) and token.style in _QUOTES:
                span = slice(token.start_mark.index, token.end_mark.index)
                characters[span] = source[span]
    return "".join(characters)
