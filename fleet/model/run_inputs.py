"""What decides a named run's result, and how one submission of the run differs from an earlier one."""

import difflib
import hashlib
import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fleet.model import credentials, layers, metrics

_ABSENT = "not given"
_LONGEST_VALUE = 100

_OPERATIONAL_VARIABLE = re.compile(
    r"(FLEET|NCCL|GLOO|TRITON|CUDA|CUBLAS|OMP|MKL|UCX|FI|LD|AWS|WANDB|TQDM|PIP|UV|LC|TORCHINDUCTOR|TORCHDYNAMO)_.*"
    r"|HF_(HOME|ENDPOINT|(HUB|XET)_.*|.*_(CACHE|OFFLINE))|PYTORCH_(CUDA_|ALLOC_|NO_|NVML_).*|MASTER_(ADDR|PORT)"
    r"|TORCH_(HOME|LOGS.*|(NCCL|CUDA|CUDNN|CPP|DISTRIBUTED|SHOW|EXTENSIONS|COMPILE|FR)_.*)"
    r"|PYTHON.*|(HTTPS?|NO)_PROXY|PATH|HOME|TMPDIR|LANG|TZ|LOG_?LEVEL",
    re.IGNORECASE,
)
"""These change how a job runs, and not what it trains."""
_SESSION_VARIABLE = re.compile(
    r"(SLURM|PBS|LSB|OMPI|PMIX?|SSH|XDG|TMUX|CONDA|GITHUB|CI|KUBERNETES|JPY|VSCODE|PYTEST|TORCHELASTIC)(_.*)?"
    r"|((LOCAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|_|(OLD)?PWD|USER(NAME)?|LOGNAME|HOST(NAME)?|SHELL|SHLVL|TERM|DISPLAY"
    r"|COLUMNS|LINES|VIRTUAL_ENV|TE?MP"
)
"""These differ from one terminal or allocation to the next, without the user's having set them."""


@dataclass
class RunInputs:
    """What the submitter knows of a job and its spec does not show. Values are short texts, or digests."""

    config: dict[str, str] | None = None
    """A trainer's config or an experiment's settings, by dotted name. None if there are none, or they are unknown."""
    config_files: dict[str, str] = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)
    """Source files, functions, the values that those capture, and data."""
    shell_variables: dict[str, str] | None = None
    """The submitter's variables that the job's code names. None if the job does not inherit them."""
    start_from: str | None = None
    """As it was given, before a job's name was turned into a checkpoint's path."""
    version: int = 1


@dataclass(frozen=True)
class Submission:
    spec: Mapping[str, Any]
    inputs: RunInputs


SCRIPT = "the script"
"""Its key in `RunInputs.code`."""


def digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()[:16]}"


def shown(value: object) -> str:
    """A plain value as a short text that is equal only for equal values."""
    text = repr(int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e15 else value)
    if len(text) <= _LONGEST_VALUE:
        return text
    return f"{text[: _LONGEST_VALUE // 2]}... ({digest(text.encode())[-8:]})"


def is_shell_setting(name: str, value: str) -> bool:
    return _is_setting(name, value) and not _SESSION_VARIABLE.fullmatch(name)


def shown_leaves(values: Mapping[str, object]) -> dict[str, str]:
    """The leaves of a JSON object as short texts, by dotted name."""
    leaves = metrics.flatten(values, separator=".").items()
    return {name: shown(json.loads(json.dumps(leaf, sort_keys=True))) for name, leaf in leaves if leaf != {}}


def setting_changes(before: Submission, now: Submission) -> list[str]:
    """The changes that make it another run: to its command, its config or the checkpoint that it starts from."""
    old, new = before.inputs, now.inputs
    same_script = SCRIPT in old.code and old.code[SCRIPT] == new.code.get(SCRIPT)
    changes = []
    if _arguments(before.spec, same_script) != _arguments(now.spec, same_script):
        changes += _command_changes(before.spec, now.spec, same_script)
    changes += _differences(*(shown_leaves({"params": each.spec["params"]}) for each in (before, now)))
    changes += _differences(_variables(before.spec), _variables(now.spec), only_shared=True)
    changes += _shell_changes(before, now, only_shared=True)
    if old.config is not None and new.config is not None:
        changes += _differences(old.config, new.config)
    changes += _differences(old.config_files, new.config_files, only_shared=True)
    same_checkpoint = before.spec.get("start_from") == now.spec.get("start_from")
    if new.start_from not in (None, old.start_from) and not same_checkpoint:
        changes.append(f"start_from was {old.start_from or _ABSENT}, and is now {new.start_from}")
    return changes


def code_changes(before: Submission, now: Submission) -> list[str]:
    """The changes that may be the repair of a run that has failed, and that a finished run would take no notice of."""
    old, new = before.inputs, now.inputs
    changes = _differences(old.code, new.code, only_shared=True)
    changes += _differences(_variables(before.spec), _variables(now.spec))
    changes += _shell_changes(before, now, only_shared=False)
    if (was := before.spec.get("input", [])) != now.spec.get("input", []):
        changes.append(f"input was {', '.join(was) or _ABSENT}, and is now {', '.join(now.spec['input']) or _ABSENT}")
    archives = {before.spec.get("code"), now.spec.get("code")}
    if not (old.code or new.code or now.spec.get("function")) and len(archives - {None}) == 2:
        changes.append("the files in its working_dir are different")  # Nothing says which of them are code.
    if before.spec.get("previous") != now.spec.get("previous"):
        changes.append("the previous step's result is different")
    if new.start_from and (was := before.spec.get("start_from")) not in (None, now.spec["start_from"]):
        changes.append(f"start_from led to {was}, and now leads to {now.spec['start_from']}")
    return changes


def _arguments(spec: Mapping[str, Any], same_script: bool) -> list[str]:
    """The command, without what differs between two ways of running one script."""
    words = list(spec["command"] or ())
    if words and (position := layers.script_position(words)) is not None:
        words[position] = SCRIPT if same_script else words[position].rpartition("/")[2]
    if words and re.fullmatch(r"(.*/)?python[\d.]*", words[0]):
        words[0] = "python"
    return words


def _command_changes(before: Mapping[str, Any], now: Mapping[str, Any], same_script: bool) -> list[str]:
    """Only the words that differ, each with the option that it is the value of."""
    old, new = before["command"], now["command"]
    if not (old and new):
        return [f"the command was {_command(before)}, and is now {_command(now)}"]
    matcher = difflib.SequenceMatcher(None, _arguments(before, same_script), _arguments(now, same_script), False)
    changes = []
    for kind, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if kind == "equal":
            continue
        removed, added = old[old_start:old_end], new[new_start:new_end]
        previous = old[old_start - 1] if old_start else ""
        is_value = previous.startswith("-") and "=" not in previous and not (removed or added)[0].startswith("--")
        was, becomes = (shlex.join([previous, *words] if is_value else words) for words in (removed, added))
        if was and becomes:
            changes.append(f"the command had `{was}`, and now has `{becomes}`")
        else:
            changes.append(f"the command no longer has `{was}`" if was else f"the command now has `{becomes}`")
    return changes


def _command(spec: Mapping[str, Any]) -> str:
    return f"`{shlex.join(spec['command'])}`" if spec["command"] else "a training function"


def _variables(spec: Mapping[str, Any]) -> dict[str, str]:
    return {f"env.{name}": shown(value) for name, value in spec["env"].items() if _is_setting(name, value)}


def _is_setting(name: str, value: str) -> bool:
    return not (_OPERATIONAL_VARIABLE.fullmatch(name) or credentials.is_credential(name, value))


def _shell_changes(before: Submission, now: Submission, *, only_shared: bool) -> list[str]:
    old, new = before.inputs.shell_variables, now.inputs.shell_variables
    if old is None or new is None:
        return []
    hidden = {name for each in (before, now) for name in (*each.spec["env"], *each.spec.get("secrets", ()))}
    old, new = ({f"the variable {k}": v for k, v in each.items() if k not in hidden} for each in (old, new))
    return _differences(old, new, only_shared=only_shared)


def _differences(before: Mapping[str, str], now: Mapping[str, str], *, only_shared: bool = False) -> list[str]:
    changes = []
    for name in sorted(before.keys() & now.keys() if only_shared else before.keys() | now.keys()):
        old, new = before.get(name, _ABSENT), now.get(name, _ABSENT)
        if old == new:
            continue
        if old.startswith("sha256:") or new.startswith("sha256:"):
            changes.append(f"{name} has changed")
        else:
            changes.append(f"{name} was {old}, and is now {new}")
    return changes
