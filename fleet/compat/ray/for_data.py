"""Where `ray.data` differs from `fleet.data`."""

import functools
from collections.abc import Callable
from typing import Any

from fleet import data

__all__ = ["read_csv", "read_images", "read_json", "read_parquet", "read_text"]


def _reader(read: Callable[..., data.Dataset]) -> Callable[..., data.Dataset]:
    @functools.wraps(read, assigned=("__name__", "__qualname__", "__doc__"))
    def with_rays_arguments(paths: Any, *, parallelism: int = -1, **options: Any) -> data.Dataset:
        if parallelism != -1:
            options.setdefault("override_num_blocks", parallelism)
        return read(list(map(_plain, paths)) if isinstance(paths, list | tuple) else _plain(paths), **options)

    return with_rays_arguments


def _plain(path: Any) -> Any:
    """A public bucket is read with the usual keys, which it accepts too."""
    if not isinstance(path, str):
        return path
    return path.replace("s3://anonymous@", "s3://", 1).removeprefix("local://")


read_csv, read_images, read_json = _reader(data.read_csv), _reader(data.read_images), _reader(data.read_json)
read_parquet, read_text = _reader(data.read_parquet), _reader(data.read_text)
