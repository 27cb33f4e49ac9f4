"""Guesses from a file's name whether it holds training state, settings, a log or metrics."""

import functools
import re

from fleet.model import limits

_LOG = re.compile(r"(\.(log|out|err|wandb)|(^|/)log\.txt|tfevents[^/]*)$|(^|/)wandb/(offline-|latest-)?run")
_RECORD = re.compile(
    r"\.(jsonl|ndjson)$|(?<![a-z])(logs?|metrics?|history|loss(es)?|events?)((?![a-z])[^/]*\.(csv|tsv|txt|json))?$"
)
_STATE = re.compile(
    r"\.(pth?|ckpt|bin|safetensors|distcp|pkl|pickle|np[yz]|h5|keras|tar|zip|msgpack|tmp)$"
    r"|(model|optim|sched|checkpoint|ckpt|state|weights|shard)[^/]*$(?<!\.jsonl)(?<!\.csv)",
    re.IGNORECASE,
)
_SETTINGS = re.compile(
    r"\.(ya?ml|toml|ini|cfg|py|sh|md)$"
    r"|(?<![a-z])(args|arguments|config|cfg|command|env|flags|h?params|hyperparameters|opts?|options|settings|info)"
    r"(?![a-z])[^/]*\.(json|txt)$"
    r"|(?<![a-z])(args|config|hparams|vocab|vocabulary|tokenizer|cache)(\.\w+)?$"
    r"|(^|/)(vocab|tokenizer|cached_|special_tokens|added_tokens|merges)[^/]*\.(json|txt|model)$",
    re.IGNORECASE,
)
_PROGRESS = re.compile(r"(state|checkpoint|ckpt|progress|step|epoch|iter|meta|latest|last)[^/]*$", re.IGNORECASE)


def is_log(name: str) -> bool:
    """Whether the file is a log. A log never stops changing, and any prefix of it is worth storing."""
    return bool(_LOG.search(name))


def is_state(name: str) -> bool:
    """Whether the name suggests a model, or other state to resume from."""
    return bool(_STATE.search(name))


@functools.lru_cache(maxsize=2 * limits.CHECKPOINT_FILES)
def is_settings(name: str) -> bool:
    """Whether the name suggests a file that a script writes before training, such as its arguments or vocabulary."""
    return bool(_SETTINGS.search(name)) and not is_progress(name)


def is_progress(name: str) -> bool:
    """Whether the name suggests a file that changes as training goes on."""
    return bool(_PROGRESS.search(name))


@functools.lru_cache(maxsize=2 * limits.CHECKPOINT_FILES)
def is_log_or_metrics(name: str) -> bool:
    """Whether the name suggests a log or a file of metrics."""
    return is_log(name) or bool(_RECORD.search(name) and not is_state(name))
