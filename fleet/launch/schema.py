"""The JSON Schema of job files. It is made from the models and classes that read them, so it cannot fall behind."""

import inspect
import pkgutil
from typing import Any

from fleet.launch import sweep_components
from fleet.launch.requests import FILE_KEYS
from fleet.model import limits
from fleet.model.spec import REPEATABLE_FIELDS, JobSpec
from fleet.model.sweep_section import SweepSection

_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum"}
_SCALAR = {"type": ["string", "number", "boolean"]}
_WORDS = {"anyOf": [{"type": "string"}, {"type": "array", "items": _SCALAR}]}
_TIME = {"type": ["number", "string", "null"], "description": "Seconds, or a time such as 90s, 5m or 1h30m."}

# Keys that a job file may write in more forms than the spec stores.
_AS_WRITTEN = {
    **dict.fromkeys(("command", "resume_args", "pip", "mount", "preload", "secrets"), _WORDS),
    **dict.fromkeys(("after", "after_any", "after_failure", "input"), _WORDS),
    **{name: {"type": "object", "additionalProperties": _SCALAR} for name in ("env", "label_selector", "tags")},
    "name": {"type": ["string", "number", "null"]},
    "placement": {"type": "string", "pattern": "^([Ss][Tt][Rr][Ii][Cc][Tt][-_])?(PACK|pack|SPREAD|spread)$"},
    "memory_per_worker": {"type": ["number", "string"], "description": "Bytes, or a size such as 4GiB."},
    "memory_limit": {"type": ["number", "string", "null"], "description": "Bytes, or a size such as 16GiB."},
    "hang_timeout_s": _TIME,
    "time_limit_s": _TIME,
    "workers": {
        "anyOf": [
            {"type": "integer", "minimum": 1, "maximum": limits.WORKERS},
            {"type": "string", "pattern": "^[0-9]+:[0-9]+$"},
            {"type": "array", "items": {"type": "integer", "minimum": 1}, "minItems": 2, "maxItems": 2},
        ]
    },
}


def job_schema() -> dict[str, Any]:
    job, sweep = JobSpec.model_json_schema()["properties"], SweepSection.model_json_schema()["properties"]
    sweep |= {
        role: {"anyOf": [{"$ref": f"#/$defs/{role}"}, {"type": "null"}]}
        for role in ("searcher", "scheduler", "stopper")
    }
    sweep |= {"time_budget_s": _TIME, "callbacks": {"type": "array", "items": {"$ref": "#/$defs/callback"}}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A Fleet job",
        **_strict_object(
            {name: _AS_WRITTEN.get(name, job[name]) for name in job if name in FILE_KEYS}
            | {"sweep": _strict_object(sweep)}
        ),
        "patternProperties": {"^(x-|\\$schema$)": {}, f"^({'|'.join(sorted(REPEATABLE_FIELDS))})$": {}},
        "required": ["command"],
        "$defs": {role: _component(kinds) for role, kinds in sweep_components.BUILT_IN.items()},
    }


def _component(kinds: dict[str, str]) -> dict[str, Any]:
    import_path = {"type": "string", "pattern": ":"}
    forms: list[dict[str, Any]] = [{"enum": list(kinds)}, import_path] if kinds else [import_path]
    for name, kind in kinds.items():
        arguments: dict[str, Any] = {
            argument: {} for argument in inspect.signature(pkgutil.resolve_name(kind)).parameters
        }
        forms.append({**_strict_object({"type": {"const": name}, **arguments}), "required": ["type"]})
    return {"anyOf": [*forms, {"type": "object", "properties": {"type": import_path}, "required": ["type"]}]}


def _strict_object(properties: dict[str, Any]) -> dict[str, Any]:
    tidied = {name: _standard(each) for name, each in properties.items()}
    return {"type": "object", "properties": tidied, "additionalProperties": False}


def _standard(node: Any) -> Any:
    """Pydantic leaves a bound under its own name if a validator comes before it."""
    if isinstance(node, dict) and "properties" not in node:
        return {_BOUNDS.get(key, key): _standard(value) for key, value in node.items() if key != "title"}
    return list(map(_standard, node)) if isinstance(node, list) else node
