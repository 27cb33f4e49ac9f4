"""An experiment's entrypoint, as a job's command."""

import re

from fleet.model.errors import FieldError
from fleet.model.shell_words import split_command

LAYERS = ("torch_distributed", "deepspeed", "horovod")

_TRIAL = re.compile(r"([^\W\d][\w.]*)?:[^\W\d][\w.]*|[A-Z][a-z0-9]\w*")
_LAYER = re.compile(r"(?<![\w./-])determined\.launch\.(\w+)")
_FOR_A_SHELL = re.compile(r"""[$`*?;|&<>]|(^|\s)~""")


def command(entrypoint: str | list[str]) -> list[str]:
    if isinstance(entrypoint, list):
        return list(map(_renamed, entrypoint))
    if _TRIAL.fullmatch(text := _renamed(entrypoint).strip()):
        return ["python", "-m", "fleet.launch.torch_distributed", "--trial", text]
    try:
        words = split_command(text)
    except ValueError:
        return ["sh", "-c", text]
    # Determined gives the text to a shell. We do so only if it needs one, since that costs the warm start.
    expands = _FOR_A_SHELL.search(re.sub(r"'[^']*'|\$\{?FLEET_CHECKPOINT_DIR\}?", "", text))
    return ["sh", "-c", text] if expands else words


def _renamed(text: str) -> str:
    def ours(match: re.Match[str]) -> str:
        if match[1] not in LAYERS:
            problem = f"entrypoint: leave {match[0]} out, or use one of the layers {', '.join(LAYERS)}"
            raise FieldError([(("entrypoint",), problem)])
        return f"fleet.launch.{match[1]}"

    return _LAYER.sub(ours, text)
