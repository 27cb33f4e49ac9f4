"""Encoding reported metrics as JSON, including tensors, arrays and other kinds of number."""

import dataclasses
import enum
import json
from collections.abc import Mapping
from typing import Any

from fleet.model import limits


def encode(metrics: object) -> str:
    if type(metrics) is not dict and not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a mapping such as {{'loss': 0.3}}, not {type(metrics).__name__}")
    try:
        text = _ENCODER.encode(metrics)
    except TypeError:
        text = _ENCODER.encode(_with_text_keys(metrics))
    if len(text) > limits.REPORT_BYTES:
        raise _too_large(limits.size(len(text)))
    return text


def _plain(value: Any) -> object:
    if hasattr(value, "tolist"):  # Tensors, arrays and numpy's scalars.
        count = value.numel() if hasattr(value, "numel") else getattr(value, "size", 0)
        if isinstance(count, int) and count > limits.REPORT_BYTES // 2:
            raise _too_large(f"{count} numbers")
        plain = value.tolist()
        return float(plain) if type(plain) is type(value) else plain  # numpy's longdouble has no Python form.
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset | range):
        return list(value)
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return float(value) if hasattr(value, "__float__") and not isinstance(value, complex) else str(value)


_ENCODER = json.JSONEncoder(default=_plain, separators=(",", ":"))


def _with_text_keys(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    return [_with_text_keys(item) for item in value] if isinstance(value, list | tuple) else value


def _too_large(size: str) -> ValueError:
    limit = limits.size(limits.REPORT_BYTES)
    return ValueError(f"this report holds {size}, over the limit of {limit}; put large values in a checkpoint")
