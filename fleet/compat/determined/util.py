"""The helpers of Determined's that programs use."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fleet.launch.shadowing import modules_from


def merge_dicts(base_dict: Mapping[str, Any], source_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A new dict, merged at every depth. `source_dict` wins."""
    merged = dict(base_dict)
    for key, value in source_dict.items():
        is_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge_dicts(merged[key], value) if is_nested else value
    return merged


def download_gcs_blob_with_backoff(blob: Any, n_retries: int = 32, max_backoff: int = 32) -> bytes:
    """Google's client now retries by itself."""
    return bytes(blob.download_as_bytes())


@contextlib.contextmanager
def import_from_path(path: str | os.PathLike[str]) -> Iterator[None]:
    """For a while, the folder's modules take the place of any of the same names."""
    folder = Path(path).absolute()
    with modules_from(
        folder, {each.stem for each in folder.iterdir() if each.suffix == ".py" or any(each.glob("*.py"))}
    ):
        yield
