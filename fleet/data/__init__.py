"""Datasets that each rank reads its own share of, straight from a folder or S3."""

from fleet.data.context import DataContext, ExecutionOptions, ExecutionResources
from fleet.data.dataset import Dataset
from fleet.data.iterator import DataIterator
from fleet.data.sources import (
    from_arrow,
    from_huggingface,
    from_items,
    from_numpy,
    from_pandas,
    from_torch,
    range,
    read_csv,
    read_images,
    read_json,
    read_parquet,
    read_text,
)
from fleet.data.values import ObjectRef, get, put
from fleet.model.errors import DataError

__all__ = [
    "DataContext",
    "DataError",
    "DataIterator",
    "Dataset",
    "ExecutionOptions",
    "ExecutionResources",
    "ObjectRef",
    "from_arrow",
    "from_huggingface",
    "from_items",
    "from_numpy",
    "from_pandas",
    "from_torch",
    "get",
    "put",
    "range",
    "read_csv",
    "read_images",
    "read_json",
    "read_parquet",
    "read_text",
]
