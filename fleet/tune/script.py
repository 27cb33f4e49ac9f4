"""A script or any other command as a sweep's trainable."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fleet.model import limits
from fleet.model.errors import SpecError

# `${NAME}` is a shell's, and braces around anything but a name are text.
_TEMPLATE = re.compile(r"\{\{([^\W\d][\w./-]*(?::[^{}]*)?)\}\}|(?<!\$)\{([^\W\d][\w./-]*)(?::([^{}\s\"']*))?\}")


class Script:
    """Each trial runs `command`, with its config as JSON in FLEET_PARAMS and put into the arguments' templates.

    `{lr}` stands for a parameter, `{optimizer.lr}` for a nested one, `{lr:.3g}` formats it, and `{{lr}}` is the text
    `{lr}`. `options` are a job's, such as `workers=2`.
    """

    def __init__(self, command: str | os.PathLike[str] | Sequence[str], **options: Any) -> None:
        self.command, self.options = command, options
        self._folder = Path.cwd()


def fill(command: Sequence[str], params: Mapping[str, Any]) -> list[str]:
    """Fill in the command's templates. A value stays within its argument, whatever it holds."""

    def value_of(match: re.Match[str]) -> str:
        if match[1]:
            return f"{{{match[1]}}}"
        value = _find(params, match[2])
        if not match[3]:
            return value if isinstance(value, str) else json.dumps(value)
        try:
            return format(value, match[3])
        except (ValueError, TypeError) as error:
            raise SpecError(f"the command's {match[0]} cannot show {value!r}: {error}") from None

    filled = [_TEMPLATE.sub(value_of, word) for word in command]
    if any("\0" in word for word in filled):
        raise SpecError("a parameter holds a NUL character, which no command can; read it from FLEET_PARAMS")
    if not all(map(limits.fits_argument, filled)):
        raise SpecError(
            f"parameters make one of the command's arguments longer than Linux's {limits.size(limits.ARGUMENT_BYTES)}; "
            "read them from FLEET_PARAMS"
        )
    return filled


def literal(word: str) -> str:
    """Return the template that `fill` turns into exactly this text."""
    return re.sub(r"(?<!\$)\{[^\W\d][\w./-]*(?::[^{}]*)?\}", r"{\g<0>}", word)


def _find(params: Mapping[str, Any], name: str) -> Any:
    if name in params:
        return params[name]
    value: Any = params
    for key in re.split(r"[./]", name):
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, Mapping) and key in value:
            value = value[key]
        else:
            raise SpecError(
                f"the command has {{{name}}}, but the parameters are {', '.join(params) or 'none'}; "
                f"write {{{{{name}}}}} for the text itself"
            )
    return value
