"""Reads a command as a shell would, although no shell runs it."""

import re
import shlex

_SHELL_OPERATOR = re.compile(r"[\d&]?(>>?|<)(&\d)?|\|\|?|&&?|;")


def split_command(text: str) -> list[str]:
    """Split a command into words as a shell would. Raises ValueError for what only a shell could do."""
    # YAML folds a line's end into a space, even after a backslash.
    text = re.sub(r"(?<=\s)\\\s|\\\r?\n", " ", text)
    words = shlex.split(text)
    unquoted = re.sub(r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'""", "_", text)
    if "\n" in unquoted.strip():
        raise ValueError("it is one command; end a line with a backslash to go on with it, or write sh -c '...'")
    if operator := next(filter(_SHELL_OPERATOR.fullmatch, unquoted.split()), None):
        raise ValueError(f"no shell runs the command, so {operator} would be an argument; write sh -c '...'")
    if words and re.match(r"[A-Za-z_]\w*=", words[0]):
        raise ValueError(f"no shell runs the command, so set {words[0].partition('=')[0]} in env")
    return words


def drops_arguments(command: list[str]) -> bool:
    """Words after `sh -c TEXT` go to the shell, and no further unless the text passes them on."""
    shell = len(command) > 2 and re.fullmatch(r"(.*/)?(ba|da|z)?sh", command[0]) and re.fullmatch(r"-\w*c", command[1])
    return bool(shell) and not re.search(r"\$\{?[@*#\d]", command[2])
