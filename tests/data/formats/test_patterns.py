"""Before Python 3.11.5, as in Debian 12, `(?:...)*+` keeps what its last, failed try has read. `(?>...)*+` does not."""

import re
from pathlib import Path

import fleet


def openings_of_possessive_groups(line):
    opened = []
    for bracket in re.finditer(r"\\.|(\(.{0,2}?(?=[^?:>]|$))|(\))((?:[*+?]|\{[^}]*\})\+)?", line):
        if bracket[1]:
            opened.append(bracket[1])
        elif bracket[2] and opened and (opening := opened.pop()) and bracket[3]:
            yield opening


def test_each_group_that_is_repeated_possessively_is_atomic():
    assert list(openings_of_possessive_groups(r"(?:a(?>b|\()*+(c)){,2}+")) == ["(?>", "(?:"]
    lines = (line for path in Path(fleet.__file__).parent.rglob("*.py") for line in path.read_text().splitlines())
    assert {opening for line in lines for opening in openings_of_possessive_groups(line)} == {"(?>"}
