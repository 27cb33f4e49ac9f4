"""A launch layer's command line: `[[OPTIONS...] --] (--trial module:Class | COMMAND...)`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fleet.model.errors import SpecError

USAGE = "[[OPTIONS...] --] (--trial module:Class | COMMAND...)"
_MODULES = ("fleet.launch.torch_distributed", "fleet.launch.deepspeed", "fleet.launch.horovod")
_NAME = re.compile(r"(--?[A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)


@dataclass(frozen=True)
class Option:
    written: str
    value: str | None

    @property
    def name(self) -> str:
        """The launchers differ on dashes and underscores, and torchrun takes both."""
        return self.written.lstrip("-").replace("_", "-")


@dataclass(frozen=True)
class Line:
    options: list[Option]
    """The launcher's options, without those that only say how to read the command."""
    trial: str | None
    command: list[str]
    """With `python` before a script or a module. Empty with a `trial`."""


def parse(words: Sequence[str]) -> Line:
    words, options = list(words), []
    # A `--` among a script's own arguments is the script's.
    if "--" in words and words[1 if words[0] == "--autohorovod" else 0].startswith("-"):
        end = words.index("--")
        options, words = _options(words[:end]), words[end + 1 :]
    trial = None
    while words and words[0].startswith("-"):
        name, _, value = words.pop(0).partition("=")
        if name == "--autohorovod":
            options.append(Option(name, None))
        elif name == "--trial":
            trial = value or (words.pop(0) if words else "")
        else:
            raise SpecError(f"{name} must be followed by -- to be the launcher's option: {USAGE}")
    if trial is not None and not re.fullmatch(r"[\w.]+:[\w.]+", trial):
        raise SpecError(f"--trial takes module:Class, not {trial!r}")
    if trial and words:
        raise SpecError(f"--trial takes the place of a command, so {words[0]} cannot follow it")
    if not (trial or words):
        raise SpecError(f"the launch layer has nothing to run: {USAGE}")
    names = {option.name for option in options}
    if words and names & {"m", "module"}:
        words = ["python", "-m", *words]
    elif words and words[0].endswith(".py") and "no-python" not in names:
        words = ["python", *words]
    return Line([option for option in options if option.name not in ("m", "module", "no-python")], trial, words)


def within(command: Sequence[str]) -> Line | None:
    """What a command gives to one of Fleet's layers, if it starts one."""
    arguments = python_arguments(command)
    return parse(arguments[2:]) if arguments[:1] == ["-m"] and set(arguments[1:2]) & set(_MODULES) else None


def python_arguments(command: Sequence[str]) -> list[str]:
    """What follows `python` or `python -u`. Empty for any other command."""
    if not (command and command[0].rpartition("/")[2].startswith("python")):
        return []
    return list(command[2:] if "-u" in command[1:2] else command[1:])


def script_position(command: Sequence[str]) -> int | None:
    """Where a command names its script, if it plainly runs one, with a layer or without."""
    line = within(command)
    arguments = python_arguments(line.command if line else command)
    plain = arguments and arguments[0].endswith(".py") and not arguments[0].startswith("-")
    return len(command) - len(arguments) if plain else None


def _options(words: list[str]) -> list[Option]:
    options: list[Option] = []
    for word in words:
        if match := _NAME.fullmatch(word):
            options.append(Option(match[1], match[2]))
        elif options:
            last = options.pop()
            options.append(Option(last.written, word if last.value is None else f"{last.value} {word}"))
        else:
            raise SpecError(f"{word} is not an option: {USAGE}")
    return options
